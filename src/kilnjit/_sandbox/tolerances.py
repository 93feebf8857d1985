"""Says how far two results may differ and still count as equal."""

from __future__ import annotations

import math

from kilnjit import _core
from kilnjit._model.dtypes import DTYPE_SIZES

COMPLEX_PART_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# Sums that are added in another order differ by about this fraction of their typical size.
_ROUNDING = {"float16": 4e-3, "bfloat16": 3.2e-2, "float32": 2e-4, "float64": 1e-10}
_FLOAT8_ROUNDING = 0.25
_SAMPLE_COUNT = 1009  # A prime number of samples is unlikely to fall in step with an array's rows.
_MASK_FACTOR = 1024  # An element that is this many times larger than the smallest fiftieth is no typical one.


def is_floating(dtype: str) -> bool:
    return "float" in COMPLEX_PART_DTYPES.get(dtype, dtype)


def are_close(expected: str, actual: str, rtol: float, atol: float) -> bool:
    """Compare two results that are given as text."""
    allowed = atol + rtol * abs(complex(expected))
    return bool(rtol or atol) and math.isfinite(allowed) and abs(complex(actual) - complex(expected)) <= allowed


def of_rounding(dtype: str, expected: memoryview, rtol: float | None = None) -> tuple[float, float]:
    """Return an rtol and an atol that allow for another order of summation.

    An element near zero is the difference of larger terms, so the atol follows the size of the other elements. The
    lower quartile of their distinct magnitudes stands for that size, because a mask can make most of them huge.
    """
    dtype = COMPLEX_PART_DTYPES.get(dtype, dtype)
    if "float" not in dtype:
        return 0.0, 0.0
    if rtol is None:
        rtol = _ROUNDING.get(dtype, _FLOAT8_ROUNDING)
    size = DTYPE_SIZES[dtype]
    count = len(expected) // size
    offsets = {index * count // _SAMPLE_COUNT * size for index in range(_SAMPLE_COUNT)}
    sample = _core.decode(b"".join(expected[offset : offset + size] for offset in offsets), dtype)
    magnitudes = sorted({abs(value) for value in sample if value and math.isfinite(value)})
    if len(magnitudes) < 2:  # All that was sampled may be a mask.
        return rtol, 0.0
    ceiling = _MASK_FACTOR * magnitudes[len(magnitudes) // 50]
    ordinary = [magnitude for magnitude in magnitudes if magnitude <= ceiling]
    return rtol, rtol * ordinary[len(ordinary) // 4]
