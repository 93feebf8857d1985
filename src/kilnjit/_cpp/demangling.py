"""Turns a symbol into the name that the source gives it."""

import re

from kilnjit import _core

# Matches the namespaces and ABI tags that compilers make up.
_ADDED_BY_COMPILER = r"\(anonymous namespace\)::|_INTERNAL_\w+::|_GLOBAL__N_\w+::|\[abi:\w+\]"
_STATIC_PREFIX = r"__nv_static_(\d+)_"  # Relocatable code adds this, then an id of that length, then "_".


def readable(symbol: str) -> str:
    """Return a symbol as the source spells it, without the namespaces that compilers make up."""
    if prefix := re.match(_STATIC_PREFIX, symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :]
    return re.sub(_ADDED_BY_COMPILER, "", _core.demangle(symbol))
