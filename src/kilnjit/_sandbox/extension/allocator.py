"""Gives each tensor that an extension's call makes its own guarded, poisoned memory.

torch gets host memory from `c10::alloc_cpu`. Without its caching allocator, it gets GPU memory from `cudaMalloc`. Hooks
on those two serve every tensor, whichever library asks for it. The extension's own `cudaMalloc` calls are served too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable

import torch

from kilnjit import _core
from kilnjit._devices.blocks import Block
from kilnjit._devices.device import Device
from kilnjit._sandbox import timing
from kilnjit._sandbox.check.arena import Arena
from kilnjit._system.interception import Hook, Importer, Words
from kilnjit.errors import CaptureError, Error, LaunchError

MAX_GUARDED = 1024  # In one run. Each takes at least 2 MB of a GPU's memory.
# Freed memory stays mapped until the run ends, as it would in torch's cache, unless there is more than this.
_MAX_FREED_BYTES = 1 << 30
_MAX_LASTING_BYTES = 1 << 30

_ALLOC_CPU = "_ZN3c109alloc_cpuEm"
_FREE_CPU = "_ZN3c108free_cpuEPv"
_STREAM_HANDLE = "_ZNK3c104cuda10CUDAStream6streamEv"  # Code calls `CUDAStream::stream()` to queue work on a stream.
_GPU_MEMORY = "cuda"
# A binary with this text compiles each kernel at its first use, and waits for that in these functions.
_ON_DEMAND_MARK = b"kilnjit._kernel_server"
_WAITS_FOR_COMPILER = ("waitpid", "send", "recv")


class GuardedAllocator:
    """There is one in a process, since hooks stay for good."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        self._device = Device()
        self._next_address = 0
        self._regions: dict[int, int] = {}  # By address, the regions that this run has made.
        self._freed: list[int] = []  # Those of the regions that have been freed, oldest first.
        self._unpoisoned: list[int] = []  # Those of the freed regions that still hold their data.
        self._lasting: dict[int, Block] = {}  # By address, what earlier runs made and kept, like cuBLAS's workspace.
        self._lent_arguments = 0  # How many arguments' storages are alive.
        self.unguarded_count = 0

        self._malloc = Hook(self._allocate_on_gpu)
        self._stream_handle = Hook(self._get_stream_handle)
        self._synchronizing_free = Hook(lambda real, words: self._device.finish(), frees=True)
        hooks = {
            "libc10.so": {_ALLOC_CPU: Hook(self._allocate_on_host), _FREE_CPU: Hook(self._free_on_host, frees=True)},
            "libc10_cuda.so": {"cudaMalloc": self._malloc, "cudaFree": Hook(None, frees=True)},
            "libtorch_cuda.so": {_STREAM_HANDLE: self._stream_handle},
        }
        for name, its_hooks in hooks.items():
            if library := _core.loaded_library(os.fsencode(name)):
                Importer.of_file(library[0]).redirect(its_hooks)

    def serve(self, extension: Importer) -> None:
        """Hook an extension's own imports."""
        hooks = {"cudaMalloc": self._malloc, "cudaFree": self._synchronizing_free, _STREAM_HANDLE: self._stream_handle}
        if extension.elf.contains(_ON_DEMAND_MARK):
            hooks |= dict.fromkeys(_WAITS_FOR_COMPILER, _UNTIMED)
        extension.redirect(hooks)

    @property
    def can_start_afresh(self) -> bool:
        """Say whether every run has ended, and left behind no argument and little other memory."""
        lasting_bytes = sum(block.end - block.start for block in self._lasting.values())
        return not (self._regions or self._freed or self._lent_arguments) and lasting_bytes <= _MAX_LASTING_BYTES

    def begin(self, arena: Arena, device: Device) -> None:
        self._arena = arena
        self._device = device
        self.unguarded_count = 0

    def place(self, address: int, allocate: Callable[[], torch.UntypedStorage]) -> torch.UntypedStorage:
        """Have an allocation get a given address. The storage is then like any other, and can be resized."""
        self._next_address = address
        storage = allocate()
        if storage.data_ptr() != address:
            raise CaptureError("this build of torch does not let kilnjit supply its tensors' memory")
        self._lent_arguments += 1
        return storage

    def end(self) -> None:
        """Unmap what the run has made and freed. Keep the rest until it is freed."""
        assert self._arena
        self._note_freed()
        for region in self._freed:
            self._arena.remove(region, looks_for_strays=False).close()
        for address, region in self._regions.items():
            self._lasting[address] = self._arena.remove(region, looks_for_strays=False)
        self._freed.clear()
        self._unpoisoned.clear()
        self._regions.clear()

    def poison_freed(self, only_on_host: bool = False) -> None:
        """Poison freed memory at the point where the real allocator could hand it out again.

        On the host, that is at once. On a GPU, it is at the next allocation. But with several streams, torch may hold
        a tensor back for work that is still queued, so GPU memory then keeps its data.
        """
        assert self._arena
        self._note_freed()
        spares_device = only_on_host or self._device.launches.uses_other_streams
        spared = []
        for region in self._unpoisoned:
            if spares_device and self._arena.regions[region].memory != "host":
                spared.append(region)
            elif region in self._arena.blocks:
                self._arena.poison_freed(region)
        self._unpoisoned = spared

    def _free_on_host(self, real: Callable[..., int], words: Words) -> None:
        with timing.time_limit_paused(), contextlib.suppress(LaunchError):
            self.poison_freed(only_on_host=True)

    def _note_freed(self) -> None:
        for address in _core.take_returned_addresses():
            if address in self._regions:
                region = self._regions.pop(address)
                self._freed.append(region)
                self._unpoisoned.append(region)
            elif address in self._lasting:
                self._device.finish()
                self._lasting.pop(address).close()
            else:
                self._lent_arguments -= 1

    def _allocate_on_host(self, real: Callable[..., int], words: Words) -> int | None:
        return self._allocate("host", words[0])

    def _allocate_on_gpu(self, real: Callable[..., int], words: Words) -> int | None:
        address = self._allocate(_GPU_MEMORY, words[1])
        if address is None:
            return None
        ctypes.c_uint64.from_address(words[0]).value = address
        return 0

    def _allocate(self, memory: str, size: int) -> int | None:
        """Return None to leave an allocation to the real allocator."""
        if not size:
            return None
        address, self._next_address = self._next_address, 0
        if not address and self._can_make(memory):
            with timing.time_limit_paused():
                address = self._make(memory, size)
        if not address:
            self.unguarded_count += 1
            return None
        _core.lend_address(address)
        return address

    def _can_make(self, memory: str) -> bool:
        has_room = self._arena is not None and self._arena.made_count < MAX_GUARDED
        return has_room and memory in ("host", self._device.memory)

    def _make(self, memory: str, size: int) -> int:
        arena = self._arena
        assert arena
        try:
            self.poison_freed(only_on_host=memory == "host")
            while sum(arena.regions[region].size for region in self._freed) > _MAX_FREED_BYTES:
                self._device.finish()
                arena.remove(self._freed.pop(0), looks_for_strays=True).close()
            region = arena.make(memory, size)
        except (Error, OSError, OverflowError):  # There is no room, or a kernel has faulted. The real one will say so.
            return 0
        self._regions[arena.spans[region].address] = region
        return arena.spans[region].address

    def _get_stream_handle(self, real: Callable[..., int], words: Words) -> int:
        stream = real(*words)
        self._device.launches.note_stream(stream)
        return stream


def _run_untimed(real: Callable[..., int], words: Words) -> int:
    with timing.time_limit_paused():
        return real(*words)


_UNTIMED = Hook(_run_untimed)
