"""Messages between the tuner and its sandbox, which compares candidate implementations with a trusted reference."""

from __future__ import annotations

import enum
from typing import NamedTuple

from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.indirect_state import Pointer
from kilnjit._system import file_state

REFERENCE = -1  # The reference's index in the log.


class Style(enum.StrEnum):
    """Where a call's floating-point inputs come from: the user's data, or random numbers from one of three ranges."""

    REAL = "real"
    SIGNED = "signed"
    POSITIVE = "positive"
    LARGE = "large"


class Content(NamedTuple):
    """A memory region's contents before a run: a file, random data, or, if neither is set, the region's `fill` byte."""

    file: str = ""
    offset: int = 0  # File offset of the region's first byte.
    random_dtype: str = ""
    seed: int = 0
    limit: int = 0  # Exclusive upper bound for random integers. 0 means no bound.


class CandidateRun(NamedTuple):
    manifest: Manifest
    contents: tuple[Content, ...]  # One for each region.
    names: dict[str, str]  # Maps each view's name to an array name that is the same for all candidates.
    compared: tuple[str, ...]  # The names of the views (arrays) whose elements are compared.
    pointers: tuple[Pointer, ...]


class ExpectedArray(NamedTuple):
    file: str
    offset: int  # File offset of the first element.
    strides: tuple[int, ...]


class Expected(NamedTuple):
    """The output arrays and the return value of a reference that is written in Python."""

    arrays: dict[str, ExpectedArray]
    result: str | None

    def digest(self, folder: str) -> object:
        return self.result, {
            name: file_state.digest_file(f"{folder}/{item.file}") for name, item in self.arrays.items()
        }


class ComparisonRequest(NamedTuple):
    folder: str
    log: str  # A file. Each run logs its index when it starts and its result when it ends, so a crash loses nothing.
    reference: CandidateRun
    expected: Expected | None  # If given, `reference` is not run, and only supplies the arrays' layout.
    candidates: tuple[CandidateRun, ...]
    style: str
    rtol: float | None
    atol: float | None
    timeout: float
    is_timed: bool
    repeat: int  # The number of timed calls. 0 means timing each candidate for a fixed duration.
    # Unused memory is filled with a *poison* byte. If False, the candidates and the reference get different poison
    # bytes, so a stray read causes a mismatch.
    has_one_poison: bool


class Verdict(enum.StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    UNWRITTEN = "unwritten"  # An output differs, and its first wrong element still has its initial value.
    OVERRUN = "overrun"
    CRASH = "crash"  # The call crashed, hung, or faulted on the device.
    FAILURE = "failure"  # The call threw an exception, returned a failing status, or could not be launched.


class RunResult(NamedTuple):
    verdict: str = Verdict.AGREES
    problem: str = ""  # Never contains array values, so it is safe to store.
    detail: str = ""  # May contain array values. If set, it is shown instead of `problem`.
    seconds: float = 0.0  # The median of the timed calls. For an untimed run, the duration of its single call.
    # True if the reference produced a finite, non-zero number. Matching only zeros and NaNs would prove nothing.
    is_conclusive: bool = False
