"""Reads from PTX which device variables each kernel uses, and whether the kernel may write them."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Set

from kilnjit._cpp import demangling, variables
from kilnjit._model.artifact import ANY, Access, Artifact, VariableUse
from kilnjit._model.recipe import Source
from kilnjit._system import graphs
from kilnjit._toolchains.cuda import ptx

_FEW_VARIABLES = 64  # Up to this many variables, a text search for each is quicker than parsing the PTX.
_ONLY_READS = re.compile(r"(ld|ldu|prefetchu?|setp|isspacep)\b|cp\.async\S*\.shared\S*\.global")
_STORES_PRIVATELY = re.compile(r"st\.(param|local)")
_DECLARED_FUNCTION = re.compile(r"\.extern \.func\s+(?:\([^)]*\)\s*)?([\w$]+)")
# The driver supplies these functions, so they cannot refer to the user's variables by name.
_SYSTEM_CALL = re.compile(r"vprintf|malloc|free|__assertfail|(__)?cuda\w+")


class _Module:
    def __init__(self, text: str) -> None:
        self.constants: set[str] = set()
        self.mentions: dict[str, set[str]] = collections.defaultdict(set)  # The names in each body or initialiser.
        self.variables: set[str] = set()
        for space, name, initializer in ptx.VARIABLE.findall(text):
            self.variables.add(name)
            self.mentions[name].update(ptx.NAME.findall(initializer.partition("=")[2]))
            if space == "const":
                self.constants.add(name)
        functions = ptx.functions(text)
        self.functions = set(functions)
        self.kernels = {name for name, function in functions.items() if function.is_kernel}
        self.bodies = {name: function.body for name, function in functions.items() if function.body}
        for name, body in self.bodies.items():
            self.mentions[name].update(ptx.NAME.findall(body))
        known = self.variables | self.functions
        self.mentions = {name: names & known for name, names in self.mentions.items()}


def of(code: bytes, source: Source) -> tuple[VariableUse, ...] | None:
    """Return the uses of the user's variables, or None if the compiler has written no PTX."""
    if not code:
        return None
    text = code.decode(errors="replace")
    names = {name: demangling.readable(name) for _, name, _ in ptx.VARIABLE.findall(text)}
    wanted = {symbol: name for symbol, name in names.items() if variables.may_be_users(name, on_device=True)}
    is_any_used = len(wanted) > _FEW_VARIABLES or any(text.count(symbol) > 1 for symbol in wanted)
    if not is_any_used and all(map(_SYSTEM_CALL.fullmatch, _DECLARED_FUNCTION.findall(text))):
        return ()
    module = _Module(text)
    accesses = {name: _accesses_in(name, module, wanted.keys()) for name in module.mentions}
    unit = variables.unit_of(source)
    uses = []
    for kernel in sorted(module.kernels):
        reached = graphs.reachable([kernel], module.mentions)
        has_indirect_call = any(ptx.INDIRECT_CALL.search(module.bodies.get(name, "")) for name in reached)
        found: dict[str, int] = {}
        for name in reached:
            for variable, access in accesses.get(name, {}).items():
                found[variable] = max(access, found.get(variable, access))
        for variable, access in sorted(found.items()):
            holds_addresses = has_indirect_call or bool(module.mentions[variable])
            uses.append(VariableUse(demangling.readable(kernel), wanted[variable], unit, access, holds_addresses))
        undefined = (reached & module.functions) - module.bodies.keys()
        if not all(map(_SYSTEM_CALL.fullmatch, undefined)):
            uses.append(VariableUse(demangling.readable(kernel), ANY, unit, Access.WRITES, has_indirect_call))
    return tuple(uses)


def joined(parts: Iterable[Artifact]) -> tuple[VariableUse, ...] | None:
    uses: list[VariableUse] = []
    for part in parts:
        if part.report.variable_uses is None:
            return None
        uses += part.report.variable_uses
    return tuple(uses)


def _accesses_in(name: str, module: _Module, wanted: Set[str]) -> dict[str, int]:
    """Return how the function `name` accesses each variable that it mentions.

    `name` may instead be a variable that points to other variables. Those count as written, unless they are constant.
    """
    mentioned = module.mentions[name] & wanted
    accesses = dict.fromkeys(mentioned & module.constants, Access.READS)
    writable = mentioned - module.constants
    if name in module.variables:
        return accesses | dict.fromkeys(writable, Access.WRITES)
    if writable:
        flow = ptx.AddressFlow(module.bodies[name])
        for variable in writable:
            accesses[variable] = max(map(_access_by, flow.consumers_of(variable)), default=Access.READS)
    return accesses


def _access_by(instruction: ptx.Instruction) -> int:
    """Return the most that an instruction may do with an address: read, write, or store the address itself."""
    if _ONLY_READS.match(instruction.opcode):
        return Access.READS
    stores_address = instruction.opcode.startswith("st.") and instruction.others
    return Access.EXPOSES if stores_address and not _STORES_PRIVATELY.match(instruction.opcode) else Access.WRITES
