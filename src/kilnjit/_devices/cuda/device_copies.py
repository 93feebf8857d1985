"""Copies structs and variables on a stream of kilnjit's own, which keeps the copies out of the user's graphs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from ctypes import byref, c_size_t, c_uint64, c_void_p

from kilnjit import _core
from kilnjit._devices.cuda import driver

_STREAM_NON_BLOCKING = 1

# Addresses for reuse, by context and size. They are never freed, because that would wait for the whole device.
_unused: dict[tuple[int, int], list[int]] = collections.defaultdict(list)


class DeviceCopy:
    """Device memory with a struct's bytes. The call core keeps this object until the kernel has finished."""

    def __init__(self, data: bytes, device: int) -> None:
        self.address = 0
        with driver.allowed_during_capture():
            _core.in_context(_core.CUDA_TABLE, device, lambda _, context: self._upload(data, context), True)

    def _upload(self, data: bytes, context: int) -> None:
        self._pool = _unused[context, len(data)]
        try:
            self.address = self._pool.pop()
        except IndexError:
            address = c_uint64()
            driver.call("cuMemAlloc_v2", byref(address), c_size_t(max(len(data), 1)))
            self.address = address.value
        stream = _copy_stream(context)
        driver.call("cuMemcpyHtoDAsync_v2", c_uint64(self.address), data, c_size_t(len(data)), stream)
        driver.call("cuStreamSynchronize", stream)

    def __del__(self) -> None:
        if self.address:
            self._pool.append(self.address)


def copy_variable(source: int, destinations: Collection[int], size: int, device: int, context: int) -> None:
    # A kernel's first launch may be captured in a graph. Waiting for the context would end that capture.
    if not driver.is_capturing(_core.current_stream(device)):
        driver.call("cuCtxSynchronize")
    with driver.allowed_during_capture():
        stream = _copy_stream(context)
        for destination in destinations:
            driver.call("cuMemcpyAsync", c_uint64(destination), c_uint64(source), c_size_t(size), stream)
        driver.call("cuStreamSynchronize", stream)


@functools.cache
def _copy_stream(context: int) -> c_void_p:
    """Return a stream of the current context, on which a copy neither waits for other work nor joins a graph."""
    stream = c_void_p()
    driver.call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
    return stream
