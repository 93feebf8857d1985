"""Defines the request that a parent process sends to the replay's child process, and the outcome that it gets back."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from kilnjit import errors
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats.capture import View
from kilnjit.errors import Error


class ReplayRequest(NamedTuple):
    folder: str  # The capture's folder.
    rtol: float = 0.0
    atol: float = 0.0
    repeat: int = 0  # How many timed calls follow the first call.
    output_folder: str | None = None
    edited_source: str | None = None
    needs_line_info: bool = False  # If true, the code is built again with line information.
    compare: bool = True


class Mismatch(NamedTuple):
    """An output that differs from what was expected. The last three fields describe its first wrong element."""

    name: str
    differing: int  # The number of elements that differ.
    first_index: tuple[int, ...]
    expected: Any
    actual: Any


class Failure(NamedTuple):
    class_name: str  # The name of a class in `kilnjit.errors`.
    message: str

    @staticmethod
    def of(error: Error) -> Failure:
        """Describe an error by the public class that it belongs to, and that derives directly from Error."""
        public_class = next((base for base in type(error).__mro__ if Error in base.__bases__), Error)
        return Failure(public_class.__name__, str(error))

    def to_error(self) -> Error:
        error_class: type[Error] = getattr(errors, self.class_name)
        return error_class(self.message)


class ReplayOutcome(NamedTuple):
    mismatches: tuple[Mismatch, ...] = ()
    seconds: tuple[float, ...] = ()
    compared: bool = False
    rebuilt: bool = False
    failure: Failure | None = None


def output_name(view: View) -> str:
    """Return the name of the file that holds an array in a folder of outputs."""
    return re.sub(r"\W", "_", view.name) + ".bin"


def variable_symbols(artifact: Artifact) -> dict[str, str]:
    return {name: symbol for name, symbol, _ in artifact.report.variables}
