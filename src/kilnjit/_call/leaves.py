"""Flattens a C++ struct, a NumPy dtype or a ctypes type into leaf fields, so that their layouts can be compared."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._model.dtypes import dtype_name
from kilnjit._model.layout import Layout
from kilnjit._model.numbers import NUMBER_KINDS

BYTES = "bytes"  # Characters, or untyped bytes.
OPAQUE = "opaque"  # A member of a union, or a type whose fields are not known.

_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_NUMPY_KINDS = {"S": BYTES, "V": BYTES, "m": "int64", "M": "int64"}


class Leaf(NamedTuple):
    """One number, or an array of numbers."""

    path: str  # Such as "corners[1].x".
    offset: int
    itemsize: int
    length: int
    # A dtype name, BYTES, OPAQUE or "address". A leaf of a C++ struct may also be "enum" or "bits" (a bit-field).
    dtype: str
    text: str = ""  # The type as C++ spells it.
    pointee: str = ""  # The dtype that an "address" points to, if known.
    bits: range = range(0)  # For a bit-field: its bit positions, counted from the start of the outermost struct.

    @property
    def description(self) -> str:
        return f"a pointer to {self.pointee}" if self.pointee else self.dtype

    @property
    def end(self) -> int:
        return self.offset + self.itemsize * self.length


def of_struct(layout: Layout, path: str = "", offset: int = 0) -> Iterator[Leaf]:
    if layout.bit_size:
        size = math.ceil((layout.bit_offset + layout.bit_size) / 8)
        first = 8 * offset + layout.bit_offset
        yield Leaf(path, offset, size, 1, "bits", layout.type.text, bits=range(first, first + layout.bit_size))
    elif layout.shape == "struct":
        shared = layout.union_members()
        for field in layout.members:
            own_path, own_offset = _joined(path, field.name), offset + field.offset
            if field.name in shared:
                yield Leaf(own_path, own_offset, field.size, 1, OPAQUE, field.type.text)
            else:
                yield from of_struct(field, own_path, own_offset)
    elif layout.shape == "array":
        element, length = innermost(layout)
        if element.shape != "struct":
            yield _leaf(path, offset, element.size, length, dtype_of(element), layout.type.text, _pointee(element))
            return
        for index in range(length):
            yield from of_struct(element, f"{path}[{index}]", offset + index * element.size)
    else:
        yield _leaf(path, offset, layout.size, 1, dtype_of(layout), layout.type.text, _pointee(layout))


def _pointee(layout: Layout) -> str:
    return layout.type.dtype if layout.type.kind == "pointer" else ""


def innermost(layout: Layout) -> tuple[Layout, int]:
    """Return the element type and element count of an array of any rank. For a non-array, return (layout, 1)."""
    length = 1
    while layout.shape == "array":
        length *= layout.length
        (layout,) = layout.members
    return layout, length


def dtype_of(layout: Layout) -> str:
    """Return the `dtype` of a Leaf for a type that is neither a struct nor an array."""
    type = layout.type
    if layout.shape == "enum":
        return "enum"
    if type.kind in ("pointer", "stream"):
        return "address"
    if type.text in ("char", "std::byte"):
        return BYTES
    return type.dtype if type.kind in NUMBER_KINDS or type.dtype.startswith("float8") else OPAQUE


def of_numpy(dtype: Any, path: str = "", offset: int = 0) -> Iterator[Leaf]:
    element, length = dtype.base, math.prod(dtype.shape)
    if element.names is None:
        name = dtype_name(element) or _NUMPY_KINDS.get(element.kind) or str(element)
        yield _leaf(path, offset, element.itemsize, length, name)
        return
    for index in range(length):
        start = offset + index * element.itemsize
        for name in element.names:
            field, field_offset = element.fields[name][:2]
            yield from of_numpy(field, _joined(f"{path}[{index}]" if dtype.shape else path, name), start + field_offset)


def of_ctypes(type: Any, path: str = "", offset: int = 0) -> Iterator[Leaf]:
    element, length = ctypes_element(type)
    size = ctypes.sizeof(element)
    if not issubclass(element, ctypes.Structure):
        yield _leaf(path, offset, size, length, _ctypes_dtype(element), pointee=ctypes_pointee(element))
        return
    fields = [field for base in reversed(element.__mro__) for field in vars(base).get("_fields_", ())]
    for index in range(length):
        start = offset + index * size
        for name, field_type, *bits in fields:
            own_path = _joined(path if element is type else f"{path}[{index}]", name)
            own_offset = start + getattr(element, name).offset
            if bits:
                first = 8 * own_offset + _ctypes_bit_offset(getattr(element, name))
                own_bits = range(first, first + bits[0])
                yield Leaf(own_path, own_offset, ctypes.sizeof(field_type), 1, OPAQUE, bits=own_bits)
            else:
                yield from of_ctypes(field_type, own_path, own_offset)


def ctypes_element(type: Any) -> tuple[Any, int]:
    """Return the element type and element count of a ctypes array of any rank."""
    length = 1
    while issubclass(type, ctypes.Array):
        length *= type._length_
        type = type._type_
    return type, length


def ctypes_pointee(type: Any) -> str:
    """Return the dtype of the numbers that a ctypes pointer points to. Return "" for any other type."""
    pointee = getattr(type, "_type_", None) if issubclass(type, ctypes._Pointer) else None
    if pointee is None:
        return ""
    element, _ = ctypes_element(pointee)
    return _ctypes_dtype(element) if issubclass(element, ctypes._SimpleCData) else ""


def _ctypes_bit_offset(field: Any) -> int:
    # Before Python 3.14, ctypes stores a bit-field's offset in the low 16 bits of `size`.
    return int(field.bit_offset if hasattr(field, "bit_offset") else field.size & 0xFFFF)


def _ctypes_dtype(type: Any) -> str:
    if issubclass(type, ctypes.Union):
        return OPAQUE
    if issubclass(type, ctypes._Pointer) or hasattr(type, "_restype_"):  # Function pointers have `_restype_`.
        return "address"
    if issubclass(type, ctypes.c_char):
        return BYTES
    if issubclass(type, ctypes.c_wchar):
        return "int32"
    view = memoryview(type.from_buffer(bytearray(ctypes.sizeof(type))))
    return _core.dtype_of_format(view.format, view.itemsize)


def _leaf(path: str, offset: int, itemsize: int, length: int, dtype: str, text: str = "", pointee: str = "") -> Leaf:
    if dtype in _COMPLEX_PARTS:
        return Leaf(path, offset, itemsize // 2, 2 * length, _COMPLEX_PARTS[dtype], text)
    if dtype == BYTES or (dtype == "uint8" and length != 1):
        return Leaf(path, offset, 1, itemsize * length, BYTES, text)
    return Leaf(path, offset, itemsize, length, dtype, text, pointee)


def _joined(path: str, name: str | None) -> str:
    return f"{path}.{name}" if path else str(name)
