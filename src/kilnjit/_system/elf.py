"""Reads the little of 64-bit ELF that kilnjit needs. pyelftools takes longer to import than a kernel to compile."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kilnjit._system import threads

MAGIC = b"\x7fELF\x02\x01"
_SYMTAB, _RELA, _DYNAMIC, _NOBITS, _REL, _DYNSYM = 2, 4, 6, 8, 9, 11
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
OBJECT, FUNCTION, THREAD_LOCAL = 1, 2, 6
GLOBAL = 1


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


class Symbol(NamedTuple):
    name: str
    type: int
    binding: int
    other: int
    section: Section | None  # None if it is undefined.
    value: int
    size: int


class Elf:
    def __init__(self, data: bytes, start: int = 0) -> None:
        self._data, self._start = data, start
        (table,) = struct.unpack_from("<Q", data, start + 0x28)
        count, names = struct.unpack_from("<HH", data, start + 0x3C)
        first = struct.unpack_from("<IIQQQQII", data, start + table)
        # With 65,280 sections or more, the header's fields overflow into section 0.
        count, names = count or first[5], first[6] if names == 0xFFFF else names
        rows = [struct.unpack_from("<IIQQQQII", data, start + table + 64 * index) for index in range(count)]
        self.sections = [Section(self._string(rows[names][4] + row[0]), *row[1:]) for row in rows]

    @threads.cached_property
    def symbols(self) -> list[Symbol]:
        tables = [section for kind in (_SYMTAB, _DYNSYM) for section in self.sections if section.type == kind]
        return list(self._symbols(tables[0])) if tables else []

    @property
    def cuda_capability(self) -> int:
        """What a cubin was built for, such as 90. CUDA 13 moved it within the header's flags."""
        abi_version, flags = struct.unpack_from("<8xB39xI", self._data, self._start)
        return int(flags >> 8 if abi_version >= 8 else flags) & 0xFF

    def _string(self, offset: int) -> str:
        start = self._start + offset
        return self._data[start : self._data.index(b"\0", start)].decode(errors="replace")

    def _symbols(self, table: Section) -> Iterator[Symbol]:
        strings = self.sections[table.link].offset
        for name, info, other, index, value, size in struct.iter_unpack("<IBBHQQ", self.content(table)):
            section = self.sections[index] if 0 < index < min(len(self.sections), 0xFF00) else None
            yield Symbol(self._string(strings + name), info & 15, info >> 4, other, section, value, size)

    def content(self, section: Section) -> bytes:
        start = self._start + section.offset
        return b"" if section.type == _NOBITS else self._data[start : start + section.size]

    def needed(self) -> Iterator[str]:
        """The names of the shared libraries that it is linked with."""
        return self._dynamic_strings((_NEEDED,))

    def run_paths(self) -> list[str]:
        """The folders in which the loader looks for those libraries."""
        return [folder for text in self._dynamic_strings((_RPATH, _RUNPATH)) for folder in text.split(":")]

    def _dynamic_strings(self, tags: tuple[int, ...]) -> Iterator[str]:
        for section in self.sections:
            if section.type == _DYNAMIC:
                for tag, value in struct.iter_unpack("<QQ", self.content(section)):
                    if tag in tags:
                        yield self._string(self.sections[section.link].offset + value)

    def value(self, symbol: Symbol) -> bytes:
        """A variable's initial bytes."""
        if symbol.section is None:
            raise ValueError(f"{symbol.name} is not defined")
        start = self._start + symbol.section.offset + symbol.value - symbol.section.address
        return b"" if symbol.section.type == _NOBITS else self._data[start : start + symbol.size]

    def pointee(self, symbol: Symbol) -> Symbol | None:
        """What a pointer variable of a cubin is relocated to."""
        return self._relocations.get((symbol.section, symbol.value))

    @threads.cached_property
    def _relocations(self) -> dict[tuple[Section | None, int], Symbol]:
        found: dict[tuple[Section | None, int], Symbol] = {}
        for section in self.sections:
            if section.type in (_RELA, _REL):
                layout = "<QQ8x" if section.type == _RELA else "<QQ"
                for offset, info in struct.iter_unpack(layout, self.content(section)):
                    found.setdefault((self.sections[section.info], offset), self.symbols[info >> 32])
        return found


def read_elf(data: bytes, start: int = 0) -> Elf | None:
    """For a file from outside. None if it is no ELF, or is cut short."""
    if not data.startswith(MAGIC, start):
        return None
    try:
        elf = Elf(data, start)
        _ = elf.symbols, [*elf.needed()]
        return elf
    except (IndexError, ValueError, OverflowError, struct.error):
        return None


def build_id(file: BinaryIO) -> str | None:
    """The linker's digest of a program or shared library, if it left one."""
    header = file.read(64)
    if not header.startswith(MAGIC):
        return None
    (table,), (count,) = struct.unpack_from("<Q", header, 0x20), struct.unpack_from("<H", header, 0x38)
    try:
        file.seek(table)
        for kind, offset, size in struct.iter_unpack("<I4xQ16xQ16x", file.read(56 * count)):
            if kind == 4:  # PT_NOTE
                file.seek(offset)
                notes = file.read(min(size, 4096))
                if (at := notes.find(b"\3\0\0\0GNU\0")) >= 4:  # NT_GNU_BUILD_ID, after the id's size
                    return notes[at + 8 : at + 8 + notes[at - 4]].hex()
    except (struct.error, OverflowError, ValueError):
        pass
    return None
