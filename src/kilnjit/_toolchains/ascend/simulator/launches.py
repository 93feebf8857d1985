"""Rewrites `kernel<<<blocks, l2, stream>>>(arguments)` as a call to the CPU simulator's loop over blocks.

The input is preprocessed text, so launches in headers and macros are found too. Line numbers are preserved.
"""

from __future__ import annotations

import re

from kilnjit._cpp import tokens
from kilnjit.errors import CompileError

# Matches the `>>>` before a launch's arguments. The group matches only if the argument list is empty.
_END_OF_CONFIGURATION = re.compile(r">>\s*>(?=\s*\((?P<no_arguments>\s*\))?)")
_LONGEST_NAME = 1000


def rewrite(text: str) -> str:
    code = tokens.without_directives(tokens.masked(text))  # Offsets in `code` match those in `text`.
    parts: list[str] = []
    copied_up_to = 0
    for opening in re.finditer(r"<<\s*<", code):
        if code[: opening.start()].rstrip().endswith("operator"):
            continue
        start = _start_of_callee(code, opening.start())
        closing = _END_OF_CONFIGURATION.search(code, opening.end())
        if start is None or not closing or ";" in code[opening.end() : closing.start()]:
            raise CompileError(f"this launch is not of the form kernel<<<...>>>(...): {text[opening.start() :][:80]}")
        parenthesis = code.index("(", closing.end())
        # The arguments are evaluated once, and each block gets its own copy of each argument.
        parts += (
            text[copied_up_to:start],
            "::kilnjit_simulator::launch([&](auto... kj_arguments) { ",
            text[start : opening.start()],
            "(kj_arguments...); }, ::kilnjit_simulator::Blocks(",
            text[opening.end() : closing.start()],
            ")" if closing["no_arguments"] else "), ",
            text[closing.end() : parenthesis],
        )
        copied_up_to = parenthesis + 1
    return "".join([*parts, text[copied_up_to:]])


def _start_of_callee(code: str, end: int) -> int | None:
    """Return the start of the callee expression that ends at `end`, or None if there is no callee.

    Scans backwards over an expression such as `ns::kernel<T, (A > B)>`, `table[i]` or `(*pointer)`.
    """
    start = None
    while True:
        end = _before_spaces(code, end)
        last = code[end - 1]
        # Accept parentheses only at the very end of the callee. Any earlier ones belong to an `if (...)` or similar.
        if last in ">]" or (last == ")" and start is None):
            start = tokens.find_opening(code, end - 1)
            if code[start] == "(":
                return start
            end = start
            continue
        name = re.search(r"\w+$", code[max(0, end - _LONGEST_NAME) : end])
        if not name or name[0] in ("else", "do", "return"):
            return start
        start = end - len(name[0])
        end = _before_spaces(code, start)
        operator = next((word for word in ("::", "->", ".") if code.endswith(word, 0, end)), None)
        if operator is None:
            return start
        end -= len(operator)
        start = end


def _before_spaces(code: str, end: int) -> int:
    while end and code[end - 1].isspace():
        end -= 1
    return end
