"""The back ends, which compile sources. They know nothing of devices or of the cache.

Each back end is a folder here. Its `backend.py` defines `BACKEND`, which implements `protocol.Backend`. The table in
`_model/languages.py` maps each language to its back end.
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
    """Return the named back end. Back ends are imported lazily, so a process imports only those that it uses."""
    backend: Backend[Any] = importlib.import_module(f"{__name__}.{name}.backend").BACKEND
    return backend


def every() -> Iterator[Backend[Any]]:
    return map(get, languages.backends())


def parse_target(text: str, origin: str) -> tuple[Backend[Any], tuple[str, ...]]:
    """Return the first back end that can parse the target architecture `text`, and the parsed target."""
    refusals = []
    for backend in every():
        if backend.has_targets:
            try:
                return backend, backend.parse_target(text, origin)
            except ToolchainError as error:
                refusals.append(error)
    raise refusals[0]


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Any]:
    """Find the toolchain for one build. For a build against torch, add torch's folders to the toolchain's symlinks."""
    toolchain = get(recipe.backend).find_toolchain(recipe, settings, cached_probe)
    if recipe.may_be_pruned and settings.why_full_build:
        toolchain = toolchain._replace(identity=toolchain.identity | {"route": "full build"})
    elif settings.keeps_all_bodies:
        toolchain = toolchain._replace(identity=toolchain.identity | {"route": "short route with all bodies"})
    if not recipe.framework:
        return toolchain
    return toolchain._replace(links=toolchain.links | dict(recipe.framework.links))
