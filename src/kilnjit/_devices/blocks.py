"""Blocks of memory for checking a call. A guarded block lies between ranges of addresses that fault."""

from __future__ import annotations

import ctypes
import enum
import mmap
import os
import resource

# An index that has overflowed 32 bits still lands in a guard of this size. It takes only addresses, and no memory.
GUARD_BYTES = 64 << 30
_SMALL_GUARD_BYTES = 1 << 20  # This serves where a process may have few addresses, as under `ulimit -v`.
_PROT_NONE = 0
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
    """Memory with no guards. A stray access near it is seen only by what it does to the poison around an array."""

    guard_bytes = 0

    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.end = start + size

    def is_near(self, address: int) -> bool:
        return self.start - self.guard_bytes <= address < self.end + self.guard_bytes

    def protect(self, is_read_only: bool) -> None:
        pass

    def pad(self, side: Side, far_bytes: int) -> list[range]:
        """Replace the near part of a guard by memory, and return the addresses of that memory.

        With `far_bytes`, a second range follows. All blocks share it, and it repeats over that much more of the guard.
        """
        return []

    def unpad(self, side: Side) -> None:
        pass

    def close(self) -> None:
        pass


class HostBlock(Block):
    """A fork of this process shares the block's memory. It lasts as long as the process."""

    def __init__(self, size: int) -> None:
        size = round_up(size, mmap.PAGESIZE)
        address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        self.guard_bytes = GUARD_BYTES if address_limit == resource.RLIM_INFINITY else _SMALL_GUARD_BYTES
        start = _map(None, size + 2 * self.guard_bytes, _PROT_NONE, mmap.MAP_PRIVATE) + self.guard_bytes
        _map(start, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED)
        super().__init__(start, size)

    def protect(self, is_read_only: bool) -> None:
        protection = mmap.PROT_READ if is_read_only else mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mprotect(self.start, self.end - self.start, protection):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_file(address: int, size: int, descriptor: int) -> None:
    """Replace memory by the start of a file. Writes to it stay private."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _map(address: int | None, size: int, protection: int, flags: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags | mmap.MAP_ANONYMOUS, -1, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
