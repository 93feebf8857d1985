"""Defines the request that a parent process sends to the replay's child process, and the outcome that it gets back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kilnjit import errors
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


@dataclass(frozen=True)
class Difference:
    """An output in which `count` elements differ.

    `index`, `expected` and `actual` describe the first of those elements in memory.
    """

    name: str
    count: int
    index: tuple[int, ...]
    expected: object
    actual: object

    def __str__(self) -> str:
        place = f"{self.name}{list(self.index)}" if self.index else self.name
        return f"{place} is {self.actual}, not {self.expected}; {self.count} of its elements differ"


class Failure(NamedTuple):
    class_name: str  # The name of a class in `kilnjit.errors`.
    message: str

    @staticmethod
    def of(error: Error) -> Failure:
        """Describe an error by its public class, which is the base that derives directly from Error."""
        public_class = next((base for base in type(error).__mro__ if Error in base.__bases__), Error)
        return Failure(public_class.__name__, str(error))

    def to_error(self) -> Error:
        error_class: type[Error] = getattr(errors, self.class_name)
        return error_class(self.message)


class ReplayOutcome(NamedTuple):
    differences: tuple[Difference, ...] = ()
    seconds: tuple[float, ...] = ()
    compared: bool = False
    rebuilt: bool = False
    error: str | None = None  # The call failed, crashed or hung.
    failure: Failure | None = None  # The call could not be set up.
