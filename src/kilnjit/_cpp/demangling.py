"""Turns a mangled symbol back into the name used in the source."""

import re

from kilnjit import _core

# Matches the namespaces and ABI tags that compilers generate.
_ADDED_BY_COMPILER = r"\(anonymous namespace\)::|_INTERNAL_\w+::|_GLOBAL__N_\w+::|\[abi:\w+\]"
_STATIC_PREFIX = r"__nv_static_(\d+)_"  # From relocatable device code. An id of (\d+) characters and a "_" follow.


def readable(symbol: str) -> str:
    """Return a symbol as the source spells it, without the namespaces that compilers generate."""
    if prefix := re.match(_STATIC_PREFIX, symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :]
    return re.sub(_ADDED_BY_COMPILER, "", _core.demangle(symbol))


def without_arguments(symbol: str) -> str:
    """Return the qualified name of a kernel or a variable, such as `a::b` for `void a::b<int>(float*)`."""
    return re.split(r"[<(]", readable(symbol).removeprefix("void "))[0]
