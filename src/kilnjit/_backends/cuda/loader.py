"""Loads the host code of a .cu file, and loads kernels into each context that launches them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kilnjit import _core
from kilnjit._backends.cuda import toolkits
from kilnjit._backends.host import loader as host
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import settings, threads
from kilnjit.errors import ToolchainError

if TYPE_CHECKING:
    from kilnjit._call.driver import LoadedKernel


class CudaLibrary(host.HostLibrary):
    target = "cuda_host"

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        # The binary's run path is its builder's. The toolkit may have moved since, or this may be another machine.
        if (needed := re.search(rb"libcudart\.so\.\d+", artifact.binary)) and not _is_loaded(needed[0].decode()):
            with contextlib.suppress(OSError, StopIteration, ToolchainError):
                path = next(path for path in _runtimes(artifact) if path.endswith(f"/{needed[0].decode()}"))
                _core.open_library(os.fsencode(path))
        super().__init__(artifact, recipe)


def _runtimes(artifact: Artifact) -> Iterator[str]:
    yield from artifact.real_inputs()
    yield from (toolkit.library("libcudart") or "" for toolkit in toolkits.search(settings.read()))


def _is_loaded(name: str) -> bool:
    with open("/proc/self/maps") as maps:
        return f"/{name}" in maps.read()


class CudaKernels:
    """A cubin or fatbin. Each context has its own copy, and with it its own variables."""

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self._image, self._recipe = artifact.binary, recipe
        self._handles: dict[int, int] = {}
        self._lock = threads.Lock()

    def _module(self, device: int, context: int) -> int:
        """That context must be current."""
        from kilnjit._call import driver

        with self._lock.held():
            if context not in self._handles:
                built_for = ", ".join(f"sm_{target}" for target in self._recipe.target)
                self._handles[context] = driver.load_module(self._image, self._recipe.label, built_for, device)
        return self._handles[context]

    def kernel(self, symbol: str, device: int, context: int) -> LoadedKernel:
        from kilnjit._call import driver

        function = driver.module_function(self._module(device, context), symbol)
        if (shape := driver.required_cluster(function)) == (1, 1, 1):
            return driver.LoadedKernel(function, shape)
        from kilnjit._call import clusters

        cluster = clusters.Cluster(shape)
        if not cluster.is_portable:
            driver.allow_large_clusters(function)
        # Only the binary says what the grid counts.
        in_cubin = clusters.required(self._image, symbol, driver.capability(device))
        cluster = cluster._replace(grid_counts_clusters=in_cubin.grid_counts_clusters)
        return driver.LoadedKernel(function, cluster.grid_unit)

    def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
        from kilnjit._call import driver

        return driver.module_variable(self._module(device, context), symbol)
