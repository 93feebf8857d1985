"""Redirects a loaded library's calls of the functions that it imports, so that Python sees them.

The library's table of imports (its GOT) is patched for good, so only a sandbox process may do this. Other libraries'
calls of the same functions are unaffected.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kilnjit import _core
from kilnjit._system import elf
from kilnjit._system.elf import Elf

Words = tuple[int, ...]  # A call's arguments, as eight machine words. Those past the last argument hold garbage.
# A handler gets the real function and the arguments. It returns the call's result, or None to run the real function.
Handler = Callable[[Callable[..., int], Words], int | None]

_Function = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * 8)
_libc = ctypes.CDLL(None, use_errno=True)


class Hook(NamedTuple):
    """Handlers run only on the thread that has called `_core.activate_hooks`."""

    handler: Handler | None
    # The function frees its first argument. If that came from `_core.lend_address`, only the handler runs, and the
    # address is reported by `_core.take_returned_addresses`. Otherwise only the real function runs.
    frees: bool = False


class Importer(NamedTuple):
    """A loaded library."""

    handle: int
    elf: Elf

    @staticmethod
    def of_file(path: str) -> Importer:
        return Importer(_core.open_library(os.fsencode(path)), elf.mapped(path))

    def redirect(self, hooks: Mapping[str, Hook]) -> None:
        """Install each hook whose function the library imports."""
        base = _core.library_base(self.handle)
        for offset, name in self.elf.imports():
            if name in hooks and (real := _core.symbol_address(self.handle, name)):
                _overwrite(base + offset, _hook_address(real, hooks[name]))


@functools.cache
def _hook_address(real: int, hook: Hook) -> int:
    handler = functools.partial(hook.handler, _Function(real)) if hook.handler else None
    return _core.make_hook(real, handler, hook.frees)


def _overwrite(slot: int, address: int) -> None:
    page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
    if _libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ctypes.c_uint64.from_address(slot).value = address
