"""A GPU, as a Device for captures and replays."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from kilnjit import _core
from kilnjit._backends.cuda import targets
from kilnjit._backends.device import Device, T
from kilnjit._call import driver
from kilnjit._formats.capture import TensorMap

# From cuda.h. The stand-in driver, which is compiled against it, checks them.
MEMHOSTALLOC_DEVICEMAP, MEM_ATTACH_GLOBAL = 2, 1


class Gpu(Device):
    def name(self) -> str:
        return f"{driver.device_name(self.index)} (sm_{driver.capability(self.index)})"

    @property
    def index_to_build_for(self) -> int:
        return self.index

    def target_if_different(self, built_for: Sequence[str], captured_on: str) -> str:
        capability = driver.capability(self.index)
        if built_for and capability not in map(targets.number_of, built_for):
            return str(capability)
        return ""

    def within(self, work: Callable[[], T]) -> T:
        def relaxed(device: int, context: int) -> T:
            with driver.allowed_during_capture():  # Another thread may be capturing a graph.
                return work()

        return _core.in_context(self.index, relaxed)

    def is_recording_a_graph(self) -> bool:
        return driver.is_capturing(self.stream)

    def synchronize(self) -> None:
        for stream in {self.stream, 0}:
            driver.call("cuStreamSynchronize", c_void_p(stream))

    def allocate(self, memory: str, size: int) -> int:
        name, *flags = {
            "host": ("cuMemHostAlloc", MEMHOSTALLOC_DEVICEMAP),  # The device sees it at the same address.
            "managed": ("cuMemAllocManaged", MEM_ATTACH_GLOBAL),
        }.get(memory, ("cuMemAlloc_v2",))
        address = c_uint64()
        driver.call(str(name), byref(address), c_size_t(size or 1), *flags)
        return address.value

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        if memory == "host":
            return super().copy_in(memory, address, host, size)
        driver.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(host), c_size_t(size))

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        if memory == "host":
            return super().copy_out(memory, host, address, size)
        driver.call("cuMemcpyDtoH_v2", c_void_p(host), c_uint64(address), c_size_t(size))

    def timed(self, call: Callable[[], T]) -> tuple[T, float]:
        events, milliseconds = (c_void_p(), c_void_p()), ctypes.c_float()
        for event in events:
            driver.call("cuEventCreate", byref(event), 0)
        driver.call("cuEventRecord", events[0], c_void_p(self.stream))
        result = call()
        driver.call("cuEventRecord", events[1], c_void_p(self.stream))
        driver.call("cuCtxSynchronize")
        driver.call("cuEventElapsedTime", byref(milliseconds), *events)
        for event in events:
            driver.call("cuEventDestroy_v2", event)
        return result, milliseconds.value / 1000

    def encode_tensor_map(self, map: TensorMap, address: int) -> bytes:
        room, rank = ctypes.create_string_buffer(256), len(map.shape)
        start = -ctypes.addressof(room) % 128
        shape, strides = ((c_uint64 * 5)(*numbers) for numbers in (map.shape, map.strides))
        box, steps = ((c_uint * 5)(*numbers) for numbers in (map.box, [1] * 5))
        layout = (map.type, rank, c_void_p(address), shape, strides, box, steps)
        driver.call(
            "cuTensorMapEncodeTiled", byref(room, start), *layout, 0, map.swizzle, map.l2_promotion, map.oob_fill
        )
        return _core.clear_unsafe_bit(room.raw[start : start + 128], map.type, bytes(shape), bytes(strides))
