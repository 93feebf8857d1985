"""Reads and changes single entries of a shared library's symbol tables, which may be too large to read whole."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system.elf import OBJECT, THREAD_LOCAL, Elf, Section

# Symbol bindings, in addition to LOCAL and GLOBAL in elf.py.
WEAK = 2
UNIQUE = 10  # The loader resolves all UNIQUE symbols with the same name to one address, across the whole process.
PROTECTED = 3  # A visibility. A library's references to its own PROTECTED symbol always bind to its own definition.

_ENTRY = struct.Struct("<IBBHQQ")
_WORD = struct.Struct("<I")
_HASH_HEADER = struct.Struct("<IIII")
_BLOOM_WORD_SIZE = 8
_EMPTY_TABLE = Section("", type=0, flags=0, address=0, offset=0, size=0, link=0, info=0)


class Entry(NamedTuple):
    """An Elf64_Sym."""

    name_offset: int
    info: int
    visibility: int
    section_index: int  # 0 for an undefined symbol.
    value: int
    size: int

    @property
    def binding(self) -> int:
        return self.info >> 4

    @property
    def type(self) -> int:
        return self.info & 0xF

    @property
    def is_inline_variable(self) -> bool:
        """Say whether this entry defines a variable that several binaries may each define, as C++ `inline` allows."""
        is_variable = self.type in (OBJECT, THREAD_LOCAL)
        return is_variable and self.binding in (WEAK, UNIQUE) and self.section_index > 0 and not self.visibility

    def with_binding(self, binding: int) -> Entry:
        return self._replace(info=binding << 4 | self.type)

    def as_undefined(self) -> Entry:
        return self._replace(section_index=0, value=0, size=0)


class SymbolTable:
    """The symbol table in the section `name` (".dynsym" or ".symtab"). A missing section gives an empty table."""

    def __init__(self, elf: Elf, name: str) -> None:
        self._elf = elf
        sections = {section.name: section for section in reversed(elf.sections)}
        self._table = sections.get(name, _EMPTY_TABLE)
        self._hash_table = sections.get(".gnu.hash") if name == ".dynsym" else None

    def inline_variables(self) -> dict[str, int]:
        return {self._name(entry): index for index, entry in enumerate(self._entries()) if entry.is_inline_variable}

    def definitions(self) -> dict[str, int]:
        return {self._name(entry): index for index, entry in enumerate(self._entries()) if entry.section_index}

    def undefined(self) -> list[str]:
        """Return the names of the symbols that the binary expects other libraries to define."""
        return [self._name(entry) for entry in self._entries() if entry.name_offset and not entry.section_index]

    def entry(self, index: int) -> Entry:
        return Entry._make(self._elf.unpack(_ENTRY, self._offset(index)))

    def write(self, binary: bytearray, index: int, entry: Entry) -> None:
        """Overwrite an entry in `binary`, which holds the bytes of the same ELF file."""
        _ENTRY.pack_into(binary, self._offset(index), *entry)

    def find(self, name: str) -> Entry | None:
        for index in self._possible_indices(name):
            entry = self.entry(index)
            if self._name(entry) == name:
                return entry
        return None

    def _entries(self) -> Iterator[Entry]:
        return map(Entry._make, _ENTRY.iter_unpack(self._elf.content(self._table)))

    def _offset(self, index: int) -> int:
        return self._table.offset + index * _ENTRY.size

    def _name(self, entry: Entry) -> str:
        return self._elf.string(self._elf.sections[self._table.link].offset + entry.name_offset)

    def _possible_indices(self, name: str) -> Iterator[int]:
        """Yield the indices of the symbols that have the name's hash, or all indices if there is no hash table."""
        if self._hash_table is None:
            yield from range(self._table.size // _ENTRY.size)
            return
        bucket_count, first_index, bloom_size, _ = self._elf.unpack(_HASH_HEADER, self._hash_table.offset)
        buckets = self._hash_table.offset + _HASH_HEADER.size + bloom_size * _BLOOM_WORD_SIZE
        chains = buckets + bucket_count * _WORD.size
        wanted = _gnu_hash(name)
        (index,) = self._elf.unpack(_WORD, buckets + wanted % bucket_count * _WORD.size)
        while index:
            # The lowest bit of a stored hash marks the end of its chain.
            (stored,) = self._elf.unpack(_WORD, chains + (index - first_index) * _WORD.size)
            if stored | 1 == wanted | 1:
                yield index
            index = 0 if stored & 1 else index + 1


@functools.lru_cache(maxsize=4096)
def _gnu_hash(name: str) -> int:
    value = 5381
    for byte in name.encode():
        value = (value * 33 + byte) & 0xFFFFFFFF
    return value
