"""Adds struct fields to a function's argument-packing Plan, so that a struct can be passed as a dict or a tuple."""

from __future__ import annotations

import bisect
import ctypes
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

from kilnjit._call import arguments, containers
from kilnjit._call.plan import Convert, EntryKind, ParameterPlan, Plan, plan_parameter
from kilnjit._call.refusals import show
from kilnjit._call.results import Unpacker
from kilnjit._call.unions import UnionConverter
from kilnjit._model import numbers
from kilnjit._model.layout import Layout, Layouts
from kilnjit._model.signature import ADDRESS_SIZE, Field, Type
from kilnjit.errors import ArgumentError, UnfitError

MAX_FIELDS = 65536
_MAX_SEPARATE_NUMBERS = 16  # A longer array of numbers is packed as one field, not one field per element.
_KINDS_WITH_STATE = ("pointer", "tensor", "tensor_map", "stream")
_ONE = (1).to_bytes(4, "little")


@dataclasses.dataclass(eq=False)
class _PlannedField:
    label: str
    type: Type
    parameter: ParameterPlan
    members: list[_PlannedField] | None = None
    is_initialized: bool = False  # C++ initialisers determine all the field's bytes, so the caller may omit it.


def is_given_by_fields(type: Type, value: object) -> bool:
    if type.dtype != "struct" or type.kind not in ("record", "pointer"):
        return False
    if isinstance(value, dict | tuple):
        return True
    is_dim3 = type.text in ("dim3", "const dim3&")
    return type.kind == "record" and (isinstance(value, list) or (is_dim3 and hasattr(value, "__index__")))


def with_fields(plan: Plan, layouts: Layouts, indices: Collection[int]) -> Plan:
    """Return the plan, extended with the fields of the struct arguments at `indices`."""
    signature = plan.signature
    roots = {}
    for index in indices:
        try:
            roots[index] = _root(plan, index, layouts)
        except UnfitError as error:
            label = signature.label(index)
            raise ArgumentError(f"{signature}\n  argument {label!r} cannot be given by its fields: {error}") from error
    fields = [field for root in roots.values() for field in _descendants(root)]
    fields.sort(key=lambda field: field.type.kind not in _KINDS_WITH_STATE)
    positions = {field: position for position, field in enumerate(fields, len(plan.parameters))}

    def linked(field: _PlannedField) -> ParameterPlan:
        if field.members is None:
            return field.parameter
        return field.parameter._replace(fields=tuple(positions[member] for member in field.members))

    parameters = [linked(roots[index]) if index in roots else old for index, old in enumerate(plan.parameters)]
    signature = signature._replace(
        fields=tuple(Field(each.label, each.type, each.parameter.owner, each.parameter.offset) for each in fields),
        struct_sizes=tuple((index, root.parameter.element_size) for index, root in roots.items()),
    )
    return plan._replace(signature=signature, parameters=tuple(parameters), fields=tuple(map(linked, fields)))


def _descendants(field: _PlannedField) -> Iterator[_PlannedField]:
    for member in field.members or ():
        yield member
        yield from _descendants(member)


def _root(plan: Plan, index: int, layouts: Layouts) -> _PlannedField:
    type = plan.signature.types[index]
    is_pointer = type.kind == "pointer"
    if is_pointer and plan.entry_kind is EntryKind.KERNEL and not type.const:
        raise UnfitError("what the kernel wrote to it would be lost. Make the pointer const, or pass a device array.")
    layout = layouts.of(type)
    _check_describable(layout)
    if _count(layout) > MAX_FIELDS:
        raise UnfitError(f"it has more than {MAX_FIELDS:,} fields.")
    label = plan.signature.label(index)
    members = _Planner(layout, index, plan.entry_kind, layouts).members(layout, label, 0, takes_initial=True)
    parameter = plan.parameters[index]._replace(element_size=layout.size, convert=_struct_converter(layout))
    if is_pointer:
        convert = _pointer_converter(type, _struct_converter(layout), plan.parameters[index].convert)
        write_back = None if type.const else functools.partial(_write_back, layout, Unpacker(plan.entry_kind))
        parameter = parameter._replace(convert=convert, write_back=write_back)
    return _PlannedField(label, type, parameter, members)


def _check_describable(layout: Layout) -> None:
    if layout.shape not in ("struct", "array"):
        raise UnfitError(f"{layout.problem or 'it is not a struct whose definition is in the source'}.")
    for member in layout.members:
        if member.type.kind == "unsupported":
            raise UnfitError(f"Python cannot pass its field {member.name or 'element'}, which is {member.type.text}.")
        if member.shape in ("struct", "array"):
            _check_describable(member)


def _is_packed_whole(layout: Layout) -> bool:
    if layout.shape != "array":
        return False
    return layout.members[0].type.kind in numbers.NUMBER_KINDS and layout.length > _MAX_SEPARATE_NUMBERS


def _count(layout: Layout) -> int:
    if layout.shape not in ("struct", "array") or _is_packed_whole(layout):
        return 1
    return 1 + max(layout.length, 1) * sum(map(_count, layout.members))


class _Planner:
    """Plans the fields of one argument."""

    def __init__(self, outermost: Layout, owner: int, entry_kind: EntryKind, layouts: Layouts) -> None:
        self._layouts = layouts
        self._initial = bytes.fromhex(outermost.initial)
        self._addresses = sorted(outermost.addresses)
        self._owner = owner
        self._entry_kind = entry_kind

    def members(self, layout: Layout, label: str, start: int, takes_initial: bool) -> list[_PlannedField]:
        """Plan the members of a struct or array that begins at byte `start` of the argument.

        `takes_initial` says if members' own initialisers apply. They do not if an enclosing field has an initialiser.
        """
        planned = []
        shared = layout.union_members()
        for position, member in enumerate(layout.elements()):
            own_label = f"{label}.{member.name}" if member.name else f"{label}[{position}]"
            field = self._field(member, own_label, start + member.offset, takes_initial)
            if member.name in shared:  # The struct's converter checks that one member of each union is given.
                field.parameter = field.parameter._replace(may_be_left_out=True, default_bytes=b"")
                field.is_initialized = False
            elif layout.type.text == "dim3":
                field.parameter = field.parameter._replace(may_be_left_out=member.name != "x", default_bytes=_ONE)
                field.is_initialized = member.name != "x"
            planned.append(field)
        return planned

    def _field(self, layout: Layout, label: str, offset: int, takes_initial: bool) -> _PlannedField:
        type = layout.type
        members = None
        if layout.shape in ("struct", "array") and not _is_packed_whole(layout):
            members = self.members(layout, label, offset, takes_initial and layout.initializer in ("none", "empty"))
        is_initialized = layout.initializer in ("empty", "value")
        if layout.initializer == "none" and members is not None:
            is_initialized = all(member.is_initialized for member in members)
        initial = self._initial_bytes(layout, offset) if takes_initial and is_initialized else None
        if layout.shape == "struct" and not layout.bits:  # An empty struct may always be left out.
            initial = b""
        parameter = plan_parameter(layout.name, type, type, self._entry_kind)._replace(
            may_be_left_out=initial is not None,
            default_bytes=initial,
            convert=self._converter(layout),
            owner=self._owner,
            offset=offset,
            bit_offset=layout.bit_offset,
            bit_size=layout.bit_size,
        )
        if type.kind == "record":
            parameter = parameter._replace(accepted_dtypes=_dtypes_as_a_whole(layout))
        return _PlannedField(label, type, parameter, members, is_initialized=initial is not None)

    def _initial_bytes(self, layout: Layout, offset: int) -> bytes | None:
        """Return the field's default bytes, as in `T{}`, or None if unknown. A bit-field is widened to 8 bytes."""
        end = offset + (math.ceil((layout.bit_offset + layout.bit_size) / 8) or layout.size)
        has_address = bisect.bisect_left(self._addresses, offset) < bisect.bisect_left(self._addresses, end)
        if not self._initial or has_address:
            return None
        data = self._initial[offset:end]
        if not layout.bit_size:
            return data
        value = (int.from_bytes(data, "little") >> layout.bit_offset) % (1 << layout.bit_size)
        return value.to_bytes(ADDRESS_SIZE, "little")

    def _converter(self, layout: Layout) -> Convert | None:
        if layout.shape == "enum":
            return arguments.enum_converter(lambda: layout)
        if layout.type.kind == "pointer":
            return arguments.pointer_converter(
                layout.type, self._entry_kind, lambda: layout, lambda: layout.target, self._layouts
            )
        if layout.shape == "array":
            needs_converter = _is_packed_whole(layout) or layout.members[0].type.text == "char"
            return functools.partial(_convert_array, layout) if needs_converter else None
        return _struct_converter(layout)


def _dtypes_as_a_whole(layout: Layout) -> tuple[str, ...]:
    """Return the accepted dtypes when a single array is passed as the value of a struct field or an array field."""
    dtype = layout.type.dtype
    if dtype == "library_class":
        return ("record",)
    if dtype == "struct":
        return ("record", "uint8")
    if dtype == "char" or layout.shape != "array":
        return (dtype, "uint8", "int8", "record")
    return (dtype, "record")


def _convert_array(layout: Layout, value: Any) -> Any:
    (element,) = layout.members
    if element.type.text == "char" and isinstance(value, str | bytes):
        text = value.encode(errors="surrogateescape") + b"\0" if isinstance(value, str) else value
        if len(text) > layout.length:
            raise UnfitError(f"has room for {layout.length} bytes, but got {len(text)}, counting a str's final NUL.")
        return text.ljust(layout.length, b"\0")
    if not isinstance(value, tuple | list) or not _is_packed_whole(layout):
        return value
    if len(value) != layout.length:
        raise UnfitError(f"needs {layout.length} items, but got {len(value)}.")
    packed = containers.pack_numbers(element.type, value)
    return _packed_class(layout.size).from_buffer_copy(packed)


@functools.cache
def _packed_class(size: int) -> type[ctypes.Structure]:
    """Return a ctypes structure that wraps already checked bytes, so that the C++ packer accepts them as a struct."""
    return type("Packed", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_char * size)]})


def _struct_converter(layout: Layout) -> Convert | None:
    if layout.type.text == "dim3":
        return lambda value: (value,) if hasattr(value, "__index__") and not hasattr(value, "__len__") else value
    if shared := layout.union_members():
        return UnionConverter(layout, shared)
    if layout.shape == "struct" and not layout.bits:  # Pack no bytes for an empty struct: it may overlap a field.
        return lambda value: () if isinstance(value, bytes) and len(value) == layout.size else value
    return None


def _pointer_converter(pointer: Type, convert_struct: Convert | None, convert_other: Convert | None) -> Convert:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            raise UnfitError(f"needs an array, or one struct as a dict, but got {show(value)}.")
        if not isinstance(value, dict | tuple):
            return convert_other(value) if convert_other else value
        if isinstance(value, tuple) and not pointer.const:
            raise UnfitError("may be written to, but got a tuple. Pass a dict, which then receives the changes.")
        return convert_struct(value) if convert_struct else value

    return convert


def _write_back(layout: Layout, unpacker: Unpacker, given: dict[str, Any], before: bytes, after: bytes) -> None:
    """Copy each field that the C++ function changed back into the caller's dict, `given`."""
    if before == after:
        return
    shared = layout.union_members()
    for field in layout.members:
        has_changed = field.value_in(before) != field.value_in(after)
        if not has_changed or (field.name in shared and field.name not in given):
            continue
        name = str(field.name)
        if isinstance(given.get(name), dict):
            own_bytes = slice(field.offset, field.offset + field.size)
            _write_back(field, unpacker, given[name], before[own_bytes], after[own_bytes])
        else:
            given[name] = unpacker.for_field(field)(after)
