"""Says whether some kernels need to be in one module with the rest of their source's kernels.

Each module has its own copy of every variable, and a function's address is valid only within its module.
"""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Sequence

from kilnjit._toolchains.cuda import ptx

# The constants that the compiler makes: string literals, `__func__`, the tables of its math library, and initialisers.
_COMPILERS_CONSTANT = r"\$str(\$\d+)?|__unnamed_\d+|__cudart_\w+|__const_\$\d+"
# cicc also writes the device code as C. This matches a constant's declaration there, unless it is or has a pointer.
_CONSTANT_IN_C = re.compile(r"^[^\n(){}*=]*__var_used__ +const [^\n(){}*=]*?(\w+)(?:\[\d*\])* *[;=]", re.M)
_DEFINED_FUNCTION = re.compile(r"^(?:\.\w+ +)*\.func\s+(?:\([^)]*\)\s*)?([\w$]+)", re.M)
_KERNEL = re.compile(r"\.entry\s+([\w$]+)")
_INDIRECT_CALL = re.compile(r"\.call(prototype|targets)\b")
# Captures the symbol that a `mov` reads. No other instruction takes the address of code.
_MOVED_SYMBOL = re.compile(r"\bmov\.\w+\s+%?\w+,\s*([A-Za-z_$][\w$]*)")
_COMMENT_OR_DEBUG_DATA = re.compile(r"//.*|^\.b\d+ .*|^\s*\.file\s.*", re.M)


def needs_whole_source(code: str, read_as_c: Callable[[], bytes], host_writes_variables: bool) -> bool:
    """Say whether the PTX `code` uses a variable that can change, or the address of a function.

    `read_as_c` returns the same code as C, which can be a hundred megabytes.
    """
    if _INDIRECT_CALL.search(code):
        return True
    functions = {*_DEFINED_FUNCTION.findall(code), *_KERNEL.findall(code)}
    variables = ptx.VARIABLE.findall(code)
    in_initializers = {name for _, _, initializer in variables for name in ptx.NAME.findall(initializer)}
    if not functions.isdisjoint([*_MOVED_SYMBOL.findall(code), *in_initializers]):
        return True
    own = [name for _, name, _ in variables if not re.fullmatch(_COMPILERS_CONSTANT, name)]
    used = _used(own, code)
    if used and not host_writes_variables:  # The runtime lets host code overwrite even a `const` variable.
        used.difference_update(_CONSTANT_IN_C.findall(os.fsdecode(read_as_c())))
    return bool(used)


def _used(variables: Sequence[str], code: str) -> set[str]:
    """Return the variables that the code mentions apart from their declarations."""
    candidates = [name for name in variables if code.count(name) > 1]
    if not candidates:
        return set()
    counts = collections.Counter(ptx.NAME.findall(_COMMENT_OR_DEBUG_DATA.sub("", code)))
    return {name for name in candidates if counts[name] > 1}
