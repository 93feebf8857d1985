"""Finds and removes the g++ flags that affect only the preprocessor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

FORCED_INCLUDES = ("-include", "-imacros")
_SEARCH = ("-I", "-isystem", "-idirafter")
_ALL = ("-D", "-U", *_SEARCH, "-iquote", "-fmacro-prefix-map=", *FORCED_INCLUDES)


def without(words: Iterable[str], flags: tuple[str, ...] = _ALL) -> list[str]:
    """Remove `flags` and their values from `words`. The default is to remove all preprocessor flags."""
    kept = []
    rest = iter(words)
    for word in rest:
        if word in flags:
            next(rest, None)
        elif not word.startswith(flags):
            kept.append(word)
    return kept


def macro_of(flag: str) -> str | None:
    """Return the macro name in a flag such as `-DTILE=4` or `-UNDEBUG`."""
    match = re.match(r"-[DU](\w+)", flag, re.A)
    return match[1] if match else None


def joined(words: Iterable[str]) -> list[str]:
    """Write `-D NAME` as the one word `-DNAME`, and do the same for `-U` and `-I`."""
    rest = iter(words)
    return [word + next(rest, "") if word in ("-D", "-U", "-I") else word for word in rest]


def searched_folders(words: Iterable[str], flags: tuple[str, ...] = _SEARCH) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        if flag := next((flag for flag in flags if word.startswith(flag)), None):
            yield word.removeprefix(flag) or next(rest, "")
