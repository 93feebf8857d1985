"""Defines the Artifact, which is a binary together with all that is known about it without loading it."""

from typing import NamedTuple

from kilnjit._model.signature import Signature
from kilnjit._system.paths import resolve


class Declared(NamedTuple):
    """What a function's declaration has beyond its signature, if the compiler has confirmed that declaration."""

    template_names: tuple[str, ...]
    template_defaults: tuple[str, ...]  # Source text, like `defaults`. It is "" where there is no default.
    defaults: tuple[str, ...]


class EntryPoint(NamedTuple):
    """A function or kernel that was bound, or the reason why it could not be."""

    name: str
    overload: str | None  # The parameter types that the user wrote to select one of several overloads.
    symbol: str
    signature: Signature | None
    problem: str = ""
    tag: str = ""  # The suffix of the glue's symbols for this entry point. It tells which source has the function.
    declared: Declared | None = None  # Older bundles do not have this.


class Variable(NamedTuple):
    """A variable in a binary."""

    name: str
    symbol: str
    # True if the user's own files appear to declare it as writable. A capture saves or mentions such variables.
    is_state: bool


class Access:
    """What code may do with a device variable. Each level includes the lower ones."""

    READS = 0
    WRITES = 1
    EXPOSES = 2  # Its address is stored, so that any code may write it later.


ANY = "*"  # As `VariableUse.variable`: the code cannot be analysed, so it may use any variable.


class VariableUse(NamedTuple):
    """A kernel's use of a device variable."""

    kernel: str
    variable: str
    unit: str  # See _cpp/variables.unit_of.
    access: int
    holds_addresses: bool  # The variable may hold pointers, so its bytes may be valid only in this binary.


class Report(NamedTuple):
    """What a build found out about its binary. `_model/formats/report.py` stores it."""

    entries: tuple[EntryPoint, ...] = ()
    variables: tuple[Variable, ...] = ()
    # The resources that each kernel uses, by its symbol.
    kernels: dict[str, dict[str, int]] = {}
    command: tuple[str, ...] = ()
    log: str = ""
    # For each source that includes torch or was pruned: its name, and why it took the full build, or "" if it did not.
    routes: tuple[tuple[str, str], ...] = ()
    variable_uses: tuple[VariableUse, ...] | None = None  # None if they are not known.

    @property
    def has_pruned_code(self) -> bool:
        return any(not why_full_build for _, why_full_build in self.routes)

    def describe_routes(self) -> list[str]:
        return [
            f"{name} took the full build: {reason}" if reason else f"{name} took the short route"
            for name, reason in self.routes
        ]


class Artifact(NamedTuple):
    # The bytes are kept in memory, so that the binary that was checked is the one that gets loaded, even if its file
    # changes meanwhile.
    binary: bytes
    suffix: str
    report: Report
    inputs: dict[str, str]  # The state of the other files that it depends on. See _system/file_state.py.
    links: dict[str, str]  # The folder that each link in the paths of `inputs` currently leads to.
    ptx: bytes | None = None  # Set by a fresh build. The cache reads the PTX only on request.
    path: str | None = None  # None if the binary could not be stored.
    cached: bool = False
    # If `inputs` may be incomplete, this says why. Such an artifact is never stored.
    why_uncacheable: str = ""

    @classmethod
    def of_failed_build(cls, inputs: dict[str, str] | None) -> "Artifact":
        """Return an artifact with only a failed build's inputs, so that an edit which may fix it can be detected."""
        return cls(binary=b"", suffix="", report=Report(), inputs=inputs or {}, links={})

    def real_inputs(self) -> dict[str, str]:
        return {resolve(path, self.links): state for path, state in self.inputs.items()}
