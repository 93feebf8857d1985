"""Allocates blocks of GPU memory with unmapped address ranges (guards) on both sides, so stray accesses fault."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from kilnjit._devices.blocks import GUARD_BYTES, Block, Side, round_up
from kilnjit._devices.cuda import driver

# Values from cuda.h. They are verified by the tests' fake driver, which is compiled against that header.
_ALLOCATION_TYPE_PINNED = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ = 1
_ACCESS_READ_WRITE = 3
_FAR_CHUNK_BYTES = 128 << 20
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


class Mapper:
    """Allocates physical memory on one GPU, and maps it at chosen addresses."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._properties = _AllocationProperties(_ALLOCATION_TYPE_PINNED, 0, _LOCATION_TYPE_DEVICE, device)
        granule = c_size_t()
        driver.call("cuMemGetAllocationGranularity", byref(granule), byref(self._properties), 0)
        self.granule = granule.value
        self._far_chunk: c_uint64 | None = None

    def map_new(self, start: int, size: int) -> list[range]:
        handle = self._create(size)
        try:
            return self._map(handle, start, size, count=1)
        finally:
            driver.call("cuMemRelease", handle)  # The memory stays allocated until it is unmapped.

    def map_far_chunk(self, start: int, size: int) -> list[range]:
        """Cover a range with repeated mappings of one chunk, so that a large range takes little memory."""
        if not self._far_chunk:
            self._far_chunk = self._create(_FAR_CHUNK_BYTES)
        return self._map(self._far_chunk, start, _FAR_CHUNK_BYTES, count=size // _FAR_CHUNK_BYTES)

    def allow(self, start: int, size: int, flags: int) -> None:
        access = _AccessDescriptor(_LOCATION_TYPE_DEVICE, self._device, flags)
        driver.call("cuMemSetAccess", c_uint64(start), c_size_t(size), byref(access), c_size_t(1))

    def close(self) -> None:
        if self._far_chunk:
            driver.call("cuMemRelease", self._far_chunk)

    def _create(self, size: int) -> c_uint64:
        handle = c_uint64()
        driver.call("cuMemCreate", byref(handle), c_size_t(size), byref(self._properties), _NO_FLAGS)
        return handle

    def _map(self, handle: c_uint64, start: int, size: int, count: int) -> list[range]:
        mappings = [range(address, address + size) for address in range(start, start + count * size, size)]
        for mapping in mappings:
            driver.call("cuMemMap", c_uint64(mapping.start), c_size_t(size), c_size_t(0), handle, _NO_FLAGS)
        self.allow(start, count * size, _ACCESS_READ_WRITE)
        return mappings


class GpuBlock(Block):
    guard_bytes = GUARD_BYTES

    def __init__(self, mapper: Mapper, size: int) -> None:
        self._mapper = mapper
        size = round_up(size, mapper.granule)
        reserved = c_uint64()
        total = c_size_t(size + 2 * GUARD_BYTES)
        driver.call("cuMemAddressReserve", byref(reserved), total, c_size_t(0), c_uint64(0), _NO_FLAGS)
        super().__init__(reserved.value + GUARD_BYTES, size)
        self._mappings = mapper.map_new(self.start, size)
        self._padding: dict[Side, list[range]] = {}

    def protect(self, is_read_only: bool) -> None:
        self._mapper.allow(self.start, self.end - self.start, _ACCESS_READ if is_read_only else _ACCESS_READ_WRITE)

    def pad(self, side: Side, far_bytes: int) -> list[range]:
        granule = self._mapper.granule
        far_bytes = round_up(far_bytes, _FAR_CHUNK_BYTES)
        near_start = self.end if side is Side.AFTER else self.start - granule
        far_start = near_start + granule if side is Side.AFTER else near_start - far_bytes
        self._padding[side] = self._mapper.map_new(near_start, granule)
        if far_bytes:
            self._padding[side] += self._mapper.map_far_chunk(far_start, far_bytes)
        return self._padding[side][:2]

    def unpad(self, side: Side) -> None:
        _unmap(self._padding.pop(side, []))

    def close(self) -> None:
        for side in Side:
            self.unpad(side)
        _unmap(self._mappings)
        total = c_size_t(self.end - self.start + 2 * GUARD_BYTES)
        driver.call("cuMemAddressFree", c_uint64(self.start - GUARD_BYTES), total)


def _unmap(mappings: list[range]) -> None:
    for mapping in mappings:
        driver.call("cuMemUnmap", c_uint64(mapping.start), c_size_t(len(mapping)))
