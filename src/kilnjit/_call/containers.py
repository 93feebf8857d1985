"""Encodes Python values for std::string, std::vector and similar parameters. See kilnjit/detail/bind_std.h."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

from kilnjit import _core
from kilnjit._call.packer import Complete, Packer
from kilnjit._call.refusals import show
from kilnjit._call.results import COUNT_SIZE
from kilnjit._model import numbers
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import Type
from kilnjit.errors import UnfitError

# The first byte says whether the remaining bytes are an encoding, or the raw bytes of the C++ object.
_ENCODED = b"\0"
_THE_OBJECT = b"\1"


class Encoded(bytes):
    """An encoded argument that points into the caller's arrays, or contains copies of their elements."""

    kept: list[_core.Step]  # Objects that keep the pointed-to memory alive.
    arrays: list[tuple[object, bool]]  # (array, whether C++ may write to it) for each array that is pointed to.
    copies: list[tuple[object, int, int]]  # (array, offset, size). A call made by `bind` recopies these on each run.


class _Draft:
    def __init__(self) -> None:
        self.data = bytearray(_ENCODED)
        self.kept: list[_core.Step] = []
        self.copies: list[tuple[object, int, int]] = []

    def finish(self) -> bytes:
        if not self.kept and not self.copies:
            return bytes(self.data)
        encoded = Encoded(self.data)
        encoded.kept = self.kept
        encoded.arrays = [pair for step in self.kept for pair in step._arrays()]
        encoded.copies = self.copies
        return encoded


class Encoder:
    def __init__(self, type: Type, complete: Complete) -> None:
        self._type = type
        self._packer = functools.cache(lambda element: Packer(element, complete))

    def encode(self, value: Any) -> bytes:
        if self._is_the_object(value):
            return _THE_OBJECT + bytes(value)
        draft = _Draft()
        self._encode(self._type, value, draft)
        return draft.finish()

    def _is_the_object(self, value: Any) -> bool:
        """Say whether the value is the raw bytes of a class that owns no memory, such as std::optional<int>."""
        if not self._type.size:
            return False
        is_bytes = isinstance(value, bytes) and not _takes_text(self._type)
        is_record = isinstance(value, ctypes.Structure) or getattr(getattr(value, "dtype", None), "names", None)
        return bool(is_bytes or is_record) and memoryview(value).nbytes == self._type.size

    def _encode(self, type: Type, value: Any, draft: _Draft) -> None:
        if type.kind != "encoded":
            self._encode_plain(type, value, draft)
        elif type.dtype == "string":
            text = _text_bytes(value)
            draft.data += _count(len(text))
            draft.data += text
        elif type.dtype == "tuple":
            if not isinstance(value, tuple | list) or len(value) != len(type.elements):
                raise UnfitError(f"needs a tuple of {len(type.elements)} items, but got {show(value)}.")
            self._encode_items(type.elements, value, draft)
        elif type.dtype == "optional":
            draft.data += _count(value is not None)
            if value is not None:
                self._encode(type.elements[0], value, draft)
        elif isinstance(value, list | tuple | range):
            self._encode_list(type.elements[0], value, draft)
        else:
            self._encode_array(type.elements[0], value, draft)

    def _encode_plain(self, type: Type, value: Any, draft: _Draft) -> None:
        start = len(draft.data)
        draft.data += self._packer(type).pack(value, draft.kept)
        if type.kind == "record":
            draft.copies += [(array, start + offset, size) for array, offset, size in draft.kept[-1]._copies()]

    def _encode_list(self, element: Type, values: Sequence[Any], draft: _Draft) -> None:
        draft.data += _count(len(values))
        packed = numbers.try_pack_all(element.dtype, values) if element.kind in numbers.NUMBER_KINDS else None
        if packed is None:
            self._encode_items([element] * len(values), values, draft)
        else:
            draft.data += packed

    def _encode_items(self, types: Sequence[Type], values: Sequence[Any], draft: _Draft) -> None:
        for index, (type, value) in enumerate(zip(types, values, strict=True)):
            try:
                self._encode(type, value, draft)
            except UnfitError as error:
                raise UnfitError(f"at [{index}] {error}") from None

    def _encode_array(self, element: Type, value: Any, draft: _Draft) -> None:
        array = _core.describe(value)
        if array is None or element.kind not in (*numbers.NUMBER_KINDS, "record"):
            raise UnfitError(f"needs a list, but got {show(value)}.")
        # Pack the array as a pointer to `element`, so that the C++ core checks its dtype and memory.
        is_typed = element.dtype in DTYPE_SIZES and element.text != "char"
        untyped = "struct" if element.kind == "record" else "byte"
        pointer = element._replace(kind="pointer", dtype=element.dtype if is_typed else untyped, const=True, align=1)
        kept: list[_core.Step] = []
        address = int.from_bytes(self._packer(pointer).pack(value, kept, is_copied=True), "little")
        if len(array["shape"]) != 1 or array["itemsize"] != element.size:
            raise UnfitError(f"needs a list, or an array of {element.text} of rank 1, but got {show(value)}.")
        (length,) = array["shape"]
        size = length * element.size
        draft.data += _count(length)
        if not isinstance(value, bytes):
            draft.copies.append((value, len(draft.data), size))
        draft.data += ctypes.string_at(address, size)


def pack_numbers(element: Type, values: Sequence[Any]) -> bytes:
    """Pack a list of numbers, with the same type and range checks as for a scalar argument."""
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
