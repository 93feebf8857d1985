"""Defines the request that is sent to the replay's child process, and the outcome that the child sends back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class ReplayRequest(NamedTuple):
    folder: str  # The capture's folder.
    rtol: float = 0.0
    atol: float = 0.0
    repeat: int = 0  # How many timed calls follow the first call.
    output_folder: str | None = None
    edited_source: str | None = None
    is_sanitized: bool = False  # Under compute-sanitizer: rebuild with line information, and compare no outputs.


@dataclass(frozen=True)
class Difference:
    """An output with `count` wrong elements. `index`, `expected` and `actual` describe the first one in memory."""

    name: str
    count: int
    index: tuple[int, ...]
    expected: object
    actual: object

    def __str__(self) -> str:
        place = f"{self.name}{list(self.index)}" if self.index else self.name
        return f"{place} is {self.actual}, not {self.expected}; {self.count} of its elements differ"


class ReplayOutcome(NamedTuple):
    """The fields of `Replayed` that the child process supplies."""

    differences: tuple[Difference, ...] = ()
    seconds: tuple[float, ...] = ()
    compared: bool = False
    rebuilt: bool = False
    error: str | None = None  # Set if the call failed, crashed or hung.
