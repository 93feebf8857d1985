"""Implements `replay()`, which runs a captured call in a child process and reports how its outputs differ."""

from __future__ import annotations

import json
import math
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kilnjit import errors
from kilnjit._capture import folder as capture_folder
from kilnjit._formats import json_codec
from kilnjit._formats.capture import Manifest
from kilnjit._replay.messages import Failure, Mismatch, ReplayOutcome, ReplayRequest
from kilnjit._system import paths, processes, settings
from kilnjit._system.paths import StrPath, absolute_path, is_within
from kilnjit.errors import ArgumentError, CaptureError, InterruptedBuildError

_UNSET_IN_CHILD = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_ARCH")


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


@dataclass(frozen=True)
class Replayed:
    """The outcome of a replay. It is true if the call ran and no output differs.

    `compared` is False if the capture has no recorded outputs.
    """

    signature: str
    error: str | None  # The message of a failed launch or a crash.
    differences: tuple[Difference, ...]
    compared: bool
    seconds: tuple[float, ...]
    rebuilt: bool
    output: Path | None
    notes: tuple[str, ...]
    log: str  # What the call printed.

    @property
    def ok(self) -> bool:
        return self.error is None and not self.differences

    def __bool__(self) -> bool:
        return self.ok


def replay(
    folder: StrPath,
    *,
    device: int = 0,
    rtol: float = 0.0,
    atol: float = 0.0,
    repeat: int = 0,
    output: StrPath | None = None,
    source: StrPath | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
) -> Replayed:
    """Make a captured call again, in a process of its own, and compare what it writes with what was recorded.

    `repeat` is the number of further calls to time, each from the same inputs. `output` is a folder to write the
    outputs in. `source` is an edited file to build and run in place of the captured one. The capture is never changed.
    """
    check_numbers(device=device, rtol=rtol, atol=atol, repeat=repeat, timeout=timeout)
    path = absolute_path("folder", folder)
    manifest = capture_folder.read(path)
    capture_folder.check_files(path, manifest)
    output_folder = _make_output_folder(output, path, manifest)
    edited_source = None if source is None else absolute_path("source", source)
    if edited_source and manifest.target == "triton":
        raise ArgumentError("a Triton-Ascend capture cannot be built from source.")
    request = ReplayRequest(path, device, rtol, atol, repeat, output_folder, edited_source)
    outcome, printed = run_in_child(request, timeout)
    failure = outcome.failure
    if failure and failure.class_name != "LaunchError":
        error_class = getattr(errors, failure.class_name)
        raise error_class(failure.message)
    return Replayed(
        signature=manifest.signature,
        error=failure.message if failure else None,
        differences=tuple(map(to_difference, outcome.mismatches)),
        compared=outcome.compared,
        seconds=outcome.seconds,
        rebuilt=outcome.rebuilt,
        output=Path(output_folder) if output_folder else None,
        notes=manifest.notes,
        log=printed,
    )


def to_difference(mismatch: Mismatch) -> Difference:
    return Difference(mismatch.name, mismatch.differing, mismatch.first_index, mismatch.expected, mismatch.actual)


def check_numbers(**numbers: object) -> None:
    """Raise an ArgumentError unless each value is None or a finite number that is not negative."""
    for name, value in numbers.items():
        if value is None:
            continue
        must_be_whole = name in ("device", "repeat")
        allowed_type = int if must_be_whole else int | float
        if isinstance(value, bool) or not isinstance(value, allowed_type) or not 0 <= value < math.inf:
            noun = "whole number" if must_be_whole else "number"
            raise ArgumentError(f"{name} needs a {noun} that is not negative, but got {value!r}.")


def run_in_child(request: ReplayRequest, timeout: float) -> tuple[ReplayOutcome, str]:
    """Run a replay in a child process, and return its outcome and what it printed.

    If the child crashes or hangs, the outcome's failure is a LaunchError.
    """
    environment = settings.read()._replace(timeout=timeout)
    variables: dict[str, str | None] = dict.fromkeys(_UNSET_IN_CHILD)
    variables["PYTHONPATH"] = ":".join(path for path in sys.path if path)
    with tempfile.NamedTemporaryFile("r") as outcome_file:
        request_json = json.dumps(json_codec.dump(request))
        command = [sys.executable, "-P", "-m", "kilnjit._replay.child", request_json, outcome_file.name]
        try:
            child = processes.run(command, environment, paths.working_folder() or "/", variables)
        except InterruptedBuildError:
            return _launch_failure(f"the call had not finished after {timeout:g} s, and was stopped."), ""
        outcome_json = outcome_file.read()
    printed = child.output + child.errors
    if outcome_json:
        return json_codec.load(ReplayOutcome, json.loads(outcome_json)), printed
    cause = signal.Signals(-child.status).name if child.status < 0 else f"status {child.status}"
    return _launch_failure(f"the call crashed: its process ended with {cause}."), printed


def _launch_failure(message: str) -> ReplayOutcome:
    return ReplayOutcome(failure=Failure("LaunchError", message))


def _make_output_folder(output: StrPath | None, capture: str, manifest: Manifest) -> str | None:
    """Make the folder for the outputs and return its path, or return None if they are not to be saved."""
    folder = None if output is None else absolute_path("output", output)
    if folder and is_within(folder, capture):
        raise ArgumentError(f"output is {folder}, within the capture, which is never changed.")
    try:
        if folder:
            os.makedirs(folder, exist_ok=True)
        elif manifest.target == "triton":
            # Such a capture has no recorded outputs to compare with, so the new outputs are all there is to see.
            folder = tempfile.mkdtemp(prefix="kilnjit-replay-")
    except OSError as error:
        raise CaptureError(f"{folder} cannot be made: {error.strerror}.") from None
    return folder
