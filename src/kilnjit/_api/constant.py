"""Implements `constant`."""

from __future__ import annotations

from typing import Any

from kilnjit._api import queries
from kilnjit._api.library import Library, program_of
from kilnjit._system import log
from kilnjit.errors import ArgumentError, Error


def constant(library: Library, expression: str, /) -> Any:
    """Return the value of a C++ constant expression, such as "kTile" or "sizeof(Params)", as a number, bool or str.

    The expression is evaluated after the library's source, by the compiler. Nothing is loaded or run.
    """
    if not isinstance(library, Library):
        raise ArgumentError(f"constant needs a Library, but got {library!r}.")
    if not isinstance(expression, str):
        raise ArgumentError(f"constant needs a C++ expression as a str, but got {expression!r}.")
    try:
        return queries.constant(program_of(library), expression)
    except Error as error:
        log.hide_frames(error)
        raise
