"""Loads a cubin or fatbin into each CUDA context that launches its kernels."""

from __future__ import annotations

import re
from collections.abc import Mapping
from ctypes import c_void_p
from typing import TYPE_CHECKING

from kilnjit._devices.cuda import driver
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import threads

if TYPE_CHECKING:
    from kilnjit._system.elf import ElfSymbol

_STATIC_SYMBOL = r"__nv_static_|_INTERNAL_|_GLOBAL__N_"


class CudaKernels:
    """Implements LoadedKernels for CUDA. Each context loads its own module, and so has its own device variables."""

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self._image = artifact.binary
        self._recipe = recipe
        self._modules_by_context: dict[int, int] = {}
        self._redirected: dict[tuple[int, str], tuple[int, int]] = {}  # (context, symbol) -> (address, size)
        self._lock = threads.Lock()

    def kernel(self, symbol: str, device: int, context: int) -> tuple[int, tuple[int, ...]]:
        function = self._function(symbol, device, context)
        shape = driver.required_cluster(function)
        if shape == (1, 1, 1):
            return function, shape
        from kilnjit._devices.cuda import clusters

        # The driver does not report whether this kernel's grid counts blocks or clusters, so read that from the cubin.
        declared = clusters.required(self._image, symbol, driver.capability(device))
        cluster = clusters.Cluster(shape, declared.grid_counts_clusters)
        if not cluster.is_portable:
            driver.call("cuFuncSetAttribute", c_void_p(function), driver.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function, cluster.grid_unit

    def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
        if (context, symbol) in self._redirected:
            return self._redirected[context, symbol]
        with driver.allowed_during_capture():
            return driver.module_variable(self._module(device, context), symbol)

    def redirect(self, locations: Mapping[str, tuple[int, int]], device: int, context: int) -> bool:
        from kilnjit._devices.cuda import redirection

        addresses = {symbol: address for symbol, (address, _) in locations.items()}
        image = redirection.redirected(self._image, driver.capability(device), addresses)
        with self._lock.held():
            if image is None or context in self._modules_by_context:
                return False
            self._module(device, context, image)
            self._redirected |= {(context, symbol): location for symbol, location in locations.items()}
        return True

    def movable_variables(self) -> dict[str, int]:
        return {symbol.name: symbol.size for symbol in self._symbols() if not _is_constant(symbol)}

    def constants(self) -> set[str]:
        return {symbol.name for symbol in self._symbols() if _is_constant(symbol)}

    def is_static(self, symbol: str) -> bool:
        return bool(re.search(_STATIC_SYMBOL, symbol))

    def _symbols(self) -> list[ElfSymbol]:
        from kilnjit._system import elf

        cubin = next(elf.embedded(self._image), None)
        return list(cubin.symbols) if cubin else []

    def _function(self, symbol: str, device: int, context: int) -> int:
        return driver.module_function(self._module(device, context), symbol)

    def _module(self, device: int, context: int, edited_image: bytes | None = None) -> int:
        """Return the context's module, loading it on first use. The context must be current."""
        with self._lock.held():
            if context not in self._modules_by_context:
                built_for = ", ".join(f"sm_{target}" for target in self._recipe.target)
                self._modules_by_context[context] = driver.load_module(
                    edited_image or self._image, self._recipe.label, built_for, device
                )
        return self._modules_by_context[context]


def _is_constant(symbol: ElfSymbol) -> bool:
    return bool(symbol.section and symbol.section.name.startswith(".nv.constant"))
