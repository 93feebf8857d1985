"""Implements `check()`, for live calls and for captures (calls that were saved to a folder)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kilnjit import _core, _devices
from kilnjit._model.formats.capture import Manifest, NoteKind
from kilnjit._sandbox import indirect_state
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import sanitizer, verdict
from kilnjit._sandbox.check.verdict import Checked
from kilnjit._sandbox.sandbox import Sandbox
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system import log
from kilnjit.errors import ArgumentError, Error

_PROGRAM = "kilnjit._sandbox.check.child"
_IDLE_SECONDS = 60


def check(callable: Callable[..., Any], /, *args: Any, **keywords: Any) -> Checked:
    """Run one call in another process, on copies of its arrays between guard pages, and report what the call did wrong.

    Pass the same arguments as for the real call. They are left unchanged. For a tuned operator, every candidate
    implementation that accepts the arguments is checked. The result is falsy if the check found a bug.
    """
    try:
        steps = _steps(callable, args, keywords)
        by_candidate = {}
        for label, step in steps.items():
            if step is not None and step._fill_copies():
                by_candidate[label] = check_staged(StagedCall(step, follows_raw_addresses=True))
    except Error as error:
        log.hide_frames(error)
        raise
    if not by_candidate:
        return Checked(repr(callable), unchecked=("the call has an empty array, so nothing runs",))
    not_built = [f"the candidate {label}, which does not compile" for label, step in steps.items() if step is None]
    return _joined(by_candidate, not_built)


def check_staged(staged: StagedCall) -> Checked:
    with Sandbox.borrow(_PROGRAM, staged.device, _IDLE_SECONDS) as sandbox, Spool() as spool:
        sandbox.start()
        tables = {stored.table.name for stored in indirect_state.stored_addresses(staged)}
        for name in tables - staged.may_hold_addresses:
            staged.note(NoteKind.UNFOLLOWED, f"{name} holds addresses, which were not followed.")
        manifest = _save(staged, spool)
        scratch_views = tuple(map(staged.name_of, staged.scratch_views))
        checked = verdict.check_saved_call(sandbox, manifest, spool.folder, scratch_views)
    return sanitizer.with_offer(checked, manifest, folder=None)


def check_capture(folder: str, device_index: int) -> Checked:
    manifest = capture_folder.read(folder)
    capture_folder.check_files(folder, manifest)
    device = _devices.open_captured(manifest, device_index)
    with Sandbox.borrow(_PROGRAM, device, _IDLE_SECONDS) as sandbox:
        checked = verdict.check_saved_call(sandbox, manifest, folder)
    return sanitizer.with_offer(checked, manifest, folder)


def _save(staged: StagedCall, spool: Spool) -> Manifest:
    """Save the binary and the inputs. Return the manifest, with each view renamed to the user's name for the array."""
    staged.device.within(staged.device.synchronize)
    _, artifact, _ = staged.origin
    manifest = staged.for_sandbox(spool.write(artifact.binary))
    regions = [
        region if index in staged.filled_regions else region._replace(input=spool.save(staged.span(index)))
        for index, region in enumerate(manifest.regions)
    ]
    views = tuple(view._replace(name=staged.name_of(view.name)) for view in manifest.views)
    return manifest._replace(regions=tuple(regions), views=views)


def _steps(callable: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Mapping[str, _core.Step | None]:
    """Return each candidate's bound call (None if it does not compile) by label. An untuned call has the label "".

    Operators and other callables from higher layers supply this mapping through their `_steps_to_check` method.
    """
    if hasattr(type(callable), "_steps_to_check"):
        return dict(callable._steps_to_check(args, keywords))
    if isinstance(callable, _core.Callable):
        return {"": callable.bind(*args, **keywords)}
    if isinstance(callable, _core.Step) and not (args or keywords):
        return {"": callable}
    raise ArgumentError(
        f"check needs a Function, a Kernel or an Op with its arguments, or the result of .bind(...) with no arguments, "
        f"but got {callable!r}. To check the calls that other code makes, set KILNJIT_CHECK=1."
    )


def _joined(by_candidate: Mapping[str, Checked], unchecked: list[str]) -> Checked:
    findings = [
        dataclasses.replace(finding, message=f"with {label}, {finding.message}") if label else finding
        for label, checked in by_candidate.items()
        for finding in checked.findings
    ]
    parts = list(by_candidate.values())
    unchecked = [*unchecked, *(text for checked in parts for text in checked.unchecked)]
    return Checked(
        signature=next((checked for checked in parts if not checked), parts[0]).signature,
        findings=tuple(findings),
        remarks=tuple(dict.fromkeys(text for checked in parts for text in checked.remarks)),
        unchecked=tuple(dict.fromkeys(unchecked)),
        advice=next((checked.advice for checked in parts if checked.advice), ""),
    )
