"""Loads the host code of a .cu file, and loads kernels into each context that launches them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

from kilnjit import _core
from kilnjit._devices.host.loader import LoadedLibrary
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import settings, threads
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

        with contextlib.suppress(runtime.RuntimeFailure):
            return runtime.variable(self.handle, self.base + offset)
        return None


class CudaKernels:
    """A cubin or fatbin. Each context loads its own copy, and so has its own variables."""

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self._image = artifact.binary
        self._recipe = recipe
        self._modules_by_context: dict[int, int] = {}
        self._redirected: dict[tuple[int, str], tuple[int, int]] = {}  # By context and symbol.
        self._lock = threads.Lock()

    def redirect(self, places: Mapping[str, tuple[int, int]], device: int, context: int) -> bool:
        from kilnjit._devices.cuda import driver, redirection

        addresses = {symbol: address for symbol, (address, _) in places.items()}
        image = redirection.redirected(self._image, driver.capability(device), addresses)
        with self._lock.held():
            if image is None or context in self._modules_by_context:
                return False
            self._module(device, context, image)
            self._redirected |= {(context, symbol): place for symbol, place in places.items()}
        return True

    def _module(self, device: int, context: int, edited_image: bytes | None = None) -> int:
        """Return the context's module, and load it at the first use. The context must be current."""
        from kilnjit._devices.cuda import driver

        with self._lock.held():
            if context not in self._modules_by_context:
                built_for = ", ".join(f"sm_{target}" for target in self._recipe.target)
                self._modules_by_context[context] = driver.load_module(
                    edited_image or self._image, self._recipe.label, built_for, device
                )
        return self._modules_by_context[context]

    def _function(self, symbol: str, device: int, context: int) -> int:
        from kilnjit._devices.cuda import driver

        return driver.module_function(self._module(device, context), symbol)

    def kernel(self, symbol: str, device: int, context: int) -> tuple[int, tuple[int, ...]]:
        from kilnjit._devices.cuda import driver

        function = self._function(symbol, device, context)
        shape = driver.required_cluster(function)
        if shape == (1, 1, 1):
            return function, shape
        from kilnjit._devices.cuda import clusters

        cluster = clusters.Cluster(shape)
        if not cluster.is_portable:
            driver.allow_large_clusters(function)
        # Only the binary says whether the grid counts blocks or clusters.
        in_cubin = clusters.required(self._image, symbol, driver.capability(device))
        cluster = cluster._replace(grid_counts_clusters=in_cubin.grid_counts_clusters)
        return function, cluster.grid_unit

    def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
        from kilnjit._devices.cuda import driver

        if (context, symbol) in self._redirected:
            return self._redirected[context, symbol]
        with driver.allowed_during_capture():
            return driver.module_variable(self._module(device, context), symbol)


def _preload(artifact: Artifact, library: str) -> None:
    """Try to load one of NVIDIA's libraries, such as "cudart", if the binary needs it and the process lacks it.

    The binary's run path may not lead to it: the toolkit may have moved since the build, or this is another machine.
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
