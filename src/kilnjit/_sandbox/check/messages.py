"""Defines what the caller asks of the sandbox that checks a call, and what it gets back."""

from __future__ import annotations

import enum
from typing import NamedTuple

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.replay.messages import Failure


class Stage(enum.StrEnum):
    """A placement of the arrays. Each lies against a guard at its end, or at its start."""

    EXACT_END = "exact end"
    EXACT_START = "exact start"
    ALIGNED_END = "aligned end"  # The array is as near to the guard as the caller's alignment allows.
    ALIGNED_START = "aligned start"

    @property
    def is_exact(self) -> bool:
        return self in (Stage.EXACT_END, Stage.EXACT_START)

    @property
    def is_at_end(self) -> bool:
        return self in (Stage.EXACT_END, Stage.ALIGNED_END)


class Request(NamedTuple):
    folder: str  # This has the inputs and the binary.
    manifest: Manifest
    array_names: dict[str, str]  # An operator's array may have another name than its view.
    scratch_views: tuple[str, ...]  # What a call leaves in these does not matter.
    timeout: float
    tries_exact: bool = True
    # If this names a stage, a device has faulted in it, and the request is to find the array by elimination.
    faulted_stage: str = ""
    pads_far: bool = False


class Problem(NamedTuple):
    kind: str
    parameter: str | None
    message: str
    element: int | None = None


class Outcome(NamedTuple):
    problems: tuple[Problem, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    fault: Fault | None = None  # The call has ended in this way, and no array could be blamed yet.
    stage: str = ""  # The fault came in this stage.
    failure: Failure | None = None  # The call could not be set up.
