"""Launches kernels from the copy that a .cu file's host library has, so that both see the same device variables.

The CUDA runtime loads that copy. It knows each kernel and variable by the address of its stand-in in the host code.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p

from kilnjit import _core
from kilnjit._backends.cuda.loader import CudaKernels, CudaLibrary
from kilnjit._bindings import symbols
from kilnjit._call import driver
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.elf import FUNCTION, OBJECT, read_elf

# With one of these statuses the runtime cannot start, so the host functions cannot reach any device variable either.
_DRIVER_IS_TOO_OLD = (35, 36)
_RuntimeFunction = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p)


def find(library: CudaLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe) -> SharedKernels | None:
    """Return the library's copy of the artifact's kernels, or None unless it surely has them and their variables."""
    elf = read_elf(library_artifact.binary)
    if elf is None:
        return None
    # The two builds mangle private names differently, so the symbols are matched by how the source spells them.
    offsets: dict[str, set[int]] = {}
    for symbol in elf.symbols:
        if symbol.section and symbol.type in (FUNCTION, OBJECT):
            offsets.setdefault(symbols.readable(symbol.name), set()).add(symbol.value)
    needed = [entry.symbol for entry in artifact.report.entries if not entry.problem]
    needed += [variable.symbol for variable in artifact.report.variables if variable.is_state]
    if any(len(offsets.get(symbols.readable(symbol), ())) != 1 for symbol in needed):
        return None
    base = _core.library_base(library.handle)
    addresses = {name: base + min(found) for name, found in offsets.items() if len(found) == 1}
    return SharedKernels(artifact, recipe, library.handle, addresses)


class SharedKernels(CudaKernels):
    """If the runtime cannot give a kernel or a variable, this warns, and uses a copy of its own."""

    def __init__(self, artifact: Artifact, recipe: Recipe, library: int, addresses: dict[str, int]) -> None:
        super().__init__(artifact, recipe)
        self._library = library
        self._addresses = addresses

    def _function(self, symbol: str, device: int, context: int) -> int:
        function = c_void_p()
        if self._ask_runtime("cudaGetFuncBySymbol", function, symbol):
            return function.value or 0
        return super()._function(symbol, device, context)

    def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
        address = c_void_p()
        size = c_size_t()
        has_address = self._ask_runtime("cudaGetSymbolAddress", address, symbol)
        if has_address and self._ask_runtime("cudaGetSymbolSize", size, symbol):
            return address.value or 0, size.value
        return super().variable(symbol, device, context)

    def _ask_runtime(self, name: str, answer: c_void_p | c_size_t, symbol: str) -> bool:
        """Call a function of the runtime that writes an answer about a symbol, and say whether it has succeeded."""
        stand_in = self._addresses.get(symbols.readable(symbol))
        if stand_in is None:  # This is a constant, which is the same in both copies.
            return False
        function = _RuntimeFunction(_core.symbol_address(self._library, name))
        with driver.allowed_during_capture():
            status = function(byref(answer), stand_in)
        if status and status not in _DRIVER_IS_TOO_OLD:
            log.warn_once(
                self,
                f"the kernels of {self._recipe.label} have their own copy of its device variables, apart from the host "
                f"functions', because {name} failed with {driver.status_text(status, self._library)}.",
            )
        return not status
