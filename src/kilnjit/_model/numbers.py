"""Packs lists of numbers as C++ stores them, and unpacks numbers."""

from __future__ import annotations

import array
import ctypes
import struct
from collections.abc import Iterable
from typing import Any

from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import Type

NUMBER_KINDS = ("integer", "real", "complex")
# The type codes of the `array` module, which checks each number's type and range.
TYPE_CODES = {
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float32": "f",
    "float64": "d",
}
_STRUCT_CODES = {**TYPE_CODES, "bool": "?", "float16": "e"}


def try_pack_all(dtype: str, numbers: Iterable[Any]) -> bytes | None:
    """Fast path for packing ints and floats. Return None on any other value, which the C++ core must then pack."""
    if dtype not in TYPE_CODES or not set(map(type, numbers)) <= {int, float}:
        return None
    try:
        return array.array(TYPE_CODES[dtype], numbers).tobytes()
    except (TypeError, OverflowError):
        return None


def unpack(type: Type, data: bytes) -> Any:
    (number,) = unpack_all(type.dtype, data)
    return number


def unpack_all(dtype: str, data: bytes) -> list[Any]:
    size = DTYPE_SIZES[dtype]
    if dtype in _STRUCT_CODES:
        return list(struct.unpack(f"<{len(data) // size}{_STRUCT_CODES[dtype]}", data))
    if dtype.startswith("complex"):
        parts = unpack_all(f"float{4 * size}", data)
        return list(map(complex, parts[::2], parts[1::2]))
    items = [data[start : start + size] for start in range(0, len(data), size)]
    if dtype == "bfloat16":  # A bfloat16 is the upper half of a float32.
        return unpack_all("float32", b"".join(b"\0\0" + item for item in items))
    return [ctypes.c_longdouble.from_buffer_copy(item).value for item in items]
