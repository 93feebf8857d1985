"""Parses the functions in PTX, and tracks an address through a function's instructions."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system import graphs

NAME = re.compile(r"[%A-Za-z_$][\w$]*")
# Captures a variable's state space (global or const), name and initialiser.
VARIABLE = re.compile(r"^(?:\.\w+ )*\.(global|const) (?:\.\S+ |\d+ )*([\w$]+)([^;]*);", re.M)
INDIRECT_CALL = re.compile(r"\.call(prototype|targets)\b")

_FUNCTION = re.compile(r"^(?:\.\w+ +)*\.(entry|func)\s+(?:\.attribute\S+\s+)?(?:\([^)]*\)\s*)?([\w$]+)", re.M)
_COMMENT_OR_LOCATION = re.compile(r"//.*|\t\.(loc|file)\s.*")
# Skips braces, labels and a predicate. Captures the opcode, the first operand and the other operands.
_INSTRUCTION = re.compile(r"(?:[\s{}]|[\w$]+:(?!:))*(?:@\S+\s+)?([a-z][\w.:]*)\s*(\{[^}]*\}|[^,]*)(.*)", re.S)
_ARITHMETIC = re.compile(r"(mov|cvta|cvt|add|sub|mad|selp|and|or|xor|shl|shr|min|max)\b")


class PtxFunction(NamedTuple):
    is_kernel: bool
    body: str  # Empty if the function is only declared.


class Instruction(NamedTuple):
    opcode: str
    first: list[str]  # The names in the first operand, which is the result or the destination address.
    others: list[str]


def function_names(ptx: str) -> set[str]:
    return {name for _, name in _FUNCTION.findall(ptx)}


def functions(ptx: str) -> dict[str, PtxFunction]:
    """Return the functions by name. If the PTX covers several targets, each function's bodies are concatenated."""
    found: dict[str, PtxFunction] = {}
    _, *parts = _FUNCTION.split(_COMMENT_OR_LOCATION.sub("", ptx))
    for kind, name, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        head, _, body = text.partition("{")
        earlier = found.setdefault(name, PtxFunction(kind == "entry", ""))
        if ";" not in head:
            found[name] = earlier._replace(body=earlier.body + VARIABLE.sub("", body))
    return found


class AddressFlow:
    """Tracks addresses through a function's registers, ignoring instruction order."""

    def __init__(self, body: str) -> None:
        self._derived: dict[str, set[str]] = collections.defaultdict(set)
        self._consumers: list[Instruction] = []
        for match in filter(None, map(_INSTRUCTION.match, body.split(";"))):
            opcode, first, others = match.groups()
            instruction = Instruction(opcode, NAME.findall(first), NAME.findall(others))
            if not _ARITHMETIC.match(opcode):
                self._consumers.append(instruction)
                continue
            for operand in instruction.others:
                self._derived[operand].update(instruction.first)

    def consumers_of(self, name: str) -> Iterator[Instruction]:
        """Yield each instruction that uses an address derived from `name`, with only the operands that hold one."""
        holders = graphs.reachable([name], self._derived)
        for opcode, first, others in self._consumers:
            if not (holders.isdisjoint(first) and holders.isdisjoint(others)):
                yield Instruction(opcode, list(holders.intersection(first)), list(holders.intersection(others)))
