"""Adds to a plan the conversions between Python's values and those that the call core reads.

Every plan passes through here, so the modules that do the work are imported only when a conversion is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kilnjit._call.plan import Plan
from kilnjit._call.signature import Type

if TYPE_CHECKING:
    from kilnjit._call.layout import Layouts

Convert = Callable[[Any], Any]


def attach(plan: Plan, layouts: Layouts) -> Plan:
    parameters = []
    for parameter, type in zip(plan.parameters, plan.signature.types, strict=True):
        parameters.append(parameter._replace(convert=_lazy_converter(type, plan.target, layouts)))
    plan = plan._replace(parameters=tuple(parameters), wrap_result=_result_wrapper(plan, layouts))
    return _refinable(plan, layouts, frozenset())


def _lazy_converter(type: Type, target: str, layouts: Layouts) -> Convert | None:
    if type.kind not in ("pointer", "integer", "span", "encoded"):
        return None
    made: list[Convert] = []

    def convert(value: Any) -> Any:
        if not made:
            from kilnjit._call import arguments

            made.append(arguments.converter(type, target, layouts, lambda plan: attach(plan, layouts)))
        return made[0](value)

    return convert


def _result_wrapper(plan: Plan, layouts: Layouts) -> Convert | None:
    type = plan.signature.result
    if type.kind not in ("pointer", "record", "encoded"):
        return None
    from kilnjit._call import results

    return results.wrapper(type, plan.target, layouts)


def _refinable(plan: Plan, layouts: Layouts, described: frozenset[int]) -> Plan:
    """Let the plan describe the struct of one more argument. `described` has the indices of those that it does."""
    return plan._replace(refine=functools.partial(_refine, plan, layouts, described))


def _refine(plan: Plan, layouts: Layouts, described: frozenset[int], index: int, value: object) -> Plan | None:
    if index in described or index >= len(plan.parameters):
        return None
    from kilnjit._call import fields

    if not fields.is_given_by_fields(plan.signature.types[index], value):
        return None
    described |= {index}
    return _refinable(fields.with_fields(plan, layouts, described), layouts, described)
