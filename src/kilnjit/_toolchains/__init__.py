"""Toolchains compile. They know nothing of devices or of the cache.

A back end is a folder here whose `backend.py` has `BACKEND`, an object that follows `protocol.Backend`. The table in
`_model/languages.py` says which one builds each language.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kilnjit._model import languages
from kilnjit.errors import ToolchainError

if TYPE_CHECKING:
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.protocol import Backend
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain


def get(name: str) -> Backend[Any]:
    """Return the back end of that name. It is imported at its first use, so a warm start pays for only one."""
    backend: Backend[Any] = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    return backend


def every() -> Iterator[Backend[Any]]:
    return map(get, languages.backends())


def parse_target(text: str, origin: str) -> tuple[Backend[Any], tuple[str, ...]]:
    """Return the back end that knows this target, and that back end's name for it."""
    refusals = []
    for backend in every():
        if backend.has_targets:
            try:
                return backend, backend.parse_target(text, origin)
            except ToolchainError as error:
                refusals.append(error)
    raise refusals[0]


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Any]:
    """Ask the recipe's back end for its toolchain, and add the folders of the recipe's framework to it."""
    toolchain = get(recipe.backend).find_toolchain(recipe, settings, cached_probe)
    if recipe.may_be_pruned and settings.why_full_build:
        toolchain = toolchain._replace(identity=toolchain.identity | {"route": "full build"})
    elif settings.keeps_all_bodies:
        toolchain = toolchain._replace(identity=toolchain.identity | {"route": "short route with all bodies"})
    if not recipe.framework:
        return toolchain
    return toolchain._replace(links=toolchain.links | dict(recipe.framework.links))
