"""Implements `replay()`, which runs a captured call in a child process and reports how its outputs differ."""

from __future__ import annotations

import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.replay.messages import Difference, ReplayOutcome, ReplayRequest
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._system import settings
from kilnjit._system.paths import StrPath, absolute_path, is_within
from kilnjit.errors import ArgumentError, CaptureError, LaunchError


@dataclass(frozen=True)
class Replayed:
    """The outcome of a replay. The object is truthy if the call ran and no output differs.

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
    """Run a captured call again in a separate process, and compare its outputs with the recorded outputs.

    `repeat` is the number of extra calls to time, each from the same inputs. `output` is a folder to save the outputs
    in. `source` is an edited file to build and run instead of the captured source. The capture is never changed.
    """
    check_numbers(device=device, rtol=rtol, atol=atol, repeat=repeat, timeout=timeout)
    path = absolute_path("folder", folder)
    manifest = capture_folder.read(path)
    capture_folder.check_files(path, manifest)
    output_folder = _make_output_folder(output, path, manifest)
    edited_source = None if source is None else absolute_path("source", source)
    if edited_source and manifest.is_foreign:
        raise ArgumentError("a Triton-Ascend capture cannot be built from source.")
    request = ReplayRequest(
        path, rtol=rtol, atol=atol, repeat=repeat, output_folder=output_folder, edited_source=edited_source
    )
    with Sandbox(program_for(manifest), manifest.platform, device if manifest.uses_device else -1) as sandbox:
        try:
            outcome = run_in(sandbox, request, timeout)
        except LaunchError as error:  # The device could not be opened.
            outcome = ReplayOutcome(error=str(error))
    saved_in = Path(output_folder) if output_folder else None
    return Replayed(manifest.signature, output=saved_in, notes=manifest.notes, log=sandbox.printed, **outcome._asdict())


def program_for(manifest: Manifest) -> str:
    return "kilnjit._sandbox.extension.replay_child" if manifest.extension else "kilnjit._sandbox.replay.child"


def check_numbers(**numbers: object) -> None:
    for name, value in numbers.items():
        if value is None:
            continue
        must_be_whole = name in ("device", "repeat")
        allowed_type = int if must_be_whole else int | float
        if isinstance(value, bool) or not isinstance(value, allowed_type) or not 0 <= value < math.inf:
            noun = "whole number" if must_be_whole else "number"
            raise ArgumentError(f"{name} needs a {noun} that is finite and not negative, but got {value!r}.")


def run_in(sandbox: Sandbox, request: ReplayRequest, timeout: float) -> ReplayOutcome:
    try:
        outcome: ReplayOutcome = sandbox.ask(request, timeout)
    except TimedOut:
        return ReplayOutcome(error=f"the call had not finished after {timeout:.3g} s, and was stopped.")
    except Crashed as cause:
        return ReplayOutcome(error=f"the call crashed: its process ended with {cause}.")
    return outcome


def _make_output_folder(output: StrPath | None, capture: str, manifest: Manifest) -> str | None:
    """Create the output folder and return its path. Return None if the outputs are not to be saved."""
    folder = None if output is None else absolute_path("output", output)
    if folder and is_within(folder, capture):
        raise ArgumentError(f"output is {folder}, inside the capture, which is never changed. Choose another folder.")
    try:
        if folder:
            os.makedirs(folder, exist_ok=True)
        elif manifest.is_foreign:
            # Another tool's capture has no recorded outputs to compare with, so always save the new outputs.
            folder = tempfile.mkdtemp(prefix="kilnjit-replay-")
    except OSError as error:
        raise CaptureError(f"{folder} cannot be made: {error.strerror}.") from None
    return folder
