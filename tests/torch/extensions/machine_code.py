"""Reads a linked x86-64 library as a graph: its functions and variables, and what each refers to."""

import bisect
import functools
import io
import itertools
import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from kilnjit._system import elf

_R_X86_64_RELATIVE = 8
# An entry of .eh_frame. Its function's start and its table of call sites are given relative to their own fields.
_FRAME = struct.Struct("<IIiIBi")
_FRAME_START = 8
_FRAME_TABLE = 17
_OMITTED = 0xFF
_FUNCTION_START = re.compile(r"^([0-9a-f]{16}) <.*>:$", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^ *([0-9a-f]+):\t(?:(?:addr32|data16|rex\.W|bnd|notrack|lock|rep\w*) +)*(\S+) *(.*)$", re.MULTILINE
)
_TARGET = re.compile(r"(?:^|# )([0-9a-f]+) <(.*)>$")
_IMMEDIATE = re.compile(r"\$(0x[0-9a-f]+),(?!%rsp)")
_TEXT = re.compile(rb"[\t\n\r\x1b\x20-\x7e]*\0")


class Definition(NamedTuple):
    """A function or a variable. A constructor or a destructor can have several names."""

    names: tuple[str, ...]
    address: int
    size: int
    is_function: bool
    is_strong: bool  # Whether it is exported, and is neither inline nor an instance of a template.


class Reference(NamedTuple):
    kind: str  # "symbol", "string" or "number"
    text: str
    definition: Definition | None = None  # For a symbol, None means that it is imported.
    on_exception: bool = False  # Whether the instruction runs only after something has been thrown.


class _Instruction(NamedTuple):
    address: int
    operation: str
    operands: str
    target: int | None
    label: str


class Library:
    def __init__(self, path):
        self.path = path
        self._elf = elf.Elf(Path(path).read_bytes())
        loaded = [section for section in self._elf.sections if section.flags & elf.ALLOCATED]
        self._sections = {section.name: section for section in loaded if section.name != ".tbss"}
        self._contents = {name: self._elf.content(section) for name, section in self._sections.items()}
        self._relocations = {}
        for table in self._elf.relocation_tables():
            self._relocations.update((item.offset, item) for item in self._elf.relocations_in(table))
        self._relocated = sorted(self._relocations)
        self.definitions = self._read_definitions()
        self._starts = [definition.address for definition in self.definitions]
        self._listings = _disassemble(path)
        self._landing_pads = set(self._read_landing_pads())
        self.references = functools.cache(self._references)

    def initialisers(self):
        """Return the functions that the loader runs, in their order."""
        return self._function_table(".init_array")

    def finalisers(self):
        return self._function_table(".fini_array")

    def _function_table(self, name):
        table = self._sections[name]
        return [self._pointer_at(place) for place in self._relocated_within(table.address, table.size)]

    def _read_definitions(self):
        aliases = {}
        for symbol in self._elf.symbols:
            if symbol.section and symbol.type in (elf.FUNCTION, elf.OBJECT):
                aliases.setdefault(symbol.value, []).append(symbol)
        definitions = []
        for address, symbols in sorted(aliases.items()):
            size = max(symbol.size for symbol in symbols)
            names = tuple(sorted(symbol.name for symbol in symbols if symbol.size == size))
            is_strong = any(symbol.binding == elf.GLOBAL for symbol in symbols)
            definitions.append(Definition(names, address, size, symbols[0].type == elf.FUNCTION, is_strong))
        return definitions

    def _references(self, definition):
        """Return the symbols, strings and numbers in a function's instructions or in a variable's initial value."""
        if definition.is_function:
            return list(self._references_of_function(definition))
        content = bytearray(self._read(definition.address, definition.size))
        pointers = []
        for place in self._relocated_within(definition.address, definition.size):
            pointers.append(self._pointer_at(place))
            start = place - definition.address
            content[start : start + 8] = bytes(8)
        if not pointers and len(content) > 1 and _TEXT.fullmatch(content):
            return [Reference("string", content[:-1].decode())]
        return [*pointers, Reference("number", content.hex())]

    def _references_of_function(self, function):
        instructions = _parse(self._listings.get(function.address, ""), function)
        usual = self._reached_without_exceptions(instructions)
        for index, instruction in enumerate(instructions):
            for reference in self._references_of_instruction(function, instructions, index):
                yield reference._replace(on_exception=instruction.address not in usual)

    def _references_of_instruction(self, function, instructions, index):
        _, operation, operands, target, label = instructions[index]
        if immediate := _IMMEDIATE.match(operands):
            yield Reference("number", immediate[1])
        if target is None or function.address < target < function.address + function.size:
            return
        if label.endswith("@plt"):
            slot = next(step.target for step in _parse(self._listings[target]) if step.operation == "jmp")
            yield self._pointer_at(slot)
        elif self._is_end_of_array(instructions, index):
            return
        elif operation == "lea" and self._is_jump_table(function, target):
            return  # The table's offsets depend on the layout, and can look like a string.
        elif target in self._relocations and not self._definition_at(target):
            yield self._pointer_at(target)
        elif operation == "lea" or self._definition_at(target):
            yield self._thing_at(target)
        else:
            size = 8 if operation.endswith(("sd", "q")) or ",%r" in operands else 4
            yield Reference("number", self._read(target, size).hex())

    def _is_end_of_array(self, instructions, index):
        """Say whether this is the second bound of a loop over an array, which is also the address of what follows."""
        begin, end = instructions[index - 2], instructions[index]
        if not (begin.operation == end.operation == "lea" and begin.target):
            return False
        array = self._definition_at(begin.target)
        is_stored = instructions[index - 1].operands.endswith("(%rbp)")
        return bool(array and is_stored and not array.is_function and end.target == array.address + array.size)

    def _is_jump_table(self, function, address):
        """Say whether the data at an address starts with an offset that leads back into the function."""
        if self._definition_at(address):
            return False
        body = range(function.address + 1, function.address + function.size)
        return bool(self._cases_in_table(address, body))

    def _reached_without_exceptions(self, instructions):
        """Return the addresses of the instructions that jumps lead to from the first. Handlers are not among them."""
        index_of = {instruction.address: index for index, instruction in enumerate(instructions)}
        reached = set()
        pending = list(index_of)[:1]
        while pending:
            for index in range(index_of[pending.pop()], len(instructions)):
                address, operation, operands, target, _ = instructions[index]
                if address in reached or address in self._landing_pads:
                    break
                reached.add(address)
                if operation == "jmp" and operands.startswith("*%"):
                    pending += self._cases_of_switch(instructions[:index], index_of)
                elif operation.startswith("j") and target in index_of:
                    pending.append(target)
                if operation in ("jmp", "ret", "ud2"):
                    break
        return reached

    def _cases_of_switch(self, earlier, addresses):
        """Return the cases of the jump table that was last referred to."""
        table = next((item.target for item in reversed(earlier) if item.operation == "lea" and item.target), None)
        return self._cases_in_table(table, addresses) if table else []

    def _cases_in_table(self, table, addresses):
        """Return where a jump table leads, for as long as that is among `addresses`. An entry is an offset from it."""
        cases = []
        while len(entry := self._read(table + 4 * len(cases), 4)) == 4:
            case = table + struct.unpack("<i", entry)[0]
            if case not in addresses:
                break
            cases.append(case)
        return cases

    def _pointer_at(self, place):
        relocation = self._relocations[place]
        if relocation.type == _R_X86_64_RELATIVE:
            return self._thing_at(relocation.addend)
        symbol = relocation.symbol
        if symbol.section and symbol.type != elf.THREAD_LOCAL:
            return self._thing_at(symbol.value)
        return Reference("symbol", symbol.name or "a thread's variables")

    def _thing_at(self, address):
        if definition := self._definition_at(address):
            return Reference("symbol", definition.names[0], definition)
        if text := _TEXT.match(self._read(address, 1 << 14)):
            return Reference("string", text[0][:-1].decode())
        return Reference("string", "")

    def _definition_at(self, address):
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0 and address < self._starts[index] + max(1, self.definitions[index].size):
            return self.definitions[index]
        return None

    def _relocated_within(self, address, size):
        first, last = (bisect.bisect_left(self._relocated, bound) for bound in (address, address + size))
        return self._relocated[first:last]

    def _read(self, address, size):
        for name, section in self._sections.items():
            start = address - section.address
            if 0 <= start < section.size:
                return self._contents[name][start : start + size] or bytes(size)
        return b""

    def _read_landing_pads(self):
        """Yield the addresses at which the unwinder enters functions, from the tables that g++ writes for it."""
        frames = self._contents[".eh_frame"]
        base = self._sections[".eh_frame"].address
        position = 0
        while position + _FRAME.size <= len(frames):
            length, common_entry, start, _, extra_size, table = _FRAME.unpack_from(frames, position)
            if common_entry and extra_size == 4 and table:
                function = base + position + _FRAME_START + start
                call_sites = io.BytesIO(self._read(base + position + _FRAME_TABLE + table, 1 << 18))
                yield from (function + offset for offset in _landing_pad_offsets(call_sites))
            position += 4 + length


def _landing_pad_offsets(table):
    _, type_encoding = table.read(2)
    if type_encoding != _OMITTED:
        _read_number(table)
    table.read(1)  # The encoding of the call sites, which is always ULEB128.
    size = _read_number(table)
    end = table.tell() + size
    while table.tell() < end:
        _start, _length, landing_pad, _action = (_read_number(table) for _ in range(4))
        if landing_pad:
            yield landing_pad


def _read_number(stream):
    """Read a number in ULEB128."""
    number = 0
    for shift in itertools.count(0, 7):
        (byte,) = stream.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number


def _disassemble(path):
    """Return the text of each function's instructions, by its address."""
    command = ["objdump", "--disassemble", "--wide", "--no-show-raw-insn", str(path)]
    text = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout
    assert "x86-64" in text[: len(str(path)) + 100], "host code can be compared only on x86-64"
    _, *parts = _FUNCTION_START.split(text)
    return {int(address, 16): listing for address, listing in zip(parts[::2], parts[1::2], strict=True)}


def _parse(listing, function=None):
    instructions = []
    for address, operation, operands in _INSTRUCTION.findall(listing):
        if function and int(address, 16) >= function.address + function.size:
            break
        target = _TARGET.search(operands)
        place, label = (int(target[1], 16), target[2]) if target else (None, "")
        instructions.append(_Instruction(int(address, 16), operation, operands, place, label))
    return instructions
