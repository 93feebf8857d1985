"""Asks a sandbox about one saved call until it can give a verdict, and defines that verdict."""

from __future__ import annotations

from dataclasses import dataclass

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest, NoteKind
from kilnjit._sandbox import timing
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX
from kilnjit._sandbox.check import runs, wording
from kilnjit._sandbox.check.messages import Outcome, Problem, Request, Stage
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._system import settings
from kilnjit.errors import CaptureError

DEFAULT_TIMEOUT_SECONDS = 10
_SETUP_SECONDS = 120
_MAX_RUNS_PER_REGION = 12


@dataclass(frozen=True)
class Finding:
    """One fault of a call.

    `kind` is "overrun", "underrun", "const_written", "unwritten", "nondeterministic" or "fault". `parameter` and
    `element` are None where they cannot be known.
    """

    kind: str
    parameter: str | None
    message: str
    element: int | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Checked:
    """The outcome of a check. It is false if there are findings.

    `remarks` are things that a right call may do too. `unchecked` says what the check could not see.
    """

    signature: str
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    advice: str = ""
    _fails_cleanly: bool = False  # The only finding is an error that the real call would raise by itself.

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        lines = [*map(str, self.findings)] or ["no findings"]
        lines += [f"remark: {text}" for text in self.remarks]
        lines += [f"not checked: {text}" for text in self.unchecked]
        return "\n  ".join([self.signature, *lines, *filter(None, [self.advice])])


def check_saved_call(
    sandbox: Sandbox, manifest: Manifest, folder: str, array_names: dict[str, str], scratch_views: tuple[str, ...]
) -> Checked:
    timeout = settings.read().number("KILNJIT_CHECK_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS
    request = Request(folder, manifest, array_names, scratch_views, min(timeout, timing.MAX_LIMIT_SECONDS))
    unchecked = [*_doubts(manifest), *_raw_addresses(manifest)]
    outcome = _examine(sandbox, request)
    if outcome.fault and _may_be_exact(outcome):
        # A call may rely on the caller's alignment, and so fail in any way once its arrays are moved.
        text = outcome.fault.text
        outcome = _examine(sandbox, request._replace(tries_exact=False))
        if not outcome.fault:
            unchecked.append(f"a small overread whose value is not used. With its arrays less aligned, the call {text}")
    unchecked += outcome.unchecked

    # A stray write comes before the fault that it leads to, so the first problem with each array is the best.
    firsts: dict[object, Problem] = {}
    for problem in outcome.problems:
        firsts.setdefault((problem.kind, problem.parameter), problem)
    problems = list(firsts.values())
    if problems:  # A variable may hold a length, so even a plain overrun is in doubt.
        _refuse_if_in_doubt(problems[0].message, _notes(manifest, NoteKind.FRESH_STATE))
    if outcome.fault:
        message = f"{wording.short_name(manifest)} {outcome.fault.text.rstrip('.')}"
        _refuse_if_in_doubt(message, [*_doubts(manifest), *_raw_addresses(manifest)])
        problems.append(Problem("fault", None, message))
    if any(map(wording.is_about_raw_address, problems)):
        raise CaptureError("the call cannot be checked: it reaches too far from a raw address. Pass the array itself.")
    findings = tuple(Finding(*problem) for problem in problems)
    fails_cleanly = bool(outcome.fault and outcome.fault.is_clean)
    return Checked(manifest.signature, findings, outcome.remarks, tuple(unchecked), _fails_cleanly=fails_cleanly)


def _may_be_exact(outcome: Outcome) -> bool:
    return not outcome.stage or Stage(outcome.stage).is_exact


def _examine(sandbox: Sandbox, request: Request) -> Outcome:
    outcome = _ask(sandbox, request)
    if not (outcome.fault and outcome.fault.is_bad_address and outcome.fault.address is None):
        return outcome
    for pads_far in (False, True):
        found = _ask(sandbox, request._replace(faulted_stage=outcome.stage, pads_far=pads_far))
        if not found.fault:
            return outcome._replace(problems=found.problems, fault=None) if found.problems else outcome
    return outcome


def _refuse_if_in_doubt(message: str, doubts: list[str]) -> None:
    if doubts:
        raise CaptureError(f"the call cannot be checked. In a process of its own, {message}, but {doubts[0]}.")


def _ask(sandbox: Sandbox, request: Request) -> Outcome:
    # Each run stops itself. This limit is for code that blocks that signal, or hangs while it is being loaded.
    limit = _SETUP_SECONDS + request.timeout * _MAX_RUNS_PER_REGION * (len(request.manifest.regions) + 1)
    try:
        outcome: Outcome = sandbox.ask(request, limit)
    except TimedOut:
        return Outcome(fault=Fault(f"had not finished after {limit:g} s, and was stopped"))
    except Crashed as crash:
        return Outcome(fault=runs.fault_of_exit(crash.status, request.timeout))
    if outcome.failure:
        raise outcome.failure.to_error()
    return outcome


def _doubts(manifest: Manifest) -> list[str]:
    """Return the ways in which the sandbox's call differs from the real one, and could fail where that would not."""
    incomparable = _notes(manifest, NoteKind.INCOMPARABLE)
    not_followed = [text for text in incomparable if not text.startswith("its result")]
    return [*not_followed, *_notes(manifest, NoteKind.UNFOLLOWED), *_notes(manifest, NoteKind.FRESH_STATE)]


def _notes(manifest: Manifest, wanted: NoteKind) -> list[str]:
    notes = zip(manifest.notes, manifest.note_kinds, strict=True)
    return [text.rstrip(".") for text, kind in notes if kind == wanted]


def _raw_addresses(manifest: Manifest) -> list[str]:
    names = [view.name.removeprefix(RAW_PREFIX) for view in manifest.views if view.name.startswith(RAW_PREFIX)]
    return [f"{name!r} is a raw address, whose extent is not known. Pass the array itself" for name in names]
