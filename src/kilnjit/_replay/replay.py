"""`replay`."""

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
from kilnjit._replay.messages import ReplayOutcome, ReplayRequest
from kilnjit._system import paths, processes, settings
from kilnjit._system.paths import StrPath, absolute_path, is_within
from kilnjit.errors import ArgumentError, CaptureError, InterruptedBuildError


@dataclass(frozen=True)
class Difference:
    """`count` elements of an output differ. The rest is about the first in memory."""

    name: str
    count: int
    index: tuple[int, ...]
    expected: object
    actual: object

    def __str__(self) -> str:
        place = f"{self.name}{list(self.index) if self.index else ''}"
        return f"{place} is {self.actual}, not {self.expected}; {self.count} of its elements differ"


@dataclass(frozen=True)
class Replayed:
    """True if the call ran and nothing differs. Where the capture has no outputs, `compared` is False."""

    signature: str
    error: str | None  # A failed launch or a crash.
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

    `repeat` times that many more calls, each from the same inputs. `output` is a folder for the outputs, and `source`
    an edited file to try. The capture is never changed.
    """
    check_numbers(device=device, rtol=rtol, atol=atol, repeat=repeat, timeout=timeout)
    path = absolute_path("folder", folder)
    manifest = capture_folder.read(path)
    capture_folder.check_files(path, manifest)
    target = None if output is None else absolute_path("output", output)
    if target and is_within(target, path):
        raise ArgumentError(f"output is {target}, within the capture, which is never changed.")
    try:
        if target:
            os.makedirs(target, exist_ok=True)
        elif manifest.target == "triton":  # It has nothing to compare with, so its outputs are all there is to see.
            target = tempfile.mkdtemp(prefix="kilnjit-replay-")
    except OSError as error:
        raise CaptureError(f"{target} cannot be made: {error.strerror}.") from None
    edited = None if source is None else absolute_path("source", source)
    if edited and manifest.target == "triton":
        raise ArgumentError("a Triton-Ascend capture cannot be built from source.")
    found, said = run_in_child(ReplayRequest(path, device, rtol, atol, repeat, target, edited), timeout)
    if found.error and found.error[0] != "LaunchError":
        raise getattr(errors, found.error[0])(found.error[1])
    differences = tuple(Difference(*item) for item in found.differences)
    outcome = found.error[1] if found.error else None, differences, found.compared, found.seconds, found.rebuilt
    return Replayed(manifest.signature, *outcome, Path(target) if target else None, manifest.notes, said)


def check_numbers(**given: object) -> None:
    for name, value in given.items():
        kind = int if name in ("device", "repeat") else int | float
        if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not 0 <= value < math.inf):
            raise ArgumentError(
                f"{name} needs a {'whole ' * (kind is int)}number that is not negative, but got {value!r}."
            )


def run_in_child(order: ReplayRequest, timeout: float) -> tuple[ReplayOutcome, str]:
    """What the stage found, and what the call printed. A crash or a hang is found as a LaunchError."""
    environment = settings.read()._replace(timeout=timeout)
    unset = dict.fromkeys(("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_ARCH"))
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [
            sys.executable,
            "-P",
            "-m",
            "kilnjit._replay.child",
            json.dumps(json_codec.dump(order)),
            answer.name,
        ]
        try:
            done = processes.run(
                command,
                environment,
                paths.working_folder() or "/",
                {**unset, "PYTHONPATH": ":".join(filter(None, sys.path))},
            )
        except InterruptedBuildError:
            stopped = f"the call had not finished after {timeout:g} s, and was stopped."
            return ReplayOutcome(error=("LaunchError", stopped)), ""
        text, said = answer.read(), done.output + done.errors
    if text:
        return json_codec.load(ReplayOutcome, json.loads(text)), said
    how = f"with {signal.Signals(-done.status).name}" if done.status < 0 else f"with status {done.status}"
    return ReplayOutcome(error=("LaunchError", f"the call crashed: its process ended {how}.")), said
