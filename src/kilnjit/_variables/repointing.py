"""Makes a loaded host library use the variables of another one, by changing the addresses in its code and its tables.

The library's constructors have run on its own copies, and its destructors must do so too. So only the code that calls
can reach is changed. _backends/host/shareable.py builds a library so that this can be done.
"""

from __future__ import annotations

import ctypes
import mmap
import re
from collections.abc import Iterator, Mapping

from kilnjit._system import elf
from kilnjit._variables.host_image import ABSOLUTE, HostImage, Node

# These are relocation types of x86-64.
_HOLDS_64_BITS = (ABSOLUTE, 25)  # The second is an offset from the global offset table, or GOT.
_THROUGH_GOT = (9, 27, 28, 41, 42)
_THREAD_MODULE = 16
_OTHER_THREAD_ACCESS = (18, 36)
_RUNS_ONCE = r"_GLOBAL__sub_I_|__static_initialization|__cxx_global_var_init|__sti__"
_WORD = 8

_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class CannotRepoint(Exception):
    """The message says why. Nothing has been changed."""


def repoint(image: HostImage, base: int, addresses: Mapping[int, int]) -> None:
    """Use other addresses for the variables and kernels at these offsets, in the library that is at `base`."""
    _check_constructors(image, addresses)
    shifts: dict[Node, int] = {offset: address - (base + offset) for offset, address in addresses.items()}
    words = {base + offset: _read(base + offset) + shift for offset, shift in _direct_sites(image, shifts)}
    by_old_address = {base + offset: address for offset, address in addresses.items()}
    for section in image.elf.sections:
        if section.name == ".got":
            slots = range(base + section.address, base + section.address + section.size, _WORD)
            words |= {slot: by_old_address[_read(slot)] for slot in slots if _read(slot) in by_old_address}
    _write(image, base, words)


def thread_module(image: HostImage, base: int) -> int | None:
    """Return the number by which a library finds its thread-local variables, or None if it finds them another way."""
    slots = _thread_module_slots(image)
    return _read(base + slots[0]) if slots else None


def repoint_thread_locals(image: HostImage, base: int, module: int) -> None:
    """Use another library's thread-local variables, which must be at the same offsets."""
    _write(image, base, {base + slot: module for slot in _thread_module_slots(image)})


def _thread_module_slots(image: HostImage) -> list[int]:
    tables = [table for table in image.elf.relocation_tables() if table.flags & elf.ALLOCATED]
    relocations = [relocation for table in tables for relocation in image.elf.relocations_in(table)]
    own = [relocation for relocation in relocations if relocation.symbol.section or not relocation.symbol.name]
    if any(relocation.type in _OTHER_THREAD_ACCESS for relocation in own):
        return []
    return [relocation.offset for relocation in own if relocation.type == _THREAD_MODULE]


def _check_constructors(image: HostImage, addresses: Mapping[int, int]) -> None:
    constructed = [variable for variable in image.variables if variable.node in image.at_load]
    staying = [variable for variable in constructed if variable.node not in addresses and not variable.is_thread_local]
    if staying and len(staying) < len(constructed):
        raise CannotRepoint(f"the constructor of {staying[0].name} may have used this binary's own copy")


def _direct_sites(image: HostImage, shifts: Mapping[Node, int]) -> Iterator[tuple[int, int]]:
    """Yield the offset of each word that depends on a variable's address, and what must be added to it."""
    movable = {variable.node for variable in image.variables} | image.kernels.keys()
    for reference in image.references:
        is_in_dead_copy = reference.source in shifts and reference.source not in image.kernels
        if is_in_dead_copy or not any(target in shifts for target in reference.targets):
            continue
        if reference.source not in image.callable:
            may_run_at_exit = reference.source in image.at_load
            may_run_at_exit = may_run_at_exit and not re.search(_RUNS_ONCE, image.name_of(reference.source))
            if may_run_at_exit and reference.type in _THROUGH_GOT and reference.targets[0] not in image.kernels:
                raise CannotRepoint("both binaries might destroy it. Make it static")
        elif reference.type in _HOLDS_64_BITS:
            shift, *others = {shifts.get(target, 0) for target in reference.targets if target in movable}
            if others:
                raise CannotRepoint("a constant pointer may lead to either of two variables")
            yield reference.offset, shift
        elif reference.type not in _THROUGH_GOT and reference.targets[0] not in image.kernels:
            raise CannotRepoint("its code has a fixed place for it, as in a static library or on Arm")


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _write(image: HostImage, base: int, words: Mapping[int, int]) -> None:
    pages = {edge - edge % mmap.PAGESIZE for address in words for edge in (address, address + _WORD - 1)}
    code = [section for section in image.elf.sections if section.flags & elf.EXECUTABLE]
    code_start = base + min(section.address for section in code)
    code_end = base + max(section.address + section.size for section in code)
    code_pages = {page for page in pages if code_start - mmap.PAGESIZE < page < code_end}
    for page in pages:
        executable = mmap.PROT_EXEC if page in code_pages else 0
        if _mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | executable):
            raise CannotRepoint("this system does not let a process change its code")
    for address, value in words.items():
        ctypes.c_uint64.from_address(address).value = value
    for page in code_pages:
        _mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
