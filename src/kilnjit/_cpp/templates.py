"""Reads the text of template parameters and arguments, and of the parameter types that mention them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from kilnjit._cpp.tokens import split

_INTEGER_WORDS = r"(?:(?:const|unsigned|signed|char|short|int|long|bool|(?:std::)?(?:u?int\d+|s?size|ptrdiff)_t)\b\s*)+"
_IGNORED_QUALIFIERS = r"\b(volatile|__gm__)\b"
# Matches "T*", "T[]" and "T* const __restrict__". An upper-case macro may also follow the star.
_POINTER = r"(?P<element>[^*&\[\]]+)(?:\[\w*\]|\*(?:\s*(?:const|restrict|__restrict(?:__)?|[A-Z_]+)\b)*)"
_TENSOR_OR_SPAN = r"(?:const )?(?:\w+::)*(?:Tensor|span)<(?P<element>(?:[^,<>]|<[^<>]*>)+)(?:,.*)?>&?"
_NAME = r"((?:::|\.|->)\s*)?\b([A-Za-z_]\w*)"  # Captures the "::" of a qualified name, and then the name.


class TemplateParameter(NamedTuple):
    name: str | None
    kind: str  # "class" for a type, and otherwise the type of the value, such as "int".
    default: str | None

    @property
    def is_type(self) -> bool:
        return self.kind == "class"


class ArrayType(NamedTuple):
    """A pointer, a kilnjit::Tensor or a span."""

    element: str
    is_const: bool


def parameters(text: str) -> tuple[TemplateParameter, ...]:
    """Read the text between the angle brackets that follow `template`."""
    found = []
    for item in split(text):
        declared, *default = split(item, "=")
        if as_type := re.fullmatch(r"(?:class|typename)(?:\s+(\w+))?", declared):
            kind, name = "class", as_type[1]
        elif (as_value := re.fullmatch(r"(.*[\s>*&])(\w+)", declared, re.S)) and not is_integer_type(declared):
            kind, name = as_value[1].strip(), as_value[2]
        else:
            kind, name = declared, None
        found.append(TemplateParameter(name, kind, "=".join(default) or None))
    return tuple(found)


def names_in(text: str) -> set[str]:
    """Return the unqualified names in C++ text, which are the only ones that can be template parameters."""
    return {name for qualifier, name in re.findall(_NAME, text) if not qualifier}


def substitute(text: str, arguments: Mapping[str, str]) -> str:
    """Replace the names of template parameters with their arguments."""

    def replace(match: re.Match[str]) -> str:
        return match[0] if match[1] else arguments.get(match[2], match[2])

    return re.sub(_NAME, replace, text)


def array_type(text: str) -> ArrayType | None:
    """Parse a parameter's type as an array. Return None if it does not look like an array, as with a typedef."""
    text = re.sub(_IGNORED_QUALIFIERS, "", text).strip()
    match = re.fullmatch(_TENSOR_OR_SPAN, text) or re.fullmatch(_POINTER, text)
    if not match:
        return None
    element, const_count = re.subn(r"^\s*const\b|\bconst\s*$", "", match["element"])
    return ArrayType(element.strip(), const_count > 0)


def is_integer_type(text: str) -> bool:
    return bool(re.fullmatch(_INTEGER_WORDS, text))


def is_real_type(text: str) -> bool:
    return text.removeprefix("const ") in ("float", "double")
