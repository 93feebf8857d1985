"""Defines Artifact, the result of a build: a binary, plus everything known about it without loading it."""

from typing import NamedTuple

from kilnjit._model.signature import Signature
from kilnjit._system.paths import resolve

# Starts a line in a build's log if a source's kernels could not be left for their first use.
ALL_KERNELS_NOTE = "compiled all the kernels of "


class Declared(NamedTuple):
    """Parts of a function's declaration that Signature lacks. They are read from the source, then compiler-checked."""

    template_names: tuple[str, ...]
    template_defaults: tuple[str, ...]  # Source text, like `defaults`. It is "" where there is no default.
    defaults: tuple[str, ...]


class EntryPoint(NamedTuple):
    """A function or kernel that Python can call. If it could not be bound, `problem` says why."""

    name: str
    overload: str | None  # The parameter types that the user wrote to select one of several overloads.
    symbol: str
    signature: Signature | None
    problem: str = ""
    tag: str = ""  # Suffix of this entry point's generated symbols. It also identifies the function's source file.
    declared: Declared | None = None  # Missing from older bundles (files of prebuilt binaries).


class Variable(NamedTuple):
    name: str
    symbol: str
    # True if the variable seems to be writable and declared in the user's files. Saving a call for replay also saves
    # such a variable, or notes that it was left out.
    is_state: bool


class Access:
    """What code may do with a device variable. Each level implies the lower levels."""

    READS = 0
    WRITES = 1
    EXPOSES = 2  # The code stores the variable's address, so any code may write the variable later.


ANY = "*"  # Wildcard for `VariableUse.variable`: the kernel cannot be analysed, so it may use any variable.


class VariableUse(NamedTuple):
    kernel: str
    variable: str
    unit: str  # An id of the source file. See `unit_of` in _cpp/variables.py.
    access: int
    holds_addresses: bool  # The variable may hold pointers, so its bytes may be valid only in this binary.


class Report(NamedTuple):
    """What a build found out about its binary. `_model/formats/report.py` stores it."""

    entries: tuple[EntryPoint, ...] = ()
    variables: tuple[Variable, ...] = ()
    # Resource usage, such as registers, by kernel symbol.
    kernels: dict[str, dict[str, int]] = {}
    command: tuple[str, ...] = ()
    log: str = ""
    # (source name, reason) for each source that is eligible for *pruning*: dropping unused declarations to compile
    # faster. The reason is "" if the source was pruned. Otherwise it says why the source was compiled in full.
    routes: tuple[tuple[str, str], ...] = ()
    variable_uses: tuple[VariableUse, ...] | None = None  # None if they are not known.

    @property
    def has_pruned_code(self) -> bool:
        return any(not why_full_build for _, why_full_build in self.routes)

    def all_kernels_notes(self) -> list[str]:
        return [line for line in self.log.splitlines() if line.startswith(ALL_KERNELS_NOTE)]

    def describe_routes(self) -> list[str]:
        return [
            f"{name} took the full build: {reason}" if reason else f"{name} took the short route"
            for name, reason in self.routes
        ]


class Artifact(NamedTuple):
    # Held in memory, so that the bytes that were verified are the bytes that get loaded, even if the file changes.
    binary: bytes
    suffix: str
    report: Report
    inputs: dict[str, str]  # Path -> digest or other state (_system/file_state.py) of each non-source dependency.
    links: dict[str, str]  # Maps each symlink name (such as "_kj0") that starts a path in `inputs` to its folder.
    ptx: bytes | None = None  # Set only by a fresh build. On a cache hit, the PTX is read on demand.
    path: str | None = None  # None if the binary could not be stored.
    cached: bool = False
    # If `inputs` may be incomplete, this says why. Such an artifact is never stored.
    why_uncacheable: str = ""

    @classmethod
    def of_failed_build(cls, inputs: dict[str, str] | None) -> "Artifact":
        """Return an artifact that holds only a failed build's inputs, for detecting edits that might fix the build."""
        return cls(binary=b"", suffix="", report=Report(), inputs=inputs or {}, links={})

    def real_inputs(self) -> dict[str, str]:
        return {resolve(path, self.links): state for path, state in self.inputs.items()}
