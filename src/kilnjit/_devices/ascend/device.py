"""Implements the Device interface for an Ascend NPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from kilnjit._devices.ascend import runtime, torch_npu
from kilnjit._devices.device import Device, T
from kilnjit._toolchains.ascend import targets
from kilnjit.errors import Error


class Npu(Device):
    is_host = False
    platform = "ascend"
    memory = "npu"

    def __init__(self, index: int, library: runtime.Acl | runtime.Rt | None = None) -> None:
        super().__init__(index)
        self.runtime = library or runtime.acl()
        self._allocations: list[int] = []

    def name(self) -> str:
        return runtime.acl().soc_name()

    def target_if_different(self, built_for: Sequence[str], captured_on: str) -> str:
        if self.name() == captured_on:
            return ""
        (target,) = targets.parse(self.name(), "the device")
        return "" if target in built_for else target

    def note_stream_argument(self, stream: int) -> None:
        self.stream = stream

    def within(self, work: Callable[[], T]) -> T:
        if not torch_npu.module():
            self.runtime.set_device(max(self.index, 0))
            return work()
        with torch_npu.on_device(self.index) as current_stream:
            self.stream = self.stream or current_stream
            self.runtime.synchronize(current_stream)
            return work()

    def open_stream(self) -> None:
        self.stream = self.runtime.create_stream()

    def synchronize(self) -> None:
        self.runtime.synchronize(self.stream)

    def allocate(self, memory: str, size: int) -> int:
        if memory == "host":
            return super().allocate(memory, size)
        self._allocations.append(self.runtime.allocate(size))
        return self._allocations[-1]

    def release(self) -> bool:
        try:
            self.synchronize()
            while self._allocations:
                self.runtime.free(self._allocations.pop())
        except Error:
            return False
        return super().release()

    def copy_within(self, memory: str, destination: int, source: int, size: int) -> None:
        buffer = ctypes.create_string_buffer(size)
        self.synchronize()
        self.copy_out(memory, ctypes.addressof(buffer), source, size)
        self.copy_in(memory, destination, ctypes.addressof(buffer), size)

    def copy_in(self, memory: str, address: int, host: int, size: int) -> None:
        if memory == "host":
            ctypes.memmove(address, host, size)
        else:
            self.runtime.copy_in(address, host, size)

    def copy_out(self, memory: str, host: int, address: int, size: int) -> None:
        if memory == "host":
            ctypes.memmove(host, address, size)
        else:
            self.runtime.copy_out(host, address, size)
