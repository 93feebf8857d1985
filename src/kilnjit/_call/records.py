"""Checks that an array's elements match the C++ element type, when that type is a struct or a pointer.

kilnjit's C++ extension runs the check once per parameter and dtype, and caches the result.
"""

from __future__ import annotations

import bisect
import collections
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilnjit._call import definitions, handles, leaves, results
from kilnjit._call.leaves import BYTES, OPAQUE, Leaf
from kilnjit._model import vectors
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.layout import Layout
from kilnjit._model.signature import Type
from kilnjit.errors import UnfitError

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool")
# Maps a C++ field's dtype to the dtypes that it accepts. The two item sizes must also be equal.
_FITTING = {
    "enum": _INTEGERS,
    "address": ("address", "int64", "uint64"),
    "bool": ("bool", "int8", "uint8"),
    BYTES: ("bool", "int8", "uint8"),
}
_MAX_SHOWN_LENGTH = 200
_AS_BYTES = "To pass the bytes as they are, view them as uint8."


class _Elements(NamedTuple):
    """The element type of the array that the caller passed."""

    text: str
    dtype: str
    itemsize: int
    fields: Sequence[Leaf] | None = None  # Known only for the records of NumPy and ctypes.


class Checker:
    def __init__(self, type: Type, get_layout: Callable[[], Layout], library: object) -> None:
        self._type = type
        self._library = library
        self._layout = functools.cache(functools.partial(_known_layout, get_layout, type.size))

    def check(self, value: Any, dtype: str, itemsize: int, row_size: int) -> bool:
        """Raise UnfitError unless an array's elements match the C++ type. Return True if all arrays of this dtype do.

        `row_size` is the number of bytes along the last axis, or 0 if the array has fewer than two axes.
        """
        if self._type.kind == "pointer" and self._type.dtype == "address":
            _check_pointers(self._type, value)
            return False
        if isinstance(value, bytes):
            if isinstance(value, results.Struct) and not self._is_own_struct(value.__class__):
                _check_returned(self._type, self._layout, value.__class__)
            return False
        given = _elements(value, dtype, itemsize)
        if given.fields is not None and all(leaf.dtype == BYTES and not leaf.path for leaf in given.fields):
            return True
        layout = self._layout()
        if layout is None or (given.fields is None and dtype in ("record", "other")):
            _check_size(self._type, layout.size if layout else self._type.size, given)
            return True
        if given.fields is None:
            return _check_numbers(self._type, layout, given, row_size)
        _check_records(self._type, layout, given, given.fields)
        return True

    def _is_own_struct(self, given: type[results.Struct]) -> bool:
        """Say whether `given` is the wanted struct type, from this same library. If so, no layouts need comparing."""
        return given._library is self._library and handles.pointee_of(given._type) == handles.pointee_of(self._type)


def _check_returned(type: Type, get_layout: Callable[[], Layout | None], given: type[results.Struct]) -> None:
    """Raise UnfitError unless `given`, a struct that C++ returned earlier, has the same fields as the wanted struct."""
    layout = get_layout()
    theirs = layout and _known_layout(given._layout, 0)
    if not (layout and theirs) or all(leaf.dtype in (BYTES, "uint8") for leaf in leaves.of_struct(layout)):
        return
    layout, theirs = leaves.innermost(layout)[0], leaves.innermost(theirs)[0]
    inherited = theirs.members[: len(layout.members)]
    if type.kind == "pointer" and inherited and all(field.is_inherited for field in inherited):
        theirs = theirs._replace(members=inherited)  # A struct has the same address as its first base class.
    if difference := definitions.difference(layout, theirs):
        raise UnfitError(
            f"is a {type.text}, but got a {given.__name__}. {difference} To pass its bytes as they are, use bytes(x)."
        )


def _check_pointers(type: Type, value: Any) -> None:
    """Raise UnfitError if a T** parameter is passed ctypes pointers to a numeric type different from T."""
    element, _ = leaves.ctypes_element(getattr(value, "_obj", value).__class__)
    if isinstance(value, ctypes._Pointer):
        element = value._type_
    wanted, given = vectors.pointee_dtype(type), leaves.ctypes_pointee(element)
    if not _pointees_fit(wanted, given):
        raise UnfitError(
            f"is a {type.text}, but got pointers to {given}. To pass them as they are, use kilnjit.pointer(x)."
        )


def _known_layout(get_layout: Callable[[], Layout], size: int) -> Layout | None:
    """Return the layout, or None if the struct is incomplete or private, or reading it needs a forbidden compile."""
    try:
        layout = get_layout()
    except definitions.UNKNOWN:
        return None
    type = layout.type
    if size and type.kind == "pointer" and type.dtype in DTYPE_SIZES:  # A C typedef of a vector of numbers.
        element = Layout(type._replace(kind="real", text=type.dtype))
        return Layout(type._replace(kind="record", size=size), "array", (element,), size // type.size)
    return layout if layout.shape in ("struct", "array") else None


def _elements(value: Any, dtype: str, itemsize: int) -> _Elements:
    if dtype != "record":
        return _Elements(f"{dtype} elements", dtype, itemsize)
    if isinstance(value, memoryview):
        value = value.obj
    if hasattr(getattr(value, "dtype", None), "fields"):
        text = f"records of dtype {str(value.dtype)[:_MAX_SHOWN_LENGTH]}"
        return _Elements(text, dtype, itemsize, list(leaves.of_numpy(value.dtype)))
    value = getattr(value, "_obj", value)  # Unwrap ctypes.byref.
    element = value._type_ if isinstance(value, ctypes._Pointer) else value.__class__
    element, _ = leaves.ctypes_element(element)
    if not issubclass(element, ctypes.Structure):
        return _Elements("records", dtype, itemsize)
    return _Elements(f"the ctypes structure {element.__name__}", dtype, itemsize, list(leaves.of_ctypes(element)))


def _check_size(type: Type, size: int, given: _Elements) -> None:
    """Compare only the sizes. This is the fallback when the fields of either type are unknown."""
    is_array = type.text.endswith("]")
    must_be_equal = given.dtype == "record" and not is_array
    if size and (size != given.itemsize if must_be_equal else size % max(given.itemsize, 1)):
        raise _refusal(type, given, f"It has {size} bytes, and those have {given.itemsize}.")


def _check_numbers(type: Type, layout: Layout, given: _Elements, row_size: int) -> bool:
    wanted = list(leaves.of_struct(layout))
    is_bytes = given.dtype == "int8" or all(leaf.dtype in (BYTES, "uint8") for leaf in wanted)
    if is_bytes:
        return True
    if other := _field_of_another_type(layout, given):
        raise _refusal(type, given, f"It holds {other.type.text}.")
    has_padding = sum(leaf.end - leaf.offset for leaf in wanted) < layout.size
    if has_padding and row_size % layout.size and layout.size % row_size:
        raise _refusal(type, given, f"With its padding it has {layout.size} bytes, but a row has {row_size}.")
    return not has_padding


def _field_of_another_type(layout: Layout, given: _Elements) -> Layout | None:
    """Return a field whose dtype does not match the array's, or None. A union matches if any one member does."""
    layout, _ = leaves.innermost(layout)
    if layout.shape != "struct":
        dtype = leaves.dtype_of(layout)
        if dtype == OPAQUE or given.dtype in vectors.with_stand_ins(dtype):
            return None
        is_part = dtype.startswith("complex") and dtype in vectors.with_stand_ins(given.dtype)
        return None if is_part or (layout.size == given.itemsize and _fits(dtype, given.dtype)) else layout
    verdicts = [(field, _field_of_another_type(field, given)) for field in layout.members]
    shared = layout.union_members()
    fitting = [field for field, other in verdicts if other is None and field.name in shared]
    return next((other for field, other in verdicts if other and not any(map(field.overlaps, fitting))), None)


def _check_records(type: Type, layout: Layout, given: _Elements, fields: Sequence[Leaf]) -> None:
    while layout.shape == "array" and layout.members[0].size >= given.itemsize:
        (layout,) = layout.members  # Each record is one element of a C array.
    wanted = list(leaves.of_struct(layout))
    has_flexible_array = bool(wanted) and wanted[-1].length == 0
    if given.itemsize != layout.size and not (has_flexible_array and given.itemsize > layout.size):
        advice = " NumPy pads a dtype as C++ does only with align=True." if given.itemsize < layout.size else ""
        raise _refusal(type, given, f"It has {layout.size} bytes, and those have {given.itemsize}.{advice}")
    fields = sorted((leaf for leaf in fields if leaf.end > leaf.offset), key=lambda leaf: (leaf.offset, leaf.end))
    problem = _moved_field(wanted, fields) or _moved_bits(wanted, fields)
    problem = problem or next(filter(None, (_mismatch(leaf, fields) for leaf in wanted)), "")
    if problem:
        raise _refusal(type, given, problem)


def _moved_field(wanted: Sequence[Leaf], given: Sequence[Leaf]) -> str:
    """Describe a field that is in both structs by name, but at different offsets. Return "" if there is none."""
    spellings: list[Callable[[str], str]] = [str, lambda path: path.rpartition(".")[2]]
    for spell in spellings:
        offsets = _unique_offsets(given, spell)
        for name, offset in _unique_offsets(wanted, spell).items():
            if offsets.get(name, offset) != offset:
                return f"Its field {name!r} is at byte {offset}, and theirs is at byte {offsets[name]}."
    return ""


def _moved_bits(wanted: Sequence[Leaf], given: Sequence[Leaf]) -> str:
    """Describe a bit-field that is in both structs by name, but at different bits. Return "" if there is none."""
    theirs = {leaf.path: leaf.bits for leaf in given if leaf.bits}
    for leaf in wanted:
        other = theirs.get(leaf.path)
        if leaf.bits and other and other != leaf.bits:
            return (
                f"Its field {leaf.path!r} has bits {leaf.bits[0]} to {leaf.bits[-1]}, "
                f"and theirs has bits {other[0]} to {other[-1]}."
            )
    return ""


def _unique_offsets(fields: Sequence[Leaf], spell: Callable[[str], str]) -> dict[str, int]:
    named = [(spell(leaf.path), leaf.offset) for leaf in fields if leaf.dtype not in ("bits", OPAQUE)]
    counts = collections.Counter(name for name, _ in named)
    return {name: offset for name, offset in named if counts[name] == 1}


def _mismatch(wanted: Leaf, given: Sequence[Leaf]) -> str:
    """Describe how `wanted` differs from the fields at the same bytes, or return "". `given` is sorted by offset."""
    position = wanted.offset
    while position < wanted.end and wanted.dtype != OPAQUE:
        index = bisect.bisect_right(given, position, key=lambda leaf: leaf.offset)
        found = given[index - 1] if index and position < given[index - 1].end else None
        if found is None and wanted.dtype == BYTES:  # Explicit C++ padding, like `char pad[4]`, may match a gap.
            position = given[index].offset if index < len(given) else wanted.end
        elif found and _is_compatible(wanted, found):
            position = found.end
        else:
            theirs = f"{found.description} in {found.path!r} at byte {found.offset}" if found else "padding there"
            return f"It has {wanted.text} in {wanted.path!r} at byte {wanted.offset}, and they have {theirs}."
    return ""


def _is_compatible(wanted: Leaf, given: Leaf) -> bool:
    if given.dtype in (BYTES, OPAQUE):
        return True
    if wanted.dtype == "bits":
        return given.dtype in _INTEGERS
    is_aligned = wanted.itemsize == given.itemsize and (given.offset - wanted.offset) % wanted.itemsize == 0
    return is_aligned and _fits(wanted.dtype, given.dtype) and _pointees_fit(wanted.pointee, given.pointee)


def _pointees_fit(wanted: str, given: str) -> bool:
    """Say whether two pointee dtypes are compatible. An unknown or one-byte dtype is compatible with everything."""
    if DTYPE_SIZES.get(wanted, 1) == 1 or DTYPE_SIZES.get(given, 1) == 1:
        return True
    return _fits(wanted, given) or wanted in vectors.with_stand_ins(given)


def _fits(wanted: str, given: str) -> bool:
    return given in _FITTING.get(wanted, vectors.with_stand_ins(wanted))


def _refusal(type: Type, given: _Elements, problem: str) -> UnfitError:
    advice = _AS_BYTES
    if given.dtype != "record" and type.kind != "record":
        advice = f"If this is intended, view them as uint8, or name {given.dtype!r} in dtypes=."
    return UnfitError(f"is a {type.text}, but got {given.text}. {problem} {advice}")
