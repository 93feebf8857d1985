"""Converts Python values to C++ template arguments, and parses names such as `ns::f<float, 4>(int)`."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping

from kilnjit._model.dtypes import dtype_name
from kilnjit.errors import ArgumentError

# These dtypes have the same C++ name in every back end.
_STANDARD_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "int8": "int8_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "uint8": "uint8_t",
    "uint16": "uint16_t",
    "uint32": "uint32_t",
    "uint64": "uint64_t",
}
_OTHER_SPELLINGS = {
    "int": "int32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "long": "int64",
    "long long": "int64",
}
# Maps a pattern to a header. If a requested name such as "f<__half>" matches, the generated code includes the header.
HEADERS = {
    r"\bu?int\d+_t\b": "stdint.h",
    r"\b__half\b": "cuda_fp16.h",
    r"\b__nv_bfloat16\b": "cuda_bf16.h",
    r"\b__nv_fp8_": "cuda_fp8.h",
    r"\bcuda::std::complex\b": "cuda/std/complex",
    r"(?<!::)\bstd::complex\b": "complex",
}

_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1
_UINT64_MAX = 2**64 - 1

# Matches a character or string literal, such as 'a' or "a, b".
_LITERAL = r"""('(?:\\.|[^'\\\n])+'|"(?:\\.|[^"\\\n])*")"""
# Matches text that could end a generated expression or hide the code after it: ; # \ NUL, an unclosed " or a comment.
_FORBIDDEN_IN_CODE = r"""[;#\\\0"]|//|/\*"""
# Matches a space that has no effect on the meaning.
_NEEDLESS_SPACE = (
    r"(?<=[\w>*]) (?=[<>()*])(?!>)"  # before an opening bracket, ")" or "*", as in "f <int>" and "int *".
    r"|(?<=[<(]) (?![<:])"  # after an opening bracket, as in "f< int", but not in "< <" or "< ::".
    r"|(?<=[\w*]) (?=>)"  # before ">", as in "int >", but not in "> >".
)
# Matches a function's name, such as "f", "::ns::f<float, 4>", "Box<int>::get" or "f(float*, int)".
_FUNCTION_NAME = (
    r"(?:::)?(?P<name>[^\W\d]\w*(?:::[^\W\d]\w*)*)"
    r"(?P<arguments><.*>(?:::\w+)?)??"
    r"(?:\((?P<overload>.*)\))?"
)


def spell(arguments: object, backend_types: Mapping[str, str]) -> str:
    """Return a C++ template argument list, such as "<float, 4>", for one value or a tuple of values.

    `backend_types` maps dtypes that have no standard C++ type, such as float16, to the back end's type names.
    """
    values = arguments if isinstance(arguments, tuple) else (arguments,)
    spelled = [spell_argument(value, backend_types) for value in values]
    return f"<{', '.join(spelled)}>"


def spell_dtype(dtype: str, backend_types: Mapping[str, str]) -> str:
    type = backend_types.get(dtype) or _STANDARD_TYPES.get(dtype)
    if not type:
        raise ArgumentError(f"{dtype} has no known C++ type in this language. Give the C++ type's name as a str.")
    return type


def dtype_of(type: str, backend_types: Mapping[str, str]) -> str | None:
    """Return the dtype for a C++ type name, or None if the name alone does not determine the dtype."""
    type = type.removeprefix("std::") if type.endswith("_t") else type
    by_type = {name: dtype for dtype, name in {**_STANDARD_TYPES, **backend_types}.items()}
    return by_type.get(type) or _OTHER_SPELLINGS.get(type)


def tidy(text: str) -> str:
    """Normalize the spaces in a C++ name, type or constant, so that its different spellings share one cache key.

    The text is pasted into generated code, so raise ArgumentError if it could break out of its expression.
    """
    if _is_plain_name(text):
        return text
    # The code is at the even indices of `parts`, and the literals are at the odd ones.
    parts = re.split(_LITERAL, text)
    code = "".join(parts[::2])
    if not text.strip() or re.search(_FORBIDDEN_IN_CODE, code) or code.count("(") != code.count(")"):
        raise ArgumentError(f"{text!r} is not a C++ name, type or constant.")
    parts[::2] = [_normalize_spaces(part) for part in parts[::2]]
    return "".join(parts).strip()


def split_name(text: str) -> tuple[str, str, str | None]:
    """Split a function's name into (plain name, template arguments, overload's parameter types or None).

    For example, `ns::f<float, 4>(int)` becomes `ns::f`, `<float, 4>` and `int`.
    """
    if _is_plain_name(text):
        return text, "", None
    match = re.fullmatch(_FUNCTION_NAME, tidy(text))
    if not match:
        raise ArgumentError(f"{text!r} is not a function's name, such as 'f', 'ns::f<float, 4>' or 'f(float*, int)'.")
    return match["name"], match["arguments"] or "", match["overload"]


def _is_plain_name(text: str) -> bool:
    """Fast path: most names are plain identifiers, and skipping the regexes saves compiling them at start-up."""
    return text.isascii() and text.isidentifier()


def join_name(name: str, arguments: str, overload: str | None) -> str:
    if overload is None:
        return name + arguments
    return f"{name}{arguments}({overload})"


def spell_argument(value: object, backend_types: Mapping[str, str]) -> str:
    if isinstance(value, str):
        return tidy(value)
    if type(value).__name__ in ("bool", "bool_"):  # Covers Python's bool and NumPy's.
        return "true" if value else "false"
    if dtype := dtype_name(value):
        return spell_dtype(dtype, backend_types)
    if not hasattr(value, "__index__") or hasattr(value, "__len__") or isinstance(value, type):
        advice = " For a C++ type, give its name as a str." if isinstance(value, type) else ""
        raise ArgumentError(
            f"a template argument must be an int, a bool, a NumPy or torch dtype, or a str, but got {value!r}.{advice}"
        )
    return _spell_integer(operator.index(value))


def _spell_integer(number: int) -> str:
    if not _INT64_MIN <= number <= _UINT64_MAX:
        raise ArgumentError("an integer template argument must fit in 64 bits.")
    if number > _INT64_MAX:
        return f"{number}ull"
    if number == _INT64_MIN:
        # C++ has no negative literals, and 2**63, which would follow the minus sign, does not fit a signed type.
        return f"({number + 1} - 1)"
    return str(number)


def _normalize_spaces(code: str) -> str:
    code = re.sub(r"\s+", " ", code)
    code = re.sub(_NEEDLESS_SPACE, "", code)
    return re.sub(r" ?, ?", ", ", code)
