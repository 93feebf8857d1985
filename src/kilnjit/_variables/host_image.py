"""Reads a host library's variables, and the graph of what refers to what, from its symbols and relocations."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kilnjit._bindings import demangling, variables
from kilnjit._recipe.artifact import EntryPoint, Variable
from kilnjit._system import elf, graphs
from kilnjit._variables.instance import Instance

# A node is the offset of a function or an object. For an import or a thread-local variable, it is the symbol's name.
Node = int | str

# These are relocation types of x86-64.
ABSOLUTE = 1
_FROM_NEXT_INSTRUCTION = (2, 4)  # Such an addend is 4 to 8 bytes short, depending on what follows in the instruction.

_AT_LOAD = "load"  # This node refers to the constructors and the destructors.
_ALWAYS = "always"  # This node refers to whatever any function may reach unseen.
_CONSTRUCTOR_TABLES = (".init_array", ".fini_array", ".ctors", ".dtors")
_TOOLCHAINS_FILE = r"|crt\w*\.[co]|.*reg\.c|link\.stub|.*dlink.*"
_REGISTERS_DEVICE_CODE = r"cudaRegisterAll|cudaEntityRegisterCallback"
_NUMBERED = r"(\.lto_priv)?\.\d+$"  # The compiler numbers such names anew in each build, as in "count.0".
_DISCRIMINATOR = r"^_ZZ.*(_\d+)_?$"  # This tells a function's static variables of one name apart.
_USERS_LIBRARY = r"-l.*|.*\.[ao]"


class HostVariable(NamedTuple):
    name: str
    unit: str  # The source in which it is static, or "" if it is not static or that is unknown.
    size: int
    node: Node
    is_certain: bool  # A variable of this name and unit in another binary is surely the same one.

    @property
    def is_thread_local(self) -> bool:
        return isinstance(self.node, str)


class Reference(NamedTuple):
    source: Node
    offset: int
    type: int
    targets: tuple[Node, ...]  # There are several if the relocation gives only an offset, at which two objects meet.


class _Group(NamedTuple):
    """The local symbols of one object file."""

    file: str
    symbols: list[elf.Symbol]

    @property
    def unit(self) -> str:
        markers = [symbol.name for symbol in self.symbols if symbol.name.startswith(variables.UNIT_MARKER)]
        return markers[0].removeprefix(variables.UNIT_MARKER) if len(markers) == 1 else ""

    @property
    def is_foreign(self) -> bool:
        return not self.unit and not re.fullmatch(_TOOLCHAINS_FILE, self.file)


class HostImage:
    def __init__(self, binary: bytes, reported: Sequence[Variable], link_flags: Sequence[str]) -> None:
        self.elf = elf.Elf(binary)
        self._groups = list(_groups(self.elf.symbols))
        self._links_libraries = any(re.fullmatch(_USERS_LIBRARY, flag) for flag in link_flags)
        sized = [symbol for symbol in self.elf.symbols if symbol.size and symbol.type in (elf.OBJECT, elf.FUNCTION)]
        self._symbol_at = {symbol.value: symbol for symbol in sized if symbol.section}
        self._starts = sorted(self._symbol_at)
        self.references = list(self._read_references())
        # A binary from an earlier kilnjit or from Ascend's compiler has no relocations.
        self.is_described = bool(self.references) and any(group.unit for group in self._groups)
        self._edges: dict[Node, set[Node]] = collections.defaultdict(set)
        for reference in self.references:
            self._edges[reference.source].update(reference.targets)
        self._add_unseen_edges()

        # For each kernel and device variable, nvcc makes a stand-in in the host code, and registers it.
        registrars = [node for node in self._symbol_at if re.search(_REGISTERS_DEVICE_CODE, self.name_of(node))]
        registered = {node for registrar in registrars for node in self._edges.pop(registrar, ())}
        found = list(self._read_variables(reported))
        self.variables = [variable for variable in found if variable.node not in registered]
        self.device_variables = [variable for variable in found if variable.node in registered]
        self.kernels = {node: demangling.readable(self.name_of(node)) for node in registered if self._is_function(node)}
        self.unit_of_kernel = {
            symbol.value: unit
            for unit, group in self._units_and_groups()
            for symbol in group.symbols
            if symbol.type == elf.FUNCTION and symbol.value in self.kernels
        }
        if not self.is_described:
            mentioned = {variable.name for variable in reported if variable.is_state}
            self.variables = [variable for variable in found if variable.name in mentioned]
            self.device_variables = self.variables if registrars else []

        self.at_load = graphs.reachable([_AT_LOAD], self._edges)
        self._glue = {symbol.name: symbol.value for symbol in sized if symbol.name.startswith("kilnjit_")}
        self.callable = self._reachable_from(self._glue.values())

    def name_of(self, node: Node) -> str:
        return node if isinstance(node, str) else self._symbol_at[node].name

    def reached_by(self, entry: EntryPoint) -> set[Node]:
        """Return all that a call of the function may use."""
        if not self.is_described:
            return {variable.node for variable in self.variables}
        defaults = entry.signature.defaults if entry.signature else ()
        names = [entry.symbol, *(default.symbol for default in defaults)]
        return self._reachable_from(self._glue[name] for name in names if name in self._glue)

    def _reachable_from(self, start: Iterable[Node]) -> set[Node]:
        return graphs.reachable([*start, _ALWAYS], self._edges)

    def may_be_reached_through(self, reached: set[Node]) -> set[Node]:
        """Add what constructors use, if they may have stored pointers to it in a variable that is reached."""
        is_constructed = any(variable.node in reached and variable.node in self.at_load for variable in self.variables)
        return reached | self.at_load if is_constructed else reached

    def _units_and_groups(self) -> list[tuple[str, _Group]]:
        return [(group.unit, group) for group in self._groups]

    def _is_function(self, node: Node) -> bool:
        return isinstance(node, int) and self._symbol_at[node].type == elf.FUNCTION

    def _add_unseen_edges(self) -> None:
        """In a static library, calls within one file have no relocations. So any of its functions may be called."""
        for group in self._groups:
            if group.is_foreign and self._links_libraries:
                functions = [symbol for symbol in group.symbols if symbol.type == elf.FUNCTION and symbol.size]
                self._edges[_ALWAYS].update(symbol.value for symbol in functions)

    def _read_references(self) -> Iterator[Reference]:
        for table in self.elf.relocation_tables():
            section = self.elf.sections[table.info]
            is_for_the_loader = table.flags & elf.ALLOCATED
            if is_for_the_loader or not section.flags & (elf.WRITABLE | elf.EXECUTABLE):
                continue
            for relocation in self.elf.relocations_in(table):
                source: Node | None = self._node_at(relocation.offset)
                if section.name in _CONSTRUCTOR_TABLES:
                    source = _AT_LOAD
                elif source is None:
                    source = _ALWAYS if section.flags & elf.WRITABLE else section.name
                yield Reference(source, relocation.offset, relocation.type, self._targets(relocation))

    def _targets(self, relocation: elf.Relocation) -> tuple[Node, ...]:
        symbol = relocation.symbol
        if symbol.section is None or symbol.type == elf.THREAD_LOCAL:
            return (symbol.name.partition("@")[0],)
        if symbol.size and symbol.value in self._symbol_at:
            return (symbol.value,)
        offset = symbol.value + (relocation.addend or 0)
        offsets = [offset]
        if relocation.type in _FROM_NEXT_INSTRUCTION:
            offsets = [offset + 4] if symbol.section.flags & elf.EXECUTABLE else list(range(offset + 4, offset + 9))
        elif relocation.type == ABSOLUTE and not symbol.section.flags & elf.EXECUTABLE:
            offsets.append(offset - 1)  # A pointer may be just past the end of its array.
        return tuple({node for node in map(self._node_at, offsets) if node is not None})

    def _node_at(self, offset: int) -> int | None:
        index = bisect.bisect_right(self._starts, offset) - 1
        if index < 0:
            return None
        start = self._starts[index]
        return start if offset < start + self._symbol_at[start].size else None

    def _read_variables(self, reported: Sequence[Variable]) -> Iterator[HostVariable]:
        is_mentioned = {variable.symbol: variable.is_state for variable in reported}
        found = {}
        for unit, group in self._units_and_groups():
            for symbol in group.symbols:
                guarded = symbol.name.replace("_ZGV", "_Z", 1)  # A guard says whether its variable is initialised yet.
                if guarded not in is_mentioned or not symbol.section or symbol.type == elf.FUNCTION:
                    continue
                is_static = bool(group.file) and not symbol.other
                if is_static and not unit and not is_mentioned[guarded] and not self._links_libraries:
                    continue  # It is the toolchain's, as with -static-libstdc++.
                node = symbol.name if symbol.type == elf.THREAD_LOCAL else symbol.value
                is_certain = not re.search(_NUMBERED, symbol.name) and (bool(unit) or not is_static)
                own_unit = unit if is_static else ""
                found[node] = HostVariable(_name(symbol), own_unit, symbol.size, node, is_certain)
        counts = collections.Counter((variable.name, variable.unit) for variable in found.values())
        for variable in found.values():
            yield variable._replace(is_certain=variable.is_certain and counts[variable.name, variable.unit] == 1)


def image_of(instance: Instance) -> HostImage:
    report = instance.artifact.report
    return _image(instance.artifact.binary, report.variables, instance.recipe.link_flags)


_image = functools.lru_cache(maxsize=16)(HostImage)


def _groups(table: Iterable[elf.Symbol]) -> Iterator[_Group]:
    """Yield the local symbols of each file, and last the global ones, in a group with no file's name."""
    local = _Group("", [])
    exported = _Group("", [])
    for symbol in table:
        if symbol.type == elf.FILE:
            yield local
            local = _Group(symbol.name, [])
        else:
            (local if symbol.binding == elf.LOCAL else exported).symbols.append(symbol)
    yield from (local, exported)


def _name(symbol: elf.Symbol) -> str:
    plain = re.sub(_NUMBERED, "", symbol.name)
    discriminator = re.match(_DISCRIMINATOR, plain.replace("_ZGV", "_Z", 1))
    return demangling.readable(plain) + (discriminator[1] if discriminator else "")
