"""Controls when a host binary's static constructors and destructors run.

A shared variable must be constructed and destroyed once, however many binaries define it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable

from kilnjit._cpp.host_image import HostImage
from kilnjit._cpp.host_references import CONSTRUCTORS, DESTRUCTORS
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import elf
from kilnjit._variables.images import image_of

_DOES_NOTHING = "frame_dummy"  # A constructor from the C runtime's startup code, which is harmless to call again.
_WORD = struct.Struct("<Q")
_ADDEND = 16  # The offset of the addend field in an Elf64_Rela.
_libc = ctypes.CDLL(None)


def disabled(recipe: Recipe, artifact: Artifact) -> bytes | None:
    """Return the binary with a no-op in place of each constructor and destructor, or None if it cannot be edited."""
    image = image_of(recipe, artifact)
    no_op = image.offset_of(_DOES_NOTHING) if image.is_shareable else None
    if no_op is None:
        return None
    slots = image.constructors | image.destructors
    if not slots:
        return artifact.binary
    edited = bytearray(artifact.binary)
    for section in image.elf.sections:
        if section.name in (CONSTRUCTORS, DESTRUCTORS):
            for slot in slots.keys() & range(section.address, section.address + section.size):
                _WORD.pack_into(edited, section.offset + slot - section.address, no_op)
    for table in image.elf.relocation_tables():
        for index, relocation in enumerate(image.elf.relocations_in(table) if table.flags & elf.ALLOCATED else ()):
            if relocation.offset in slots:
                _WORD.pack_into(edited, table.offset + index * len(relocation.stored) + _ADDEND, no_op)
    return bytes(edited)


def run(base: int, functions: Iterable[int]) -> None:
    for offset in functions:
        ctypes.CFUNCTYPE(None)(base + offset)()


def run_all(image: HostImage, base: int) -> None:
    """Register the destructors and run the constructors, as the dynamic loader does for an unedited binary."""
    for offset in image.destructors.values():
        _libc["__cxa_atexit"](ctypes.c_void_p(base + offset), None, _handle(image, base))
    run(base, image.constructors.values())


def destroy_objects(image: HostImage, base: int) -> None:
    """Run the binary's registered destructors, but leave the binary loaded."""
    if image.offset_of("__dso_handle") is not None:
        _libc["__cxa_finalize"](_handle(image, base))


def _handle(image: HostImage, base: int) -> ctypes.c_void_p:
    offset = image.offset_of("__dso_handle")
    return ctypes.c_void_p(None if offset is None else base + offset)
