"""Loads the host code of a .cu file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from kilnjit import _core
from kilnjit._devices.host.loader import LoadedLibrary
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolkits, wheels
from kilnjit.errors import ToolchainError


class CudaLibrary(LoadedLibrary):
    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        _preload(artifact, "cudart")
        for flag in recipe.link_flags:
            if flag.removeprefix("-l") in wheels.LIBRARIES:
                _preload(artifact, flag.removeprefix("-l"))
        super().__init__(artifact, recipe)

    def device_variable(self, offset: int) -> tuple[int, int] | None:
        from kilnjit._devices.cuda import runtime

        return runtime.find_variable(self.handle, self.base + offset)


def _preload(artifact: Artifact, library: str) -> None:
    """Try to load an NVIDIA library, such as "cudart", if the binary needs the library and it is not loaded yet.

    The binary's rpath may not find the library: the toolkit may have moved, or the binary came from another machine.
    """
    needed = re.search(rb"lib%s\.so\.\d+" % library.encode(), artifact.binary)
    if not needed:
        return
    name = needed[0].decode()
    if _is_loaded(name):
        return
    with contextlib.suppress(OSError, ToolchainError):
        for path in _candidates(artifact, name):
            if path.endswith(f"/{name}") and os.path.exists(path):
                _core.open_library(os.fsencode(path))
                return


def _candidates(artifact: Artifact, name: str) -> Iterator[str]:
    yield from artifact.real_inputs()
    for toolkit in toolkits.search(settings.read()):
        yield from (f"{folder}/{name}" for folder in toolkit.library_folders)
    yield from (f"{root}/lib/{name}" for root in wheels.roots())


def _is_loaded(name: str) -> bool:
    with open("/proc/self/maps") as maps:
        return f"/{name}" in maps.read()
