"""Finds which array caused a fault whose address tells nothing. A GPU reports no address at all.

Each array lies between *guards*, pages where any access faults. First, replace all guards with *poison*, a known byte
pattern, so the call finishes and stray writes show. Stray reads leave no trace, so next restore the guards one at a
time, until one makes the call fault again.
"""

from __future__ import annotations

from kilnjit._devices.blocks import Side
from kilnjit._devices.device import Fault
from kilnjit._sandbox.check.arena import MAX_LARGE_GUARDS
from kilnjit._sandbox.check.messages import CheckOutcome, Finding, Placement
from kilnjit._sandbox.check.runs import FinishedRun, Runner
from kilnjit._sandbox.check.setting import Change, Padding, Part, Setting
from kilnjit._sandbox.margins import POISONS


def find_array(runner: Runner, placement: Placement) -> CheckOutcome:
    """Return the findings. If the call faults even without guards, return that fault instead."""
    padding = Padding(is_far=runner.request.pads_far)
    first = Setting(placement, protects_below=0, padding=padding)
    run = runner.run(first)
    if run.fault and not run.strays:
        return CheckOutcome(fault=run.fault)
    if run.strays:
        return CheckOutcome(tuple(runner.findings_of(run, first)))
    if runner.request.tries_other_poisons:
        # Copying a margin to another, or adding to a margin, leaves the first poison as it was.
        negative = first._replace(change=Change([Part.AFTER, Part.BEFORE], is_negative=True))
        for setting in (first._replace(poison=POISONS[1]), negative):
            run = runner.run(setting)
            if run.strays:
                return CheckOutcome(tuple(runner.findings_of(run, setting)))
            if run.fault:
                return CheckOutcome(fault=run.fault, blames_poison=True)
    finding = _restore_guards(runner, first, padding, run) or _protect_const_arrays(runner, first, run)
    return CheckOutcome((finding,) if finding else ())


def _restore_guards(runner: Runner, setting: Setting, padding: Padding, finished: FinishedRun) -> Finding | None:
    how_far = "far " if padding.is_far else ""
    # Each attempt is a whole run, so a call with very many arrays may get no array named.
    for region in finished.wording.regions_by_interest()[:MAX_LARGE_GUARDS]:
        for side in (Side.AFTER, Side.BEFORE):
            padding = padding._replace(guarded=padding.guarded | {(region, side)})
            runner.suspect = finished.wording.outside(region, side, finished.has_written_far, how_far=how_far)
            if fault := _fault_in(runner, setting._replace(padding=padding)):
                return finished.wording.by(fault.kernel).outside(region, side, finished.has_written_far, None, how_far)
    runner.suspect = None
    return None


def _protect_const_arrays(runner: Runner, setting: Setting, finished: FinishedRun) -> Finding | None:
    """No guard faulted, so the call may have rewritten a const array with the same values."""
    for region in filter(runner.arena.is_const, list(runner.arena.blocks)):
        if fault := _fault_in(runner, setting._replace(protects_below=region + 1)):
            return finished.wording.by(fault.kernel).const_written(runner.arena.views[region][0], None)
    return None


def _fault_in(runner: Runner, setting: Setting) -> Fault | None:
    fault = runner.run(setting).fault
    return fault if fault and fault.is_bad_address else None
