"""Reads the parts of 64-bit, little-endian ELF files that kilnjit needs.

pyelftools is not used because importing it takes longer than compiling a kernel.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kilnjit._system import threads

MAGIC = b"\x7fELF\x02\x01"
ADDRESS_SIZE = 8

# Values of ElfSymbol.type and ElfSymbol.binding.
OBJECT = 1
FUNCTION = 2
FILE = 4
THREAD_LOCAL = 6
INDIRECT_FUNCTION = 10
LOCAL = 0
GLOBAL = 1
# Bits of Section.flags.
WRITABLE = 1
ALLOCATED = 2
EXECUTABLE = 4

# Named as in elf.h.
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHT_DYNAMIC = 6
_SHT_NOBITS = 8
_SHT_REL = 9
_SHT_DYNSYM = 11
_SHT_CUDA_GLOBAL = 0x70000007  # Replaces _SHT_NOBITS in a relocatable cubin.
_SHN_LORESERVE = 0xFF00
_SHN_XINDEX = 0xFFFF
_DT_NEEDED = 1
_DT_RPATH = 15
_DT_RUNPATH = 29
_PT_NOTE = 4

# The offsets of fields in the file header.
_E_PHOFF = 0x20
_E_SHOFF = 0x28
_E_PHNUM = 0x38
_E_SHNUM = 0x3C  # Followed by e_shstrndx, the index of the section that holds the sections' names.

_FILE_HEADER_SIZE = 64
_SECTION_HEADER_SIZE = 64
_SH_SIZE = 0x20  # The offset of the size in a section's header.
_PROGRAM_HEADER_SIZE = 56
_MAX_NOTES_SIZE = 4096
# The type (NT_GNU_BUILD_ID) and name ("GNU") fields of a build id note. The preceding field is the size of the id.
_BUILD_ID_MARK = b"\3\0\0\0GNU\0"
_NOTE_FIELD_SIZE = 4


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


class ElfSymbol(NamedTuple):
    name: str
    type: int
    binding: int
    other: int
    section: Section | None  # None for an undefined symbol.
    value: int
    size: int


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: ElfSymbol
    addend: int | None  # None for SHT_REL, which stores the addend at the relocated address.
    stored: bytes  # The relocation's own bytes in the file.


class Elf:
    """An ELF file that begins at the offset `start` in `data`."""

    def __init__(self, data: bytes, start: int = 0) -> None:
        self._data = data
        self.start = start
        self.sections = self._read_sections()

    @property
    def data(self) -> bytes:
        return self._data[self.start :]

    @threads.cached_property
    def symbols(self) -> list[ElfSymbol]:
        """Return the full symbol table, or the dynamic one if the file has been stripped."""
        for table_type in (_SHT_SYMTAB, _SHT_DYNSYM):
            for section in self.sections:
                if section.type == table_type:
                    return list(self._read_symbols(section))
        return []

    def data_symbols(self) -> Iterator[ElfSymbol]:
        """Yield the variables among `symbols`. This is far quicker, since it does not read the functions' names."""
        tables = [section for kind in (_SHT_SYMTAB, _SHT_DYNSYM) for section in self.sections if section.type == kind]
        return self._read_symbols(tables[0], (OBJECT, THREAD_LOCAL)) if tables else iter(())

    @property
    def cuda_capability(self) -> int:
        """Return the compute capability that a cubin was built for, such as 90."""
        abi_version, flags = struct.unpack_from("<8xB39xI", self._data, self.start)
        if abi_version >= 8:  # CUDA 13 moved the capability to the second byte of the header's flags.
            flags >>= 8
        return int(flags) & 0xFF

    def contains(self, text: bytes) -> bool:
        return self._data.find(text, self.start) >= 0

    def content(self, section: Section) -> bytes:
        if section.type == _SHT_NOBITS:
            return b""
        start = self.start + section.offset
        return self._data[start : start + section.size]

    def string(self, offset: int) -> str:
        start = self.start + offset
        end = self._data.find(b"\0", start)  # The data may be an mmap, which has no `index`.
        if end < 0:
            raise ValueError("a string has no end")
        return self._data[start:end].decode(errors="replace")

    def unpack(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack_from(self._data, self.start + offset)

    def needed(self) -> Iterator[str]:
        """Yield the names of the shared libraries that this file is linked with."""
        return self._dynamic_strings((_DT_NEEDED,))

    def run_paths(self) -> list[str]:
        """Return the folders in which this file tells the loader to look for shared libraries."""
        return [folder for text in self._dynamic_strings((_DT_RPATH, _DT_RUNPATH)) for folder in text.split(":")]

    def value(self, symbol: ElfSymbol) -> bytes:
        """Return a variable's initial bytes."""
        if symbol.section is None:
            raise ValueError(f"{symbol.name} is not defined")
        if symbol.section.type in (_SHT_NOBITS, _SHT_CUDA_GLOBAL):
            return bytes(symbol.size)
        start = self.start + symbol.section.offset + symbol.value - symbol.section.address
        return self._data[start : start + symbol.size]

    def pointee(self, symbol: ElfSymbol) -> ElfSymbol | None:
        """Return the symbol that a pointer variable points to, according to its relocation."""
        return self._relocations.get((symbol.section, symbol.value))

    def relocated_offsets(self, symbol: ElfSymbol) -> list[int]:
        """Return the offsets within a variable at which a linker will put an address."""
        offsets = [offset - symbol.value for section, offset in self._relocations if section == symbol.section]
        return [offset for offset in offsets if 0 <= offset < symbol.size]

    def relocation_tables(self) -> list[Section]:
        """Return the relocation sections. In each, `info` is the index of the section that the relocations apply to."""
        return [section for section in self.sections if section.type in (_SHT_RELA, _SHT_REL)]

    def relocations_in(self, table: Section) -> Iterator[Relocation]:
        symbol_table = self.sections[table.link]
        symbols = self.symbols if symbol_table.type == _SHT_SYMTAB else list(self._read_symbols(symbol_table))
        layout = struct.Struct("<QIIq" if table.type == _SHT_RELA else "<QII")
        for fields in layout.iter_unpack(self.content(table)):
            offset, type, index, *addend = fields
            yield Relocation(offset, type, symbols[index], addend[0] if addend else None, layout.pack(*fields))

    def imports(self) -> Iterator[tuple[int, str]]:
        """Yield (offset in the loaded library, symbol) for each place where the loader stores a symbol's address."""
        for table in self.relocation_tables():
            if self.sections[table.link].type == _SHT_DYNSYM:
                relocations = self.relocations_in(table)
                yield from ((item.offset, item.symbol.name) for item in relocations if not item.addend)

    def offset_of_size(self, section: Section) -> int:
        """Return the file offset of the size field in a section's header."""
        (table_offset,) = struct.unpack_from("<Q", self._data, self.start + _E_SHOFF)
        return int(table_offset) + _SECTION_HEADER_SIZE * self.sections.index(section) + _SH_SIZE

    def _read_sections(self) -> list[Section]:
        (table_offset,) = struct.unpack_from("<Q", self._data, self.start + _E_SHOFF)
        count, names_index = struct.unpack_from("<HH", self._data, self.start + _E_SHNUM)

        def read_header(index: int) -> tuple[int, Section]:
            """Return the offset of a section's name, and the section without its name."""
            offset = self.start + table_offset + _SECTION_HEADER_SIZE * index
            name_offset, *fields = struct.unpack_from("<IIQQQQII", self._data, offset)
            return name_offset, Section("", *fields)

        # With 65,280 sections or more, these two values overflow the file header, and are in section 0's header.
        _, first = read_header(0)
        if count == 0:
            count = first.size
        if names_index == _SHN_XINDEX:
            names_index = first.link

        headers = [read_header(index) for index in range(count)]
        if not headers:
            return []
        _, names = headers[names_index]
        return [section._replace(name=self.string(names.offset + name_offset)) for name_offset, section in headers]

    def _read_symbols(self, table: Section, types: tuple[int, ...] = ()) -> Iterator[ElfSymbol]:
        names_offset = self.sections[table.link].offset
        index_limit = min(len(self.sections), _SHN_LORESERVE)
        for name_offset, info, other, index, value, size in struct.iter_unpack("<IBBHQQ", self.content(table)):
            binding, symbol_type = divmod(info, 16)  # Each takes four bits.
            if types and symbol_type not in types:
                continue
            name = self.string(names_offset + name_offset)
            section = self.sections[index] if 0 < index < index_limit else None
            yield ElfSymbol(name, symbol_type, binding, other, section, value, size)

    def _dynamic_strings(self, tags: tuple[int, ...]) -> Iterator[str]:
        for section in self.sections:
            if section.type == _SHT_DYNAMIC:
                for tag, value in struct.iter_unpack("<QQ", self.content(section)):
                    if tag in tags:
                        yield self.string(self.sections[section.link].offset + value)

    @threads.cached_property
    def _relocations(self) -> dict[tuple[Section | None, int], ElfSymbol]:
        """Map each relocated place, as a section and an offset, to the symbol that it refers to."""
        found: dict[tuple[Section | None, int], ElfSymbol] = {}
        for table in self.relocation_tables():
            for relocation in self.relocations_in(table):
                found.setdefault((self.sections[table.info], relocation.offset), relocation.symbol)
        return found


def read_elf(data: bytes, start: int = 0) -> Elf | None:
    """Parse a file that may be damaged. Return None if it is not an ELF file, or is truncated."""
    if not data.startswith(MAGIC, start):
        return None
    try:
        elf = Elf(data, start)
        # Parse these tables here and not at first use, so that damage is caught.
        _ = elf.symbols
        _ = list(elf.needed())
        return elf
    except (IndexError, ValueError, OverflowError, struct.error):
        return None


def mapped(path: str) -> Elf:
    """Parse a file that may be large, without reading all of it."""
    import mmap

    with open(path, "rb") as file:
        return Elf(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))  # type: ignore[arg-type]


def embedded(data: bytes) -> Iterator[Elf]:
    """Yield each ELF file within the data, such as the cubins of a fatbin."""
    start = data.find(MAGIC)
    while start >= 0:
        if found := read_elf(data, start):
            yield found
        start = data.find(MAGIC, start + 1)


def build_id(file: BinaryIO) -> str | None:
    """Return the build id (a digest written by the linker) of a program or shared library, or None if it has none."""
    header = file.read(_FILE_HEADER_SIZE)
    if not header.startswith(MAGIC):
        return None
    (table_offset,) = struct.unpack_from("<Q", header, _E_PHOFF)
    (count,) = struct.unpack_from("<H", header, _E_PHNUM)
    try:
        file.seek(table_offset)
        program_headers = file.read(_PROGRAM_HEADER_SIZE * count)
        for segment_type, offset, size in struct.iter_unpack("<I4xQ16xQ16x", program_headers):
            if segment_type != _PT_NOTE:
                continue
            file.seek(offset)
            notes = file.read(min(size, _MAX_NOTES_SIZE))
            mark = notes.find(_BUILD_ID_MARK)
            if mark >= _NOTE_FIELD_SIZE:
                id_size = notes[mark - _NOTE_FIELD_SIZE]
                id_start = mark + len(_BUILD_ID_MARK)
                return notes[id_start : id_start + id_size].hex()
    except (struct.error, OverflowError, ValueError):
        pass
    return None
