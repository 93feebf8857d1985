"""Finds the array behind a GPU's fault, which comes with no address and ends the process's use of the GPU.

All guards are first replaced by poisoned memory, so that the call can finish, and its writes show. A read leaves no
trace. So the guards then come back one at a time, and the first that brings the fault back names the array.
"""

from __future__ import annotations

from kilnjit._devices.blocks import Side
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.check.arena import Setting
from kilnjit._sandbox.check.messages import Outcome, Problem, Stage
from kilnjit._sandbox.check.runs import Runner

# An index that has overflowed 32 bits is at most this many elements from its array.
_FAR_ELEMENTS = {Side.BEFORE: 1 << 31, Side.AFTER: 1 << 32}
_MAX_FAR_BYTES = 16 << 30


def outcome(runner: Runner) -> Outcome:
    """The outcome has a fault if the call faults even with no guards."""
    setting = Setting(Stage(runner.request.faulted_stage), protects=False)
    near, far = _pad(runner, setting.poison)
    run = runner.run(setting)
    if run.ending.fault:
        return Outcome(fault=run.ending.fault)
    problems = run.problems
    for (region, _), span in near.items():
        if (offset := transfer.first_change(span, setting.poison)) is not None:
            offset += span.address - run.memory.addresses[region]
            problems.append(runner.wording.stray_access(region, offset, is_write=True))
    if not problems:
        has_written_far = far is not None and transfer.first_change(far, setting.poison) is not None
        problems = _restore_guards(runner, setting, list(near), has_written_far)
    return Outcome(tuple(problems))


def _pad(runner: Runner, poison: int) -> tuple[dict[tuple[int, Side], Span], Span | None]:
    """Return the memory next to each side of each block, and the memory that all have further out."""
    near = {}
    far = None
    for region, block in runner.arena.blocks.items():
        memory = runner.request.manifest.regions[region].memory
        itemsize = max((view.itemsize for view in runner.arena.views(region)), default=1)
        for side in (Side.AFTER, Side.BEFORE):
            far_bytes = min(_FAR_ELEMENTS[side] * itemsize, _MAX_FAR_BYTES) if runner.request.pads_far else 0
            spans = [Span(runner.device, memory, item.start, len(item)) for item in block.pad(side, far_bytes)]
            if spans:
                near[region, side] = spans[0]
            if spans[1:]:
                far = spans[1]
    for span in filter(None, (*near.values(), far)):
        runner.device.fill(span.memory, span.address, poison, span.size)
    return near, far


def _restore_guards(
    runner: Runner, setting: Setting, sides: list[tuple[int, Side]], has_written_far: bool
) -> list[Problem]:
    how_far = "far " if runner.request.pads_far else ""
    for region, side in sides:
        runner.arena.blocks[region].unpad(side)
        if runner.run(setting).ending.fault:
            return [runner.wording.outside(region, side, has_written_far, how_far=how_far)]
    # What remains is a write of the very values that a const array had.
    for region in filter(runner.arena.is_const, runner.arena.blocks):
        if runner.run(setting, last_protected=region).ending.fault:
            return [runner.wording.const_written(runner.arena.views(region)[0], None)]
    return []
