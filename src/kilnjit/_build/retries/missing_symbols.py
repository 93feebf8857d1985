"""Rebuilds a library without its unreachable code, after loading has failed on an undefined symbol.

This helps if the symbol is used only by code that Python never calls, such as `main`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from kilnjit._model.recipe import DROP_UNREACHABLE, Recipe
from kilnjit.errors import MissingSymbolError, NotPrebuiltError

T = TypeVar("T")

# With these flags, the linker can drop each function and variable that the generated bindings do not reach.
_SEPARABLE_FLAGS = ("-ffunction-sections", "-fdata-sections", "-fvisibility=hidden")


def load_less(
    missing: MissingSymbolError, whole: Recipe, of_one: Callable[[], Recipe] | None, load: Callable[[Recipe], T]
) -> T:
    """Rebuild and load `whole` without unreachable code. If that fails, try `of_one()`, which binds one function."""
    try:
        return _load_reachable(missing, whole, load)
    except MissingSymbolError as still_missing:
        if not of_one:
            raise
        return _load_reachable(still_missing, of_one(), load)


def _load_reachable(missing: MissingSymbolError, recipe: Recipe, load: Callable[[Recipe], T]) -> T:
    host_flags = (*recipe.host_flags, *_SEPARABLE_FLAGS)
    try:
        return load(recipe._replace(host_flags=host_flags, link_flags=(*recipe.link_flags, DROP_UNREACHABLE)))
    except NotPrebuiltError:  # Rebuilding is forbidden. Report the undefined symbol, which is the real problem.
        raise missing from None
