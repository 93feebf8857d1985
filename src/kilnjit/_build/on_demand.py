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
    target = {name for names in _targets_by_device(text, devices) for name in names}
    if not target:
        summary = text.summary
        backend = _toolchains.get(summary.backend)
        built = ", ".join(map(backend.spell_target, summary.targets))
        wanted = ", ".join(map(backend.spell_target, devices))
        raise LoadError(f"{summary.name} was built for {built}, and cannot run on {wanted}. Build it for that target.")
    return tuple(sorted(target))


def module_with(symbol: str, text: DeviceText, devices: Sequence[str], settings: Settings) -> DeviceModule:
    """Return a module that holds a kernel or a variable."""
    target = target_for(text, devices)
    if len(target) > 1 and (joined := _joined_from_single_targets(symbol, text, devices, settings)):
        return joined
    alone = text.recipe(symbol, target)
    whole = text.recipe("", target)
    prebuilt = find(alone, settings) or find(whole, settings) or _in_remote(whole, settings)
    artifact = prebuilt or obtain(alone, settings)
    if needs_whole_source(artifact):
        artifact = obtain(whole, settings)
    if module := _module_in(artifact, symbol):
        return module
    raise LoadError(f"the device code of {text.summary.name} does not define it for {', '.join(target)}.")


def _module_in(artifact: Artifact, symbol: str) -> DeviceModule | None:
    return next((module for module in modules.unpack(artifact.binary) if symbol in module.symbols), None)


def _joined_from_single_targets(
    symbol: str, text: DeviceText, devices: Sequence[str], settings: Settings
) -> DeviceModule | None:
    """For devices of several architectures, join the code that was prebuilt for each. Return None if any is missing."""
    apart = []  # These modules share nothing with the source's other kernels.
    whole = []
    for target in _targets_by_device(text, devices):
        alone = find(text.recipe(symbol, target), settings)
        is_alone = alone and not needs_whole_source(alone)
        artifact = alone if is_alone else find(text.recipe("", target), settings)
        module = _module_in(artifact, symbol) if artifact else None
        if not (artifact and module):
            return None
        if is_alone or len(modules.unpack(artifact.binary)) > 1:
            apart.append(module)
        else:
            whole.append(module)
    if apart and whole:  # A kernel has one module for all devices, so no module could suit both kinds.
        return None
    symbols = sorted({name for module in whole for name in module.symbols}) or [symbol]
    code = _toolchains.get(text.summary.backend).join_code([module.code for module in apart or whole])
    return DeviceModule(symbols, code)


def _targets_by_device(text: DeviceText, devices: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the distinct targets whose code each device would run. Leave out a device that can run none."""
    backend = _toolchains.get(text.summary.backend)
    targets = {tuple(backend.code_for_device(text.summary.targets, device)) for device in devices}
    return sorted(targets - {()})


def needs_whole_source(artifact: Artifact) -> bool:
    """Say whether the build of one kernel found that the kernel cannot be compiled alone."""
    return artifact.binary == modules.pack([])


def _in_remote(recipe: Recipe, settings: Settings) -> Artifact | None:
    store = Store(settings)
    with contextlib.suppress(ToolchainError):
        return lookup.in_remote(lookup.key_recipe(recipe, store), store)
    return None
