"""Copies structs and variables to GPU memory on a private stream, so the user's CUDA graphs never capture a copy."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from ctypes import byref, c_size_t, c_uint64, c_void_p

from kilnjit import _core
from kilnjit._devices.cuda import driver

_STREAM_NON_BLOCKING = 1

# Allocations to reuse, by (context, size). They are never freed, because cuMemFree waits for the whole device.
_unused: dict[tuple[int, int], list[int]] = collections.defaultdict(list)


class DeviceCopy:
    """A copy of a struct in device memory. kilnjit's C++ launcher keeps this alive until the kernel has finished."""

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
    # This runs at a kernel's first launch, perhaps during graph capture. A sync would break the capture, so skip it.
    if not driver.is_capturing(_core.current_stream(device)):
        driver.call("cuCtxSynchronize")
    with driver.allowed_during_capture():
        stream = _copy_stream(context)
        for destination in destinations:
            driver.call("cuMemcpyAsync", c_uint64(destination), c_uint64(source), c_size_t(size), stream)
        driver.call("cuStreamSynchronize", stream)


@functools.cache
def _copy_stream(context: int) -> c_void_p:
    """Return the context's private stream. Copies on it do not wait for other work, and are not captured in graphs."""
    stream = c_void_p()
    driver.call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
    return stream
