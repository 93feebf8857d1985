"""Reads from PTX which device variables each kernel uses, and whether it may write them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from kilnjit._bindings import symbols, variables
from kilnjit._recipe.artifact import ANY, Access, Artifact, VariableUse
from kilnjit._recipe.recipe import Source
from kilnjit._system import graphs

# These match a variable's space, name and initialiser, and a function's kind and name.
_VARIABLE = re.compile(r"^(?:\.\w+ )*\.(global|const) (?:\.\S+ |\d+ )*([\w$]+)([^;]*);", re.M)
_FUNCTION = re.compile(r"^(?:\.\w+ +)*\.(entry|func)\s+(?:\.attribute\S+\s+)?(?:\([^)]*\)\s*)?([\w$]+)", re.M)
_COMMENT_OR_LOCATION = re.compile(r"//.*|^\s*\.(loc|file)\s.*", re.M)
# After any braces, labels and predicate, this matches the opcode, the first operand and the other operands.
_INSTRUCTION = re.compile(r"(?:[\s{}]|[\w$]+:(?!:))*(?:@\S+\s+)?([a-z][\w.:]*)\s*(\{[^}]*\}|[^,]*)(.*)", re.S)
_NAME = re.compile(r"[%A-Za-z_$][\w$]*")
_ONLY_READS = re.compile(r"(ld|ldu|prefetchu?|setp|isspacep)\b|cp\.async\S*\.shared\S*\.global")
_ARITHMETIC = re.compile(r"(mov|cvta|cvt|add|sub|mad|selp|and|or|xor|shl|shr|min|max)\b")
_STORES_PRIVATELY = re.compile(r"st\.(param|local)")
_INDIRECT_CALL = re.compile(r"\.call(prototype|targets)\b")
# The driver supplies these functions, and they know none of the user's variables.
_SYSTEM_CALL = re.compile(r"vprintf|malloc|free|__assertfail|(__)?cuda\w+")


class _Instruction(NamedTuple):
    opcode: str
    first: list[str]  # The names in the first operand, which is the result or the address to write.
    others: list[str]


class _Module:
    def __init__(self, ptx: str) -> None:
        self.constants: set[str] = set()
        self.mentions: dict[str, set[str]] = collections.defaultdict(set)  # The names in each body or initialiser.
        self.variables: set[str] = set()
        for space, name, initializer in _VARIABLE.findall(ptx):
            self.variables.add(name)
            self.mentions[name].update(_NAME.findall(initializer.partition("=")[2]))
            if space == "const":
                self.constants.add(name)
        self.kernels: set[str] = set()
        self.functions: set[str] = set()
        self.bodies: dict[str, str] = collections.defaultdict(str)  # With several targets, each adds its own body.
        _, *parts = _FUNCTION.split(_COMMENT_OR_LOCATION.sub("", ptx))
        for kind, name, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            self.functions.add(name)
            head, _, body = text.partition("{")
            if ";" not in head:
                self.bodies[name] += _VARIABLE.sub("", body)
            if kind == "entry":
                self.kernels.add(name)
        for name, body in self.bodies.items():
            self.mentions[name].update(_NAME.findall(body))
        known = self.variables | self.functions
        self.mentions = {name: names & known for name, names in self.mentions.items()}


def of(ptx: bytes, source: Source) -> tuple[VariableUse, ...] | None:
    """Return the uses of the user's variables, or None if the compiler has written no PTX."""
    if not ptx:
        return None
    text = ptx.decode(errors="replace")
    names = {name: symbols.readable(name) for _, name, _ in _VARIABLE.findall(text)}
    wanted = {symbol: name for symbol, name in names.items() if variables.may_be_users(name, on_device=True)}
    if not wanted and ".extern .func" not in text:
        return ()
    module = _Module(text)
    accesses = {name: _accesses_in(name, module, wanted.keys()) for name in module.mentions}
    unit = variables.unit_of(source)
    uses = []
    for kernel in sorted(module.kernels):
        reached = graphs.reachable([kernel], module.mentions)
        has_indirect_call = any(_INDIRECT_CALL.search(module.bodies.get(name, "")) for name in reached)
        found: dict[str, int] = {}
        for name in reached:
            for variable, access in accesses.get(name, {}).items():
                found[variable] = max(access, found.get(variable, access))
        for variable, access in sorted(found.items()):
            holds_addresses = has_indirect_call or bool(module.mentions[variable])
            uses.append(VariableUse(symbols.readable(kernel), wanted[variable], unit, access, holds_addresses))
        undefined = (reached & module.functions) - module.bodies.keys()
        if not all(map(_SYSTEM_CALL.fullmatch, undefined)):
            uses.append(VariableUse(symbols.readable(kernel), ANY, unit, Access.WRITES, has_indirect_call))
    return tuple(uses)


def joined(parts: Iterable[Artifact]) -> tuple[VariableUse, ...] | None:
    uses: list[VariableUse] = []
    for part in parts:
        if part.report.variable_uses is None:
            return None
        uses += part.report.variable_uses
    return tuple(uses)


def _accesses_in(name: str, module: _Module, wanted: Set[str]) -> dict[str, int]:
    """Return how a function uses each variable that it names. Whoever uses a variable may write what that points to."""
    mentioned = module.mentions[name] & wanted
    accesses = dict.fromkeys(mentioned & module.constants, Access.READS)
    writable = mentioned - module.constants
    if name in module.variables:
        return accesses | dict.fromkeys(writable, Access.WRITES)
    if writable:
        instructions = list(_instructions(module.bodies[name]))
        flow = _flow_of_addresses(instructions)
        accesses |= {variable: _access(graphs.reachable([variable], flow), instructions) for variable in writable}
    return accesses


def _instructions(body: str) -> Iterator[_Instruction]:
    for statement in body.split(";"):
        if match := _INSTRUCTION.match(statement):
            opcode, first, others = match.groups()
            yield _Instruction(opcode, _NAME.findall(first), _NAME.findall(others))


def _flow_of_addresses(instructions: Iterable[_Instruction]) -> dict[str, set[str]]:
    """Map each variable or register to the registers that are computed from it."""
    flow = collections.defaultdict(set)
    for instruction in instructions:
        if _ARITHMETIC.match(instruction.opcode):
            for operand in instruction.others:
                flow[operand].update(instruction.first)
    return flow


def _access(holders: Set[str], instructions: Iterable[_Instruction]) -> int:
    """Return the most that a function may do through an address. `holders` are the names that may hold it."""
    access = Access.READS
    for opcode, first, others in instructions:
        if _ONLY_READS.match(opcode) or _ARITHMETIC.match(opcode):
            continue
        if opcode.startswith("st.") and not _STORES_PRIVATELY.match(opcode) and not holders.isdisjoint(others):
            return Access.EXPOSES
        if not holders.isdisjoint([*first, *others]):
            access = Access.WRITES
    return access
