"""The exceptions that kilnjit raises, and a helper for their messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class Error(Exception):
    """The base of all kilnjit's errors."""


class CompileError(Error):
    """A compiler rejected the source, or did not finish.

    `command` is the compiler's command line, and `log` is its full output. If the error reports on a batch of builds,
    `failures` pairs each item that failed with its own error.
    """

    def __init__(
        self, message: str, *, command: Sequence[str] = (), log: str = "", failures: Sequence[tuple[object, Error]] = ()
    ) -> None:
        super().__init__(message)
        self.command = list(command)
        self.log = log
        self.failures = list(failures)
        # Maps each file that the failed build depended on to its digest or state, if known.
        self._inputs: dict[str, str] | None = None


class InterruptedBuildError(CompileError):
    """The compiler was killed or timed out, so kilnjit does not retry the build."""


class OtherMeaningError(CompileError):
    """NVRTC compiles the source, but the result may behave differently from that of nvcc, the fallback compiler."""


class OtherLibraryError(OtherMeaningError):
    """NVRTC and nvcc differ only in their standard libraries. If nvcc then fails, NVRTC's build is used."""


class ArgumentError(Error, TypeError):
    """An argument or option was refused. No native code has run."""

    _about_value = ""  # The part of the message that follows the name of the argument.
    _names_operator = False  # True if the message starts with the signature of a `kilnjit.op`.


class AmbiguousNameError(ArgumentError):
    """A name refers to a template or to several overloads. A call's dtypes may still decide which one is meant."""

    _overloads: Sequence[object] = ()  # The entry points of the overloads that are not templates.


class UnfitError(Error):
    """An argument cannot be converted. The caller prefixes the argument's name, and raises an ArgumentError."""


class UnboundError(CompileError, ArgumentError):
    """The source compiles, but does not define the requested name."""


class ToolchainError(Error):
    """A compiler or target is missing, or is configured incorrectly."""


class LoadError(Error):
    """A source, a binary or the driver could not be loaded."""


class MissingSymbolError(LoadError):
    """A library uses a function or a variable that nothing defines."""


class SourceChangedError(LoadError):
    """A file has changed since its Library first read it."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"{self.path} has changed since this library read it. "
            "Call kilnjit.load again to use the new version: one library never mixes two versions of a file."
        )


class LaunchError(Error):
    """The driver refused a launch, or a host function threw or returned a CUDA error."""


class CheckError(Error):
    """KILNJIT_CHECK found a fault in a trial run, so the real call was not made. `findings` lists the faults."""

    def __init__(self, message: str, *, findings: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


class NotPrebuiltError(Error):
    """A build was needed where compiling is forbidden."""


class CaptureError(Error):
    """A capture (a call saved to disk for replay) could not be written or read."""


def suggestion(name: object, known: Iterable[str | None]) -> str:
    """Return a "Did you mean" sentence if `name` looks like a typo for a known name, or else an empty string."""
    import difflib

    candidates = [candidate for candidate in known if candidate]
    in_other_case = [candidate for candidate in candidates if candidate.lower() == str(name).lower()]
    matches = in_other_case or difflib.get_close_matches(str(name), candidates, n=1, cutoff=0.7)
    return f" Did you mean {matches[0]!r}?" if matches else ""
