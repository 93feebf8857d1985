"""Finds which array caused a GPU fault. The driver reports no address, and the process cannot use the GPU afterwards.

Each array lies between *guards*, pages where any access faults. First, replace all guards with *poison*, a known byte
pattern, so the call finishes and stray writes show. Stray reads leave no trace, so next restore the guards one at a
time, until one makes the call fault again.
"""

from __future__ import annotations

from kilnjit._devices.blocks import Side
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.check.arena import Setting
from kilnjit._sandbox.check.messages import CheckOutcome, Finding, Placement
from kilnjit._sandbox.check.runs import Runner
from kilnjit._sandbox.margins import Margin

# A 32-bit index that has overflowed points at most this many elements away from the array.
_FAR_ELEMENTS = {Side.BEFORE: 1 << 31, Side.AFTER: 1 << 32}
_MAX_FAR_BYTES = 16 << 30  # A fault further away than this is reported without naming an array.


def find_array(runner: Runner, placement: Placement) -> CheckOutcome:
    """Return the findings. If the call faults even without guards, return that fault instead."""
    setting = Setting(placement, protects_below=0)
    near, far = _pad(runner, setting.poison)
    run = runner.run(setting)
    if run.ending.fault:
        return CheckOutcome(fault=run.ending.fault)
    findings = run.findings
    for (region, _), margin in near.items():
        if address := margin.first_write():
            offset = address - run.memory.addresses[region]
            findings.append(runner.wording.stray_access(region, offset, is_write=True))
    if not findings:
        has_written_far = bool(far and far.first_write())
        findings = _restore_guards(runner, setting, list(near), has_written_far)
    return CheckOutcome(tuple(findings))


def _pad(runner: Runner, poison: int) -> tuple[dict[tuple[int, Side], Margin], Margin | None]:
    """Replace the guards with poison. Return each (region, side)'s adjacent margin, and one shared distant margin."""
    near = {}
    far = None
    for region, block in runner.arena.blocks.items():
        memory = runner.request.manifest.regions[region].memory
        itemsize = max((view.itemsize for view in runner.arena.views(region)), default=1)
        for side in (Side.AFTER, Side.BEFORE):
            far_bytes = min(_FAR_ELEMENTS[side] * itemsize, _MAX_FAR_BYTES) if runner.request.pads_far else 0
            spans = [Span(runner.device, memory, item.start, len(item)) for item in block.pad(side, far_bytes)]
            if spans:
                near[region, side] = Margin(spans[0], poison)
            if spans[1:]:
                far = Margin(spans[1], poison)
    for margin in filter(None, (*near.values(), far)):
        margin.fill()
    return near, far


def _restore_guards(
    runner: Runner, setting: Setting, sides: list[tuple[int, Side]], has_written_far: bool
) -> list[Finding]:
    how_far = "far " if runner.request.pads_far else ""
    for region, side in sides:
        runner.arena.blocks[region].unpad(side)
        if runner.run(setting).ending.fault:
            return [runner.wording.outside(region, side, has_written_far, how_far=how_far)]
    # No guard faulted, so the call must have rewritten a const array with the same values. Write-protect each in turn.
    for region in filter(runner.arena.is_const, runner.arena.blocks):
        if runner.run(setting._replace(protects_below=region + 1)).ending.fault:
            return [runner.wording.const_written(runner.arena.views(region)[0], None)]
    return []
