"""Loads binaries, and reuses them so that loading one source repeatedly does not exhaust the process's memory.

A binary without variables is loaded once. Any other is loaded once for each `kilnjit.Library`, which must start with
fresh variables. recycling.py may reuse or unload such a loaded copy (an *instance*) after its Library is collected.
"""

from __future__ import annotations

from _weakref import ref  # The same as weakref.ref, without that module's import time.
from typing import TYPE_CHECKING

from kilnjit import _devices
from kilnjit._devices.host import loader
from kilnjit._system import counters, threads
from kilnjit._system.hashing import digest
from kilnjit._variables.instance import Instance, InstancePool, has_variables

if TYPE_CHECKING:
    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import LoadedKernels
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.recipe import Recipe

KEPT_COUNT = 8  # This many instances of each binary are never unloaded, so most programs never unload anything.

_lock = threads.Lock()
_without_variables: dict[tuple[str, str], LoadedLibrary | LoadedKernels] = {}
_pools: dict[tuple[str, str], InstancePool] = {}


def take(recipe: Recipe, artifact: Artifact, owner: object, siblings: list[Instance]) -> Instance:
    """Return an instance of a binary whose variables still have their initial values."""
    key = (recipe.backend, digest(artifact.binary))
    with _lock.held():
        if not has_variables(artifact):
            if key in _without_variables:
                return _reused(recipe, artifact, _without_variables[key])
            _without_variables[key] = _load(recipe, artifact)
            return Instance(recipe, artifact, _without_variables[key])

        pool = _pools.setdefault(key, InstancePool())
        spare = None
        if pool.loaded_count:
            from kilnjit._variables import recycling

            spare = recycling.make_room(pool, recipe.label)
        if spare:
            instance = _reused(recipe, artifact, spare.module)
        else:
            instance = Instance(recipe, artifact, _load(recipe, artifact))
            pool.loaded_count += 1
            instance.may_be_unloaded = pool.loaded_count > KEPT_COUNT
        instance.owner = ref(owner)
        instance.siblings = siblings
        pool.instances.append(instance)
        return instance


def _load(recipe: Recipe, artifact: Artifact) -> LoadedLibrary | LoadedKernels:
    platform = _devices.for_recipe(recipe)
    load = platform.load_kernels if recipe.is_device_code else platform.load_library
    module = load(artifact, recipe)
    counters.loads.add()
    return module


def _reused(recipe: Recipe, artifact: Artifact, module: LoadedLibrary | LoadedKernels) -> Instance:
    if not recipe.is_device_code:
        loader.check_dependencies(artifact, recipe)  # Fail as a real load would.
    return Instance(recipe, artifact, module)
