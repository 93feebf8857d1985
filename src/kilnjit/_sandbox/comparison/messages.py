"""Defines what tuning asks of its sandbox, and what it gets back.

There are many small requests, so they are pickled, which is several times quicker than checked JSON.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.capture.state import Pointer
from kilnjit._system import file_state

REFERENCE = -1  # In the log, this is the index of the run that gives the expected outputs.


class Style(enum.StrEnum):
    """Where the floats of a call's inputs come from."""

    REAL = "real"
    SIGNED = "signed"
    POSITIVE = "positive"
    LARGE = "large"


class Content(NamedTuple):
    """What a region holds before a run. With neither a file nor a dtype, that is the region's own fill."""

    file: str = ""
    offset: int = 0  # The region starts here in the file.
    random_dtype: str = ""
    seed: int = 0
    limit: int = 0  # Random integers are below this, unless it is 0.


class Run(NamedTuple):
    manifest: Manifest
    contents: tuple[Content, ...]  # One for each region.
    names: dict[str, str]  # Each view's array has this name in all of the runs.
    compared: tuple[str, ...]  # The names of views.
    pointers: tuple[Pointer, ...]


class ExpectedArray(NamedTuple):
    file: str
    offset: int  # The first element is here in the file.
    strides: tuple[int, ...]


class Expected(NamedTuple):
    """What a reference in Python has made of a call."""

    arrays: dict[str, ExpectedArray]
    result: str | None

    def digest(self, folder: str) -> object:
        return self.result, {
            name: file_state.digest_file(f"{folder}/{item.file}") for name, item in self.arrays.items()
        }


class Request(NamedTuple):
    folder: str
    log: str  # Each run adds its index to this file as it starts, and its Result as it ends. So a crash loses nothing.
    reference: Run
    expected: Expected | None  # If it is given, the reference only says where the arrays are, and is not run.
    candidates: tuple[Run, ...]
    style: str
    rtol: float | None
    atol: float | None
    timeout: float
    is_timed: bool
    repeat: int  # The number of timed calls. With 0, each candidate is timed for a while.
    # Candidates find other bytes than the reference in their outputs and around their arrays, unless this is set.
    has_one_poison: bool


class Verdict(enum.StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    UNWRITTEN = "unwritten"  # It differs, and has left the first such element as it was.
    OVERRUN = "overrun"
    CRASH = "crash"  # It has ended its process, hung, or faulted on the device.
    FAILURE = "failure"  # It has thrown an exception, returned a failing status, or could not be launched.


class Result(NamedTuple):
    verdict: str = Verdict.AGREES
    problem: str = ""  # This never has an element of an array, so it may be stored.
    detail: str = ""  # If there is more to say, this is shown in its place.
    seconds: float = 0.0  # The median of the timed calls, or else the time of the one call.
    is_telling: bool = False  # The reference has made a number that is finite and not zero.
