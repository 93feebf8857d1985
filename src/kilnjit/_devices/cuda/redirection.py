"""Patches a cubin so that its kernels use the `__device__` variables of another, already loaded module.

A cubin stores each variable's address in a table or, after a device link, in the instructions. Normally the driver
fills in these addresses from relocations at load time. This module writes the other module's addresses instead, and
deletes the relocations so that the driver does not overwrite them.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping

from kilnjit._system import elf

_ADDRESS_RELOCATIONS = (2, 4)  # R_CUDA_64 and R_CUDA_G64.
_HALF_RELOCATIONS = {56: 0, 57: 32}  # R_CUDA_ABS32_LO_32 and R_CUDA_ABS32_HI_32 -> bits to shift the address right.
_ADDRESS = struct.Struct("<Q")
# From sm_100 on, these sections hold a second encoding of the code with its own relocations, which cannot be patched.
_SECOND_FORM = ".nv.merc."


def redirected(image: bytes, capability: int, addresses: Mapping[str, int]) -> bytes | None:
    """Return the cubin in `image` that suits `capability`, patched to use `addresses` (by symbol). None on failure."""
    runnable = [cubin for cubin in elf.embedded(image) if _runs_on(cubin, capability)]
    cubin = max(runnable, key=lambda cubin: cubin.cuda_capability, default=None)
    if cubin is None or any(section.name.startswith(_SECOND_FORM) for section in cubin.sections):
        return None
    edited = bytearray(image[cubin.start :])
    for table in cubin.relocation_tables():
        section = cubin.sections[table.info]
        if not section.flags & elf.ALLOCATED:
            continue
        kept = b""
        for relocation in cubin.relocations_in(table):
            if relocation.symbol.name not in addresses:
                kept += relocation.stored
                continue
            if not _apply(relocation, addresses[relocation.symbol.name], edited, section.offset + relocation.offset):
                return None
        edited[table.offset : table.offset + len(kept)] = kept
        _ADDRESS.pack_into(edited, cubin.offset_of_size(table), len(kept))
    return bytes(edited)


def _apply(relocation: elf.Relocation, address: int, cubin: bytearray, place: int) -> bool:
    """Apply a relocation as the driver would. Return False if the relocation is not supported."""
    if relocation.type in _ADDRESS_RELOCATIONS:
        (in_place,) = _ADDRESS.unpack_from(cubin, place)
        addend = in_place if relocation.addend is None else relocation.addend
        _ADDRESS.pack_into(cubin, place, (address + addend) % 2**64)
        return True
    if relocation.type not in _HALF_RELOCATIONS or any(cubin[place + 4 : place + 8]):
        return False
    half = (address + (relocation.addend or 0)) >> _HALF_RELOCATIONS[relocation.type]
    cubin[place + 4 : place + 8] = (half % 2**32).to_bytes(4, "little")  # An instruction's second word is its operand.
    return True


def _runs_on(cubin: elf.Elf, capability: int) -> bool:
    return cubin.cuda_capability // 10 == capability // 10 and cubin.cuda_capability <= capability
