"""Generates sizes and *reals* (floating-point scalars) for the synthetic calls that tuning tests candidates on.

A *kind* is a group of calls that tuning treats alike (native/core/call_kind.h). Two sizes are of one kind if they have
the same number of trailing zero bits and the same *bucket*, which is the size rounded up to a power of two.
"""

from __future__ import annotations

import itertools
import math
import numbers
from typing import Any

from kilnjit._cpp import templates

EXACT_UP_TO = 16  # Each size up to 16 is a separate kind.
ALIGNMENT = 16  # All addresses with at least this alignment are of one kind.
REALS = (0.0, 1.0, 0.7, 2.5, -1.5)  # One value of each kind: zero, one, a fraction, above one, and negative.
_ODD_FACTORS = 3 * 5 * 7


def is_exact(cpp_type: str) -> bool:
    """Say whether each value of this C++ type is a separate kind, as with enums. Integers and pointers are grouped."""
    return not templates.is_integer_type(cpp_type) and "*" not in cpp_type


def least_size(size: int, skip: int) -> int:
    """Return the smallest size of the same kind that is not divisible by 3, 5 or 7, skipping the first `skip` matches.

    Callers pass a different `skip` for each dimension, so that code which confuses two dimensions fails.
    """
    if size <= EXACT_UP_TO:
        return size
    unit = size & -size
    members = range((_bucket(size) // 2 // unit + 1) | 1, _bucket(size) // unit + 1, 2)
    awkward = list(itertools.islice((odd for odd in members if math.gcd(odd, _ODD_FACTORS) == 1), skip + 1))
    return unit * (awkward[-1] if awkward else members[0])


def greatest_size(size: int) -> int:
    return size if size <= EXACT_UP_TO or size == _bucket(size) else _bucket(size) - (size & -size)


def sizes_in_bucket(size: int) -> list[int]:
    """Return one size of each kind in this size's bucket, with the commonest kinds first."""
    bucket = _bucket(size)
    if bucket <= EXACT_UP_TO:
        return list(range(bucket, bucket // 2, -1))
    return [bucket - 1, bucket, *(bucket - 2**power for power in range(1, bucket.bit_length() - 2))]


def least_real(value: Any) -> Any:
    """Return a different real number of the same kind. 0, 1 and values that are not real are returned unchanged."""
    return _scaled(value, 0.61, 1.37)


def greatest_real(value: Any) -> Any:
    return _scaled(value, 0.83, 7.3)


def is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _scaled(value: Any, if_fraction: float, otherwise: float) -> Any:
    if not is_real(value) or float(value) in (0, 1):
        return value
    return float(value) * (if_fraction if 0 < float(value) < 1 else otherwise)


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()
