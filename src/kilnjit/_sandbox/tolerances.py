"""Compares output arrays and return values, and computes the default tolerances for rounding errors."""

from __future__ import annotations

import math
from typing import NamedTuple

from kilnjit import _core
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.formats.capture import StoredType

_COMPLEX_PART_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# Default rtol for each dtype: roughly how much a sum changes when its terms are added in a different order.
_ROUNDING = {"float16": 4e-3, "bfloat16": 3.2e-2, "float32": 2e-4, "float64": 1e-10}
_FLOAT8_ROUNDING = 0.25
# The error of a result that underflows. Fast math flushes all denormals of float32's range to zero.
_UNDERFLOW = {"float16": 6e-8, "bfloat16": 1.2e-38, "float32": 1.2e-38, "float64": 2.3e-308}
_NEGLIGIBLE_SHARE = 1e-3  # Of the default rtol.
_SAMPLE_COUNT = 1009  # Prime, so that the sampling stride is unlikely to line up with an array's rows.
_MASK_FACTOR = 1024  # Values this many times larger than the smallest ones are fill values, like attention's -1e9.


class Deviation(NamedTuple):
    """The number of elements that differ, and the offset and values of the first mismatch."""

    differing: int
    offset: int  # In bytes.
    expected: float
    actual: float


def is_floating(dtype: str) -> bool:
    return "float" in _COMPLEX_PART_DTYPES.get(dtype, dtype)


def compare(
    expected: int, actual: int, size: int, dtype: str = "uint8", rtol: float = 0.0, atol: float = 0.0
) -> Deviation | None:
    """Compare `size` bytes of elements at two host addresses. Return None if all match."""
    count, offset, right, wrong = _core.compare(expected, actual, size, dtype, rtol, atol)
    if not count:
        return None
    number = float if is_floating(dtype) else int
    return Deviation(count, offset, number(right), number(wrong))


def results_agree(type: StoredType, expected: str | None, actual: str | None, rtol: float, atol: float) -> bool:
    """Compare two return values, given as text. None marks a value that cannot be compared, and matches anything."""
    if expected is None or actual is None or expected == actual:
        return True
    if type.kind not in ("real", "complex"):
        return False
    allowed = atol + rtol * abs(complex(expected))
    return bool(rtol or atol) and math.isfinite(allowed) and abs(complex(actual) - complex(expected)) <= allowed


def of_rounding(dtype: str, expected: memoryview, rtol: float | None = None) -> tuple[float, float]:
    """Return an rtol and an atol that allow for summing in a different order.

    An element near zero results from larger terms cancelling, so atol scales with the typical element. "Typical" is the
    lower quartile of the distinct absolute values, ignoring fill values such as -1e9, which can be most of the array.
    """
    dtype = _COMPLEX_PART_DTYPES.get(dtype, dtype)
    if "float" not in dtype or dtype not in DTYPE_SIZES:
        return 0.0, 0.0
    if rtol is None:
        rtol = _ROUNDING.get(dtype, _FLOAT8_ROUNDING)
    magnitudes = _sample_magnitudes(dtype, expected)
    if len(magnitudes) < 2:  # A single distinct value may just be the mask value.
        return rtol, 0.0
    ceiling = _MASK_FACTOR * magnitudes[len(magnitudes) // 50]
    ordinary = [magnitude for magnitude in magnitudes if magnitude <= ceiling]
    return rtol, rtol * ordinary[len(ordinary) // 4]


def negligible(dtype: str, expected: memoryview) -> float:
    """Return an atol that is tiny beside the array's mean. Two algorithms may differ that much in a small element."""
    dtype = _COMPLEX_PART_DTYPES.get(dtype, dtype)
    magnitudes = _sample_magnitudes(dtype, expected) if "float" in dtype and dtype in DTYPE_SIZES else []
    underflow = _UNDERFLOW.get(dtype, 0.0)
    if not magnitudes:
        return underflow
    mean = min(sum(magnitudes) / len(magnitudes), 1.0)  # A larger mean may be due to fill values.
    return max(_ROUNDING.get(dtype, _FLOAT8_ROUNDING) * _NEGLIGIBLE_SHARE * mean, underflow)


def _sample_magnitudes(dtype: str, data: memoryview) -> list[float]:
    """Return the distinct absolute values of some finite, non-zero elements, in order."""
    size = DTYPE_SIZES[dtype]
    count = len(data) // size
    offsets = {index * count // _SAMPLE_COUNT * size for index in range(_SAMPLE_COUNT)}
    sample = _core.decode(b"".join(data[offset : offset + size] for offset in offsets), dtype)
    return sorted({abs(value) for value in sample if value and math.isfinite(value)})
