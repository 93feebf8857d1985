"""Sends one saved call to a sandbox, retries as needed, and turns the replies into the final `Checked` result."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
from collections.abc import Callable, Collection
from typing import NamedTuple

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import ALIGNMENT, Manifest
from kilnjit._sandbox import timing
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import doubts, runs
from kilnjit._sandbox.check.checked import Checked
from kilnjit._sandbox.check.messages import CheckOutcome, CheckRequest, Finding, Progress, SavedOutputs
from kilnjit._sandbox.check.mismatches import Mismatches
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.manifests import VECTOR_BYTES
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._system import settings

DEFAULT_TIMEOUT_SECONDS = 10
_SETUP_SECONDS = 600  # For loading, and for compiling the kernels that were left for their first use.
_MAX_RUNS = 60  # Enough for a request whose every run takes a good part of the time limit.
_MAX_REMEMBERED = 1024
_MAX_LOG_CHARACTERS = 1 << 20
# Matches "k.cu:12: void f(int): Assertion `n > 0' failed". A device's message ends the condition with a backtick.
_ASSERTION = r"([^:\s][^:]*):(\d+): .*Assertion `(.*)['`] failed"

# The alignment that each recent call needs, if it needs one. On a GPU, finding that out costs a context.
_alignments: dict[object, tuple[int, str]] = {}


class SavedCall(NamedTuple):
    manifest: Manifest
    folder: str
    scratch_views: tuple[str, ...] = ()
    timeout: float | None = None
    # Compares the call's outputs with a reference's.
    compare: Callable[[SavedOutputs, Wording], Mismatches] | None = None


def check_saved_call(sandbox: Sandbox, call: SavedCall) -> Checked:
    checked, fault = _Examiner(sandbox, call).examine()

    def check_again(manifest: Manifest) -> Checked:
        return _Examiner(sandbox, call._replace(manifest=manifest)).examine()[0]

    if not checked:
        doubts.refuse_if_in_doubt(call.manifest, checked, fault, check_again)
    return checked


class _Examiner:
    def __init__(self, sandbox: Sandbox, call: SavedCall) -> None:
        self._sandbox = sandbox
        self._call = call
        self._manifest = call.manifest
        self._log = ""
        self._unchecked = [*doubts.missing_data(call.manifest), *doubts.missing_variables(call.manifest)]

    def examine(self) -> tuple[Checked, Fault | None]:
        call, manifest = self._call, self._manifest
        timeout = call.timeout or settings.read().number("KILNJIT_CHECK_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS
        timeout = min(timeout, timing.MAX_LIMIT_SECONDS)
        with Spool() as spool:
            paths = spool.new_path(), spool.new_path()
            request = CheckRequest(call.folder, manifest, call.scratch_views, timeout, *paths)
            outcome = self._at_least_alignment(request)
            wording = Wording(manifest).by(outcome.kernels[0] if len(outcome.kernels) == 1 else None)
            # Keep the first finding for each array and kind. A stray write is listed before the fault that it leads to.
            firsts: dict[object, Finding] = {}
            for finding in outcome.findings:
                firsts.setdefault((finding.kind, finding.parameter), finding)
            findings = list(firsts.values())
            if outcome.fault:
                findings.append(self._finding_for(outcome.fault, outcome.kernels))
            if call.compare and outcome.outputs and not findings:
                comparison = call.compare(outcome.outputs, wording)
                self._unchecked += comparison.unchecked
                findings = comparison.findings or self._writes_to(comparison.read_only, request)
        checked = Checked(
            manifest.signature,
            tuple(findings),
            outcome.remarks,
            (*self._unchecked, *outcome.unchecked),
            log=self._log[-_MAX_LOG_CHARACTERS:],
            _fails_cleanly=bool(outcome.fault and outcome.fault.is_clean),
        )
        return checked, outcome.fault

    def _at_least_alignment(self, request: CheckRequest) -> CheckOutcome:
        """Examine the call with its arrays as close to the guards as it allows. Misalignment may break a right call."""
        manifest = self._manifest
        key = (manifest.binary.size, manifest.binary.crc32, manifest.signature, manifest.views)
        alignment, failure = _alignments.get(key, (1, ""))
        outcome = self._blame(request._replace(least_alignment=alignment))
        is_aligned = outcome.placement and outcome.placement.alignment == ALIGNMENT
        if outcome.fault and not (outcome.fault.is_timeout or is_aligned):
            failure = outcome.fault.text
            alignment = ALIGNMENT
            outcome = self._blame(request._replace(least_alignment=alignment))
            if not (outcome.fault or outcome.findings):
                alignment = VECTOR_BYTES
                outcome = self._blame(request._replace(least_alignment=alignment))
                if outcome.fault:
                    alignment = ALIGNMENT
                    outcome = self._blame(request._replace(least_alignment=alignment))
                if len(_alignments) == _MAX_REMEMBERED:
                    _alignments.clear()
                _alignments[key] = alignment, failure
        if failure and not outcome.fault:
            reason = f"That test needs less aligned arrays, on which the call {failure}"
            self._unchecked.append(f"unused overreads of less than {alignment} bytes. {reason}")
        return outcome

    def _writes_to(self, read_only: Collection[str], request: CheckRequest) -> list[Finding]:
        """Run once more, with some arrays write-protected. That finds a write even if it changed no value this time."""
        if not read_only:
            return []
        views = tuple(view._replace(written=view.name not in read_only) for view in self._manifest.views)
        outcome = self._blame(request._replace(manifest=self._manifest._replace(views=views), runs_once=True))
        if outcome.fault:
            self._unchecked.append(f"writes to its inputs. With those write-protected, the call {outcome.fault.text}")
        return list(outcome.findings)

    def _blame(self, request: CheckRequest) -> CheckOutcome:
        """Examine the call. If it faults at an address that names no array, find the array by elimination."""
        outcome = self._ask(request)
        self._log = self._sandbox.printed
        fault = outcome.fault
        # The address of a tensor that an extension made is lost with the process that faulted.
        if not (fault and fault.is_bad_address and (fault.address is None or self._manifest.extension)):
            return outcome
        for pads_far in (False, True):
            request = request._replace(faulted_with=outcome.placement, pads_far=pads_far)
            found = self._ask(request)
            if found.blames_poison:
                found = self._ask(request._replace(tries_other_poisons=False))
            if not found.fault:
                return outcome._replace(findings=found.findings, fault=None) if found.findings else outcome
        return outcome

    def _ask(self, request: CheckRequest) -> CheckOutcome:
        # SIGALRM limits each run. This outer limit catches code that blocks the signal, or that hangs while loading.
        limit = request.timeout * _MAX_RUNS + _SETUP_SECONDS
        Progress().write(request.progress_path)
        try:
            outcome: CheckOutcome = self._sandbox.ask(request, limit)
        except TimedOut:
            return CheckOutcome(fault=Fault(f"had not finished after {limit:g} s, and was stopped", is_timeout=True))
        except Crashed as crash:
            progress = Progress.read(request.progress_path)
            is_bad_address = crash.status == -signal.SIGSEGV and progress.placement is not None
            if is_bad_address and progress.suspect:
                return CheckOutcome((progress.suspect,))
            fault = runs.fault_of_exit(crash.status, request.timeout)._replace(is_bad_address=is_bad_address)
            return CheckOutcome(fault=fault, placement=progress.placement, kernels=progress.kernels)
        return outcome

    def _finding_for(self, fault: Fault, kernels: tuple[str, ...]) -> Finding:
        text = fault.text.rstrip(".")
        kernel = fault.kernel
        if fault.is_timeout and kernels:
            text += f". It had launched {', '.join(kernels)}"
        location = None
        lines = [line for line in self._log.splitlines() if "Assertion `" in line]
        if not fault.is_clean and lines and (assertion := re.search(_ASSERTION, lines[0])):
            path, line, condition = assertion.groups()
            location = f"{os.path.basename(path)}:{line}"
            text = f"failed the assertion `{condition}` at {location}"
        wording = Wording(self._manifest).by(kernel)
        finding = wording.finding("fault", None, f"{wording.function} {text}")
        if fault.is_timeout and len(kernels) == 1:
            finding = dataclasses.replace(finding, kernel=kernels[0])
        return dataclasses.replace(finding, location=location)
