"""Queries the CUDA runtime for the kernels and device variables of a loaded host library.

nvcc puts a placeholder in the host code for each kernel and device variable. `host_symbol` is a placeholder's address,
and `library` is the host library's dlopen handle.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p

from kilnjit import _core
from kilnjit._devices.cuda import driver

_DRIVER_IS_TOO_OLD = (35, 36)
_Question = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p)


class RuntimeFailure(Exception):
    def __init__(self, function: str, status: int, library: int) -> None:
        super().__init__(f"{function} failed with {driver.status_text(status, library)}")
        self.cannot_start = status in _DRIVER_IS_TOO_OLD


def function(library: int, host_symbol: int) -> int:
    answer = c_void_p()
    _ask(library, "cudaGetFuncBySymbol", answer, host_symbol)
    return answer.value or 0


def variable(library: int, host_symbol: int) -> tuple[int, int]:
    """Return a variable's address and size in the current context."""
    address = c_void_p()
    size = c_size_t()
    _ask(library, "cudaGetSymbolAddress", address, host_symbol)
    _ask(library, "cudaGetSymbolSize", size, host_symbol)
    return address.value or 0, size.value


def find_variable(library: int, host_symbol: int) -> tuple[int, int] | None:
    """Do as `variable` does, but return None if the symbol is not a device variable's placeholder."""
    if not _core.symbol_address(library, "cudaGetSymbolAddress"):
        return None
    try:
        return variable(library, host_symbol)
    except RuntimeFailure:
        return None


def _ask(library: int, name: str, answer: c_void_p | c_size_t, host_symbol: int) -> None:
    with driver.allowed_during_capture():
        status = _Question(_core.symbol_address(library, name))(byref(answer), host_symbol)
    if status:
        # Clear the error, or the user's own code would get it from its next cudaGetLastError.
        ctypes.CFUNCTYPE(ctypes.c_int)(_core.symbol_address(library, "cudaGetLastError"))()
        raise RuntimeFailure(name, status, library)
