"""Runs a capture (a saved call) under NVIDIA's compute-sanitizer, which can name the source line of a bad access."""

from __future__ import annotations

import dataclasses
import shlex
from pathlib import Path

from kilnjit import _devices
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.check.checked import Checked
from kilnjit._sandbox.extension.functions import WITHOUT_CACHING_ALLOCATOR
from kilnjit._sandbox.replay.messages import ReplayRequest
from kilnjit._sandbox.replay.replay import program_for, run_in
from kilnjit._sandbox.sandbox import Sandbox
from kilnjit._system import scratch, settings
from kilnjit.errors import ToolchainError

_MAX_REPORTS = 3
# The compute-sanitizer tool for each kind of finding. No tool detects writes to a const array.
_TOOLS = {"overrun": "memcheck", "underrun": "memcheck", "fault": "memcheck", "nondeterministic": "racecheck"}


def with_offer(checked: Checked, manifest: Manifest, folder: str | None) -> Checked:
    is_located = all(finding.location for finding in checked.findings)
    if is_located or checked._fails_cleanly or not (manifest.recipe and _tool_for(checked) and _find(manifest)):
        return checked
    command = f"`kilnjit check {shlex.quote(folder) if folder else 'FOLDER'} --sanitize`"
    advice = f"To find the source line, {'run' if folder else 'capture the call and run'} {command}."
    return dataclasses.replace(checked, advice=advice)


def run(folder: str, manifest: Manifest, device_index: int, checked: Checked) -> str:
    """Rebuild a capture with line information, run it under the sanitizer, and return the report."""
    program = _find(manifest)
    if not program:
        raise ToolchainError("--sanitize needs a capture of a call on a GPU, and compute-sanitizer on PATH.")
    with scratch.temporary_folder(settings.read().temp_folders) as report_folder:
        report = Path(report_folder, "report.txt")
        report.touch()
        options = ["--tool", _tool_for(checked) or "memcheck", "--print-limit", str(_MAX_REPORTS)]
        wrapper = [program, *options, "--show-backtrace", "device", "--log-file", str(report)]
        with Sandbox(program_for(manifest), manifest.platform, device_index, wrapper) as sandbox:
            sandbox.variables = WITHOUT_CACHING_ALLOCATOR
            run_in(sandbox, ReplayRequest(folder, is_sanitized=True), settings.DEFAULT_TIMEOUT)
        return report.read_text(errors="replace")


def _tool_for(checked: Checked) -> str | None:
    return next((_TOOLS[finding.kind] for finding in checked.findings if finding.kind in _TOOLS), None)


def _find(manifest: Manifest) -> str | None:
    if not manifest.uses_device:
        return None
    return _devices.get(manifest.platform).find_sanitizer(settings.read())
