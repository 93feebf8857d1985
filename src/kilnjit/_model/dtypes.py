"""kilnjit's names for element types. They are NumPy's and torch's names."""

from __future__ import annotations

import sys
from collections.abc import Sequence

DTYPE_SIZES = {
    "bool": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "longdouble": 16,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}


def dtype_name(value: object) -> str | None:
    """Return kilnjit's name for a NumPy, torch or JAX dtype, which may be given as a string. Return None if unknown."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, str):
        name = value
    elif type(value).__module__ == "torch":
        name = str(value).removeprefix("torch.")
    elif numpy and isinstance(value, numpy.dtype):
        name = value.name if value.isnative else ""
    elif numpy and isinstance(value, type) and (issubclass(value, numpy.generic) or hasattr(value, "dtype")):
        try:
            name = numpy.dtype(value).name
        except (TypeError, ValueError):
            return None
    else:
        return None
    if name == "float128":
        name = "longdouble"
    return name if name in DTYPE_SIZES else None


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a C-contiguous array, in bytes."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
