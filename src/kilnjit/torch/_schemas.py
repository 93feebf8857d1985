"""Writes an operator's schema, so that torch lets through every call that the C++ function takes."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit import _core
from kilnjit._api import prototypes
from kilnjit._cpp import templates

_UNSIGNED_64 = r"\bunsigned long\b|\blong unsigned\b|\b(size|uint64|uintptr|uintmax)_t\b"
_UNSIGNED = rf"\bunsigned\b|\buint\w+_t\b|{_UNSIGNED_64}"
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {"SymInt": (int,), "bool": (bool,), "float": (int, float)}
_NULL = ("nullptr", "NULL", "0", "{}")
_PLAIN_TEXT = r'"[\w .,:/+-]*"'
_CPP_DEFAULT = "<the C++ default>"  # For a const char*, None is taken: it passes a null pointer.
_MAX_SYMINT = 2**63 - 1


class Argument(NamedTuple):
    name: str
    type: str
    is_written: bool = False
    default: str | None = None  # As the schema spells it.
    enum: str = ""  # The C++ type, if the argument may be the name of an enumerator.


def integer_type(cpp_type: str) -> str:
    """A SymInt is signed, so the widest unsigned integers must be a Scalar."""
    if cpp_type.removeprefix("const ") == "bool":
        return "bool"
    return "Scalar" if re.search(_UNSIGNED_64, cpp_type) else "SymInt"


def possible_enum(type: str, cpp_type: str) -> str:
    """Return the C++ type of an integer argument unless it is a built-in one."""
    return cpp_type if type in ("SymInt", "Scalar") and not templates.is_integer_type(cpp_type) else ""


def with_default(argument: Argument, cpp_type: str, text: str | None) -> Argument:
    """Return the argument with the default that has this C++ text. For a number, None too asks for the default."""
    if text is None:
        return argument
    if argument.type.startswith("Tensor"):  # None passes a null pointer, so it cannot stand for another default.
        return argument._replace(default="None") if text in _NULL and argument.type == "Tensor?" else argument
    if not argument.type.startswith("str"):
        return argument._replace(type=f"{argument.type}?", default=_number(argument.type, cpp_type, text))
    if text in _NULL and argument.type == "str?":
        return argument._replace(default="None")
    return argument._replace(default=text if re.fullmatch(_PLAIN_TEXT, text, re.ASCII) else f'"{_CPP_DEFAULT}"')


def _number(type: str, cpp_type: str, text: str) -> str:
    """Return a literal as the schema spells it, or "None" if C++ must evaluate it."""
    value = prototypes.python_value(text)
    if not isinstance(value, _PYTHON_TYPES.get(type, ())):
        return "None"
    assert isinstance(value, int | float)
    is_rounded = text[-1] in "fF" and cpp_type.removeprefix("const ") != "float"
    wraps_around = text[-1] in "uU" or (value < 0 and bool(re.search(_UNSIGNED, cpp_type)))
    if is_rounded or wraps_around or abs(value) > _MAX_SYMINT:
        return "None"
    return repr(float(value) if type == "float" else value)


def with_trailing_defaults(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    """A schema cannot have a default before a parameter that has none."""
    required_count = max((index + 1 for index, item in enumerate(arguments) if item.default is None), default=0)
    return (*(item._replace(default=None) for item in arguments[:required_count]), *arguments[required_count:])


def text(arguments: Sequence[Argument], result_count: int) -> str:
    written = [argument.name for argument in arguments if argument.is_written]
    parameters = []
    for argument in arguments:
        alias = f"(a{written.index(argument.name)}!)" if argument.is_written else ""
        default = f"={argument.default}" if argument.default else ""
        parameters.append(f"{argument.type.replace('Tensor', 'Tensor' + alias)} {argument.name}{default}")
    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    return f"({', '.join(parameters)}) -> {results}"


def has_marker(arguments: Sequence[Argument]) -> bool:
    return any(argument.default == f'"{_CPP_DEFAULT}"' for argument in arguments)


def without_markers(values: Sequence[object]) -> list[object]:
    """Leave out each text argument that only stands for its C++ default."""
    return [_core.DEFERRED if isinstance(value, str) and value == _CPP_DEFAULT else value for value in values]


def default_value(argument: Argument) -> object:
    """Return what torch means by an argument that it leaves out of a kernel's call."""
    assert argument.default is not None
    return ast.literal_eval(argument.default)
