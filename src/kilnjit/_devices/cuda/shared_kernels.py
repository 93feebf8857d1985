"""Lets kernels launched from Python share device variables with the host functions of the same .cu file.

The file is built twice: as a cubin, and as a host library that embeds its own copy of the kernels and variables. To
share the variables, kilnjit launches the library's copy, which the CUDA runtime loads. The runtime identifies each
kernel and variable by its *host symbol*, a placeholder of the same name that nvcc puts in the host code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from kilnjit._cpp import demangling
from kilnjit._devices.cuda import runtime
from kilnjit._devices.cuda.kernels import CudaKernels
from kilnjit._devices.host.loader import LoadedLibrary
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import FUNCTION, OBJECT, read_elf
from kilnjit.errors import LoadError

T = TypeVar("T")


def find(
    library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
) -> SharedKernels | None:
    """Return the library's copy of `artifact`'s kernels. Return None if a needed symbol is missing or ambiguous."""
    elf = read_elf(library_artifact.binary)
    if elf is None:
        return None
    # The library and the cubin mangle internal-linkage names differently, so match symbols by their demangled names.
    offsets: dict[str, set[int]] = {}
    for symbol in elf.symbols:
        if symbol.section and symbol.type in (FUNCTION, OBJECT):
            offsets.setdefault(demangling.readable(symbol.name), set()).add(symbol.value)
    needed = [entry.symbol for entry in artifact.report.entries if not entry.problem]
    needed += [variable.symbol for variable in artifact.report.variables if variable.is_state]
    if any(len(offsets.get(demangling.readable(symbol), ())) != 1 for symbol in needed):
        return None
    addresses = {name: library.base + min(found) for name, found in offsets.items() if len(found) == 1}
    return SharedKernels(artifact, recipe, library.handle, addresses)


class SharedKernels(CudaKernels):
    def __init__(self, artifact: Artifact, recipe: Recipe, library: int, addresses: dict[str, int]) -> None:
        super().__init__(artifact, recipe)
        self._library = library
        self._addresses = addresses

    def _function(self, symbol: str, device: int, context: int) -> int:
        return self._ask(runtime.function, symbol) or super()._function(symbol, device, context)

    def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
        return self._ask(runtime.variable, symbol) or super().variable(symbol, device, context)

    def _ask(self, question: Callable[[int, int], T], symbol: str) -> T | None:
        """Look up a symbol through the CUDA runtime. Return None to fall back to the standalone cubin."""
        host_symbol = self._addresses.get(demangling.readable(symbol))
        if host_symbol is None:  # Host functions cannot use this symbol, so there is nothing to share.
            return None
        try:
            return question(self._library, host_symbol)
        except runtime.RuntimeFailure as failure:
            if failure.cannot_start:  # Without a working runtime, host functions cannot use device variables anyway.
                return None
            raise LoadError(
                f"the kernels of {self._recipe.label} cannot share its device variables with its host functions: "
                f"{failure}."
            ) from None
