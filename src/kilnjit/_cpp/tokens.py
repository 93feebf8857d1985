"""The lexical part of every scan of C++: comments, literals, directives, tokens and brackets.

The bracket functions take either a list of tokens or a string, where each character is a token. Remove comments and
literals first, with `code_of` or `masked`.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence

# An unclosed comment matches to the end of the text, and an unclosed string to the end of its line. A regex that
# required the closing delimiter would scan ahead and fail at every unclosed one, which takes quadratic time.
COMMENT_OR_LITERAL = re.compile(
    r"//[^\n]*"  # line comment
    r"|/\*.*?(?:\*/|\Z)"  # block comment
    r'|\b(?:u8|[uUL])?R"([^()\s]{0,16})\(.*?(?:\)\1"|\Z)'  # raw string
    r'|"(?:\\.|[^"\\\n])*"?'  # string
    r"|\b\d[\w']*"  # number, so that the quote in 1'000 does not start a character literal
    r"|'(?:\\.|[^'\\\n]){1,10}'",  # character
    re.S,
)
TOKEN = re.compile(r"^[ \t]*#[^\n]*|\w+|::|->|\.\.\.|&&|\[\[|\S", re.M)  # A whole directive is one token.
DIRECTIVE = r"(?m)^[ \t]*#[ \t]*(\w*)(.*)"  # Captures the keyword and the rest of the line.
DEFINE = r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)"  # Captures the macro's name and the rest of the line.

_IDENTIFIER = r"\b[^\W\d]\w*"
_CHARACTER_OR_OPERATOR = r"(?s)<<|->|[<>]=|."  # The < and > in these operators are not brackets.
_CLOSERS = {"(": ")", "[": "]", "{": "}", "[[": "]"}
_OPENERS_WITH_ANGLE = {*_CLOSERS, "<"}
_MIRRORED = str.maketrans("()[]{}<>", ")(][}{><")


def code_of(source: bytes) -> str:
    """Return the source with continued lines joined, a space for each comment, and "" for each string."""
    return COMMENT_OR_LITERAL.sub(_placeholder, _logical_lines(source))


def emptied_literals(source: bytes) -> list[str]:
    """Return the original text of each literal that `code_of(source)` replaced with an empty string literal."""
    return [match[0] for match in COMMENT_OR_LITERAL.finditer(_logical_lines(source)) if _placeholder(match) == '""']


def _logical_lines(source: bytes) -> str:
    text = source.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\\\n", "")


def _placeholder(match: re.Match[str]) -> str:
    """Return the replacement for a match. Keep numbers, and character literals that cannot be mistaken for code."""
    text = match[0]
    if text[0].isdigit() or (text[0] == "'" and text[1] not in "{}()#;," and '"' not in text):
        return text
    return " " if text[0] == "/" else '""'


def masked(text: str) -> str:
    """Replace comments, strings and character literals with spaces, so that offsets and line numbers stay the same."""
    return COMMENT_OR_LITERAL.sub(lambda match: match[0] if match[0][0].isdigit() else re.sub(".", " ", match[0]), text)


def without_directives(code: str) -> str:
    """Replace directives with spaces, so that offsets stay the same."""
    return re.sub(DIRECTIVE, lambda line: " " * len(line[0]), code)


def identifiers(code: str) -> set[str]:
    return set(re.findall(_IDENTIFIER, code))


def base_name(name: str) -> str:
    """Return "f" for "ns::f<float>"."""
    return name.partition("<")[0].rpartition("::")[2]


def find_closing(tokens: Sequence[str], opening: int) -> int:
    """Return the index of the bracket that closes the one at `opening`, or `len(tokens)` if there is none."""
    opener = tokens[opening]
    if opener == "<":
        return _find_closing_angle(tokens, opening)
    depth = 1
    position = opening
    while depth > 0:  # `index` is many times faster than a Python loop over each character of a function's body.
        try:
            closing = tokens.index(_CLOSERS[opener], position + 1)
        except ValueError:
            return len(tokens)
        depth += tokens[position + 1 : closing].count(opener) - 1
        position = closing
    return position


def _find_closing_angle(tokens: Sequence[str], opening: int) -> int:
    depth = 0
    for index in top_level(tokens, opening, _CLOSERS):  # Inside other brackets, < and > are comparisons.
        if tokens[index] == "<":
            depth += 1
        elif tokens[index] == ">":
            depth -= 1
        if depth == 0:
            return index
    return len(tokens)


def find_opening(code: str, closing: int) -> int:
    """Return the offset of the bracket that opens the one at `closing`, or 0 if there is none."""
    backwards = code[closing::-1].translate(_MIRRORED)
    return max(closing - find_closing(backwards, 0), 0)


def top_level(tokens: Sequence[str], start: int, openers: Container[str]) -> Iterator[int]:
    """Yield the indices from `start` on. After a bracket in `openers`, skip its contents and its closing bracket."""
    index = start
    while index < len(tokens):
        yield index
        if tokens[index] in openers:
            index = find_closing(tokens, index)
        index += 1


def find_separator(tokens: Sequence[str], start: int, separators: Container[str], counts_angles: bool = True) -> int:
    """Return the index of the next separator outside brackets, or `len(tokens)` if there is none."""
    for index in top_level(tokens, start, _OPENERS_WITH_ANGLE if counts_angles else _CLOSERS):
        if tokens[index] in separators:
            return index
    return len(tokens)


def split(text: str, separator: str = ",", counts_angles: bool = True) -> list[str]:
    """Split text at each separator outside brackets, and strip the items. Blank text has no items."""
    tokens = re.findall(_CHARACTER_OR_OPERATOR, text)
    closers = ")]}>" if counts_angles else ")]}"
    items = []
    start = 0
    while start <= len(tokens):
        end = find_separator(tokens, start, [separator, *closers], counts_angles)
        if tokens[end : end + 1] != [separator]:  # A stray closing bracket hides the nesting, so stop splitting.
            end = len(tokens)
        items.append("".join(tokens[start:end]).strip())
        start = end + 1
    return items if text.strip() else []
