"""Turns what C++ returns into Python values: handles, structs with fields, and containers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from kilnjit._call import handles
from kilnjit._call.plan import EntryKind
from kilnjit._model import numbers
from kilnjit._model.layout import Layout, Layouts
from kilnjit._model.signature import Type
from kilnjit.errors import Error, UnfitError

Unpack = Callable[[bytes], Any]

COUNT_SIZE = 8  # A string, a vector or an optional starts with a count of this many bytes.


class _UnknownFieldsError(Error, AttributeError):
    """The compiler cannot describe a returned struct."""


class Struct(bytes):
    """A struct's bytes, with its fields as attributes. A std::array has its items as `elements`."""

    __slots__ = ()
    _type: ClassVar[Type]
    _layout: ClassVar[Callable[[], Layout]]
    _library: ClassVar[object]
    _unpackers: ClassVar[Callable[[], dict[str, Unpack]]]

    # A field such as `count` must win over the method of that name, so __getattr__ would not do.
    def __getattribute__(self, name: str) -> Any:
        if _may_be_a_field(name):
            try:
                unpack = type(self)._unpackers().get(name)
            except Error as error:
                if not hasattr(bytes, name):
                    raise _UnknownFieldsError(f"the fields of {type(self).__name__} are not known: {error}") from error
            else:
                if unpack:
                    return unpack(self)
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        with contextlib.suppress(Error):
            return list(type(self)._unpackers())
        return []

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)

    def __deepcopy__(self, memo: object) -> Struct:
        return self


def _may_be_a_field(name: str) -> bool:
    """Rule out the names that Python and notebooks ask every object for, since an answer may take a compile."""
    return not (name.startswith("_") and name.endswith("_"))


def wrapper(type: Type, entry_kind: EntryKind, layouts: Layouts) -> Callable[[Any], Any] | None:
    """Return the function that takes the core's result, which is an address or bytes."""
    if type.kind == "pointer":
        return handles.handle_class(type, entry_kind, functools.partial(layouts.resolved_target, type), layouts)
    if type.kind == "record":
        return _struct_class(type, entry_kind, functools.partial(layouts.of, type), layouts)
    if not type.elements:  # A capture does not store the element types of its result.
        return None
    read = _reader(type, entry_kind, layouts)
    return lambda data: read(_Cursor(data))


def _struct_class(
    struct: Type, entry_kind: EntryKind, get_layout: Callable[[], Layout], layouts: Layouts | None
) -> type[Struct]:
    @functools.cache
    def unpackers() -> dict[str, Unpack]:
        layout = get_layout()
        if layout.problem:
            raise UnfitError(f"{layout.problem}.")
        if layout.shape == "array":
            return {"elements": field_unpacker(layout, entry_kind, layouts)}
        return {str(field.name): field_unpacker(field, entry_kind, layouts) for field in layout.members}

    attributes = {
        "__slots__": (),
        "_type": struct,
        "_layout": staticmethod(get_layout),
        "_library": layouts.library if layouts else None,
        "_unpackers": staticmethod(unpackers),
    }
    return type(struct.text, (Struct,), attributes)


def field_unpacker(field: Layout, entry_kind: EntryKind, layouts: Layouts | None = None) -> Unpack:
    """Return the function that takes a struct's bytes and gives this field's value."""
    if field.bit_size:
        return functools.partial(_unpack_bits, field)
    unpack = _unpacker(field, entry_kind, layouts)
    return lambda data: unpack(data[field.offset : field.offset + field.size])


def _unpacker(layout: Layout, entry_kind: EntryKind, layouts: Layouts | None) -> Unpack:
    if layout.shape == "struct":
        return _struct_class(layout.type, entry_kind, lambda: layout, layouts)
    if layout.shape != "array":
        return value_unpacker(layout.type, entry_kind, lambda: layout.target, layouts)
    (element,) = layout.members
    if element.type.text == "char":
        return lambda data: _text(data.partition(b"\0")[0])
    unpack = _unpacker(element, entry_kind, layouts)
    size = element.size
    return lambda data: tuple(unpack(data[index * size : (index + 1) * size]) for index in range(layout.length))


def value_unpacker(
    type: Type, entry_kind: EntryKind, resolved_target: Callable[[], str], layouts: Layouts | None = None
) -> Unpack:
    """Return the function that gives a number or a pointer from its bytes. It leaves anything else as bytes."""
    if type.kind in numbers.NUMBER_KINDS:
        return functools.partial(numbers.unpack, type)
    if type.kind not in ("pointer", "stream"):
        return bytes
    wrap: Callable[[int], Any] = int
    if type.dtype == "char" and type.const:
        wrap = _text_at
    elif type.kind == "pointer":
        wrap = handles.handle_class(type, entry_kind, resolved_target, layouts)
    return lambda data: wrap(int.from_bytes(data, "little")) if any(data) else None


def _unpack_bits(field: Layout, data: bytes) -> int:
    value = field.value_in(data)
    if field.type.dtype == "bool":
        return bool(value)
    is_negative = field.type.dtype.startswith("int") and value >> (field.bit_size - 1)
    return value - (1 << field.bit_size) if is_negative else value


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _text_at(address: int) -> str:
    return _text(ctypes.string_at(address))


class _Cursor:
    """Reads through a container's bytes, whose format kilnjit/detail/bind_std.h describes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 1  # The first byte is a flag that only arguments use.

    def take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        return self._data[start : self._position]

    def count(self) -> int:
        return int.from_bytes(self.take(COUNT_SIZE), "little")


def _reader(type: Type, entry_kind: EntryKind, layouts: Layouts) -> Callable[[_Cursor], Any]:
    if type.kind != "encoded":
        unpack = value_unpacker(type, entry_kind, functools.partial(layouts.resolved_target, type), layouts)
        if type.kind == "record":
            unpack = _struct_class(type, entry_kind, functools.partial(layouts.of, type), layouts)
        return lambda cursor: unpack(cursor.take(type.packed_size))
    if type.dtype == "string":
        return lambda cursor: _text(cursor.take(cursor.count()))
    readers = [_reader(element, entry_kind, layouts) for element in type.elements]
    if type.dtype == "tuple":
        return lambda cursor: tuple([read(cursor) for read in readers])
    (element,) = type.elements
    (read,) = readers
    if type.dtype == "optional":
        return lambda cursor: read(cursor) if cursor.count() else None
    if element.kind in numbers.NUMBER_KINDS:
        return lambda cursor: numbers.unpack_all(element.dtype, cursor.take(cursor.count() * element.size))
    return lambda cursor: [read(cursor) for _ in range(cursor.count())]
