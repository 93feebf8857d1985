"""Turns a mangled symbol back into the name used in the source."""

import re
from collections.abc import Iterator

from kilnjit import _core

# Matches the namespaces and ABI tags that compilers generate.
_ADDED_BY_COMPILER = r"\(anonymous namespace\)::|_INTERNAL_\w+::|_GLOBAL__N_\w+::|\[abi:\w+\]"
_STATIC_PREFIX = r"__nv_static_(\d+)_"  # From relocatable device code. An id of (\d+) characters and a "_" follow.
# Matches the start of a mangled symbol, up to the first name: the kind of symbol, and the start of a nested name.
_BEFORE_NAMES = r"_Z(?:T[VISTHW]|GV)?Z?N?[rVKRO]*"
_NAME_LENGTH = r"L?(\d+)"


def readable(symbol: str) -> str:
    """Return a symbol as the source spells it, without the namespaces that compilers generate."""
    if prefix := re.match(_STATIC_PREFIX, symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :]
    return re.sub(_ADDED_BY_COMPILER, "", _core.demangle(symbol))


def without_arguments(symbol: str) -> str:
    """Return the qualified name of a kernel or a variable, such as `a::b` for `void a::b<int>(float*)`."""
    names = [name for name in leading_names(symbol) if not name.startswith(("_GLOBAL__N", "_INTERNAL_"))]
    return "::".join(names) or symbol


def leading_names(symbol: str) -> Iterator[str]:
    """Yield the parts of a mangled symbol's name, up to its first template argument: a and b for `a::b<c>(d)`."""
    start = re.match(_BEFORE_NAMES, symbol)
    if not start:
        return
    rest = symbol[start.end() :]
    is_nested = "N" in start[0]
    while length := re.match(_NAME_LENGTH, rest):
        end = length.end() + int(length[1])
        yield rest[length.end() : end]
        rest = rest[end:] if is_nested else ""
