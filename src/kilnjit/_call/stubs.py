"""Allocates addresses that C++ can call as callbacks. No address is ever reused.

C++ may keep a function pointer for ever, so an address must stay callable and must never refer to a different function.
Each address holds a *stub*: machine code that passes its own address as an extra argument, and jumps to a shared
handler. All pages of stubs are identical, so extra pages cost address space but no memory.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kilnjit import _core
from kilnjit.errors import LoadError

FLOAT_REGISTERS = 8  # x86-64 and AArch64 both pass this many floats in registers.

_PAGE = 4096
_ENTRY_SIZE = 32  # A page starts with the code that jumps to the handler.
_STUB_SIZE = 16
_STUB_OFFSETS = range(_ENTRY_SIZE, _PAGE, _STUB_SIZE)
_MAX_BLOCK_SIZE = 1 << 20
_MAP_FAILED = ctypes.c_void_p(-1).value


class Register(NamedTuple):
    is_float: bool
    position: int  # Counted from 0, separately for float and integer argument registers.


class Processor(NamedTuple):
    integer_registers: int  # How many integers and addresses are passed in registers.
    entry: Callable[[int, Register], bytes]  # Takes the handler's address, and the register for the stub's address.
    stub: Callable[[int], bytes]  # Takes the stub's offset in its page.


def _x86_entry(handler: int, register: Register) -> bytes:
    if register.is_float:
        move = f"66490f6e{0xC3 | register.position << 3:x}"  # movq xmmN, r11
    else:
        move = "4c89df 4c89de 4c89da 4c89d9 4d89d8 4d89d9".split()[register.position]  # mov rdi, r11; and so on to r9
    return bytes.fromhex(f"{move} 49bb") + struct.pack("<Q", handler) + bytes.fromhex("41ffe3")  # mov r11, ...; jmp r11


def _x86_stub(offset: int) -> bytes:
    start = bytes.fromhex("f30f1efa 4c8d1df5ffffff e9")  # endbr64; lea r11, [rip - 11]; jmp ...
    return start + struct.pack("<i", -offset - _STUB_SIZE)


def _arm_entry(handler: int, register: Register) -> bytes:
    move = (0x9E670220 if register.is_float else 0xAA1103E0) | register.position  # fmov dN, x17; or mov xN, x17
    return struct.pack("<4IQ", move, 0x58000070, 0xD61F0200, 0, handler)  # ldr x16, .+12; br x16


def _arm_stub(offset: int) -> bytes:
    instructions_back = offset // 4 + 1
    return struct.pack("<2I", 0x10000011, 0x14000000 | -instructions_back % (1 << 26))  # adr x17, .; b ...


PROCESSORS = {"x86_64": Processor(6, _x86_entry, _x86_stub), "aarch64": Processor(8, _arm_entry, _arm_stub)}


class Stubs:
    """The stubs that jump to one handler. Not thread-safe: callers of `take` must hold a lock."""

    def __init__(self, processor: Processor, handler: int, register: Register) -> None:
        self._page = processor.entry(handler, register).ljust(_ENTRY_SIZE, b"\0")
        self._page += b"".join(processor.stub(offset).ljust(_STUB_SIZE, b"\0") for offset in _STUB_OFFSETS)
        self._descriptor: int | None = None
        self._start = self._size = 0  # The block from which stubs are being handed out.
        self._unused: Iterator[int] = iter(())

    def take(self) -> int:
        while (address := next(self._unused, None)) is None:
            self._add_block()
        return address

    def _add_block(self) -> None:
        """Map a larger block each time, since Linux limits the number of mappings. Maximum-size blocks share a file."""
        if self._size:
            _call_libc("madvise", self._start, self._size, mmap.MADV_DONTNEED)  # A stub's page reloads on a call.
        size = min(max(16 * self._size, _PAGE), _MAX_BLOCK_SIZE)
        if self._descriptor is None:
            self._descriptor = _core.memory_file("kilnjit-callbacks")
            with open(self._descriptor, "wb", closefd=False) as file:
                file.write(self._page * (size // _PAGE))
        try:
            start = _call_libc("mmap", 0, size, mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, self._descriptor, 0)
        finally:
            if size < _MAX_BLOCK_SIZE:
                os.close(self._descriptor)
                self._descriptor = None
        self._start, self._size = start, size
        self._unused = (page + offset for page in range(start, start + size, _PAGE) for offset in _STUB_OFFSETS)


def _call_libc(name: str, *arguments: int) -> int:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_void_p
    result = function(*map(ctypes.c_size_t, arguments))
    if result == _MAP_FAILED:
        raise LoadError(f"there is no executable memory for a callback: {os.strerror(ctypes.get_errno())}.")
    return int(result or 0)
