"""Runs a call with different array addresses and *poison* (filler bytes). If the outputs differ, finds the cause."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable

from kilnjit._devices.blocks import Side
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import ALIGNMENT
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import elimination, outputs
from kilnjit._sandbox.check.messages import CheckOutcome, CheckRequest, Finding, Placement, SavedArray, SavedOutputs
from kilnjit._sandbox.check.outputs import Likeness
from kilnjit._sandbox.check.runs import FinishedRun, Runner
from kilnjit._sandbox.check.setting import Change, Part, Setting
from kilnjit._sandbox.check.wording import Wording, shown
from kilnjit._sandbox.margins import POISONS
from kilnjit.errors import CaptureError, LaunchError

_FIRST = Setting(Placement(is_at_end=True), POISONS[0])
_SECOND = Setting(Placement(is_at_end=False), POISONS[1])
_PARTS_OF_ARRAYS = (Part.AFTER, Part.BEFORE, Part.GAPS, Part.OUTPUT, Part.FREED)
_CONFIRMATIONS = 3
_LEAST_DELAY_SECONDS = 0.03
_MAX_DELAY_SECONDS = 2.0


def answer(
    make_runner: Callable[[CheckRequest, Device], Runner], request: CheckRequest, device: Device
) -> CheckOutcome | CaptureError:
    try:
        runner = make_runner(request, device)
        try:
            if request.faulted_with:
                return elimination.find_array(runner, request.faulted_with)
            return Examination(runner).outcome()
        finally:
            with contextlib.suppress(LaunchError):  # After a fault, the memory goes with the process.
                runner.arena.close()
    except Exception as error:  # Runner handles the call's own errors, so the checked call did not cause this one.
        return CaptureError(f"{request.manifest.name} cannot be checked: {error}")


class _Ended(Exception):
    """Raised when a run makes a stray access or faults, which makes its outputs meaningless."""

    def __init__(self, outcome: CheckOutcome) -> None:
        self.outcome = outcome


class Examination:
    _first: SavedOutputs
    _second: SavedOutputs
    _latest: FinishedRun

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._arena = runner.arena
        self._remarks: list[str] = []

    def outcome(self) -> CheckOutcome:
        try:
            if self._runner.request.runs_once:
                self._run(_FIRST)
                return CheckOutcome()
            self._run_less_aligned()
            with Spool() as spool:
                self._first = self._outputs_in(_FIRST, self._runner.request.outputs_path)
                self._second = self._outputs_in(_SECOND, spool.new_path())
                findings = self._unwritten() or self._dependences() or self._left_running()
        except _Ended as ended:
            return ended.outcome
        run = self._latest
        return CheckOutcome(tuple(findings), tuple(self._remarks), run.unchecked, None, None, self._first, run.kernels)

    @property
    def _wording(self) -> Wording:
        """What outputs reveal has no known kernel, unless the call launches only one."""
        kernels = self._latest.kernels
        return self._latest.wording.by(kernels[0] if len(kernels) == 1 else None)

    def _run(self, setting: Setting, outputs_path: str | None = None) -> FinishedRun:
        run = self._latest = self._runner.run(setting, outputs_path)
        if run.strays or run.fault:
            findings = tuple(self._runner.findings_of(run, setting))
            fault = None if findings else run.fault
            raise _Ended(CheckOutcome(findings, (), run.unchecked, fault, setting.placement, None, run.kernels))
        return run

    def _outputs_in(self, setting: Setting, path: str) -> SavedOutputs:
        saved = self._run(setting, path).outputs
        assert saved
        return saved

    def _run_less_aligned(self) -> None:
        """Run with each array closer to a guard than its original alignment allows.

        These runs go first. A run that keeps the alignment leaves poison beside each array. The call could read that
        poison, use it as an index, and so fault beside the wrong array. Outputs are not compared here, since a
        different alignment may change the order of a sum.
        """
        alignment = self._runner.request.least_alignment
        for aligned in (_FIRST.placement, _SECOND.placement):
            closer = aligned._replace(alignment=alignment)
            moves_made_arrays = self._runner.makes_arrays and closer.is_at_end and alignment < ALIGNMENT
            if moves_made_arrays or self._arena.addresses(closer) != self._arena.addresses(aligned):
                self._run(Setting(closer))

    def _unwritten(self) -> list[Finding]:
        findings = []
        for name, array in self._first.arrays.items():
            again = self._second.arrays.get(name)
            if array.was_poisoned and again and outputs.is_alike(array, again):
                count, offset = outputs.unwritten(array, again)
                if count:
                    findings.append(self._wording.unwritten(array.view, count, offset))
            self._remark_on_unchanged_tail(array)
        return findings

    def _remark_on_unchanged_tail(self, array: SavedArray) -> None:
        manifest, view = self._runner.request.manifest, array.view
        if manifest.extension:  # Nothing says which of its arguments an extension means to write.
            return
        blob = manifest.regions[view.region].input
        if not (blob and view.is_dense):
            return
        before = SavedArray(view, f"{self._runner.request.folder}/{blob.file}", view.span[0])
        count = outputs.unchanged_tail(array, before)
        described = self._wording.array(view)
        if count and count == math.prod(view.shape):
            self._remarks.append(f"{described} is as it was before the call")
        elif count:
            self._remarks.append(f"the last {count:,} of the elements of {described} are as they were before the call")

    def _dependences(self) -> list[Finding]:
        """Find out whether the outputs depend on anything but the inputs."""
        differences = outputs.differences(self._first, self._second)
        if Likeness.DIFFERENT in differences.values():
            return self._find_cause()
        differs_if_negative = self._differs_in(_FIRST._replace(change=Change(_PARTS_OF_ARRAYS, is_negative=True)))
        if differs_if_negative and (finding := self._blame_poison(is_negative=True)):
            return [finding]
        for name, likeness in differences.items():
            if likeness is Likeness.WITHIN_ROUNDING:
                self._remarks.append(f"{shown(name)} differs between runs within rounding, as with atomic float sums")
            elif likeness is Likeness.REORDERED:
                self._remarks.append(f"{shown(name)} has the same elements in another order in each run")
        return []

    def _differs_in(self, setting: Setting, earlier: SavedOutputs | None = None) -> bool:
        with Spool() as spool:
            again = self._outputs_in(setting, spool.new_path())
            return Likeness.DIFFERENT in outputs.differences(earlier or self._first, again).values()

    def _is_cause(self, changed: Setting) -> bool:
        """Rule out a race: the outputs must keep differing from the first under `changed`, but not under _FIRST."""
        return all(self._differs_in(changed) and not self._differs_in(_FIRST) for _ in range(_CONFIRMATIONS))

    def _find_cause(self) -> list[Finding]:
        """Find out why two runs disagree. They differed in both poison and addresses, so vary one thing at a time."""
        if self._differs_in(_FIRST):
            return [self._nondeterministic()]
        if self._runner.has_shared_memory:
            changed = _FIRST._replace(change=Change([Part.SHARED_MEMORY]))
            if self._differs_in(changed):
                return [self._nondeterministic(reads_shared_memory=self._is_cause(changed))]
        if finding := self._blame_poison(is_negative=False):
            return [finding]
        is_steady = not (self._differs_in(_SECOND, self._second) or self._differs_in(_FIRST))
        if not is_steady or self._differs_in(_FIRST._replace(poison=POISONS[1])):
            return [self._nondeterministic()]
        self._remarks.append("what the call writes or returns depends on the addresses of its arrays")
        return []

    def _blame_poison(self, is_negative: bool) -> Finding | None:
        """Find a part of a region whose poison changes the outputs."""

        def changing(part: Part, regions: list[int]) -> Setting:
            return _FIRST._replace(change=Change([part], frozenset(regions), is_negative))

        for part in _PARTS_OF_ARRAYS:
            regions = [region for region in range(self._latest.wording.region_count) if self._has(region, part)]
            if not (regions and self._differs_in(changing(part, regions))):
                continue
            while len(regions) > 1:
                middle = len(regions) // 2
                is_in_first_half = self._differs_in(changing(part, regions[:middle]))
                regions = regions[:middle] if is_in_first_half else regions[middle:]
            if self._is_cause(changing(part, regions)):
                return self._dependence(part, regions[0])
        return None

    def _has(self, region: int, part: Part) -> bool:
        if self._arena.is_made(region):
            return part is not Part.GAPS
        if part is Part.GAPS:
            return self._arena.is_mixed(region)
        if part is Part.OUTPUT:
            return self._arena.is_output(region)
        return part is not Part.FREED and region in self._arena.blocks

    def _dependence(self, part: Part, region: int) -> Finding:
        if part is Part.OUTPUT:
            return self._wording.read_before_written(region)
        if part is Part.FREED:
            return self._wording.used_after_free(region)
        if part is Part.GAPS:
            finding = self._wording.in_gaps(region, is_write=False)
        else:
            finding = self._wording.outside(region, Side[part.name], is_write=False)
        return dataclasses.replace(finding, message=f"{finding.message}, and its output depends on what it found there")

    def _nondeterministic(self, reads_shared_memory: bool = False) -> Finding:
        cause = "Look for a missing barrier, a race, or a variable that is never set"
        if reads_shared_memory:
            cause = "It reads shared memory that has not been written yet. Look for a missing barrier"
        differences = outputs.differences(self._first, self._second)
        name = next(name for name, likeness in differences.items() if likeness is Likeness.DIFFERENT)
        one, other = self._first.arrays.get(name), self._second.arrays.get(name)
        if one and other and outputs.is_alike(one, other):
            _, offset = outputs.compare(one, other)
            return self._wording.other_values(one.view, offset, cause)
        texts = outputs.describe(name, self._first), outputs.describe(name, self._second)
        return self._wording.other_result(*texts, cause)

    def _left_running(self) -> list[Finding]:
        """Start the work on other streams late. Whatever needs that work must then wait for it, or go wrong."""
        if not self._latest.uses_other_streams:
            return []
        delay = min(_LEAST_DELAY_SECONDS + 2 * self._latest.seconds, _MAX_DELAY_SECONDS)
        delayed = _FIRST._replace(delay=delay)
        differs = self._differs_in(delayed)
        if kernel := self._latest.culprit:
            return [self._latest.wording.left_running(kernel)]
        return [self._latest.wording.left_running(None)] if differs and self._is_cause(delayed) else []
