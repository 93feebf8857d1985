"""Loads binaries so that loading one source again and again does not fill the process.

A binary with no variables is loaded once. Any other is loaded for each library, which must start with fresh variables.
Once that library is gone, recycling.py may use its instance again, or unload it.
"""

from __future__ import annotations

from _weakref import ref  # The same as weakref.ref, without that module's import time.
from typing import TYPE_CHECKING

from kilnjit import _devices
from kilnjit._system import counters, threads
from kilnjit._system.hashing import digest
from kilnjit._variables.instance import Instance, Loan, Stock, has_variables

if TYPE_CHECKING:
    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import LoadedKernels
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.recipe import Recipe

KEPT_COUNT = 8  # So many instances of a binary are never unloaded, so that few programs ever see an unloading.

_lock = threads.Lock()
_without_variables: dict[tuple[str, str], LoadedLibrary | LoadedKernels] = {}
_stocks: dict[tuple[str, str], Stock] = {}


def take(recipe: Recipe, artifact: Artifact, borrower: object, siblings: list[Instance]) -> Instance:
    """Return an instance of a binary whose variables are as the source initialises them."""
    key = (recipe.backend, digest(artifact.binary))
    with _lock.held():
        if not has_variables(artifact):
            if key in _without_variables:
                return _used_again(recipe, artifact, _without_variables[key])
            _without_variables[key] = _load(recipe, artifact)
            return Instance(recipe, artifact, _without_variables[key])

        stock = _stocks.setdefault(key, Stock())
        spare = None
        if stock.loaded_count:
            from kilnjit._variables import recycling

            spare = recycling.make_room(stock, recipe.label)
        if spare:
            instance = _used_again(recipe, artifact, spare.module)
        else:
            instance = Instance(recipe, artifact, _load(recipe, artifact))
            stock.loaded_count += 1
            instance.may_be_unloaded = stock.loaded_count > KEPT_COUNT
        stock.loans.append(Loan(instance, ref(borrower), siblings))
        return instance


def _load(recipe: Recipe, artifact: Artifact) -> LoadedLibrary | LoadedKernels:
    platform = _devices.for_recipe(recipe)
    load = platform.load_kernels if recipe.is_device_code else platform.load_library
    module = load(artifact, recipe)
    counters.loads.add()
    return module


def _used_again(recipe: Recipe, artifact: Artifact, module: LoadedLibrary | LoadedKernels) -> Instance:
    instance = Instance(recipe, artifact, module)
    if instance.is_host_code:
        instance.library.check_dependencies(artifact, recipe)
    return instance
