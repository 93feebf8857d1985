"""Picks out the flags of g++ that only its preprocessor uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

FORCED_INCLUDES = ("-include", "-imacros")
_ALL = ("-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "-fmacro-prefix-map=", *FORCED_INCLUDES)


def without(words: Iterable[str], flags: tuple[str, ...]) -> list[str]:
    """Return the words without these flags, each of which has its value attached or in the next word."""
    kept = []
    rest = iter(words)
    for word in rest:
        if word in flags:
            next(rest, None)
        elif not word.startswith(flags):
            kept.append(word)
    return kept


def without_any(words: Iterable[str]) -> list[str]:
    return without(words, _ALL)


def system_folders(words: Iterable[str]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if word.startswith("-isystem"):
            yield word.removeprefix("-isystem") or next(rest, "")
