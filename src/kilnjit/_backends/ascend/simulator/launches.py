"""Turns `kernel<<<blocks, l2, stream>>>(arguments)` into a call of the simulator's loop over blocks.

It works on preprocessed text, so launches in headers and macros are found too. No line break is added or lost.
"""

from __future__ import annotations

import re

from kilnjit._bindings.scan import NOISE
from kilnjit.errors import CompileError

_CLOSERS = {">": "<", ")": "(", "]": "["}


def masked(text: str) -> str:
    """The text with spaces in place of its comments and literals, so that positions hold."""
    return NOISE.sub(lambda match: match[0] if match[0][0].isdigit() else re.sub(r".", " ", match[0]), text)


def rewrite(text: str) -> str:
    code = re.sub(r"(?m)^#.*", lambda line: " " * len(line[0]), masked(text))
    parts, done = list[str](), 0
    for opening in re.finditer(r"<<\s*<", code):
        if code[: opening.start()].rstrip().endswith("operator"):
            continue
        start = _start_of_callee(code, opening.start())
        closing = re.compile(r">>\s*>(?=\s*\((\s*\))?)").search(code, opening.end())
        if start is None or not closing or ";" in code[opening.end() : closing.start()]:
            raise CompileError(f"this launch is not of the form kernel<<<...>>>(...): {text[opening.start() :][:80]}")
        arguments = code.index("(", closing.end())
        # The arguments are evaluated once, and each block gets its own copies.
        parts += (
            text[done:start],
            "::kilnjit_simulator::launch([&](auto... kj_arguments) { ",
            text[start : opening.start()],
            "(kj_arguments...); }, ::kilnjit_simulator::Blocks(",
            text[opening.end() : closing.start()],
            ")" if closing[1] else "), ",
            text[closing.end() : arguments],
        )
        done = arguments + 1
    return "".join([*parts, text[done:]])


def _start_of_callee(code: str, end: int) -> int | None:
    """Of the likes of `ns::kernel<T, (A > B)>`, `table[i]` or `(*pointer)`, reading backwards."""
    start = None
    while True:
        end = _before_spaces(code, end)
        if code[end - 1] in _CLOSERS and (start is None or code[end - 1] != ")"):
            start = end = _opener(code, end - 1)
            if code[start] == "(":
                return start
            continue
        name = re.search(r"\w+$", code[max(0, end - 1000) : end])
        if not name or name[0] in ("else", "do", "return"):
            return start
        start = end - len(name[0])
        end = _before_spaces(code, start)
        if not (joint := next((word for word in ("::", "->", ".") if code.endswith(word, 0, end)), None)):
            return start
        start = end = end - len(joint)


def _before_spaces(code: str, end: int) -> int:
    while end and code[end - 1].isspace():
        end -= 1
    return end


def _opener(code: str, closer: int) -> int:
    at = closer - 1
    while at > 0 and code[at] != _CLOSERS[code[closer]]:
        nested = code[at] in ")]" or code[at] == code[closer]
        at = (_opener(code, at) if nested else at) - 1
    return max(at, 0)
