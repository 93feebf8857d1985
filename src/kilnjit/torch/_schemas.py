"""Builds a torch operator's schema from C++ types. The schema accepts every call that the C++ function accepts."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._api import prototypes
from kilnjit._cpp import templates
from kilnjit._model.signature import Type
from kilnjit.errors import ArgumentError

# Placeholder for a string default that only C++ can evaluate. None cannot be used, because it means a null pointer.
CPP_DEFAULT = "<the C++ default>"
# The schema type for each Type.kind. "unknown" is a type that has not been compiled yet, and is assumed to be a number.
_BY_KIND = {
    "pointer": "Tensor?",
    "tensor": "Tensor",
    "span": "Tensor",
    "integer": "SymInt",
    "real": "float",
    "complex": "Scalar",
    "unknown": "Scalar",
}
_UNSIGNED_64 = r"\bunsigned long\b|\blong unsigned\b|\b(size|uint64|uintptr|uintmax)_t\b"
_UNSIGNED = rf"\bunsigned\b|\buint\w+_t\b|{_UNSIGNED_64}"
_LITERAL_TYPES: dict[str, tuple[type, ...]] = {"SymInt": (int,), "bool": (bool,), "float": (int, float)}
_NULL = ("nullptr", "NULL", "0", "{}")
_PLAIN_STRING = r'"[\w .,:/+-]*"'
_MAX_SYMINT = 2**63 - 1


class SchemaArgument(NamedTuple):
    name: str
    type: str
    is_written: bool = False
    default: str | None = None  # As the schema spells it.
    enum: str = ""  # The C++ type, if it may be an enum.


class Schema(NamedTuple):
    arguments: tuple[SchemaArgument, ...]
    mutated: tuple[str, ...]
    text: str


def build(arguments: Sequence[SchemaArgument], result_count: int) -> Schema:
    """Return the schema of an operator that takes these arguments and returns `result_count` tensors."""
    mutated = tuple(item.name for item in arguments if item.is_written)
    if not (mutated or result_count):
        raise ArgumentError("writes no array and returns no number, so torch.compile would drop its call.")
    # A schema cannot have a default before a required argument.
    required_count = max((index + 1 for index, item in enumerate(arguments) if item.default is None), default=0)
    arguments = (*(item._replace(default=None) for item in arguments[:required_count]), *arguments[required_count:])
    parameters = []
    for item in arguments:
        type = item.type.replace("Tensor", f"Tensor(a{mutated.index(item.name)}!)") if item.is_written else item.type
        parameters.append(f"{type} {item.name}={item.default}" if item.default else f"{type} {item.name}")
    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    return Schema(arguments, mutated, f"({', '.join(parameters)}) -> {results}")


def argument(name: str, cpp_type: Type, cpp_default: str | None, is_kernel: bool, keyword: str) -> SchemaArgument:
    """Translate a C++ parameter. If torch has no such type, the error suggests using `keyword`, such as "values="."""
    type = _schema_type(cpp_type, is_kernel)
    if type is None:
        raise ArgumentError(f"a torch operator cannot take {cpp_type.text}. Give {name!r} in {keyword}.")
    if type.startswith("Tensor"):
        if type == "Tensor" and cpp_default:  # Make the tensor optional, with None meaning the C++ default.
            return SchemaArgument(name, "Tensor?", not cpp_type.const, "None")
        # For a pointer, None means null. So the schema can express the C++ default only if that is null too.
        return SchemaArgument(name, type, not cpp_type.const, "None" if cpp_default in _NULL else None)
    if type.startswith("str"):
        return SchemaArgument(name, type, default=cpp_default and _string_default(type, cpp_default))
    may_be_enum = cpp_type.kind in ("integer", "unknown") and not templates.is_integer_type(cpp_type.text)
    number = SchemaArgument(name, type, enum=cpp_type.text if may_be_enum else "")
    if cpp_default is None:
        return number
    return number._replace(type=f"{type}?", default=_number_default(type, cpp_type.text, cpp_default))


def _schema_type(type: Type, is_kernel: bool) -> str | None:
    if type.kind == "pointer" and type.dtype == "char" and type.const and not is_kernel:
        return "str?"
    if type.kind == "encoded" and type.dtype == "string":
        return "str"
    if type.text.removeprefix("const ") == "bool":
        return "bool"
    if type.kind == "integer" and (type.dtype == "uint64" or re.search(_UNSIGNED_64, type.text)):
        return "Scalar"  # A SymInt is signed, so it cannot hold the largest values.
    return _BY_KIND.get(type.kind)


def _string_default(type: str, text: str) -> str:
    if type == "str?" and text in _NULL:
        return "None"
    return text if re.fullmatch(_PLAIN_STRING, text, re.ASCII) else f'"{CPP_DEFAULT}"'


def _number_default(type: str, cpp_type: str, text: str) -> str:
    """Return a C++ default in schema syntax. If Python might misread the text, return "None" so C++ evaluates it."""
    value = prototypes.python_value(text)
    if not isinstance(value, _LITERAL_TYPES.get(type, ())):
        return "None"
    assert isinstance(value, int | float)
    is_rounded = text[-1] in "fF" and cpp_type.removeprefix("const ") != "float"
    wraps_around = text[-1] in "uU" or (value < 0 and bool(re.search(_UNSIGNED, cpp_type)))
    if is_rounded or wraps_around or abs(value) > _MAX_SYMINT:
        return "None"
    return repr(float(value) if type == "float" else value)


def defer_cpp_defaults(values: Sequence[object]) -> list[object]:
    """Replace each CPP_DEFAULT by `_core.DEFERRED`, which makes the call use the C++ default argument."""
    return [_core.DEFERRED if isinstance(value, str) and value == CPP_DEFAULT else value for value in values]


def number_tensor(number: object, dtype: str) -> Any:
    torch = sys.modules["torch"]
    return torch.full((), number, dtype=getattr(torch, dtype), device="cpu")


def results(tensors: list[Any]) -> Any:
    """Return an operator's results in the form that torch expects."""
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None
