"""Builds the graph of references between a host library's functions and objects, from its relocations."""

from __future__ import annotations

import bisect
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system import elf

# A graph node: the offset of a function or an object, or the symbol name of an import or a thread-local variable.
Node = int | str

CONSTRUCTORS = ".init_array"  # This node and DESTRUCTORS have an edge to each function listed in their section.
DESTRUCTORS = ".fini_array"
ALWAYS = "always"  # This node has an edge to everything that code might reach without a relocation.
UNNAMED = "unnamed"  # This node represents all writable objects that have no symbol.

# Relocation types of x86-64.
ABSOLUTE = 1
_RELATIVE_TO_BASE = 8
_FROM_NEXT_INSTRUCTION = (2, 4)  # PC32 and PLT32. The target is 4 to 8 bytes past the addend.
_GUESSED = 0
_SHORT_JUMP = 0xEB
_DISTANCE = struct.Struct("<i")
_VARIABLE_SECTIONS = (".data", ".bss")


class Reference(NamedTuple):
    source: Node  # The node that holds the reference.
    offset: int
    type: int
    targets: tuple[Node, ...]  # Several if the target is a bare offset that could belong to adjacent objects.


class References:
    def __init__(self, binary: elf.Elf) -> None:
        self._binary = binary
        sized = [symbol for symbol in binary.symbols if symbol.size and symbol.type in (elf.OBJECT, elf.FUNCTION)]
        self.symbol_at = {symbol.value: symbol for symbol in sized if symbol.section}
        self._starts = sorted(self.symbol_at)

    def read(self) -> list[Reference] | None:
        """Return the references, or None if there is no way to find them."""
        tables = [table for table in self._binary.relocation_tables() if not table.flags & elf.ALLOCATED]
        if tables:
            return [reference for table in tables for reference in self._in_table(table)]
        return list(self._guessed()) if os.uname().machine == "x86_64" and self.symbol_at else None

    def _in_table(self, table: elf.Section) -> Iterator[Reference]:
        section = self._binary.sections[table.info]
        if section.flags & (elf.WRITABLE | elf.EXECUTABLE):
            for relocation in self._binary.relocations_in(table):
                source = self._source(section, relocation.offset)
                yield Reference(source, relocation.offset, relocation.type, self._targets(relocation))

    def _source(self, section: elf.Section, offset: int) -> Node:
        if section.name in (CONSTRUCTORS, DESTRUCTORS):
            return section.name
        node = self._node_at(offset)
        return ALWAYS if node is None else node

    def _targets(self, relocation: elf.Relocation) -> tuple[Node, ...]:
        symbol = relocation.symbol
        if symbol.section is None or symbol.type == elf.THREAD_LOCAL:
            return (symbol.name.partition("@")[0],)
        if symbol.size and symbol.value in self.symbol_at:
            return (symbol.value,)
        offset = symbol.value + (relocation.addend or 0)
        is_code = symbol.section.flags & elf.EXECUTABLE
        offsets = [offset]
        if relocation.type in _FROM_NEXT_INSTRUCTION:
            offsets = [offset + 4] if is_code else list(range(offset + 4, offset + 9))
        elif relocation.type == ABSOLUTE and not is_code:
            offsets.append(offset - 1)  # A pointer may be just past the end of its array.
        nodes = self._nodes_at(offsets)
        is_unnamed = symbol.section.name in _VARIABLE_SECTIONS and not symbol.name
        return (UNNAMED,) if is_unnamed and self._node_at(offsets[0]) is None and not nodes else nodes

    def _guessed(self) -> Iterator[Reference]:
        """Guess the references of a library that has only dynamic relocations, such as one from an older bundle file.

        The code is not disassembled: every run of four bytes is treated as a possible relative address.
        """
        in_slots = {}
        for table in self._binary.relocation_tables():
            for relocation in self._binary.relocations_in(table):
                addend = relocation.addend or 0
                is_local = relocation.type == _RELATIVE_TO_BASE
                targets = self._nodes_at([addend, addend - 1]) if is_local else self._targets(relocation)
                in_slots[relocation.offset] = targets
                source = self._node_at(relocation.offset)
                if source is not None:
                    yield Reference(source, relocation.offset, _GUESSED, targets)
        for start, symbol in self.symbol_at.items():
            if symbol.type == elf.FUNCTION:
                places = list(self._possible_targets(start, self._binary.value(symbol)))
                through_slots = [node for place in places for node in in_slots.get(place, ())]
                nearby = self._nodes_at([place + extra for place in places for extra in (0, 1, 4)])
                yield Reference(start, start, _GUESSED, (*through_slots, *nearby))

    def _possible_targets(self, start: int, code: bytes) -> Iterator[int]:
        end = self._starts[-1] + self.symbol_at[self._starts[-1]].size
        for offset in range(len(code) - 1):
            if code[offset] == _SHORT_JUMP:
                yield start + offset + 2 + int.from_bytes(code[offset + 1 : offset + 2], signed=True)
            if offset + _DISTANCE.size <= len(code):
                (distance,) = _DISTANCE.unpack_from(code, offset)
                target = start + offset + _DISTANCE.size + distance
                if -4 <= target < end:
                    yield target

    def _nodes_at(self, offsets: list[int]) -> tuple[Node, ...]:
        return tuple({node for node in map(self._node_at, offsets) if node is not None})

    def _node_at(self, offset: int) -> int | None:
        index = bisect.bisect_right(self._starts, offset) - 1
        if index < 0:
            return None
        start = self._starts[index]
        return start if offset < start + self.symbol_at[start].size else None
