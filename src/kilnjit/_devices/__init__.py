"""Devices load binaries, hold memory, launch kernels and time them. Start at platform.py.

To add a kind of device, add a subpackage whose `platform.py` defines `PLATFORM`, and list its name in NAMES.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from kilnjit import _toolchains
from kilnjit.errors import Error

if TYPE_CHECKING:
    from collections.abc import Iterator

    from kilnjit._devices.device import Device
    from kilnjit._devices.platform import Platform
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings

NAMES = ["host", "cuda", "ascend", "triton"]
FOREIGN_MEMORY = "foreign"  # Memory that no platform can use.


def get(name: str) -> Platform:
    """Return the named platform. Platforms are imported lazily, so start-up pays only for those that are used."""
    platform: Platform = importlib.import_module(f"{__name__}.{name}.platform").PLATFORM
    return platform


def every() -> Iterator[Platform]:
    return map(get, NAMES)


def for_recipe(recipe: Recipe) -> Platform:
    """Return the platform that runs a recipe's binary."""
    return get(_toolchains.get(recipe.backend).platform_for(recipe.target))


def open_captured(manifest: Manifest, device: int) -> Device:
    """Open device number `device` to replay a captured call. If the call used no device, open the host instead."""
    return get(manifest.platform).open_device(device if manifest.uses_device else -1)


def for_memory(memory: str) -> Platform:
    """Return the platform that owns a kind of memory, such as "cuda". If none does, return the host platform."""
    return next((platform for platform in every() if memory in platform.memories), get("host"))


def memory_named_by(device_type: int) -> str:
    """Return kilnjit's name for the kind of memory with this DLPack device type."""
    for platform in every():
        for memory, own_type in platform.memories.items():
            if own_type == device_type:
                return memory
    return FOREIGN_MEMORY


def choose_target(backend_name: str, arch: str, settings: Settings, device: int | None = None) -> tuple[str, ...]:
    """Return the target from `arch=`, else from KILNJIT_ARCH, else by asking the device. There is no default."""
    backend = _toolchains.get(backend_name)
    if not backend.has_targets:
        return ()
    for text, origin in ((arch, "arch="), (settings.get("KILNJIT_ARCH"), "KILNJIT_ARCH")):
        if text and text.lower() != "native":
            return backend.parse_target(text, origin)
    try:
        native = get(backend_name).native_target(device)
    except Error as error:
        return backend.target_without_device(error, settings)
    return backend.parse_target(native, "the device")
