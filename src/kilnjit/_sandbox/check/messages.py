"""Messages between `check()` and the sandbox process that runs the checked call."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import ALIGNMENT, Manifest, ResultValue, View


class Placement(NamedTuple):
    """Where each array lies between its two guards, which are address ranges in which any access faults."""

    is_at_end: bool  # True: next to the guard after the array. False: next to the guard before the array.
    # Each array keeps its original address modulo this number, and lies as close to the guard as that allows.
    alignment: int = ALIGNMENT


class CheckRequest(NamedTuple):
    folder: str  # Holds the inputs and the binary.
    manifest: Manifest
    scratch_views: tuple[str, ...]  # Names of the scratch arrays, whose final contents are ignored.
    timeout: float
    outputs_path: str  # The file for `CheckOutcome.outputs`.
    progress_path: str  # The file for the Progress.
    least_alignment: int = 1  # Also run with a placement of this alignment.
    runs_once: bool = False  # Look only for faults and stray writes.
    # If set, the call faulted with this placement, and elimination.py should find the array responsible.
    faulted_with: Placement | None = None
    pads_far: bool = False  # elimination.py should also make accessible the distant addresses of an overflowed index.
    tries_other_poisons: bool = True  # elimination.py may use poisons that lead far away, if they are read as an index.


@dataclass(frozen=True)
class Finding:
    """One bug that a check found in a call.

    `kind` is "overrun", "underrun", "const_written", "unwritten", "use_after_free", "nondeterministic", "mismatch",
    "race" or "fault". `location` is a place in the source, such as "k.cu:12". The other fields are None if unknown.
    """

    kind: str
    parameter: str | None
    message: str
    element: int | None = None
    kernel: str | None = None
    location: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class SavedArray(NamedTuple):
    """An array in a file. The file has zeros between the elements of a strided array."""

    view: View
    path: str
    start: int  # The file offset of the view's span.
    was_poisoned: bool = False  # The array held poison (filler bytes) before the call.


class SavedOutputs(NamedTuple):
    """The outputs of one run, by name."""

    arrays: dict[str, SavedArray]
    values: dict[str, ResultValue]


class CheckOutcome(NamedTuple):
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    fault: Fault | None = None  # The call faulted, and no array has been blamed yet.
    placement: Placement | None = None  # The placement of the run that faulted. None if the fault came before any run.
    outputs: SavedOutputs | None = None  # Set if every run finished.
    kernels: tuple[str, ...] = ()  # Those that the call launched.
    blames_poison: bool = False  # The fault came only with `CheckRequest.tries_other_poisons`.


class Progress(NamedTuple):
    """How far a request has come. The sandbox keeps this in a file, in case its process dies."""

    placement: Placement | None = None
    kernels: tuple[str, ...] = ()
    suspect: Finding | None = None  # What a crash of the current run would prove.

    def write(self, path: str) -> None:
        with open(path, "r+b") as file:  # `read` ignores what is left of a longer, earlier record.
            pickle.dump(self, file)

    @staticmethod
    def read(path: str) -> Progress:
        progress: Progress = pickle.loads(Path(path).read_bytes())
        return progress
