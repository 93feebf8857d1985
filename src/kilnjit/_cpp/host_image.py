"""Lists a compiled host library's variables, constants and functions, and which of them each entry point can reach.

The reference graph comes from relocations. Its node ALWAYS points to whatever any call might use. The *toolchain's*
code is what the compiler and linker add by themselves, such as start-up code.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from kilnjit._cpp import demangling, host_references, variables
from kilnjit._cpp.host_references import ABSOLUTE, ALWAYS, CONSTRUCTORS, DESTRUCTORS, UNNAMED, Node, Reference
from kilnjit._model.artifact import EntryPoint, Variable
from kilnjit._system import elf, graphs

# The kinds of Definition. A "library's variable" is not the user's, but comes from a header such as libstdc++'s.
VARIABLE = "variable"
LIBRARYS_VARIABLE = "library's variable"
CONSTANT = "constant"
FUNCTION = "function"

_UNNAMED_VARIABLE = "of a static library that has no symbols"
_TOOLCHAINS_FILE = r"|crt\w*\.[co]|.*reg\.c|link\.stub|.*dlink.*"
_REGISTERS_DEVICE_CODE = r"cudaRegisterAll|cudaEntityRegisterCallback"
_TOOLCHAINS_CONSTRUCTOR = r"_sub_[ID]_|[a-z]+san\.|__(?!cxx_global)|.*cudaRegisterAll"
_WITHOUT_EFFECT = r"_ZNSt8ios_base4Init|_ZStL8__ioinit|__cxa_atexit|_GLOBAL__sub_I|__static_init|__cxx_global|_ZNSt3__1"
_NUMBERED = r"(\.lto_priv)?\.\d+$"  # As in "count.0". The number may change from build to build.
_DISCRIMINATOR = r"^_ZZ.*(_\d+)_?$"  # Distinguishes same-named static variables within one function.
_USERS_LIBRARY = r"-l.*|.*\.[ao]"
_GUARD = "_ZGV"  # The prefix of a guard variable, which records that a static variable has been initialised.


class Definition(NamedTuple):
    name: str
    unit: str  # An id of a static definition's source file. Empty if it is not static, or if the file is unknown.
    size: int
    node: Node
    kind: str
    is_certain: bool  # `name` and `unit` reliably identify the same definition in another binary.

    @property
    def is_thread_local(self) -> bool:
        return isinstance(self.node, str) and self.node != UNNAMED


class _File(NamedTuple):
    """The local symbols of one object file."""

    name: str
    unit: str  # An id of the source file. Empty unless the file is one of the user's sources.
    symbols: list[elf.ElfSymbol]

    @property
    def is_foreign(self) -> bool:
        return not self.unit and not re.fullmatch(_TOOLCHAINS_FILE, self.name)


class HostImage:
    def __init__(self, binary: bytes, reported: Sequence[Variable], link_flags: Sequence[str]) -> None:
        self.elf = elf.Elf(binary)
        self._files = list(_files(self.elf.symbols))
        self._links_libraries = any(re.fullmatch(_USERS_LIBRARY, flag) for flag in link_flags)
        self.has_foreign_code = any(file.is_foreign for file in self._files)
        self.is_shareable = any(file.unit for file in self._files)  # Built with _toolchains/host/shareable.py.
        comments = [self.elf.content(section) for section in self.elf.sections if section.name == ".comment"]
        self.is_from_clang = not comments or b"clang" in b"".join(comments)
        reader = host_references.References(self.elf)
        self.symbol_at = reader.symbol_at
        references = reader.read()
        self._has_graph = references is not None
        self.references = references or []
        self._edges: dict[Node, set[Node]] = collections.defaultdict(set)
        for reference in self.references:
            if not self.is_toolchains(reference):
                self._edges[reference.source].update(reference.targets)
        self._add_unseen_edges()

        # For each kernel and device variable, nvcc generates a host placeholder and registers it with CUDA.
        registrars = [node for node in self.symbol_at if re.search(_REGISTERS_DEVICE_CODE, self.name_of(node))]
        registered = {node for registrar in registrars for node in self._edges.pop(registrar, ())}
        found = list(self._read_definitions(reported))
        self.definitions = [item for item in found if item.node not in registered]
        self.variables = [item for item in self.definitions if item.kind == VARIABLE]
        self.device_variables = [item for item in found if item.node in registered and item.kind == VARIABLE]
        self.kernels = {item.node: item for item in found if item.node in registered and item.kind == FUNCTION}

        self.constructors = self._users_functions_in(CONSTRUCTORS)
        self.destructors = self._users_functions_in(DESTRUCTORS)
        self.at_load = self.reached_from(self.constructors.values())

    def name_of(self, node: Node) -> str:
        return node if isinstance(node, str) else self.symbol_at[node].name

    def offset_of(self, name: str) -> int | None:
        return next((symbol.value for symbol in self.elf.symbols if symbol.name == name and symbol.section), None)

    def reached_from(self, nodes: Iterable[Node]) -> set[Node]:
        return graphs.reachable(nodes, self._edges)

    def reached_by(self, entry: EntryPoint) -> set[Node]:
        """Return every node that a call of the function may use."""
        if not self._has_graph:
            return {item.node for item in [*self.variables, *self.device_variables]}
        defaults = entry.signature.defaults if entry.signature else ()
        names = [entry.symbol, *(default.symbol for default in defaults)]
        reached = self.reached_from([ALWAYS, *(self._offsets[name] for name in names if name in self._offsets)])
        # A variable that a load-time constructor touched may point to anything that the constructors use. So a call
        # that reaches such a variable also reaches all of `at_load`.
        is_constructed = any(item.node in reached and item.node in self.at_load for item in self.variables)
        return reached | self.at_load if is_constructed else reached

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        return {symbol.name: symbol.value for symbol in self.elf.symbols}

    def has_effects_at_load_or_exit(self) -> bool:
        reached = self.at_load | self.reached_from(self.destructors.values())
        return not all(re.match(_WITHOUT_EFFECT, self.name_of(node)) for node in reached)

    def is_toolchains(self, reference: Reference) -> bool:
        """Say whether a reference comes from the start-up or shutdown code that the toolchain adds to a library."""
        # A relocation that lies outside every symbol is attributed to ALWAYS. That includes the relocations of start-up
        # functions, because their symbols have size 0.
        if reference.source == ALWAYS:
            return reference.type != ABSOLUTE and bool(self.is_shareable and not self._links_libraries)
        return reference.source in (CONSTRUCTORS, DESTRUCTORS)

    def is_guard(self, definition: Definition) -> bool:
        return self.name_of(definition.node).startswith(_GUARD)

    def has_guard(self, definition: Definition) -> bool:
        return self.is_guard(definition) or self.name_of(definition.node).replace("_Z", _GUARD, 1) in self._offsets

    def _add_unseen_edges(self) -> None:
        """Mark the local functions of linked static libraries as always reachable.

        A call within one section leaves no relocation, so the graph misses it. The user's sources are compiled with
        -ffunction-sections, which avoids that, but a static library may not be.
        """
        for file in self._files:
            if file.is_foreign and self._links_libraries and self.is_shareable:
                functions = [symbol for symbol in file.symbols if symbol.type == elf.FUNCTION and symbol.size]
                self._edges[ALWAYS].update(symbol.value for symbol in functions)

    def _users_functions_in(self, table: str) -> dict[int, int]:
        """Map the slots of .init_array or .fini_array to their functions, except functions added by the toolchain."""
        toolchains = {
            symbol.value
            for file in self._files
            if file.name and not file.unit and not (file.is_foreign and self._links_libraries)
            for symbol in file.symbols
        }
        slots = {item.offset: node for item in self.references if item.source == table for node in item.targets}
        return {
            slot: node
            for slot, node in sorted(slots.items())
            if isinstance(node, int) and node not in toolchains
            if not re.match(_TOOLCHAINS_CONSTRUCTOR, self.name_of(node))
        }

    def _read_definitions(self, reported: Sequence[Variable]) -> Iterator[Definition]:
        is_mentioned = {variable.symbol: variable.is_state for variable in reported}
        found: dict[Node, Definition] = {}
        for file in self._files:
            for symbol in file.symbols:
                kind = _kind(symbol, is_mentioned)
                is_static = bool(file.name) and not symbol.other
                is_of_unknown_file = is_static and not file.unit
                may_be_users = self._links_libraries or is_mentioned.get(symbol.name)
                if is_of_unknown_file and kind == VARIABLE and not may_be_users:
                    kind = ""  # The variable belongs to the toolchain, as with -static-libstdc++.
                if kind:
                    node = symbol.name if symbol.type == elf.THREAD_LOCAL else symbol.value
                    is_certain = not (is_of_unknown_file or re.search(_NUMBERED, symbol.name))
                    unit = file.unit if is_static else ""
                    found[node] = Definition(_name(symbol), unit, symbol.size, node, kind, is_certain)
        counts = collections.Counter((item.name, item.unit) for item in found.values())
        for item in found.values():
            yield item._replace(is_certain=item.is_certain and counts[item.name, item.unit] == 1)
        if self._links_libraries and any(UNNAMED in targets for targets in self._edges.values()):
            self._edges[ALWAYS].add(UNNAMED)
            yield Definition(_UNNAMED_VARIABLE, "", 0, UNNAMED, VARIABLE, False)


def hidden_state(binary: elf.Elf, link_flags: Sequence[str]) -> tuple[Variable, ...]:
    """Return one placeholder Variable if the library has state without a symbol, or runs code at load or exit."""
    tables = [section for section in binary.sections if section.name in (CONSTRUCTORS, DESTRUCTORS)]
    has_only_the_toolchains = all(table.size <= elf.ADDRESS_SIZE for table in tables)
    if has_only_the_toolchains and not link_flags:
        return ()
    image = HostImage(binary.data, (), link_flags)
    has_unnamed = any(variable.node == UNNAMED for variable in image.variables)
    return (Variable("", "", is_state=False),) if has_unnamed or image.has_effects_at_load_or_exit() else ()


def _files(table: Iterable[elf.ElfSymbol]) -> Iterator[_File]:
    """Yield each file with its local symbols, and then an unnamed file with all global symbols."""
    groups: list[tuple[str, list[elf.ElfSymbol]]] = [("", [])]
    exported = []
    for symbol in table:
        if symbol.type == elf.FILE:
            groups.append((symbol.name, []))
        elif symbol.binding == elf.LOCAL:
            groups[-1][1].append(symbol)
        else:
            exported.append(symbol)
    for name, symbols in groups:
        markers = [symbol.name for symbol in symbols if symbol.name.startswith(variables.UNIT_MARKER)]
        yield _File(name, markers[0].removeprefix(variables.UNIT_MARKER) if len(markers) == 1 else "", symbols)
    yield _File("", "", exported)


def _kind(symbol: elf.ElfSymbol, reported: Container[str]) -> str:
    """Return a symbol's kind, or "" if it must never be redirected to its copy in another build of the same source."""
    if not (symbol.section and symbol.size and symbol.type in (elf.OBJECT, elf.THREAD_LOCAL, elf.FUNCTION)):
        return ""
    guarded = symbol.name.replace(_GUARD, "_Z", 1)
    if guarded in reported and symbol.type != elf.FUNCTION:
        return VARIABLE
    if variables.is_generated(demangling.readable(guarded)) or "kilnjit_" in symbol.name:
        return ""
    if variables.is_writable(symbol):
        return LIBRARYS_VARIABLE
    if "." in symbol.name:  # A compiler-generated symbol, or a clone specialised for this binary's callers.
        return ""
    return FUNCTION if symbol.type == elf.FUNCTION else CONSTANT


def _name(symbol: elf.ElfSymbol) -> str:
    plain = re.sub(_NUMBERED, "", symbol.name)
    discriminator = re.match(_DISCRIMINATOR, plain.replace(_GUARD, "_Z", 1))
    return demangling.readable(plain) + (discriminator[1] if discriminator else "")
