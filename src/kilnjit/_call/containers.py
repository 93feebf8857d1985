"""Encodes a Python value for a std::string, a std::vector and their like. kilnjit/detail/bind_std.h has the format."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

from kilnjit import _core
from kilnjit._call import numbers
from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._call.packer import Complete, Packer
from kilnjit._call.refusals import show
from kilnjit._call.results import COUNT_SIZE
from kilnjit._call.signature import Type
from kilnjit.errors import UnfitError

# The first byte says whether the rest is an encoding, or the C++ object itself.
_ENCODED = b"\0"
_THE_OBJECT = b"\1"


class Encoded(bytes):
    kept: list[_core.Step]  # These own the memory that any address among the bytes points to.
    arrays: list[tuple[object, bool]]  # The call core watches these arrays. The flag says that one may be written.


class Encoder:
    """Encodes the arguments of one parameter."""

    def __init__(self, type: Type, complete: Complete) -> None:
        self._type = type
        self._packer = functools.cache(lambda element: Packer(element, complete))

    def encode(self, value: Any) -> bytes:
        if self._is_the_object(value):
            return _THE_OBJECT + bytes(value)
        kept: list[_core.Step] = []
        data = _ENCODED + self._encode(self._type, value, kept)
        if not kept:
            return data
        encoded = Encoded(data)
        encoded.kept = kept
        encoded.arrays = [pair for step in kept for pair in step._arrays()]
        return encoded

    def _is_the_object(self, value: Any) -> bool:
        """Say whether the caller has built the bytes of a class that owns nothing, such as std::optional<int>."""
        if not self._type.size:
            return False
        is_bytes = isinstance(value, bytes) and not _takes_text(self._type)
        is_record = isinstance(value, ctypes.Structure) or getattr(getattr(value, "dtype", None), "names", None)
        return bool(is_bytes or is_record) and memoryview(value).nbytes == self._type.size

    def _encode(self, type: Type, value: Any, kept: list[_core.Step]) -> bytes:
        if type.kind != "encoded":
            return self._packer(type).pack(value, kept)
        if type.dtype == "string":
            text = _text_bytes(value)
            return _count(len(text)) + text
        if type.dtype == "tuple":
            if not isinstance(value, tuple | list) or len(value) != len(type.elements):
                raise UnfitError(f"needs a tuple of {len(type.elements)} items, but got {show(value)}.")
            return self._encode_items(type.elements, value, kept)
        (element,) = type.elements
        if type.dtype == "optional":
            return _count(0) if value is None else _count(1) + self._encode(element, value, kept)
        if not isinstance(value, list | tuple | range):
            return self._encode_array(element, value)
        packed = numbers.try_pack_all(element.dtype, value) if element.kind in numbers.NUMBER_KINDS else None
        if packed is None:
            packed = self._encode_items([element] * len(value), value, kept)
        return _count(len(value)) + packed

    def _encode_items(self, types: Sequence[Type], values: Sequence[Any], kept: list[_core.Step]) -> bytes:
        parts = []
        for index, (type, value) in enumerate(zip(types, values, strict=True)):
            try:
                parts.append(self._encode(type, value, kept))
            except UnfitError as error:
                raise UnfitError(f"at [{index}] {error}") from None
        return b"".join(parts)

    def _encode_array(self, element: Type, value: Any) -> bytes:
        array = _core.describe(value)
        if array is None or element.kind not in (*numbers.NUMBER_KINDS, "record"):
            raise UnfitError(f"needs a list, but got {show(value)}.")
        # The call core checks the array as it would for a pointer to these elements.
        is_typed = element.dtype in DTYPE_SIZES and element.text != "char"
        untyped = "struct" if element.kind == "record" else "byte"
        pointer = element._replace(kind="pointer", dtype=element.dtype if is_typed else untyped, const=True, align=1)
        kept: list[_core.Step] = []
        address = int.from_bytes(self._packer(pointer).pack(value, kept, is_copied=True), "little")
        if len(array["shape"]) != 1 or array["itemsize"] != element.size:
            raise UnfitError(f"needs a list, or an array of {element.text} of rank 1, but got {show(value)}.")
        (length,) = array["shape"]
        return _count(length) + ctypes.string_at(address, length * element.size)


def pack_numbers(element: Type, values: Sequence[Any]) -> bytes:
    """Pack a list of numbers, each of which is checked as an argument is."""
    vector = Type("encoded", "", "vector", 0, 1, elements=(element,))
    return Encoder(vector, lambda plan: plan).encode(values)[len(_ENCODED) + COUNT_SIZE :]


def _takes_text(type: Type) -> bool:
    return type.dtype == "string" or (type.dtype == "optional" and _takes_text(type.elements[0]))


def _count(count: int) -> bytes:
    return count.to_bytes(COUNT_SIZE, "little")


def _text_bytes(value: Any) -> bytes:
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise UnfitError(f"needs a str, bytes or a path, but got {show(value)}.")
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise UnfitError(f"needs text that UTF-8 can encode: {error}.") from None
