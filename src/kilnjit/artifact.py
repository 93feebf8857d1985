"""An Artifact: a binary, and all that is known about it without loading it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kilnjit.recipe import resolve
from kilnjit.signature import Signature, Type


class Entry(NamedTuple):
    """A function or kernel that was bound, or the reason why it could not be."""

    name: str
    overload: str | None  # Its parameter types as written, where they picked it from several.
    symbol: str
    signature: Signature | None
    problem: str = ""


class Report(NamedTuple):
    """What a build found out. It is stored as JSON."""

    entries: tuple[Entry, ...] = ()
    variables: tuple[tuple[str, str, bool], ...] = ()  # Name, symbol, and whether it is the user's writable state.
    kernels: dict[str, dict[str, int]] = {}  # noqa: RUF012  Each kernel's symbol and resources.
    command: tuple[str, ...] = ()
    log: str = ""

    @staticmethod
    def from_json(data: list[Any]) -> Report:
        entries, variables, kernels, command, log = data
        return Report(tuple(map(_entry, entries)), tuple(map(tuple, variables)), kernels, tuple(command), log)


def _entry(data: list[Any]) -> Entry:
    name, overload, symbol, signature, problem = data
    if signature:
        shown, result, types, names = signature
        signature = Signature(shown, _type(result), tuple(map(_type, types)), tuple(names))
        if len(names) != len(types) or not all(isinstance(text, str | None) for text in names):
            raise ValueError("a signature is damaged")
    if not (isinstance(name, str) and isinstance(overload, str | None) and isinstance(symbol, str)):
        raise ValueError("an entry is damaged")
    return Entry(name, overload, symbol, signature, problem)


def _type(data: list[Any]) -> Type:
    if [type(field) for field in data] != [str, str, str, int, int, bool, int]:
        raise ValueError("a type is damaged")
    return Type(*data)


class Artifact(NamedTuple):
    binary: bytes  # What was checked is what gets loaded, whatever happens to the file meanwhile.
    suffix: str
    report: Report
    inputs: dict[str, str]  # The state of the other files that it depends on; see inputs.py.
    anchors: dict[str, str]  # Where the links in those paths lead, here and now.
    ptx: bytes | None = None  # From a build. The cache reads it only when asked.
    path: str | None = None  # None if it could not be stored.
    cached: bool = False
    doubt: str = ""  # Why `inputs` may not be all that it depends on. Such an artifact is never stored.

    def real_inputs(self) -> dict[str, str]:
        return {resolve(path, self.anchors): state for path, state in self.inputs.items()}
