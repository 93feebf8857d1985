"""Turns what C++ returns into Python values: handles (wrapped pointers), structs with fields, and containers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from kilnjit._call import handles
from kilnjit._call.plan import Convert, EntryKind
from kilnjit._model import numbers
from kilnjit._model.layout import Layout, Layouts
from kilnjit._model.signature import Type
from kilnjit.errors import Error, UnfitError

Unpack = Callable[[bytes], Any]

COUNT_SIZE = 8  # A string, a vector or an optional starts with a count of this many bytes.


class _UnknownFieldsError(Error, AttributeError):
    """The compiler cannot describe a returned struct."""


class Struct(bytes):
    """A returned struct's bytes, with its fields as attributes. A std::array has one attribute, `elements`."""

    __slots__ = ()
    _type: ClassVar[Type]
    _layout: ClassVar[Callable[[], Layout]]
    _library: ClassVar[object]
    _unpackers: ClassVar[Callable[[], dict[str, Unpack]]]

    # Not __getattr__, because a field such as `count` must take precedence over the method `bytes.count`.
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
    """Rule out names like `_repr_html_`, which tools probe on every object. A field look-up can trigger a compile."""
    return not (name.startswith("_") and name.endswith("_"))


class Unpacker:
    """Makes the functions that turn the bytes of C++ values into Python values."""

    def __init__(self, entry_kind: EntryKind, layouts: Layouts | None = None) -> None:
        """Only `for_result` needs `layouts`. The other methods take their layout as an argument."""
        self._entry_kind = entry_kind
        self._layouts = layouts

    def for_result(self, type: Type) -> Convert | None:
        """Return a function that converts a native call's raw result (an address or bytes) to a Python value."""
        assert self._layouts is not None
        if type.kind == "pointer":
            resolved_pointee = functools.partial(self._layouts.resolved_target, type)
            return handles.handle_class(type, self._entry_kind, resolved_pointee, self._layouts)
        if type.kind == "record":
            return self._struct_class(type, functools.partial(self._layouts.of, type))
        if not type.elements:  # A call replayed from a capture file has no element types for its result.
            return None
        read = self._reader(type, self._layouts)
        return lambda data: read(_Cursor(data))

    def for_field(self, field: Layout) -> Unpack:
        """Return a function that extracts the field's value from the bytes of the whole struct."""
        if field.bit_size:
            return functools.partial(_unpack_bits, field)
        unpack = self._for_layout(field)
        return lambda data: unpack(data[field.offset : field.offset + field.size])

    def for_scalar(self, type: Type, resolved_pointee: Callable[[], str]) -> Unpack:
        """Return a function that decodes a number or a pointer from bytes. Other types stay as bytes."""
        if type.kind in numbers.NUMBER_KINDS:
            return functools.partial(numbers.unpack, type)
        if type.kind not in ("pointer", "stream"):
            return bytes
        wrap: Callable[[int], Any] = int
        if type.dtype == "char" and type.const:
            wrap = _text_at
        elif type.kind == "pointer":
            wrap = handles.handle_class(type, self._entry_kind, resolved_pointee, self._layouts)
        return lambda data: wrap(int.from_bytes(data, "little")) if any(data) else None

    def _for_layout(self, layout: Layout) -> Unpack:
        if layout.shape == "struct":
            return self._struct_class(layout.type, lambda: layout)
        if layout.shape != "array":
            return self.for_scalar(layout.type, lambda: layout.target)
        (element,) = layout.members
        if element.type.text == "char":
            return lambda data: _text(data.partition(b"\0")[0])
        unpack = self._for_layout(element)
        size = element.size
        return lambda data: tuple(unpack(data[index * size : (index + 1) * size]) for index in range(layout.length))

    def _struct_class(self, struct: Type, get_layout: Callable[[], Layout]) -> type[Struct]:
        @functools.cache
        def unpackers() -> dict[str, Unpack]:
            layout = get_layout()
            if layout.problem:
                raise UnfitError(f"{layout.problem}.")
            if layout.shape == "array":
                return {"elements": self.for_field(layout)}
            return {str(field.name): self.for_field(field) for field in layout.members}

        attributes = {
            "__slots__": (),
            "_type": struct,
            "_layout": staticmethod(get_layout),
            "_library": self._layouts.library if self._layouts else None,
            "_unpackers": staticmethod(unpackers),
        }
        return type(struct.text, (Struct,), attributes)

    def _reader(self, type: Type, layouts: Layouts) -> Callable[[_Cursor], Any]:
        """Return the function that reads a container, or one of its elements."""
        if type.kind != "encoded":
            unpack = self.for_scalar(type, functools.partial(layouts.resolved_target, type))
            if type.kind == "record":
                unpack = self._struct_class(type, functools.partial(layouts.of, type))
            return lambda cursor: unpack(cursor.take(type.packed_size))
        if type.dtype == "string":
            return lambda cursor: _text(cursor.take(cursor.count()))
        readers = [self._reader(element, layouts) for element in type.elements]
        if type.dtype == "tuple":
            return lambda cursor: tuple([read(cursor) for read in readers])
        (element,) = type.elements
        (read,) = readers
        if type.dtype == "optional":
            return lambda cursor: read(cursor) if cursor.count() else None
        if element.kind in numbers.NUMBER_KINDS:
            return lambda cursor: numbers.unpack_all(element.dtype, cursor.take(cursor.count() * element.size))
        return lambda cursor: [read(cursor) for _ in range(cursor.count())]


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
        self._position = 1  # Skip the first byte, a flag that matters in arguments but not in results.

    def take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        return self._data[start : self._position]

    def count(self) -> int:
        return int.from_bytes(self.take(COUNT_SIZE), "little")
