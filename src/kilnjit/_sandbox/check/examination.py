"""Runs a call in each placement, and works out why its outputs differ if they do."""

from __future__ import annotations

import math
from collections.abc import Iterator

from kilnjit._devices.blocks import Side
from kilnjit._model.formats.capture import View
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import outputs
from kilnjit._sandbox.check.arena import POISONS, Part, Setting
from kilnjit._sandbox.check.messages import Outcome, Problem, Stage
from kilnjit._sandbox.check.outputs import Likeness, Saved
from kilnjit._sandbox.check.runs import Run, Runner

_FIRST = Setting(Stage.ALIGNED_END, POISONS[0])
_SECOND = Setting(Stage.ALIGNED_START, POISONS[1])


class _Ended(Exception):
    """A run has made a stray access or has faulted, so the outputs mean nothing."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self.outcome = Outcome(tuple(run.problems), fault=None if run.problems else run.ending.fault, stage=stage)


class Examination:
    def __init__(self, runner: Runner, spool: Spool) -> None:
        self._runner = runner
        self._arena = runner.arena
        self._wording = runner.wording
        self._manifest = runner.request.manifest
        self._spool = spool
        self._remarks: list[str] = []
        # What lies around a raw address is no output, and a kernel's variables are not arrays.
        in_blocks = [view for view in self._manifest.views if view.region in self._arena.blocks]
        in_blocks = [view for view in in_blocks if view.name not in runner.request.scratch_views]
        self._written = [view for view in in_blocks if view.written and not view.name.startswith(RAW_PREFIX)]

    def outcome(self) -> Outcome:
        try:
            self._run_exactly()
            problems = self._examine_outputs()
        except _Ended as ended:
            return ended.outcome._replace(unchecked=self._unchecked())
        return Outcome(tuple(problems), tuple(self._remarks), self._unchecked())

    def _unchecked(self) -> tuple[str, ...]:
        unguarded = [region for region, block in self._arena.blocks.items() if not block.guard_bytes]
        names = [self._wording.name(view) for region in unguarded for view in self._arena.views(region)]
        return tuple(f"{name!r} is in memory that can have no guard, so only near misses show" for name in names)

    def _run(self, setting: Setting) -> Run:
        run = self._runner.run(setting)
        if run.problems or run.ending.fault:
            raise _Ended(run, setting.stage)
        return run

    def _outputs_in(self, setting: Setting) -> Saved:
        return outputs.save(self._run(setting), self._written, self._spool)

    def _run_exactly(self) -> None:
        """These runs come first, since a poisoned index that is read by mistake would put the blame on another array.

        Their outputs are not compared. With another alignment, a call may add in another order.
        """
        for exact, aligned in ((Stage.EXACT_END, Stage.ALIGNED_END), (Stage.EXACT_START, Stage.ALIGNED_START)):
            if self._runner.request.tries_exact and self._arena.addresses(exact) != self._arena.addresses(aligned):
                self._run(Setting(exact))

    def _examine_outputs(self) -> list[Problem]:
        first, second = self._outputs_in(_FIRST), self._outputs_in(_SECOND)
        problems = []
        for view in self._written:
            count, offset = outputs.unwritten(view, first, second) if self._arena.is_output(view.region) else (0, 0)
            if count:
                problems.append(self._wording.unwritten(view, count, offset))
            self._remark_on_unchanged_tail(view, first)
        if problems:
            return problems
        differences = self._differences(first, second)
        if Likeness.DIFFERENT in differences.values():
            return self._find_cause(first, second)
        for region in filter(self._arena.is_output, self._arena.blocks):
            negative = _FIRST._replace(changed=(Part.OUTPUT, region), changes_to_negative=True)
            if self._differs_in(negative, first) and self._is_cause(negative, first):
                return [self._wording.read_before_written(region)]
        for output, likeness in differences.items():
            subject = repr(self._wording.name(output)) if output else "the result"
            if likeness is Likeness.WITHIN_ROUNDING:
                self._remarks.append(f"{subject} differs between runs within rounding, as sums by atomics do")
            elif likeness is Likeness.REORDERED:
                self._remarks.append(f"{subject} has the same elements in another order in each run")
        return []

    def _remark_on_unchanged_tail(self, view: View, saved: Saved) -> None:
        blob = self._manifest.regions[view.region].input
        if not (blob and view.is_dense):
            return
        count = outputs.unchanged_tail(view, saved, f"{self._runner.request.folder}/{blob.file}")
        array = self._wording.array(view)
        if count and count == math.prod(view.shape):
            self._remarks.append(f"{array} is as it was before the call")
        elif count:
            self._remarks.append(f"the last {count:,} of the elements of {array} are as they were before the call")

    def _differences(self, first: Saved, second: Saved) -> dict[View | None, Likeness]:
        """Return the likeness of each output. None stands for the function's result."""
        found: dict[View | None, Likeness] = {
            view: outputs.compare(view, first, second).likeness for view in self._written
        }
        found[None] = outputs.compare_results(self._manifest.result.dtype, first, second)
        return found

    def _differs_in(self, setting: Setting, earlier: Saved) -> bool:
        again = self._outputs_in(setting)
        differs = Likeness.DIFFERENT in self._differences(earlier, again).values()
        again.delete(self._spool)
        return differs

    def _is_cause(self, changed: Setting, first: Saved) -> bool:
        """A race could have made a difference by chance, so it must come again with the change, and go without it."""
        return self._differs_in(changed, first) and not self._differs_in(_FIRST, first)

    def _find_cause(self, first: Saved, second: Saved) -> list[Problem]:
        """The two runs differ in their poisons and their addresses. This changes one thing at a time."""
        if self._differs_in(_FIRST, first):
            return [self._nondeterministic(first, second)]
        for part, region in self._parts():
            changed = _FIRST._replace(changed=(part, region))
            if not self._differs_in(changed, first):
                continue
            is_cause = self._is_cause(changed, first)
            if part is Part.SCRATCH or not is_cause:
                return [self._nondeterministic(first, second, reads_scratch=is_cause)]
            return [self._dependence(part, region)]
        is_steady = not (self._differs_in(_SECOND, second) or self._differs_in(_FIRST, first))
        if not is_steady or self._differs_in(_FIRST._replace(poison=POISONS[1]), first):
            return [self._nondeterministic(first, second)]
        self._remarks.append("what it writes or returns depends on the addresses of its arrays")
        return []

    def _parts(self) -> Iterator[tuple[Part, int]]:
        for region in self._arena.blocks:
            yield from ((Part.AFTER, region), (Part.BEFORE, region))
            if not self._arena.is_uniform(region):
                yield Part.GAPS, region
            if self._arena.is_output(region):
                yield Part.OUTPUT, region
        if self._runner.has_scratch_memory:
            yield Part.SCRATCH, 0

    def _dependence(self, part: Part, region: int) -> Problem:
        if part is Part.OUTPUT:
            return self._wording.read_before_written(region)
        if part is Part.GAPS:
            problem = self._wording.in_gaps(region, is_write=False)
        else:
            problem = self._wording.outside(region, Side[part.name], is_write=False)
        return problem._replace(message=f"{problem.message}, and its output depends on what it found there")

    def _nondeterministic(self, first: Saved, second: Saved, reads_scratch: bool = False) -> Problem:
        function = self._wording.function
        cause = "Look for a missing barrier, a race, or a variable that is never set"
        if reads_scratch:
            cause = "It reads shared memory that has not been written yet. Look for a missing barrier"
        for view in self._written:
            likeness, offset = outputs.compare(view, first, second)
            if likeness is Likeness.DIFFERENT:
                element, position = self._wording.position(view, offset)
                message = (
                    f"{function} wrote other values to {self._wording.array(view)} in another run, first at {position}"
                )
                return Problem("nondeterministic", self._wording.name(view), f"{message}. {cause}", element)
        message = f"{function} returned {first.returned} in one run, and {second.returned} in another. {cause}"
        return Problem("nondeterministic", None, message)
