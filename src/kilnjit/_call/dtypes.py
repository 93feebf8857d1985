"""kilnjit's names for element types. They are NumPy's and torch's names."""

from __future__ import annotations

import sys

DTYPE_SIZES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "longdouble": 16,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
    **{f"float8_{name}": 1 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}


def dtype_name(value: object) -> str | None:
    """kilnjit's name for a NumPy, torch or JAX dtype, or for such a name."""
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
    name = "longdouble" if name == "float128" else name
    return name if name in DTYPE_SIZES else None
