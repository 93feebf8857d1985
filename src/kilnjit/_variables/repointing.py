"""Repoints a loaded host binary: patches the addresses in its code and tables to refer to another binary's symbols.

_toolchains/host/shareable.py builds binaries so that they can be patched. Throughout, `base` is the binary's load
address, and `addresses` maps the offset of each replaced definition to the address of its replacement.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator, Mapping

from kilnjit._cpp.host_image import HostImage
from kilnjit._cpp.host_references import ABSOLUTE, Node, Reference
from kilnjit._system import elf

# Relocation types of x86-64.
_HOLDS_64_BITS = (ABSOLUTE, 25)  # 25 is R_X86_64_GOTOFF64, an offset from the global offset table (GOT).
_THROUGH_GOT = (9, 27, 28, 41, 42)
_THREAD_MODULE = 16
_OTHER_THREAD_ACCESS = (18, 36)

_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class CannotRepoint(Exception):
    """The binary cannot be repointed, and has not been modified. The message gives the reason."""


def immovable(image: HostImage, base: int, addresses: Mapping[int, int]) -> set[Node]:
    """Return the definitions in `addresses` that cannot be replaced, because a reference to them cannot be patched."""
    shifts = _shifts(base, addresses)
    found: set[Node] = set()
    for reference in _references_to(image, shifts):
        if reference.type in _HOLDS_64_BITS:
            is_exact = len({shifts.get(node, 0) for node in reference.targets}) == 1
        else:  # An unpatched call is harmless: it reaches this binary's own copy of the function.
            is_exact = reference.type in _THROUGH_GOT or all(_is_function(image, node) for node in reference.targets)
        if not is_exact:
            found.update(node for node in reference.targets if node in shifts)
    return found


def repoint(image: HostImage, base: int, addresses: Mapping[int, int]) -> None:
    """Patch the references to the definitions in `addresses`. The caller must first remove any `immovable` ones."""
    shifts = _shifts(base, addresses)
    words = {}
    for reference in _references_to(image, shifts):
        if reference.type in _HOLDS_64_BITS:
            words[base + reference.offset] = _read(base + reference.offset) + shifts[reference.targets[0]]
    by_old_address = {base + offset: address for offset, address in addresses.items()}
    for section in image.elf.sections:
        if section.name == ".got":
            slots = range(base + section.address, base + section.address + section.size, elf.ADDRESS_SIZE)
            words |= {slot: by_old_address[_read(slot)] for slot in slots if _read(slot) in by_old_address}
    _write(image, base, words)


def thread_module(image: HostImage, base: int) -> int | None:
    """Return the binary's thread-local storage (TLS) module id. Return None unless all its TLS accesses use that id."""
    slots = _thread_module_slots(image)
    return _read(base + slots[0]) if slots else None


def repoint_thread_locals(image: HostImage, base: int, module: int) -> None:
    """Make the binary use the thread-local variables of TLS module `module`. Both must have the same TLS layout."""
    _write(image, base, {base + slot: module for slot in _thread_module_slots(image)})


def _thread_module_slots(image: HostImage) -> list[int]:
    tables = [table for table in image.elf.relocation_tables() if table.flags & elf.ALLOCATED]
    relocations = [relocation for table in tables for relocation in image.elf.relocations_in(table)]
    own = [relocation for relocation in relocations if relocation.symbol.section or not relocation.symbol.name]
    if any(relocation.type in _OTHER_THREAD_ACCESS for relocation in own):
        return []
    return [relocation.offset for relocation in own if relocation.type == _THREAD_MODULE]


def _shifts(base: int, addresses: Mapping[int, int]) -> dict[Node, int]:
    return {offset: address - (base + offset) for offset, address in addresses.items()}


def _references_to(image: HostImage, moved: Mapping[Node, int]) -> Iterator[Reference]:
    """Yield the references to moved definitions. Skip references from startup code, and from data that is moved too."""
    for reference in image.references:
        if not any(node in moved for node in reference.targets):
            continue
        is_in_replaced_data = reference.source in moved and not _is_function(image, reference.source)
        if not is_in_replaced_data and not image.is_toolchains(reference):
            yield reference


def _is_function(image: HostImage, node: Node) -> bool:
    return isinstance(node, int) and image.symbol_at[node].type == elf.FUNCTION


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _write(image: HostImage, base: int, words: Mapping[int, int]) -> None:
    pages = {edge - edge % mmap.PAGESIZE for address in words for edge in (address, address + elf.ADDRESS_SIZE - 1)}
    code = [section for section in image.elf.sections if section.flags & elf.EXECUTABLE]
    code_start = base + min(section.address for section in code)
    code_end = base + max(section.address + section.size for section in code)
    code_pages = {page for page in pages if code_start - mmap.PAGESIZE < page < code_end}
    for page in pages:
        executable = mmap.PROT_EXEC if page in code_pages else 0
        if _mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | executable):
            raise CannotRepoint("this system does not let a process patch its own machine code")
    for address, value in words.items():
        ctypes.c_uint64.from_address(address).value = value
    for page in code_pages:
        _mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
