"""Runs a call with different array addresses and *poison* (filler bytes). If the outputs differ, finds the cause."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from kilnjit._devices.blocks import Side
from kilnjit._model.formats.capture import View
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import outputs
from kilnjit._sandbox.check.arena import Part, Setting
from kilnjit._sandbox.check.messages import CheckOutcome, Finding, Placement
from kilnjit._sandbox.check.outputs import Likeness, SavedOutputs
from kilnjit._sandbox.check.runs import FinishedRun, Runner
from kilnjit._sandbox.margins import POISONS

_FIRST = Setting(Placement(is_at_end=True), POISONS[0])
_SECOND = Setting(Placement(is_at_end=False), POISONS[1])


class _Ended(Exception):
    """Raised when a run makes a stray access or faults, which makes its outputs meaningless."""

    def __init__(self, run: FinishedRun, placement: Placement) -> None:
        fault = None if run.findings else run.ending.fault
        self.outcome = CheckOutcome(tuple(run.findings), fault=fault, placement=placement)


class Examination:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._arena = runner.arena
        self._wording = runner.wording
        self._manifest = runner.request.manifest
        self._remarks: list[str] = []
        # These do not count as outputs: global variables, scratch arrays, and the memory around a raw address.
        in_blocks = [view for view in self._manifest.views if view.region in self._arena.blocks]
        in_blocks = [view for view in in_blocks if view.name not in runner.request.scratch_views]
        self._written = [view for view in in_blocks if view.written and not view.name.startswith(RAW_PREFIX)]

    def outcome(self) -> CheckOutcome:
        try:
            self._run_exactly()
            with Spool() as spool:
                findings = self._examine_outputs(self._outputs_in(_FIRST, spool), self._outputs_in(_SECOND, spool))
        except _Ended as ended:
            return ended.outcome._replace(unchecked=self._unchecked())
        return CheckOutcome(tuple(findings), tuple(self._remarks), self._unchecked())

    def _unchecked(self) -> tuple[str, ...]:
        unguarded = [region for region, block in self._arena.blocks.items() if not block.guard_bytes]
        names = [view.name for region in unguarded for view in self._arena.views(region)]
        return tuple(f"{name!r} is in memory with no guard pages, so only small overruns are found" for name in names)

    def _run(self, setting: Setting) -> FinishedRun:
        run = self._runner.run(setting)
        if run.findings or run.ending.fault:
            raise _Ended(run, setting.placement)
        return run

    def _outputs_in(self, setting: Setting, spool: Spool) -> SavedOutputs:
        return outputs.save(self._run(setting), self._written, spool)

    def _run_exactly(self) -> None:
        """Run with each array touching a guard page, regardless of the array's original alignment.

        These runs go first. A run that keeps the alignment leaves poison beside each array. The call could read that
        poison, use it as an index, and so fault beside the wrong array. Outputs are not compared here, since a
        different alignment may change the order of a sum.
        """
        for aligned in (_FIRST.placement, _SECOND.placement):
            exact = aligned._replace(is_exact=True)
            if self._runner.request.tries_exact and self._arena.addresses(exact) != self._arena.addresses(aligned):
                self._run(Setting(exact))

    def _examine_outputs(self, first: SavedOutputs, second: SavedOutputs) -> list[Finding]:
        findings = []
        for view in self._written:
            count, offset = outputs.unwritten(view, first, second) if self._arena.is_output(view.region) else (0, 0)
            if count:
                findings.append(self._wording.unwritten(view, count, offset))
            self._remark_on_unchanged_tail(view, first)
        if findings:
            return findings
        differences = self._differences(first, second)
        if Likeness.DIFFERENT in differences.values():
            return self._find_cause(first, second)
        for region in filter(self._arena.is_output, self._arena.blocks):
            negative = _FIRST._replace(changed=(Part.OUTPUT, region), changes_to_negative=True)
            if self._differs_in(negative, first) and self._is_cause(negative, first):
                return [self._wording.read_before_written(region)]
        for output, likeness in differences.items():
            subject = repr(output.name) if output else "the result"
            if likeness is Likeness.WITHIN_ROUNDING:
                self._remarks.append(f"{subject} differs between runs within rounding, as with atomic float sums")
            elif likeness is Likeness.REORDERED:
                self._remarks.append(f"{subject} has the same elements in another order in each run")
        return []

    def _remark_on_unchanged_tail(self, view: View, saved: SavedOutputs) -> None:
        blob = self._manifest.regions[view.region].input
        if not (blob and view.is_dense):
            return
        count = outputs.unchanged_tail(view, saved, f"{self._runner.request.folder}/{blob.file}")
        array = self._wording.array(view)
        if count and count == math.prod(view.shape):
            self._remarks.append(f"{array} is as it was before the call")
        elif count:
            self._remarks.append(f"the last {count:,} of the elements of {array} are as they were before the call")

    def _differences(self, first: SavedOutputs, second: SavedOutputs) -> dict[View | None, Likeness]:
        """Return how similar each output is in the two runs. The key None is the function's return value."""
        found: dict[View | None, Likeness] = {view: outputs.compare(view, first, second)[0] for view in self._written}
        found[None] = outputs.compare_results(self._manifest.result, first, second)
        return found

    def _differs_in(self, setting: Setting, earlier: SavedOutputs) -> bool:
        with Spool() as spool:
            again = self._outputs_in(setting, spool)
            return Likeness.DIFFERENT in self._differences(earlier, again).values()

    def _is_cause(self, changed: Setting, first: SavedOutputs) -> bool:
        """Rule out a race: the outputs must differ from `first` again under `changed`, but not under _FIRST."""
        return self._differs_in(changed, first) and not self._differs_in(_FIRST, first)

    def _find_cause(self, first: SavedOutputs, second: SavedOutputs) -> list[Finding]:
        """Find out why two runs disagree. They differed in both poison and addresses, so vary one thing at a time."""
        if self._differs_in(_FIRST, first):
            return [self._nondeterministic(first, second)]
        for part, region in self._parts():
            changed = _FIRST._replace(changed=(part, region))
            if not self._differs_in(changed, first):
                continue
            is_cause = self._is_cause(changed, first)
            if part is Part.SHARED_MEMORY or not is_cause:
                return [self._nondeterministic(first, second, reads_shared_memory=is_cause)]
            return [self._dependence(part, region)]
        is_steady = not (self._differs_in(_SECOND, second) or self._differs_in(_FIRST, first))
        if not is_steady or self._differs_in(_FIRST._replace(poison=POISONS[1]), first):
            return [self._nondeterministic(first, second)]
        self._remarks.append("what the call writes or returns depends on the addresses of its arrays")
        return []

    def _parts(self) -> Iterator[tuple[Part, int]]:
        for region in self._arena.blocks:
            yield from ((Part.AFTER, region), (Part.BEFORE, region))
            if self._arena.is_mixed(region):
                yield Part.GAPS, region
            if self._arena.is_output(region):
                yield Part.OUTPUT, region
        if self._runner.has_shared_memory:
            yield Part.SHARED_MEMORY, 0

    def _dependence(self, part: Part, region: int) -> Finding:
        if part is Part.OUTPUT:
            return self._wording.read_before_written(region)
        if part is Part.GAPS:
            finding = self._wording.in_gaps(region, is_write=False)
        else:
            finding = self._wording.outside(region, Side[part.name], is_write=False)
        return dataclasses.replace(finding, message=f"{finding.message}, and its output depends on what it found there")

    def _nondeterministic(
        self, first: SavedOutputs, second: SavedOutputs, reads_shared_memory: bool = False
    ) -> Finding:
        function = self._wording.function
        cause = "Look for a missing barrier, a race, or a variable that is never set"
        if reads_shared_memory:
            cause = "It reads shared memory that has not been written yet. Look for a missing barrier"
        for view in self._written:
            likeness, offset = outputs.compare(view, first, second)
            if likeness is Likeness.DIFFERENT:
                element, position = self._wording.position(view, offset)
                message = (
                    f"{function} wrote other values to {self._wording.array(view)} in another run, first at {position}"
                )
                return Finding("nondeterministic", view.name, f"{message}. {cause}", element)
        message = f"{function} returned {first.returned} in one run, and {second.returned} in another. {cause}"
        return Finding("nondeterministic", None, message)
