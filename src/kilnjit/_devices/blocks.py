"""Memory blocks that detect out-of-bounds accesses. A *guard* is a range beside a block where any access faults."""

from __future__ import annotations

import ctypes
import enum
import mmap
import os
import resource

# Large enough to catch an index that has overflowed 32 bits. A guard takes address space, but no memory.
GUARD_BYTES = 64 << 30
_SMALL_GUARD_BYTES = 1 << 20  # For a process with limited address space, as under `ulimit -v`.
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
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
        """Temporarily map memory over the near end of one guard, so that accesses just outside the block do not fault.

        `far_bytes` covers that many more bytes of the guard, by repeatedly mapping one chunk that all blocks share.
        Return the newly mapped range next to the block. With `far_bytes`, also return one mapping of the shared chunk.
        """
        return []

    def unpad(self, side: Side) -> None:
        pass

    def close(self) -> None:
        pass


class HostBlock(Block):
    """A guarded block of host memory, shared with forked children. It is never freed."""

    def __init__(self, size: int) -> None:
        size = round_up(size, mmap.PAGESIZE)
        address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        self.guard_bytes = GUARD_BYTES if address_limit == resource.RLIM_INFINITY else _SMALL_GUARD_BYTES
        start = _map(None, size + 2 * self.guard_bytes, _PROT_NONE, mmap.MAP_PRIVATE) + self.guard_bytes
        _map(start, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED)
        super().__init__(start, size)

    def protect(self, is_read_only: bool) -> None:
        if _libc.mprotect(self.start, self.end - self.start, mmap.PROT_READ if is_read_only else _READ_WRITE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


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
