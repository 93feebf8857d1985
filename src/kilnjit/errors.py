"""Every failure that kilnjit raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


class Error(Exception):
    """The base of all kilnjit's errors."""


class CompileError(Error):
    """A compiler refused the source, or did not finish. `command` and `log` hold the whole story."""

    def __init__(
        self, message: str, *, command: Sequence[str] = (), log: str = "", failures: Sequence[tuple[object, Error]] = ()
    ) -> None:
        super().__init__(message)
        self.command = list(command)
        self.log = log
        self.failures = list(failures)
        self._inputs: dict[str, str] | None = None  # The state of the files that led to it, if that is known.


class InterruptedBuildError(CompileError):
    """The compiler was killed or ran out of time, so another try would not help."""


class OtherMeaningError(CompileError):
    """The source compiles, but may mean something else under this compiler than under its fallback."""


class ArgumentError(Error, TypeError):
    """An argument or option was refused. No native code has run."""


class UnboundError(CompileError, ArgumentError):
    """The source compiles, but the name that was asked for is not in it."""


class ToolchainError(Error):
    """A compiler or target is missing, or set wrongly."""


class LoadError(Error):
    """A source, a binary or the driver could not be loaded."""


class SourceChangedError(LoadError):
    """A file is no longer as its Library first read it."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"{self.path} has changed since this library read it. "
            "Call kilnjit.load again to use the new version: one library never mixes two."
        )


class LaunchError(Error):
    """The driver refused a launch, or a host function threw or returned a CUDA error."""


class NotPrebuiltError(Error):
    """A build was needed where compiling is forbidden."""


class CaptureError(Error):
    """A capture could not be written or read."""


def suggestion(name: object, known: Iterable[str | None]) -> str:
    """A sentence to end a message with, if `name` looks like a slip for one that is known."""
    import difflib

    close = difflib.get_close_matches(str(name), [*filter(None, known)], 1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""
