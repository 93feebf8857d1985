"""Finds out whether a library would register something that the process has already, which torch answers by aborting.

A library registers things while it loads, where no exception can be caught. A scan of the binary says whether there is
a risk, and a trial load in a fork then decides.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from kilnjit._api.binary import Binary
from kilnjit._system import forks

# A binary has one of these texts if it registers a class, a fallback, an operator in an older way, or an entry of a
# c10::Registry. None of those can be registered twice.
_MARKS = (
    b"6detail10class_base",
    b"registerCustomClass",
    b"7Library9_fallback",
    b"17RegisterOperators",
    b"16registerOperator",
    b"RegisterPrivateUse1HooksInterface",
    b"Key already registered",
)
_DEFINES_OPERATORS = (b"7Library4_def", b"aoti_torch_library_def")
_ABOUT_A_REPEAT = r"(?i)already|duplicate|multiple|twice|only a single|only .*once"
_TRIAL_SECONDS = 10


def kinds_in(name: str, binary: Binary) -> set[object]:
    """Return the ways in which an extension may register something for good."""
    with_torch = [mark for mark in _MARKS if mark in binary.artifact.binary]
    with_own_libraries = [(name, folder) for folder in binary.recipe.run_paths]
    return {*with_torch, *with_own_libraries}


def defines_operators(binary: Binary) -> bool:
    return any(mark in binary.artifact.binary for mark in _DEFINES_OPERATORS)


def may_define(binary: Binary, operators: Iterable[str]) -> bool:
    """Say whether a binary may define one of these operators, whose names are like "namespace::name"."""
    if not defines_operators(binary):
        return False
    content = binary.artifact.binary
    return any(all(part.encode() in content for part in operator.split("::")) for operator in operators)


def find_repeat(load: Callable[[], object]) -> str:
    """Try a load in a fork. Return the message with which a repeated registration ends it, or "".

    Any other end proves nothing, because a fork has neither the threads nor the GPU of its parent.
    """
    for line in forks.last_words(load, _TRIAL_SECONDS).splitlines():
        if re.search(_ABOUT_A_REPEAT, line):
            return line.strip().removeprefix("what():").strip()
    return ""
