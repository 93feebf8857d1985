"""An Artifact: a binary, and all that is known about it without loading it."""

from typing import NamedTuple

from kilnjit._call.signature import Signature
from kilnjit._system.paths import resolve


class EntryPoint(NamedTuple):
    """A function or kernel that was bound, or the reason why it could not be."""

    name: str
    overload: str | None  # Its parameter types as written, where they picked it from several.
    symbol: str
    signature: Signature | None
    problem: str = ""


class Variable(NamedTuple):
    """A variable in a binary."""

    name: str
    symbol: str
    is_state: bool  # It is the user's own and can be written, so a second binary would have a separate copy.


class Report(NamedTuple):
    """What a build found out about its binary. `_formats/report.py` stores it."""

    entries: tuple[EntryPoint, ...] = ()
    variables: tuple[Variable, ...] = ()
    kernels: dict[str, dict[str, int]] = {}  # noqa: RUF012  Each kernel's symbol and resources.
    command: tuple[str, ...] = ()
    log: str = ""


class Artifact(NamedTuple):
    binary: bytes  # What was checked is what gets loaded, whatever happens to the file meanwhile.
    suffix: str
    report: Report
    inputs: dict[str, str]  # The state of the other files that it depends on; see inputs.py.
    links: dict[str, str]  # Where the links in those paths lead, here and now.
    ptx: bytes | None = None  # From a build. The cache reads it only when asked.
    path: str | None = None  # None if it could not be stored.
    cached: bool = False
    why_uncacheable: str = ""  # Why `inputs` may not be all that it depends on. Such an artifact is never stored.

    def real_inputs(self) -> dict[str, str]:
        return {resolve(path, self.links): state for path, state in self.inputs.items()}
