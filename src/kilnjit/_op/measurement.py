"""Builds the candidates of an operator, and runs them in a sandbox on copies of one call's arguments."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit import _core
from kilnjit._backends.device import Device
from kilnjit._bindings import diagnostics
from kilnjit._capture import transfer
from kilnjit._capture.snapshot import POISON, VARIABLE_PREFIX
from kilnjit._formats.capture import Blob, Manifest, View
from kilnjit._op import staged_call
from kilnjit._op.evaluation import Scope
from kilnjit._op.family import Family
from kilnjit._op.staged_call import Arguments, StagedCall
from kilnjit._op.tune_spec import TuneSpec
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay.messages import ReplayOutcome, ReplayRequest, output_name
from kilnjit._replay.replay import run_in, to_difference
from kilnjit._replay.sandbox import Sandbox
from kilnjit._system import progress, scratch, settings
from kilnjit._tune.measure import build_together, check_is_comparable, summary
from kilnjit.errors import ArgumentError, CaptureError, CompileError, Error, InterruptedBuildError, LaunchError

_SECONDS_EACH = 0.02
# Once one candidate has run, another counts as hanging after this many seconds and this multiple of that one's time.
_PATIENCE_SECONDS = 3.0
_PATIENCE_FACTOR = 50


class Candidate(NamedTuple):
    text: str  # This identifies the candidate in a stored choice.
    operator: _core.Operator  # This is the operator with the candidate's values, and no tuning.
    family: Family


class Outcome(NamedTuple):
    seconds: float | None = None
    problem: str = ""
    disagrees_with: str = ""
    group: int = 0  # The outcomes of one group have been compared with each other.
    # This says that the problem is probably a bug. A candidate that leaves an output unwritten has a time too.
    is_faulty: bool = False


class Measurement:
    """One run of some candidates. The first that works gives the outputs that the others must agree with."""

    def __init__(self, tuning: TuneSpec, arguments: Arguments, device: Device, sandbox: Sandbox) -> None:
        self._tuning = tuning
        self._arguments = arguments
        self._device = device
        self._sandbox = sandbox
        self._saved: dict[object, Blob] = {}
        self._reference: ReplayOutcome | None = None
        self._reference_text = ""
        self._reference_dtypes: list[str] = []
        self._unwritten = ""  # The reference, and so each candidate that agrees, leaves this view partly unwritten.
        self.outcomes: dict[str, Outcome] = {}
        self.refusals: dict[str, Error] = {}  # These candidates refuse this call, but might take another.
        self.failed_builds: list[tuple[Recipe, Artifact]] = []

    def build(self, candidates: Sequence[Candidate], scope: Scope) -> list[Candidate]:
        """Build the candidates together, and return those that take the call."""
        callables = {}
        for candidate in candidates:
            try:
                callables[candidate.text] = candidate.family.callable_in(scope)
            except ArgumentError as error:
                self.refusals[candidate.text] = error
        failures = build_together(list(callables.values()), self._device)
        for text, callable in callables.items():
            failure = failures.get(callable)
            if isinstance(failure, InterruptedBuildError):
                self.refusals[text] = failure
            elif failure:
                self.outcomes[text] = Outcome(problem=_first_error(failure))
                self._note_failed_build(candidates[0].family, failure)
        remaining = [item for item in candidates if item.text not in (*self.refusals, *self.outcomes)]
        return [candidate for candidate in remaining if self._takes_call(candidate)]

    def run(self, candidates: Sequence[Candidate]) -> None:
        parents = settings.read().temp_folders
        with scratch.temporary_folder(parents) as folder, progress.showing("tuning", len(candidates)) as advance:
            os.mkdir(f"{folder}/expected")
            for candidate in candidates:
                self.outcomes[candidate.text] = self._try(candidate, folder)
                advance()

    def _note_failed_build(self, family: Family, failure: Error) -> None:
        program, on_device = family.callee.callable._program, family.callee.callable._on_device
        source = program.candidate_sources(family.roles.prototype.name, on_device)[0]
        recipe, _, _ = program.recipe(on_device, source, (), self._device.index_to_build_for, program.sources.read())
        inputs = failure._inputs if isinstance(failure, CompileError) else None
        self.failed_builds.append((recipe, Artifact.of_failed_build(inputs)))

    def _stage(self, candidate: Candidate) -> StagedCall:
        staged = staged_call.of_operator(candidate.operator, self._arguments)
        if staged is None:
            raise CaptureError("the call has nothing to do")
        return staged

    def _takes_call(self, candidate: Candidate) -> bool:
        try:
            self._stage(candidate)
        except (ArgumentError, LaunchError) as error:
            self.refusals[candidate.text] = error
            return False
        return True

    def _try(self, candidate: Candidate, folder: str) -> Outcome:
        staged = self._stage(candidate)
        manifest = staged.snapshot.save_for_this_machine(folder, staged.array_names, self._saved)
        if not self._reference:
            check_is_comparable(manifest)
        views = list(map(_unless_variable, manifest.views))
        dtypes = [view.dtype for view in views if view.written]
        if self._reference and dtypes != self._reference_dtypes:
            problem = f"its outputs have other dtypes than those of {self._reference_text}"
            return Outcome(problem=problem, disagrees_with=self._reference_text)
        request = ReplayRequest(
            folder=folder,
            manifest=manifest._replace(views=tuple(views)),
            rtol=self._tuning.rtol,
            atol=self._tuning.atol,
            allows_rounding=True,
            has_margins=True,
            seconds=_SECONDS_EACH,
        )
        outcome = self._replay(request, f"{folder}/expected")
        if outcome.failure:
            if outcome.failure.class_name != "LaunchError":  # The fault lies with the sandbox.
                raise CaptureError(outcome.failure.message)
            has_crashed = self._device.is_host or not self._sandbox.is_running
            return Outcome(problem=outcome.failure.message.splitlines()[-1].strip(), is_faulty=has_crashed)
        if outcome.overrun_view:
            return Outcome(problem=f"it writes outside {staged.name_of(outcome.overrun_view)!r}", is_faulty=True)
        if outcome.mismatches:
            mismatch = outcome.mismatches[0]
            difference = to_difference(mismatch._replace(name=staged.name_of(mismatch.name)))
            problem = f"it disagrees with {self._reference_text}: {difference}"
            return Outcome(problem=problem, disagrees_with=self._reference_text, is_faulty=True)
        if not self._reference:
            self._reference, self._reference_text, self._reference_dtypes = outcome, candidate.text, dtypes
            self._unwritten = _unwritten_output(manifest, f"{folder}/expected")
        problem = self._unwritten and f"it leaves elements of {staged.name_of(self._unwritten)!r} unwritten"
        return Outcome(statistics.median(outcome.seconds), problem, is_faulty=bool(problem))

    def _replay(self, request: ReplayRequest, expected_folder: str) -> ReplayOutcome:
        timeout = self._tuning.timeout
        if self._reference:
            request = request._replace(expected_folder=expected_folder, expected_result=self._reference.returned)
            timeout = min(timeout, _PATIENCE_SECONDS + _PATIENCE_FACTOR * self._reference.total_seconds)
        else:
            request = request._replace(compare=False, output_folder=expected_folder)
        try:
            return run_in(self._sandbox, request, timeout)
        except LaunchError as error:  # The sandbox could not open the device.
            raise CaptureError(str(error)) from None


def _unless_variable(view: View) -> View:
    """Each binary has its own variables, so those are not outputs to compare."""
    return view._replace(written=False) if view.name.startswith(VARIABLE_PREFIX) else view


def _unwritten_output(manifest: Manifest, folder: str) -> str:
    """Return a view of floats that still has its poison in some element. An integer could have that value by right."""
    for view in manifest.views:
        region = manifest.regions[view.region]
        has_no_gaps = view.span[1] == math.prod(view.shape) * view.itemsize
        if not (view.written and "float" in view.dtype and region.fill == POISON and has_no_gaps and view.span[1]):
            continue
        poison = bytes.fromhex(POISON) * view.itemsize
        with open(f"{folder}/{output_name(view)}", "rb") as file:
            while chunk := file.read(transfer.CHUNK_BYTES):
                count, _ = _core.find_poisoned(chunk, chunk, poison, poison)
                if count:
                    return view.name
    return ""


def _first_error(failure: Error) -> str:
    errors = diagnostics.errors(failure.log) if isinstance(failure, CompileError) else []
    return f"it does not compile: {errors[0].message}" if errors else summary(failure)
