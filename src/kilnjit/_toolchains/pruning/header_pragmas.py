"""Finds `#pragma once` and `#pragma pop_macro` in headers, since the preprocessor's output does not show them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from kilnjit._system import threads

ANY_MACRO = b""  # Stands for the name in a `pop_macro` whose argument is not a string literal.

_ONCE = re.compile(rb"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
_POP = re.compile(rb'pop_macro(?:\s*\(\s*\\?"(\w+))?')

# Threads take turns: reading thousands of small files in parallel is slower, because they contend for the GIL.
_lock = threads.Lock()


class Pragmas(NamedTuple):
    once_only: list[bytes]  # The headers that have `#pragma once`.
    popped_macros: set[bytes]  # `#pragma pop_macro` may have changed these.


def of(folder: str, paths: Iterable[bytes]) -> Pragmas:
    found = Pragmas([], set())
    with _lock.held():
        for path in paths:
            with open(os.path.join(os.fsencode(folder), path), "rb", buffering=0) as file:
                text = file.read()
            if b"once" in text and _ONCE.search(text):
                found.once_only.append(path)
            if b"pop_macro" in text:
                found.popped_macros.update(_POP.findall(text))
    return found
