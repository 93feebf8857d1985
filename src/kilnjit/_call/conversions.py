"""Adds value conversions to a Plan, which tells the call core (kilnjit's C++) how to pack a function's arguments.

This module is always loaded. To keep start-up fast, it imports the converters only when they are needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kilnjit._call.plan import Convert, EntryKind, ParameterPlan, Plan
from kilnjit._model.signature import Field, Type

if TYPE_CHECKING:
    from kilnjit._model.layout import Layout, Layouts


def attach(plan: Plan, layouts: Layouts) -> Plan:
    parameters = []
    for index, (parameter, type) in enumerate(zip(plan.parameters, plan.signature.types, strict=True)):
        place = (plan.thunk, index) if plan.thunk else None
        parameter = parameter._replace(convert=_lazy_converter(type, plan.entry_kind, layouts, place))
        get_layout = functools.partial(_layout_of_elements, layouts, type)
        parameters.append(_with_element_check(parameter, type, get_layout, layouts))
    plan = plan._replace(parameters=tuple(parameters), wrap_result=_result_wrapper(plan, layouts))
    return _refinable(plan, layouts, frozenset())


def _with_element_check(
    parameter: ParameterPlan, type: Type, get_layout: Callable[[], Layout], layouts: Layouts
) -> ParameterPlan:
    """If the function reads an array's elements as structs or pointers, add a check that the elements match."""
    if type.kind == "pointer" and type.dtype == "address":
        from kilnjit._model import vectors

        if not vectors.pointee_dtype(type):  # The check supports a T** only if T is a number type.
            return parameter
        plain = [dtype for dtype in parameter.accepted_dtypes if dtype not in ("any", "address")]
    elif type.dtype in ("struct", "object") or (type.kind == "record" and type.text.endswith("]")):
        # Skip the check for the numeric dtypes that the parameter lists explicitly, and for uint8 (raw bytes).
        plain = [dtype for dtype in (*parameter.accepted_dtypes, "uint8") if dtype not in ("any", "record")]
    else:
        return parameter
    made: list[Callable[[Any, str, int, int], bool]] = []

    def check(value: Any, dtype: str, itemsize: int, row_size: int) -> bool:
        if not made:
            from kilnjit._call import records

            made.append(records.Checker(type, get_layout, layouts.library).check)
        return made[0](value, dtype, itemsize, row_size)

    return parameter._replace(check_elements=check, plain_dtypes=tuple(plain))


def _lazy_converter(type: Type, entry_kind: EntryKind, layouts: Layouts, place: object) -> Convert | None:
    if type.kind not in ("pointer", "integer", "span", "encoded"):
        return None
    made: list[Convert] = []

    def convert(value: Any) -> Any:
        if not made:
            from kilnjit._call import arguments

            made.append(arguments.converter(type, entry_kind, layouts, lambda plan: attach(plan, layouts), place))
        return made[0](value)

    return convert


def _result_wrapper(plan: Plan, layouts: Layouts) -> Convert | None:
    type = plan.signature.result
    if type.kind not in ("pointer", "record", "encoded"):
        return None
    from kilnjit._call import results

    return results.Unpacker(plan.entry_kind, layouts).for_result(type)


def _refinable(plan: Plan, layouts: Layouts, described: frozenset[int]) -> Plan:
    """Set `plan.refine`, which plans a struct argument's fields on demand. `described` has those already planned."""
    return plan._replace(refine=functools.partial(_refine, plan, layouts, described))


def _refine(plan: Plan, layouts: Layouts, described: frozenset[int], index: int, value: object) -> Plan | None:
    if index in described or index >= len(plan.parameters):
        return None
    from kilnjit._call import fields

    if not fields.is_given_by_fields(plan.signature.types[index], value):
        return None
    described |= {index}
    refined = fields.with_fields(plan, layouts, described)
    checked = [
        _with_element_check(parameter, field.type, functools.partial(_layout_of_field, plan, layouts, field), layouts)
        for parameter, field in zip(refined.fields, refined.signature.fields, strict=True)
    ]
    return _refinable(refined._replace(fields=tuple(checked)), layouts, described)


def _layout_of_elements(layouts: Layouts, type: Type) -> Layout:
    if type.kind in ("span", "tensor"):
        from kilnjit._model import vectors

        type = type._replace(kind="pointer", text=f"{vectors.element_name(type)}*")
    return layouts.of(type)


def _layout_of_field(plan: Plan, layouts: Layouts, field: Field) -> Layout:
    """Return the layout of a field. For a pointer field, return the layout of the pointee."""
    if field.type.kind != "record":
        return _layout_of_elements(layouts, field.type)
    found = [(0, layouts.of(plan.signature.types[field.owner]))]
    while True:
        start, layout = found.pop()
        if start == field.offset and layout.type == field.type:
            return layout
        if start <= field.offset <= start + layout.size:
            found += [(start + member.offset, member) for member in layout.elements()]
