"""Defines Device: the allocation, copying, synchronization and timing used to save, replay and benchmark calls."""

from __future__ import annotations

import ctypes
import functools
import mmap
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from kilnjit._devices.blocks import Block, GuardedBlock, HostMapper, round_up
from kilnjit._devices.launches import Launches
from kilnjit._model.formats.capture import Manifest, TensorMap
from kilnjit.errors import CaptureError, Error

T = TypeVar("T")

_RAW_REACH_BYTES = 16 << 20  # A raw pointer has no length, so assume that it may reach this far in each direction.
_UNGUARDED_SLACK_BYTES = 4096


class Fault(NamedTuple):
    """Why a call did not return normally."""

    text: str
    is_bad_address: bool = False
    address: int | None = None  # The address that faulted. Known only for a fault in host code.
    is_write: bool | None = None
    is_clean: bool = False  # True for a catchable failure: an exception or a refused launch.
    is_timeout: bool = False
    kernel: str | None = None  # The kernel that was running, if that is known.


class MemoryRange(NamedTuple):
    memory: str  # The kind of memory, such as "host", "cuda" or "managed".
    start: int
    size: int


class Device:
    """The host (CPU), and also the base class of each platform's devices."""

    is_host = True
    platform = "host"  # With `index`, this lets another process reopen the device.
    memory = "host"  # The device's ordinary kind of memory.
    clock = "host"  # The clock that `time_calls` uses: "host" or "device".

    def __init__(self, index: int = -1, stream: int = 0) -> None:
        self.index = index
        self.stream = stream
        self._mappings: list[mmap.mmap] = []

    def name(self) -> str:
        return "host"

    def architecture(self) -> str:
        """Return a name that is the same for all devices that run the same machine code."""
        return self.name()

    def environment_for_sandbox(self) -> dict[str, str]:
        """Return the environment variables that make another process select this same physical device."""
        return {}

    def identity(self) -> str:
        """Return an id of the physical device that is the same in every process, or "" if there is none."""
        return ""

    def check_can_fault(self) -> None:
        """Raise CaptureError if a device fault in another process (the sandbox) could harm this process."""

    @property
    def index_to_build_for(self) -> int | None:
        """Return the device's index if the build target depends on the device, or else None."""
        return None

    def target_if_different(self, built_for: Sequence[str], captured_on: str) -> str:
        """Return "" if a saved call's binary can run on this device. Otherwise return the target to rebuild it for."""
        return ""

    def note_stream_argument(self, stream: int) -> None:
        """Adopt a call's stream argument as `self.stream`. Needed only if the C++ core does not report the stream."""

    def with_current_stream(self) -> Device:
        return self

    def within(self, work: Callable[[], T]) -> T:
        """Run `work` with this device made current. All other methods must be called from inside such a `work`."""
        return work()

    def is_recording_a_graph(self) -> bool:
        return False

    def open_stream(self) -> None:
        """Create a stream and use it from now on, if this device's default stream is not suitable."""

    def synchronize(self) -> None:
        pass

    def finish(self) -> None:
        """Wait for the work of every stream, as far as the device allows."""
        self.synchronize()

    def release(self) -> bool:
        """Free all memory from `allocate`. Return False if a fault has left the device unusable."""
        self._mappings.clear()
        return True

    def allocate(self, memory: str, size: int) -> int:
        mapping = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE)
        self._mappings.append(mapping)
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping))

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        ctypes.memmove(address, host, size)

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        ctypes.memmove(host, address, size)

    def copy_within(self, memory: str, destination: int, source: int, size: int) -> None:
        """Copy within one kind of memory, ordered after the earlier work on the stream."""
        ctypes.memmove(destination, source, size)

    def variable_behind(self, library: int, placeholder: int) -> tuple[int, int] | None:
        """Return the (address, size) of the device variable that a host library's variable stands for, if any."""
        return None

    def read_variable(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.finish()
        self.copy_out(self.memory, ctypes.addressof(buffer), address, size)
        return buffer.raw

    def write_variable(self, address: int, data: bytes) -> None:
        buffer = ctypes.create_string_buffer(data, len(data))
        self.finish()
        self.copy_in(self.memory, address, ctypes.addressof(buffer), len(data))
        self.finish()  # The copy may return before the data has reached the device.

    def time_calls(
        self, call: Callable[[], object], count: int, prepare: Callable[[], object] | None, is_cold: bool
    ) -> list[float]:
        """Run `call` `count` times, and return each duration in seconds. `prepare` runs untimed before each call.

        If `is_cold`, a GPU's cache is flushed before each call. Other devices ignore `is_cold`.
        """
        samples = []
        for _ in range(count):
            if prepare:
                prepare()
            self.finish()
            start = time.perf_counter()
            call()
            self.finish()
            samples.append(time.perf_counter() - start)
        return samples

    def fill(self, memory: str, address: int, byte: int, size: int) -> None:
        if memory == "host":
            ctypes.memset(address, byte, size)
        else:
            buffer = ctypes.create_string_buffer(bytes([byte]) * size, size)
            self.copy_in(memory, address, ctypes.addressof(buffer), size)

    def guarded_block(self, memory: str, size: int, guard_bytes: int) -> Block:
        """Return a page-aligned block of at least `size` bytes, with guards if this memory supports them."""
        if self.is_host:
            return GuardedBlock(self._host_mapper, size, guard_bytes)
        size = round_up(size, _UNGUARDED_SLACK_BYTES) + _UNGUARDED_SLACK_BYTES
        start = self.allocate(memory, size + _UNGUARDED_SLACK_BYTES)
        return Block(round_up(start, _UNGUARDED_SLACK_BYTES), size)

    @functools.cached_property
    def _host_mapper(self) -> HostMapper:
        return HostMapper()

    @functools.cached_property
    def launches(self) -> Launches:
        return Launches()

    def fill_scratch_memory(self, byte: int) -> bool:
        """Fill scratch memory that persists between calls, like CUDA shared memory. Return False if there is none."""
        return False

    def fault(self) -> Fault | None:
        """Return the fault that has left the device unusable, if there is one."""
        try:
            self.finish()
        except Error as error:
            return Fault(str(error))
        return None

    def prepare_to_compare(self) -> None:
        """Preload whatever `differing_chunks` needs, so that its first call is fast."""

    def differing_chunks(self, memory: str, first: int, second: int, size: int, chunk_size: int) -> list[int] | None:
        """Return the indices of the chunks that differ between two ranges, or None if the device has no fast way."""
        return None

    def allocation_around(self, address: int) -> MemoryRange | None:
        """Return the allocation that contains an address. On the host, return the whole memory mapping."""
        with open("/proc/self/maps") as mappings:
            for line in mappings:
                addresses, permissions, *_ = line.split()
                start, end = (int(text, 16) for text in addresses.split("-"))
                if start <= address < end and permissions.startswith("rw"):
                    return MemoryRange("host", start, end - start)
        return None

    def memory_around(self, address: int) -> MemoryRange | None:
        """Return the part of the allocation around `address` that lies within _RAW_REACH_BYTES of `address`."""
        allocation = self.allocation_around(address)
        if not allocation:
            return None
        start = max(allocation.start, address - _RAW_REACH_BYTES)
        end = min(allocation.start + allocation.size, address + _RAW_REACH_BYTES)
        return MemoryRange(allocation.memory, start, end - start)

    def encode_tensor_map(self, map: TensorMap, address: int) -> bytes:
        raise CaptureError(f"the call takes a CUDA tensor map, which cannot be created on {self.name()}.")

    def ffts_address(self) -> int:
        """Return the address through which the cores of an NPU signal to each other."""
        raise CaptureError(f"the call needs an NPU's control address, which {self.name()} does not have.")

    def bind_foreign_kernel(self, image: bytes, manifest: Manifest, arguments: bytes) -> Callable[[], None]:
        """Load the kernel of a call that another tool, such as Triton, saved. Return a function that launches it."""
        raise CaptureError(f"{self.name()} cannot run this kind of capture.")
