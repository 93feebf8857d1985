"""The host, a GPU and an NPU, as one small interface for memory and waiting."""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import TypeVar

from kilnjit import _core
from kilnjit.backends.ascend import loader as npu_loader
from kilnjit.backends.ascend import runtime
from kilnjit.backends.cuda import driver
from kilnjit.captures.manifest import TensorMap

T = TypeVar("T")

# From cuda.h. The stand-in driver, which is compiled against it, checks them.
MEMHOSTALLOC_DEVICEMAP, MEM_ATTACH_GLOBAL = 2, 1


class Host:
    def __init__(self, index: int = -1, stream: int = 0) -> None:
        self.index, self.stream = index, stream
        self._mappings: list[mmap.mmap] = []

    def name(self) -> str:
        return "host"

    def within(self, work: Callable[[], T]) -> T:
        """Run `work` with this device current. Every other method needs that."""
        return work()

    def is_recording_a_graph(self) -> bool:
        return False

    def open_stream(self) -> None:
        """Work on a stream of its own from now on, where the default one will not do."""

    def synchronize(self) -> None:
        pass

    def allocate(self, memory: str, size: int) -> int:
        self._mappings.append(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._mappings[-1]))

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        ctypes.memmove(address, host, size)

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        ctypes.memmove(host, address, size)

    def timed(self, call: Callable[[], T]) -> tuple[T, float]:
        """Make a call and wait for its work. Returns its result and the seconds."""
        start = time.perf_counter()
        result = call()
        self.synchronize()
        return result, time.perf_counter() - start


class Gpu(Host):
    def name(self) -> str:
        return f"{driver.device_name(self.index)} (sm_{driver.capability(self.index)})"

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

    def encode(self, map: TensorMap, address: int) -> bytes:
        room, rank = ctypes.create_string_buffer(256), len(map.shape)
        start = -ctypes.addressof(room) % 128
        shape, strides = ((c_uint64 * 5)(*numbers) for numbers in (map.shape, map.strides))
        box, steps = ((c_uint * 5)(*numbers) for numbers in (map.box, [1] * 5))
        layout = (map.type, rank, c_void_p(address), shape, strides, box, steps)
        driver.call(
            "cuTensorMapEncodeTiled", byref(room, start), *layout, 0, map.swizzle, map.l2_promotion, map.oob_fill
        )
        return _core.clear_unsafe_bit(room.raw[start : start + 128], map.type, bytes(shape), bytes(strides))


class Npu(Host):
    def __init__(self, index: int, through: runtime.Acl | runtime.Rt) -> None:
        super().__init__(index)
        self.runtime = through

    def name(self) -> str:
        return runtime.acl().soc_name()

    def within(self, work: Callable[[], T]) -> T:
        if not npu_loader.torch_npu():
            self.runtime.set_device(max(self.index, 0))
            return work()
        with npu_loader.on_device(self.index) as current:
            self.stream = self.stream or current
            self.runtime.synchronize(current)
            return work()

    def open_stream(self) -> None:
        self.stream = self.runtime.create_stream()

    def synchronize(self) -> None:
        self.runtime.synchronize(self.stream)

    def allocate(self, memory: str, size: int) -> int:
        return super().allocate(memory, size) if memory == "host" else self.runtime.allocate(size)

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        (ctypes.memmove if memory == "host" else self.runtime.copy_in)(address, host, size)

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        (ctypes.memmove if memory == "host" else self.runtime.copy_out)(host, address, size)


def choose(target: str, index: int, stream: int = 0) -> Host:
    """A negative index means that the call has nothing on a GPU."""
    if target in ("npu_host", "triton"):
        return Npu(index, runtime.Rt() if target == "triton" else runtime.acl())
    return Gpu(index, stream) if index >= 0 else Host()
