"""Messages between `check()` and the sandbox process that runs the checked call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest


class Placement(NamedTuple):
    """Where each array lies between its two guards, which are address ranges in which any access faults."""

    is_at_end: bool  # True: next to the guard after the array. False: next to the guard before the array.
    is_exact: bool = False  # True: touching the guard. False: as close as the array's original alignment allows.


class CheckRequest(NamedTuple):
    folder: str  # Holds the inputs and the binary.
    manifest: Manifest
    scratch_views: tuple[str, ...]  # Names of the scratch arrays, whose final contents are ignored.
    timeout: float
    tries_exact: bool = True  # Also run with placements whose `is_exact` is True.
    # If set, the device faulted with this placement, and elimination.py should find the array responsible.
    faulted_with: Placement | None = None
    pads_far: bool = False  # elimination.py should also make accessible the distant addresses of an overflowed index.


@dataclass(frozen=True)
class Finding:
    """One bug that a check found in a call.

    `kind` is "overrun", "underrun", "const_written", "unwritten", "nondeterministic" or "fault". `parameter` and
    `element` are None if unknown.
    """

    kind: str
    parameter: str | None
    message: str
    element: int | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class CheckOutcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    fault: Fault | None = None  # The call faulted, and no array has been blamed yet.
    placement: Placement | None = None  # The placement of the run that faulted. None if the sandbox process died.
