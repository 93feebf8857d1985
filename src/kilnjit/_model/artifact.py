"""Defines the Artifact, which is a binary together with all that is known about it without loading it."""

from typing import NamedTuple

from kilnjit._model.signature import Signature
from kilnjit._system.paths import resolve


class Declared(NamedTuple):
    """What a function's declaration has beyond its signature, if the compiler has confirmed that declaration."""

    template_names: tuple[str, ...]
    template_defaults: tuple[str, ...]  # These and `defaults` are text, which is empty where there is none.
    defaults: tuple[str, ...]


class EntryPoint(NamedTuple):
    """A function or kernel that was bound, or the reason why it could not be."""

    name: str
    overload: str | None  # These are the parameter types that the user wrote to select one of several overloads.
    symbol: str
    signature: Signature | None
    problem: str = ""
    tag: str = ""  # The glue's symbols for this entry point end with this. It shows which source has the function.
    declared: Declared | None = None  # Older bundles do not have this.


class Variable(NamedTuple):
    """A variable in a binary."""

    name: str
    symbol: str
    # The user's own files seem to declare it, and not as a constant. Captures save or mention these.
    is_state: bool


class Access:
    """The most that code may do with a device variable. Each includes those before it."""

    READS = 0
    WRITES = 1
    EXPOSES = 2  # Its address is stored, so that any code may write it later.


ANY = "*"  # The variable of a use whose code cannot be seen.


class VariableUse(NamedTuple):
    """A kernel's use of a device variable."""

    kernel: str
    variable: str
    unit: str  # See _cpp/variables.unit_of.
    access: int
    holds_addresses: bool  # Its bytes may be valid only in this binary.


class Report(NamedTuple):
    """What a build found out about its binary. `_model/formats/report.py` stores it."""

    entries: tuple[EntryPoint, ...] = ()
    variables: tuple[Variable, ...] = ()
    # This maps each kernel's symbol to the resources that the kernel uses.
    kernels: dict[str, dict[str, int]] = {}
    command: tuple[str, ...] = ()
    log: str = ""
    # For each source that includes torch or was pruned, this gives its name, and why it took the full build, or "".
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
    inputs: dict[str, str]  # This is the state of the other files that it depends on. See _system/file_state.py.
    links: dict[str, str]  # This maps each link in the paths of `inputs` to the folder that it currently leads to.
    ptx: bytes | None = None  # A fresh build sets this. The cache reads the PTX only on request.
    path: str | None = None  # This is None if the binary could not be stored.
    cached: bool = False
    # If `inputs` may be incomplete, this says why. Such an artifact is never stored.
    why_uncacheable: str = ""

    @classmethod
    def of_failed_build(cls, inputs: dict[str, str] | None) -> "Artifact":
        """Return an artifact that has only the inputs of a build that failed. An edit to one may mend the build."""
        return cls(binary=b"", suffix="", report=Report(), inputs=inputs or {}, links={})

    def real_inputs(self) -> dict[str, str]:
        return {resolve(path, self.links): state for path, state in self.inputs.items()}
