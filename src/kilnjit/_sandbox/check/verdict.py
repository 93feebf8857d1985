"""Sends one saved call to a sandbox, retries as needed, and turns the replies into the final `Checked` result."""

from __future__ import annotations

from dataclasses import dataclass

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest, NoteKind
from kilnjit._sandbox import timing
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX
from kilnjit._sandbox.check import runs
from kilnjit._sandbox.check.messages import CheckOutcome, CheckRequest, Finding
from kilnjit._sandbox.manifests import base_name, notes_of
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._system import settings
from kilnjit.errors import CaptureError

DEFAULT_TIMEOUT_SECONDS = 10
_SETUP_SECONDS = 120
_MAX_RUNS_PER_REGION = 12


@dataclass(frozen=True)
class Checked:
    """The outcome of a check. The object is falsy if there are `findings`, which are the bugs that the check found.

    `remarks` are observations that need not be bugs. `unchecked` lists what the check could not cover.
    """

    signature: str
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    advice: str = ""
    _fails_cleanly: bool = False  # The only finding is an error that the real call would raise anyway.

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        lines = [*map(str, self.findings)] or ["no findings"]
        lines += [f"remark: {text}" for text in self.remarks]
        lines += [f"not checked: {text}" for text in self.unchecked]
        return "\n  ".join([self.signature, *lines, *filter(None, [self.advice])])


def check_saved_call(sandbox: Sandbox, manifest: Manifest, folder: str, scratch_views: tuple[str, ...] = ()) -> Checked:
    timeout = settings.read().number("KILNJIT_CHECK_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS
    request = CheckRequest(folder, manifest, scratch_views, min(timeout, timing.MAX_LIMIT_SECONDS))
    doubts = _doubts(manifest)
    unchecked = list(doubts)
    outcome = _examine(sandbox, request)
    if outcome.fault and (not outcome.placement or outcome.placement.is_exact):
        # Placing an array right against a guard page misaligns it, which can break a correct call. Retry it aligned.
        text = outcome.fault.text
        outcome = _examine(sandbox, request._replace(tries_exact=False))
        if not outcome.fault:
            unchecked.append(f"small unused overreads. That test needs less aligned arrays, on which the call {text}")
    unchecked += outcome.unchecked

    # Keep the first finding for each array and kind. A stray write is listed before the fault that it leads to.
    firsts: dict[object, Finding] = {}
    for finding in outcome.findings:
        firsts.setdefault((finding.kind, finding.parameter), finding)
    findings = list(firsts.values())
    if findings:  # Even an overrun may be a false alarm, if a length is in a global that the sandbox did not get.
        _refuse_if_in_doubt(findings[0].message, notes_of(manifest, NoteKind.FRESH_STATE))
    if outcome.fault:
        message = f"{base_name(manifest.name)} {outcome.fault.text.rstrip('.')}"
        _refuse_if_in_doubt(message, doubts)
        findings.append(Finding("fault", None, message))
    if any((finding.parameter or "").startswith(RAW_PREFIX) for finding in findings):
        raise CaptureError("the call cannot be checked: it reads or writes too far from a raw address. Pass the array.")
    fails_cleanly = bool(outcome.fault and outcome.fault.is_clean)
    return Checked(manifest.signature, tuple(findings), outcome.remarks, tuple(unchecked), _fails_cleanly=fails_cleanly)


def _examine(sandbox: Sandbox, request: CheckRequest) -> CheckOutcome:
    outcome = _ask(sandbox, request)
    if not (outcome.fault and outcome.fault.is_bad_address and outcome.fault.address is None):
        return outcome
    for pads_far in (False, True):  # The faulting address is unknown, so find the array at fault by elimination.
        found = _ask(sandbox, request._replace(faulted_with=outcome.placement, pads_far=pads_far))
        if not found.fault:
            return outcome._replace(findings=found.findings, fault=None) if found.findings else outcome
    return outcome


def _refuse_if_in_doubt(message: str, doubts: list[str]) -> None:
    if doubts:
        raise CaptureError(
            f"the call cannot be checked. In a separate process, {message}, but {doubts[0].rstrip('.')}."
        )


def _ask(sandbox: Sandbox, request: CheckRequest) -> CheckOutcome:
    # SIGALRM limits each run. This outer limit catches code that blocks the signal, or that hangs while loading.
    limit = _SETUP_SECONDS + request.timeout * _MAX_RUNS_PER_REGION * (len(request.manifest.regions) + 1)
    try:
        outcome: CheckOutcome = sandbox.ask(request, limit)
    except TimedOut:
        return CheckOutcome(fault=Fault(f"had not finished after {limit:g} s, and was stopped"))
    except Crashed as crash:
        return CheckOutcome(fault=runs.fault_of_exit(crash.status, request.timeout))
    return outcome


def _doubts(manifest: Manifest) -> list[str]:
    """List the data that the sandbox lacks. Missing data could make a correct call fail in the sandbox."""
    notes = [text for text in notes_of(manifest, NoteKind.INCOMPARABLE) if not text.startswith("its result")]
    notes += notes_of(manifest, NoteKind.UNFOLLOWED) + notes_of(manifest, NoteKind.FRESH_STATE)
    names = [view.name.removeprefix(RAW_PREFIX) for view in manifest.views if view.name.startswith(RAW_PREFIX)]
    notes += [f"{name!r} is a raw address, whose extent is not known. Pass the array itself" for name in names]
    return [text.rstrip(".") for text in notes]
