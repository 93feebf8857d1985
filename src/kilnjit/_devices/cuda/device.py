"""Implements the Device interface for an NVIDIA GPU."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from kilnjit import _core
from kilnjit._devices.blocks import Block, GuardedBlock
from kilnjit._devices.cuda import driver, runtime
from kilnjit._devices.cuda.blocks import GpuMapper
from kilnjit._devices.cuda.launches import CudaLaunches
from kilnjit._devices.cuda.ptx_kernels import Comparer, SharedMemoryFiller
from kilnjit._devices.cuda.timer import EventTimer
from kilnjit._devices.device import Device, Fault, MemoryRange, T
from kilnjit._model.formats.capture import TensorMap
from kilnjit._toolchains.cuda import targets
from kilnjit.errors import CaptureError, LaunchError, LoadError

# A flag from cuda.h. It is verified by the tests' fake driver, which is compiled against that header.
MEM_ATTACH_GLOBAL = 1

_INTERLEAVE_NONE = 0
_TENSOR_MAP_BYTES = 128  # Both the size and the alignment of a CUtensorMap.
_TENSOR_MAP_MAX_RANK = 5


class Gpu(Device):
    is_host = False
    platform = "cuda"
    memory = "cuda"
    clock = "device"

    def __init__(self, index: int, stream: int = 0) -> None:
        super().__init__(index, stream)
        self._allocations: list[tuple[str, int]] = []
        self._timer: EventTimer | None = None
        self._mapper: GpuMapper | None = None

    def name(self) -> str:
        return f"{driver.device_name(self.index)} (sm_{driver.capability(self.index)})"

    def architecture(self) -> str:
        return f"sm_{driver.capability(self.index)}"

    def environment_for_sandbox(self) -> dict[str, str]:
        prefix = "MIG" if " MIG " in driver.device_name(self.index) else "GPU"
        return {"CUDA_VISIBLE_DEVICES": f"{prefix}-{self.identity()}"} if self.identity() else {}

    def identity(self) -> str:
        return driver.device_uuid(self.index)

    def check_can_fault(self) -> None:
        if driver.is_shared_through_mps(self.index):
            raise CaptureError(f"cuda:{self.index} is shared through MPS, where one process's fault ends the others")

    @property
    def index_to_build_for(self) -> int:
        return self.index

    def target_if_different(self, built_for: Sequence[str], captured_on: str) -> str:
        capability = driver.capability(self.index)
        if built_for and capability not in map(targets.number_of, built_for):
            return str(capability)
        return ""

    def with_current_stream(self) -> Device:
        return Gpu(self.index, _core.current_stream(self.index))

    def within(self, work: Callable[[], T]) -> T:
        def relaxed(device: int, context: int) -> T:
            with driver.allowed_during_capture():  # Another thread may be capturing a graph.
                return work()

        return _core.in_context(_core.CUDA_TABLE, self.index, relaxed)

    def is_recording_a_graph(self) -> bool:
        return driver.is_capturing(self.stream)

    def synchronize(self) -> None:
        for stream in {self.stream, 0}:
            driver.call("cuStreamSynchronize", c_void_p(stream))

    def finish(self) -> None:
        driver.call("cuCtxSynchronize")

    def release(self) -> bool:
        self._timer = None
        try:
            self.finish()
            if self._mapper:
                self._mapper.release_far_chunk()
            while self._allocations:
                memory, address = self._allocations.pop()
                driver.call("cuMemFreeHost" if memory == "host" else "cuMemFree_v2", c_uint64(address))
        except LaunchError:
            return False
        return True

    def allocate(self, memory: str, size: int) -> int:
        address = c_uint64()
        byte_count = c_size_t(size or 1)
        try:
            if memory == "host":  # The device sees this memory at the same address.
                driver.call("cuMemHostAlloc", byref(address), byte_count, driver.MEMHOSTALLOC_DEVICEMAP)
            elif memory == "managed":
                driver.call("cuMemAllocManaged", byref(address), byte_count, MEM_ATTACH_GLOBAL)
            else:
                driver.call("cuMemAlloc_v2", byref(address), byte_count)
        except LaunchError as error:  # Change the type, since a LaunchError would be blamed on the user's call.
            raise CaptureError(f"{size:,} bytes cannot be allocated on cuda:{self.index}: {error}") from None
        self._allocations.append((memory, address.value))
        return address.value

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        if memory == "host":
            super().copy_in(memory, address, host, size)
        else:
            driver.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(host), c_size_t(size))

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        if memory == "host":
            super().copy_out(memory, host, address, size)
        else:
            driver.call("cuMemcpyDtoH_v2", c_void_p(host), c_uint64(address), c_size_t(size))

    def copy_within(self, memory: str, destination: int, source: int, size: int) -> None:
        driver.call("cuMemcpyAsync", c_uint64(destination), c_uint64(source), c_size_t(size), c_void_p(self.stream))

    def variable_behind(self, library: int, placeholder: int) -> tuple[int, int] | None:
        return runtime.find_variable(library, placeholder)

    def time_calls(
        self, call: Callable[[], object], count: int, prepare: Callable[[], object] | None, is_cold: bool
    ) -> list[float]:
        if not self._timer:
            self._timer = EventTimer(self.index, self.stream, functools.partial(self.allocate, "cuda"))
        return self._timer.time_calls(call, count, prepare, is_cold)

    def fill(self, memory: str, address: int, byte: int, size: int) -> None:
        if memory == "host":
            super().fill(memory, address, byte, size)
        elif size:
            driver.call("cuMemsetD8Async", c_uint64(address), byte, c_size_t(size), c_void_p(self.stream))

    def guarded_block(self, memory: str, size: int, guard_bytes: int) -> Block:
        if memory != "cuda":
            return super().guarded_block(memory, size, guard_bytes)
        self._mapper = self._mapper or GpuMapper(self.index)
        return GuardedBlock(self._mapper, size, guard_bytes)

    @functools.cached_property
    def launches(self) -> CudaLaunches:
        return CudaLaunches()

    def fill_scratch_memory(self, byte: int) -> bool:
        if self._filler:
            self._filler.fill(byte, self.stream)
        return self._filler is not None

    @functools.cached_property
    def _filler(self) -> SharedMemoryFiller | None:
        try:
            return SharedMemoryFiller(self.index)
        except LoadError:  # The driver has no compiler for PTX.
            return None

    def fault(self) -> Fault | None:
        status = driver.context_status()
        if not status:
            return None
        is_bad_address = status == driver.ERROR_ILLEGAL_ADDRESS
        return Fault(driver.status_text(status), is_bad_address, kernel=self.launches.running())

    def prepare_to_compare(self) -> None:
        _ = self._comparer

    def differing_chunks(self, memory: str, first: int, second: int, size: int, chunk_size: int) -> list[int] | None:
        if memory == "host" or size <= chunk_size or not self._comparer:
            return None
        return self._comparer.differing_chunks(first, second, size, chunk_size)

    @functools.cached_property
    def _comparer(self) -> Comparer | None:
        try:
            return Comparer(self.index)
        except LoadError:  # The driver has no compiler for PTX.
            return None

    def allocation_around(self, address: int) -> MemoryRange | None:
        allocation = driver.allocation_around(address)
        return (
            MemoryRange("cuda", allocation.start, len(allocation)) if allocation else super().allocation_around(address)
        )

    def encode_tensor_map(self, map: TensorMap, address: int) -> bytes:
        buffer = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        aligned_offset = -ctypes.addressof(buffer) % _TENSOR_MAP_BYTES
        shape = (c_uint64 * _TENSOR_MAP_MAX_RANK)(*map.shape)
        strides = (c_uint64 * _TENSOR_MAP_MAX_RANK)(*map.strides)
        box = (c_uint * _TENSOR_MAP_MAX_RANK)(*map.box)
        element_strides = (c_uint * _TENSOR_MAP_MAX_RANK)(1, 1, 1, 1, 1)
        layout = (map.type, len(map.shape), c_void_p(address), shape, strides, box, element_strides)
        modes = (_INTERLEAVE_NONE, map.swizzle, map.l2_promotion, map.oob_fill)
        driver.call("cuTensorMapEncodeTiled", byref(buffer, aligned_offset), *layout, *modes)
        encoded = buffer.raw[aligned_offset : aligned_offset + _TENSOR_MAP_BYTES]
        return _core.clear_unsafe_bit(encoded, map.type, bytes(shape), bytes(strides))
