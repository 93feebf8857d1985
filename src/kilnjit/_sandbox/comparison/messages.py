"""Defines what tuning asks of its sandbox, and what it gets back."""

from __future__ import annotations

import enum
from typing import NamedTuple

from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.indirect_state import Pointer
from kilnjit._system import file_state

REFERENCE = -1  # The reference's index in the log.


class Style(enum.StrEnum):
    """Where the floats of a call's inputs come from."""

    REAL = "real"
    SIGNED = "signed"
    POSITIVE = "positive"
    LARGE = "large"


class Content(NamedTuple):
    """What a region holds before a run. With neither a file nor a dtype, it holds the region's `fill`."""

    file: str = ""
    offset: int = 0  # The region starts here in the file.
    random_dtype: str = ""
    seed: int = 0
    limit: int = 0  # Random integers are below this, unless it is 0.


class CandidateRun(NamedTuple):
    manifest: Manifest
    contents: tuple[Content, ...]  # One for each region.
    names: dict[str, str]  # For each view, the name that its array has in every candidate.
    compared: tuple[str, ...]  # The views whose elements are compared.
    pointers: tuple[Pointer, ...]


class ExpectedArray(NamedTuple):
    file: str
    offset: int  # The first element is here in the file.
    strides: tuple[int, ...]


class Expected(NamedTuple):
    """The outputs and the result of a Python reference."""

    arrays: dict[str, ExpectedArray]
    result: str | None

    def digest(self, folder: str) -> object:
        return self.result, {
            name: file_state.digest_file(f"{folder}/{item.file}") for name, item in self.arrays.items()
        }


class ComparisonRequest(NamedTuple):
    folder: str
    log: str  # Each run logs its index to this file when it starts, and its result when it ends. A crash loses nothing.
    reference: CandidateRun
    expected: Expected | None  # If given, `reference` is not run, and only supplies the arrays' layout.
    candidates: tuple[CandidateRun, ...]
    style: str
    rtol: float | None
    atol: float | None
    timeout: float
    is_timed: bool
    repeat: int  # The number of timed calls. With 0, each candidate is timed for a while.
    # Normally the candidates get another poison than the reference, so that reading it shows as a mismatch.
    has_one_poison: bool


class Verdict(enum.StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    UNWRITTEN = "unwritten"  # It differs, and the first wrong element still has its initial value.
    OVERRUN = "overrun"
    CRASH = "crash"  # It crashed, hung, or faulted on the device.
    FAILURE = "failure"  # It threw an exception, returned a failing status, or could not be launched.


class RunResult(NamedTuple):
    verdict: str = Verdict.AGREES
    problem: str = ""  # Never quotes an array's elements, so it may be stored.
    detail: str = ""  # May quote them. If set, it is shown in place of `problem`.
    seconds: float = 0.0  # The median of the timed calls, or else the time of the one call.
    # The reference produced a finite number other than 0. Matching only zeros and NaNs would prove nothing.
    is_conclusive: bool = False
