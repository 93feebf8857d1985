"""Says whether some kernels need to be in one module with the rest of their source's kernels.

Each module has its own copy of every variable, and a function's address is valid only within its module.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from kilnjit._toolchains.cuda import ptx

_STRING = r"\$str(\$\d+)?|__unnamed_\d+"  # A string literal, or `__func__`.
# The constants that the compiler makes: strings, the tables of its math library, and initialisers.
_COMPILERS_CONSTANT = rf"{_STRING}|__cudart_\w+|__const_\$\d+"
# These instructions read a string, or pass it to a function such as printf.
_READS_OR_PASSES = ("ld.", "st.local", "st.param")
_STORE_OF_RESULT = re.compile(r"\bst\.param(?=\S*\s+\[func_retval)")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm(.*?)// end inline asm", re.S)
_VARIABLE_IN_ASSEMBLY = re.compile(r"(?<!\w)\.(global|const)\b")  # It does not match an instruction: `ld.global`.
# Captures the symbol that a `mov` reads. No other instruction takes the address of code.
_MOVED_SYMBOL = re.compile(r"\bmov\.\w+\s+%?\w+,\s*([A-Za-z_$][\w$]*)")
_COMMENT_OR_DEBUG_DATA = re.compile(r"//.*|^\.b\d+ .*|^\s*\.file\s.*", re.M)
_SHARED = re.compile(r"(?<!\w)\.shared\b")
_DYNAMIC_SHARED = r"\.extern\s*\.shared\b"
_SHARED_ATTRIBUTE = b"__attribute__((shared))"
_STATEMENT_END = re.compile(rb"[;{}]")
_LINE_MARKER = re.compile(rb"^#.*", re.M)
# Dynamic shared memory is always aligned to 16 bytes. An array that is declared with only these words needs no more.
_PLAIN_WORD = (
    rb"extern|const|volatile|signed|unsigned|char|short|int|long|float|double|u?int(8|16|32|64)_t"
    rb"|__attribute__\(\((shared|aligned\((1|2|4|8|16)\))\)\)"
)
_PLAIN_ARRAY = re.compile(rb"\s*((%s)\s+)+\w+\s*\[\s*\]\s*" % _PLAIN_WORD)
# Matches `friend auto flag(Tag<N>);`. A template defines such a function later, so that the compiler keeps a state.
_INJECTED_FRIEND = re.compile(rb"friend\s+((constexpr|consteval|inline)\s+)*auto\s+\w+\s*\([^();{}]*\)\s*;")


def needs_whole_source(code: str, source: bytes) -> bool:
    """Say whether the kernels in the PTX `code` could behave differently than with the other kernels of `source`."""
    return _shares_state(code) or _may_lose_alignment(code, source) or bool(_INJECTED_FRIEND.search(source))


def _may_lose_alignment(code: str, source: bytes) -> bool:
    """Say whether the PTX `code` could get less aligned dynamic shared memory than it gets with the whole `source`.

    Dynamic shared memory follows the static. ptxas aligns it for the strictest declaration in the whole module.
    The other kernels are not compiled here, so assume the worst of any type that is not a built-in number.
    """
    without_dynamic, dynamic_count = re.subn(_DYNAMIC_SHARED, "", code)
    if not (dynamic_count and _SHARED.search(without_dynamic)):
        return False
    if re.search(_DYNAMIC_SHARED.encode(), source):  # It is declared in inline assembly.
        return True
    statements = _STATEMENT_END.split(_LINE_MARKER.sub(b"", source))
    shared = [text for text in statements if _SHARED_ATTRIBUTE in text]
    dynamic = [text for text in shared if re.search(rb"\bextern\b|\[\s*\]", text)]
    return not all(_PLAIN_ARRAY.fullmatch(text) for text in dynamic)


def _shares_state(code: str) -> bool:
    """Say whether the PTX `code` uses a variable of the source's own, or the address of a function or a string.

    A `const` variable counts too: the runtime lets host code overwrite it, and kernels may compare its address.
    """
    if ptx.INDIRECT_CALL.search(code):
        return True
    if any(_VARIABLE_IN_ASSEMBLY.search(assembly) for assembly in _INLINE_ASSEMBLY.findall(code)):
        return True
    functions = ptx.function_names(code)
    variables = ptx.VARIABLE.findall(code)
    in_initializers = {name for _, _, initializer in variables for name in ptx.NAME.findall(initializer)}
    if not functions.isdisjoint([*_MOVED_SYMBOL.findall(code), *in_initializers]):
        return True
    strings = [name for _, name, _ in variables if re.fullmatch(_STRING, name)]
    if not in_initializers.isdisjoint(strings) or _exposes_address(strings, code):
        return True
    own = [name for _, name, _ in variables if not re.fullmatch(_COMPILERS_CONSTANT, name)]
    return _mentions_any(own, code)


def _exposes_address(strings: Sequence[str], code: str) -> bool:
    """Say whether the code stores, returns or compares a string's address, which may serve to identify something."""
    used = [name for name in strings if code.count(name) > 1]
    if not used:
        return False
    for function in ptx.functions(_STORE_OF_RESULT.sub("return", code)).values():
        mentioned = [name for name in used if name in function.body]
        if not mentioned:
            continue
        flow = ptx.AddressFlow(function.body)
        opcodes = [instruction.opcode for name in mentioned for instruction in flow.consumers_of(name)]
        if not all(opcode.startswith(_READS_OR_PASSES) for opcode in opcodes):
            return True
    return False


def _mentions_any(variables: Sequence[str], code: str) -> bool:
    """Say whether the code mentions one of the variables apart from its declaration."""
    candidates = [name for name in variables if code.count(name) > 1]
    if not candidates:
        return False
    counts = collections.Counter(ptx.NAME.findall(_COMMENT_OR_DEBUG_DATA.sub("", code)))
    return any(counts[name] > 1 for name in candidates)
