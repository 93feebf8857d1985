"""Maps GPU memory at chosen addresses, for blocks that have unmapped ranges (guards) on both sides."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from kilnjit._devices.blocks import FAR_CHUNK_BYTES, Mapper
from kilnjit._devices.cuda import driver

# Values from cuda.h. They are verified by the tests' fake driver, which is compiled against that header.
_ALLOCATION_TYPE_PINNED = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ = 1
_ACCESS_READ_WRITE = 3
_NO_FLAGS = c_uint64(0)


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("windows_data", c_void_p),
        ("flags", c_uint64),
    )


class _AccessDescriptor(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("device", c_int), ("flags", c_int))


class GpuMapper(Mapper):
    def __init__(self, device: int) -> None:
        self._device = device
        self._properties = _AllocationProperties(_ALLOCATION_TYPE_PINNED, 0, _LOCATION_TYPE_DEVICE, device)
        granule = c_size_t()
        driver.call("cuMemGetAllocationGranularity", byref(granule), byref(self._properties), 0)
        self.granule = granule.value
        self._far_chunk: c_uint64 | None = None

    def reserve(self, size: int) -> int:
        reserved = c_uint64()
        driver.call("cuMemAddressReserve", byref(reserved), c_size_t(size), c_size_t(0), c_uint64(0), _NO_FLAGS)
        return reserved.value

    def unreserve(self, addresses: range) -> None:
        driver.call("cuMemAddressFree", *_start_and_size(addresses))

    def map_new(self, addresses: range) -> None:
        handle = self._create(len(addresses))
        try:
            self._map(handle, [addresses])
        finally:
            driver.call("cuMemRelease", handle)  # The memory stays allocated until it is unmapped.

    def map_far_chunk(self, places: list[range]) -> None:
        self._far_chunk = self._far_chunk or self._create(FAR_CHUNK_BYTES)
        self._map(self._far_chunk, places)

    def release_far_chunk(self) -> None:
        if self._far_chunk:
            driver.call("cuMemRelease", self._far_chunk)
            self._far_chunk = None

    def unmap(self, addresses: range) -> None:
        driver.call("cuMemUnmap", *_start_and_size(addresses))

    def protect(self, addresses: range, is_read_only: bool) -> None:
        flags = _ACCESS_READ if is_read_only else _ACCESS_READ_WRITE
        access = _AccessDescriptor(_LOCATION_TYPE_DEVICE, self._device, flags)
        driver.call("cuMemSetAccess", *_start_and_size(addresses), byref(access), c_size_t(1))

    def _create(self, size: int) -> c_uint64:
        handle = c_uint64()
        driver.call("cuMemCreate", byref(handle), c_size_t(size), byref(self._properties), _NO_FLAGS)
        return handle

    def _map(self, handle: c_uint64, places: list[range]) -> None:
        for addresses in places:
            driver.call("cuMemMap", *_start_and_size(addresses), c_size_t(0), handle, _NO_FLAGS)
        self.protect(range(places[0].start, places[-1].stop), is_read_only=False)


def _start_and_size(addresses: range) -> tuple[c_uint64, c_size_t]:
    return c_uint64(addresses.start), c_size_t(len(addresses))
