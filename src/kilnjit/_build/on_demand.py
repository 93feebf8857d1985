"""Finds or compiles the code of a kernel that a binary has left for its first use."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kilnjit import _toolchains
from kilnjit._build import lookup
from kilnjit._build.obtain import find, obtain
from kilnjit._cache.store import Store
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import modules
from kilnjit._model.formats.device_text import DeviceText
from kilnjit._model.formats.modules import DeviceModule
from kilnjit._model.recipe import Recipe
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError, ToolchainError


def target_for(text: DeviceText, devices: Sequence[str]) -> tuple[str, ...]:
    """Return those of the package's targets whose code the devices would run. Raise LoadError if there are none."""
    summary = text.summary
    backend = _toolchains.get(summary.backend)
    target = {name for device in devices for name in backend.code_for_device(summary.targets, device)}
    if not target:
        built, wanted = (", ".join(map(backend.spell_target, names)) for names in (summary.targets, devices))
        raise LoadError(f"{summary.name} was built for {built}, and cannot run on {wanted}. Build it for that target.")
    return tuple(sorted(target))


def module_with(symbol: str, text: DeviceText, devices: Sequence[str], settings: Settings) -> DeviceModule:
    """Return a module that holds a kernel or a variable."""
    target = target_for(text, devices)
    alone = text.recipe(symbol, target)
    whole = text.recipe("", target)
    artifact = find(alone, settings) or find(whole, settings) or _in_remote(whole, settings) or obtain(alone, settings)
    if needs_whole_source(artifact):
        artifact = obtain(whole, settings)
    for module in modules.unpack(artifact.binary):
        if symbol in module.symbols:
            return module
    raise LoadError(f"the device code of {text.summary.name} does not define it for {', '.join(target)}.")


def needs_whole_source(artifact: Artifact) -> bool:
    """Say whether the build of one kernel found that the kernel cannot be compiled alone."""
    return artifact.binary == modules.pack([])


def _in_remote(recipe: Recipe, settings: Settings) -> Artifact | None:
    store = Store(settings)
    with contextlib.suppress(ToolchainError):
        return lookup.in_remote(lookup.key_recipe(recipe, store), store)
    return None
