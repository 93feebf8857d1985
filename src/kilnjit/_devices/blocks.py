"""Memory blocks that detect out-of-bounds accesses. A *guard* is a range beside a block where any access faults."""

from __future__ import annotations

import abc
import ctypes
import enum
import functools
import mmap
import os
import resource

from kilnjit import _core

# Large enough to catch an index that has overflowed 32 bits. A guard takes address space, but no memory.
GUARD_BYTES = 64 << 30
SMALL_GUARD_BYTES = 4 << 20  # For when address space is short: with many blocks, or under `ulimit -v`.
FAR_CHUNK_BYTES = 128 << 20
_LEAST_PADDING_BYTES = 1 << 20
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Side(enum.StrEnum):
    BEFORE = "before"
    AFTER = "after"


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Block:
    """Base class: memory without guards. A stray write shows only if it changes the filler bytes around an array."""

    guard_bytes = 0

    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.end = start + size

    def is_near(self, address: int) -> bool:
        return self.start - self.guard_bytes <= address < self.end + self.guard_bytes

    def protect(self, is_read_only: bool) -> None:
        pass

    def pad(self, side: Side, far_bytes: int) -> list[range]:
        """Map memory over the near end of one guard until `unpad`, so that accesses just outside do not fault.

        `far_bytes` covers that many more bytes of the guard, by repeatedly mapping one chunk that all blocks share.
        Return the newly mapped range next to the block. With `far_bytes`, also return one mapping of the shared chunk.
        """
        return []

    def unpad(self, side: Side) -> None:
        pass

    def close(self) -> None:
        pass


class Mapper(abc.ABC):
    """Reserves addresses in one kind of memory, and maps memory at chosen addresses."""

    granule: int  # Sizes and addresses are multiples of this.
    max_guard_bytes = GUARD_BYTES

    @abc.abstractmethod
    def reserve(self, size: int) -> int: ...

    @abc.abstractmethod
    def unreserve(self, addresses: range) -> None: ...

    @abc.abstractmethod
    def map_new(self, addresses: range) -> None: ...

    @abc.abstractmethod
    def map_far_chunk(self, places: list[range]) -> None:
        """Map one shared chunk of FAR_CHUNK_BYTES at each of some adjacent places."""

    @abc.abstractmethod
    def unmap(self, addresses: range) -> None: ...

    @abc.abstractmethod
    def protect(self, addresses: range, is_read_only: bool) -> None: ...


class GuardedBlock(Block):
    def __init__(self, mapper: Mapper, size: int, guard_bytes: int) -> None:
        self._mapper = mapper
        self.guard_bytes = min(guard_bytes, mapper.max_guard_bytes)
        size = round_up(size, mapper.granule)
        total = size + 2 * self.guard_bytes
        first = mapper.reserve(total)
        self._reserved = range(first, first + total)
        super().__init__(first + self.guard_bytes, size)
        mapper.map_new(range(self.start, self.end))
        self._padding: dict[Side, list[range]] = {}

    def protect(self, is_read_only: bool) -> None:
        self._mapper.protect(range(self.start, self.end), is_read_only)

    def pad(self, side: Side, far_bytes: int) -> list[range]:
        if side not in self._padding:
            near_bytes = max(self._mapper.granule, _LEAST_PADDING_BYTES)
            far_bytes = round_up(far_bytes, FAR_CHUNK_BYTES) if self.guard_bytes == GUARD_BYTES else 0
            near_start = self.end if side is Side.AFTER else self.start - near_bytes
            far_start = near_start + near_bytes if side is Side.AFTER else near_start - far_bytes
            near = range(near_start, near_start + near_bytes)
            far_starts = range(far_start, far_start + far_bytes, FAR_CHUNK_BYTES)
            far = [range(start, start + FAR_CHUNK_BYTES) for start in far_starts]
            self._mapper.map_new(near)
            if far:
                self._mapper.map_far_chunk(far)
            self._padding[side] = [near, *far]
        return self._padding[side][:2]

    def unpad(self, side: Side) -> None:
        for addresses in self._padding.pop(side, []):
            self._mapper.unmap(addresses)

    def close(self) -> None:
        for side in Side:
            self.unpad(side)
        self._mapper.unmap(range(self.start, self.end))
        self._mapper.unreserve(self._reserved)


class HostMapper(Mapper):
    """Maps host memory that is shared with forked children."""

    granule = mmap.PAGESIZE

    def __init__(self) -> None:
        address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_limit != resource.RLIM_INFINITY:
            self.max_guard_bytes = SMALL_GUARD_BYTES

    def reserve(self, size: int) -> int:
        return _map(None, size, _PROT_NONE, mmap.MAP_PRIVATE)

    def unreserve(self, addresses: range) -> None:
        _libc.munmap(addresses.start, len(addresses))

    def map_new(self, addresses: range) -> None:
        _map(addresses.start, len(addresses), _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED)

    def map_far_chunk(self, places: list[range]) -> None:
        for addresses in places:
            _map(addresses.start, len(addresses), _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, self._far_chunk)

    def unmap(self, addresses: range) -> None:
        _map(addresses.start, len(addresses), _PROT_NONE, mmap.MAP_PRIVATE | _MAP_FIXED)

    def protect(self, addresses: range, is_read_only: bool) -> None:
        if _libc.mprotect(addresses.start, len(addresses), mmap.PROT_READ if is_read_only else _READ_WRITE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    @functools.cached_property
    def _far_chunk(self) -> int:
        descriptor = _core.memory_file("padding")
        os.ftruncate(descriptor, FAR_CHUNK_BYTES)
        return descriptor


def map_file(address: int, size: int, descriptor: int) -> None:
    """Map the start of a file over the memory at `address`. Writes are private, and do not reach the file."""
    _map(address, size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor)


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    if descriptor < 0:
        flags |= mmap.MAP_ANONYMOUS
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
