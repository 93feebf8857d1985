"""Spells Python's template arguments in C++."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping

from kilnjit._call.dtypes import dtype_name
from kilnjit.errors import ArgumentError

_COMMON = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# The generated code includes these where an entry uses the name, so that the user's source need not.
HEADERS = {
    r"\bu?int\d+_t\b": "stdint.h",
    r"\b__half\b": "cuda_fp16.h",
    r"\b__nv_bfloat16\b": "cuda_bf16.h",
    r"\b__nv_fp8_": "cuda_fp8.h",
    r"\bcuda::std::complex\b": "cuda/std/complex",
    r"(?<!::)\bstd::complex\b": "complex",
}


def spell(arguments: object, own_types: Mapping[str, str]) -> str:
    """`own_types` has a back end's names for the dtypes that C++ has no one name for."""
    items = arguments if isinstance(arguments, tuple) else (arguments,)
    return f"<{', '.join(_argument(item, {**_COMMON, **own_types}) for item in items)}>"


def _argument(value: object, types: Mapping[str, str]) -> str:
    if isinstance(value, str):
        return tidy(value)
    if type(value).__name__ in ("bool", "bool_"):
        return "true" if value else "false"
    if dtype := dtype_name(value):
        if dtype not in types:
            raise ArgumentError(f"{dtype} has no standard type here. Give the C++ type's name as a str.")
        return types[dtype]
    if not hasattr(value, "__index__") or hasattr(value, "__len__") or isinstance(value, type):
        advice = " For a C++ type, give its name as a str." if isinstance(value, type) else ""
        raise ArgumentError(
            f"a template argument must be an int, a bool, a NumPy or torch dtype, or a str, but got {value!r}.{advice}"
        )
    number = operator.index(value)
    if not -(2**63) <= number < 2**64:
        raise ArgumentError("an integer template argument must fit in 64 bits.")
    return f"{number}ull" if number >= 2**63 else f"({number + 1} - 1)" if number == -(2**63) else str(number)


def tidy(text: str) -> str:
    """C++ text with one spelling of its spaces, so that it has one key. It must not escape its expression."""
    parts = re.split(r"""('(?:\\.|[^'\\\n])+'|"(?:\\.|[^"\\\n])*")""", text)
    code = "".join(parts[::2])
    if not text.strip() or re.search(r"""[;#\\\0"]|//|/\*""", code) or code.count("(") != code.count(")"):
        raise ArgumentError(f"{text!r} is not a C++ name, type or constant.")
    for index in range(0, len(parts), 2):
        spaced = re.sub(r"\s+", " ", parts[index])
        parts[index] = re.sub(
            r" ?, ?", ", ", re.sub(r"(?<=[\w>*]) (?=[<>()*])(?!>)|(?<=[<(]) (?![<:])|(?<=[\w*]) (?=>)", "", spaced)
        )
    return "".join(parts).strip()


def split_name(text: str) -> tuple[str, str, str | None]:
    """`ns::f<float, 4>(int)` as `ns::f`, `<float, 4>` and `int`."""
    match = re.fullmatch(r"(?:::)?([^\W\d]\w*(?:::[^\W\d]\w*)*)(<.*>(?:::\w+)?)??(?:\((.*)\))?", tidy(text))
    if not match:
        raise ArgumentError(f"{text!r} is not a function's name, such as 'f', 'ns::f<float, 4>' or 'f(float*, int)'.")
    return match[1], match[2] or "", match[3]


def join_name(name: str, arguments: str, overload: str | None) -> str:
    return name + arguments + ("" if overload is None else f"({overload})")
