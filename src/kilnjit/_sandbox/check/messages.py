"""Defines what the caller asks of the sandbox that checks a call, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest


class Placement(NamedTuple):
    """Where each array lies between its two guards."""

    is_at_end: bool  # It lies at the guard after it, and not at the one before it.
    is_exact: bool = False  # It touches that guard. Otherwise it is as close as the caller's alignment allows.


class CheckRequest(NamedTuple):
    folder: str  # Holds the inputs and the binary.
    manifest: Manifest
    scratch_views: tuple[str, ...]  # What a call leaves in these does not matter.
    timeout: float
    tries_exact: bool = True
    # If set, the device faulted with this placement, and the request is to find the array by elimination.
    faulted_with: Placement | None = None
    pads_far: bool = False  # Elimination also pads the memory that an overflowed index reaches.


@dataclass(frozen=True)
class Finding:
    """One fault of a call.

    `kind` is "overrun", "underrun", "const_written", "unwritten", "nondeterministic" or "fault". `parameter` and
    `element` are None where they cannot be known.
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
    placement: Placement | None = None  # That of the run which faulted, unless the sandbox died with it.
