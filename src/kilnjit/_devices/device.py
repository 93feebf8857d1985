"""The memory, waiting and timing that captures, replays and benchmarks need of a device."""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from kilnjit._devices.blocks import Block, HostBlock, round_up
from kilnjit._model.formats.capture import Manifest, TensorMap
from kilnjit.errors import CaptureError, Error

T = TypeVar("T")

_RAW_REACH_BYTES = 16 << 20  # How far on each side of a raw address its memory is taken to extend.
_UNGUARDED_SLACK_BYTES = 4096


class Fault(NamedTuple):
    """Why a call did not return normally."""

    text: str
    is_bad_address: bool = False
    address: int | None = None  # Known only on the host.
    is_write: bool | None = None
    is_clean: bool = False  # An exception or a refused launch, which the caller could catch.


class MemoryRange(NamedTuple):
    """A range of addresses in one kind of memory."""

    memory: str
    start: int
    size: int


class Device:
    """The host as a device. A platform subclasses this for its own kind of device."""

    is_host = True
    platform = "host"  # Another process reopens this device from the platform's name and the index.
    memory = "host"  # The device's ordinary kind of memory.
    clock = "host"  # Whose clock `time_calls` reads.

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
        """Return an id of the physical device that holds in any process, or "" if it has only an index."""
        return ""

    def check_can_fault(self) -> None:
        """Raise a CaptureError if a fault in another process could harm this one."""

    @property
    def index_to_build_for(self) -> int | None:
        """Return the device's index if the target of a build depends on it."""
        return None

    def target_if_different(self, built_for: Sequence[str], captured_on: str) -> str:
        """Return this device's target if a captured binary has no code for it, or else an empty string."""
        return ""

    def note_stream_argument(self, stream: int) -> None:
        """Use a stream that was passed to the call. Only for devices whose stream the call core does not report."""

    def with_current_stream(self) -> Device:
        return self

    def within(self, work: Callable[[], T]) -> T:
        """Run `work` with this device current. Every other method needs that."""
        return work()

    def is_recording_a_graph(self) -> bool:
        return False

    def open_stream(self) -> None:
        """Switch to a new stream, on devices whose default stream is not suitable."""

    def synchronize(self) -> None:
        pass

    def finish(self) -> None:
        """Wait for the work of every stream, as far as the device allows."""
        self.synchronize()

    def release(self) -> bool:
        """Free all that `allocate` has given. Return False if a fault has left the device unusable."""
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
        """Copy between two places in one kind of memory, in order with the stream's other work."""
        ctypes.memmove(destination, source, size)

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
        """Return the seconds of `count` calls. `prepare` runs before each, and is not timed.

        `is_cold` asks for the device's cache to be emptied before each call, which only a GPU does.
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

    def guarded_block(self, memory: str, size: int) -> Block:
        """Return at least `size` bytes that start and end at a page's edge, between guards if the memory allows."""
        if self.is_host:
            return HostBlock(size)
        size = round_up(size, _UNGUARDED_SLACK_BYTES) + _UNGUARDED_SLACK_BYTES
        start = self.allocate(memory, size + _UNGUARDED_SLACK_BYTES)
        return Block(round_up(start, _UNGUARDED_SLACK_BYTES), size)

    def fill_scratch_memory(self, byte: int) -> bool:
        """Fill the scratch memory that keeps its content between calls. Return False if the device has none."""
        return False

    def fault(self) -> Fault | None:
        """Return the fault that has left the device unusable, if there is one."""
        try:
            self.finish()
        except Error as error:
            return Fault(str(error))
        return None

    def prepare_to_compare(self) -> None:
        """Load what `differing_chunks` needs ahead of its first call."""

    def differing_chunks(self, memory: str, first: int, second: int, size: int, chunk_size: int) -> list[int] | None:
        """Return the chunks in which two ranges differ, or None if the device has no quick way to tell."""
        return None

    def allocation_around(self, address: int) -> MemoryRange | None:
        """Return the allocation that an address points into. On the host, that is a whole mapping."""
        with open("/proc/self/maps") as mappings:
            for line in mappings:
                addresses, permissions, *_ = line.split()
                start, end = (int(text, 16) for text in addresses.split("-"))
                if start <= address < end and permissions.startswith("rw"):
                    return MemoryRange("host", start, end - start)
        return None

    def memory_around(self, address: int) -> MemoryRange | None:
        """Return the readable memory near an address of unknown extent."""
        allocation = self.allocation_around(address)
        if not allocation:
            return None
        start = max(allocation.start, address - _RAW_REACH_BYTES)
        end = min(allocation.start + allocation.size, address + _RAW_REACH_BYTES)
        return MemoryRange(allocation.memory, start, end - start)

    def encode_tensor_map(self, map: TensorMap, address: int) -> bytes:
        raise CaptureError(f"the call has a tensor map, which {self.name()} cannot make.")

    def ffts_address(self) -> int:
        """Return the address through which the cores of an NPU signal to each other."""
        raise CaptureError(f"the call needs an NPU's control address, which {self.name()} does not have.")

    def bind_foreign_kernel(self, image: bytes, manifest: Manifest, arguments: bytes) -> Callable[[], None]:
        """Load the kernel of a capture that another tool has made, and return a function that launches it."""
        raise CaptureError(f"{self.name()} cannot run this kind of capture.")
