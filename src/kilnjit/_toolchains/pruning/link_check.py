"""Asks the linker whether pruning (removing unused code from headers) has dropped a definition that is needed."""

from __future__ import annotations

import re

from kilnjit import _core
from kilnjit._model.recipe import Recipe
from kilnjit._toolchains.setbacks import BodiesNeeded

# With these flags, the linker warns about each undefined symbol, but still succeeds.
FLAGS = ("-Wl,-z,defs", "-Wl,--warn-unresolved-symbols", "-Wl,--no-demangle")
_UNDEFINED_CPP_SYMBOL = r"undefined (?:reference to .|symbol: )(_Z\w+)"
# The log lines that FLAGS cause. Every extension has some, since Python's own functions are resolved at load time.
_ADDED_LINE = r"(?m)^.*(undefined (reference|symbol)|: in function|referenced by|^>>>).*\n"


def check(log: str, recipe: Recipe) -> str:
    """Raise BodiesNeeded if pruning may have left a symbol undefined. Otherwise return `log` minus what FLAGS added."""
    if recipe.kind == "executable" and "undefined" in log:
        raise BodiesNeeded("its pruned source left a symbol undefined")
    user_code = b"\n".join(source.text for source in recipe.sources)
    for symbol in re.findall(_UNDEFINED_CPP_SYMBOL, log):
        readable = _core.demangle(symbol)
        # Allow a plain global function that the user declared but never defined. An unpruned build would lack it too.
        plain_function = re.match(r"(\w+)(\[abi:\w+\])?\(", readable)
        if not (plain_function and re.search(rb"\b%s\b" % plain_function[1].encode(), user_code)):
            raise BodiesNeeded(f"its pruned source left {readable} undefined")
    return re.sub(_ADDED_LINE, "", log)
