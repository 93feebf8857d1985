"""Times the tuning candidates on one real call, and checks their outputs against those of a reference implementation.

A *kind* is a group of similar calls, such as those with similar sizes. *Settling* a kind decides which candidates are
correct for it. Each runs on a few synthetic calls (*probes*), and on the real call if it is of that kind. A candidate
must match the reference in every run. At least one run must be *conclusive*: the inputs are not constant, and the
outputs are not all 0 or NaN. After the real call's kind, similar kinds are settled in advance.
"""

from __future__ import annotations

import math
import time

from kilnjit._api.precompile import precompile
from kilnjit._sandbox.comparison.messages import RunResult, Style, Verdict
from kilnjit._system import counters, progress
from kilnjit._tune.call import Candidate, TunableCall
from kilnjit._tune.evidence import MAX_COMPARED, Evidence
from kilnjit._tune.inputs import InputData
from kilnjit._tune.measurement import Measurement
from kilnjit._tune.reference_checks import ReferenceChecks
from kilnjit._tune.store import CandidateOutcome
from kilnjit.errors import ArgumentError, CaptureError, CompileError, LaunchError, LoadError

# Time budgets for settling kinds in advance. Kinds that the program is likely to call get the time that tuning the real
# call took, but at least _LIKELY_SECONDS. The other kinds get _UNLIKELY_FRACTION of that tuning time.
_LIKELY_SECONDS = 0.5
_UNLIKELY_FRACTION = 0.2

Results = dict[Candidate, list[RunResult]]


def _is_refused_launch(result: RunResult) -> bool:
    """Say whether a run never started, as when a kernel needs more shared memory than the GPU has."""
    return result.verdict == Verdict.FAILURE and not result.detail


class Investigation:
    def __init__(self, evidence: Evidence, call: TunableCall, measurement: Measurement) -> None:
        self._evidence = evidence
        self._call = call
        self._measurement = measurement
        self._checks = ReferenceChecks(evidence.label, evidence.rules, call, measurement)
        self.has_timed = False
        self.faults: list[str] = []  # The tuner reports `faults` and `doubts` in a warning.
        self.doubts: list[str] = []

    def run(self, untimed: list[Candidate], settles_others: bool) -> None:
        evidence, call = self._evidence, self._call
        start = time.monotonic()
        if untimed:
            untimed = self._build(untimed)
        with progress.showing("tuning"):
            tried: list[Candidate] = []
            if untimed:
                results = self._compare_on_call(untimed, is_timed=True)
                tried = [candidate for candidate in evidence.ranked(call) if candidate in results][:MAX_COMPARED]
                self._settle(call, {candidate: results[candidate] for candidate in tried})
            while candidate := evidence.next_to_compare(call, tried):
                tried.append(candidate)
                self._settle(call, self._compare_on_call([candidate], is_timed=False))
            if tried and (untimed or settles_others) and self._measurement.can_change_sizes:
                self._settle_other_kinds(time.monotonic() - start - self._measurement.inputs.saving_seconds)

    def _build(self, candidates: list[Candidate]) -> list[Candidate]:
        """Build the candidates in one batch, and return those that accept the call."""
        evidence, call = self._evidence, self._call
        callables = {}
        for candidate in call.candidates:
            try:
                if candidate in candidates or candidate is evidence.rules.reference:
                    callables[candidate] = call.callable_of(candidate)
            except ArgumentError as error:
                call.refusals[candidate] = error
        try:
            call.device.within(lambda: precompile(callables.values()))
        except CompileError as error:
            failures = dict(error.failures)
            for candidate in [item for item in callables if callables[item] in failures]:
                evidence.note_error(call, candidate, failures[callables[candidate]])
                if candidate is call.candidates[0] and evidence.is_dropped(candidate) and not evidence.rules.reference:
                    self.faults.append(f"dropped its reference, {candidate.label}: {evidence.of(candidate).problem}")
        for candidate in [item for item in evidence.untimed(call) if item in callables and evidence.takes(call, item)]:
            try:
                call.stage(candidate)
            except (ArgumentError, LaunchError, LoadError) as error:
                call.refusals[candidate] = error
        is_reference_missing = evidence.reference(call) in call.refusals
        return [] if is_reference_missing else [item for item in evidence.untimed(call) if item in callables]

    def _compare_on_call(self, candidates: list[Candidate], is_timed: bool) -> Results:
        evidence, call, measurement = self._evidence, self._call, self._measurement
        reference = evidence.reference(call)
        candidates = [candidate for candidate in candidates if candidate in evidence.ranked(call)]
        # Also run the reference as a candidate. Comparing its two runs reveals any output that it leaves unwritten.
        running = list(dict.fromkeys([reference, *candidates] if reference else candidates))
        if not running:
            raise evidence.no_candidate(call)
        own, results = measurement.compare(call, running[0], running, measurement.own_data(running[0]), is_timed)
        if is_timed and _is_refused_launch(own) and running[0] is not evidence.rules.reference:
            self._drop(running[0], own)  # The next candidate becomes the reference.
            return self._compare_on_call(candidates, is_timed)
        if own.verdict != Verdict.AGREES:
            self._checks.report_failure(running[0], own, is_timed)
            return {}
        if reference:
            self._checks.check_second_run(reference, results[reference])
            self._checks.count_votes(reference, results, measurement.own_data(reference))
        if is_timed:
            counters.measurements.add(len(results.keys() & set(candidates)))
            self._note_times(running[0], results)
        call.agreed += [candidate for candidate, result in results.items() if result.verdict == Verdict.AGREES]
        is_conclusive = own.is_conclusive and not measurement.survey.is_uniform
        return {candidate: [result._replace(is_conclusive=is_conclusive)] for candidate, result in results.items()}

    def _note_times(self, first: Candidate, results: dict[Candidate, RunResult]) -> None:
        self.has_timed = True
        # Stored times may be for other sizes. Scale the new times so that `first` gets its stored time.
        earlier = self._evidence.of(first).seconds
        scale = earlier / (results[first].seconds or earlier) if earlier else 1.0
        for candidate, result in results.items():
            if result.verdict != Verdict.AGREES:
                self._drop(candidate, result)
            elif self._evidence.of(candidate).seconds is None:
                self._evidence.outcomes[candidate.name] = CandidateOutcome(max(result.seconds * scale, math.ulp(0)))

    def _settle(self, call: TunableCall, results: Results) -> None:
        """Run the candidates in `results` on the probes for this call's kind, and record each candidate's verdict."""
        reference = self._evidence.reference(call)
        results = {candidate: found for candidate, found in results.items() if candidate is not reference}
        kind = call.kind
        for probe, data in self._measurement.probes(call) if results else ():
            if reference and reference not in probe.candidates:
                continue
            crashed = [item for item in results if any(result.verdict == Verdict.CRASH for result in results[item])]
            running = [item for item in results if item in probe.candidates and item not in crashed]
            found = self._compare_on_probe(probe, data, reference, running) if running else {}
            for candidate, result in found.items():
                is_conclusive = result.is_conclusive and probe.wide_kind == call.wide_kind
                results[candidate].append(result._replace(is_conclusive=is_conclusive))
            # A *wide kind* merges the kinds that differ only in whether 3, 5 or 7 divide the sizes. This probe's sizes
            # have no such factor, the hardest case. So the verdict holds for the wide kind if the probe was conclusive,
            # or if no candidate accepts such sizes.
            if probe.has_least_sizes and (not running or any(result.is_conclusive for result in found.values())):
                kind = call.wide_kind
        for candidate in results:
            self._note_verdict(call, candidate, results[candidate], kind)

    def _compare_on_probe(
        self, probe: TunableCall, data: InputData, reference: Candidate | None, running: list[Candidate]
    ) -> dict[Candidate, RunResult]:
        """Compare candidates with the reference on one probe. Return {} if the reference is unreliable on the probe."""
        measurement = self._measurement
        try:
            own, results = measurement.compare(probe, reference or running[0], running, data)
            agreeing = [result.verdict == Verdict.AGREES for result in results.values()]
            if not reference and not any(agreeing) and measurement.ignores_an_input(probe, running[0]):
                return {}
        except CaptureError:  # The larger arrays may not fit, or a Python reference may reject random data.
            return {}
        if reference and not all(agreeing):
            if not measurement.is_steady(probe, reference, data):
                return {}
            if probe is self._call and measurement.survey.is_uniform and data.style == Style.SIGNED:
                # Constant real inputs can hide a wrong reference. So check here if two candidates agree against it.
                self._checks.count_votes(reference, results, data)
        where = f" on random data for {probe.label}"
        return {
            candidate: RunResult(verdict, problem + where, detail and detail + where, seconds, own.is_conclusive)
            for candidate, (verdict, problem, detail, seconds, _) in results.items()
        }

    def _note_verdict(self, call: TunableCall, candidate: Candidate, results: list[RunResult], kind: object) -> None:
        evidence = self._evidence
        outcome, name = evidence.of(candidate), evidence.comparison(call, candidate, kind)
        failures = [result for result in results if result.verdict != Verdict.AGREES]
        # If a candidate passes some calls of a kind and fails others, kinds do not predict its failures, so drop it.
        if failures and len(failures) < len(results):
            self._drop(candidate, failures[0])
        elif not failures and any(result.is_conclusive for result in results):
            evidence.outcomes[candidate.name] = outcome._replace(right_for=outcome.right_for | {name})
        elif call is not self._call:
            pass  # Record nothing for a synthetic call. A real call will show if the candidate or reference is wrong.
        elif failures:
            evidence.outcomes[candidate.name] = outcome._replace(wrong_for=outcome.wrong_for | {name})
            self.faults.append(f"keeps {candidate.label} from such calls: {failures[0].detail or failures[0].problem}")
        else:
            self.doubts.append(
                f"cannot verify {candidate.label}: the inputs were constant, or the outputs were 0 or NaN"
            )

    def _drop(self, candidate: Candidate, result: RunResult) -> None:
        is_faulty = not _is_refused_launch(result)
        outcome = CandidateOutcome(problem=result.problem, detail=result.detail, is_faulty=is_faulty)
        if result.verdict in (Verdict.DIFFERS, Verdict.UNWRITTEN):
            reference = self._evidence.reference(self._call) or Candidate("function", "the reference", {})
            start = f"it disagrees with {reference.label}: "
            problem = start + result.problem
            detail = start + (result.detail or result.problem)
            outcome = outcome._replace(problem=problem, detail=detail, disagrees_with=reference.name)
        self._evidence.outcomes[candidate.name] = outcome
        if outcome.is_faulty:
            self.faults.append(f"dropped {candidate.label}: {outcome.detail or outcome.problem}")

    def _settle_other_kinds(self, timing_seconds: float) -> None:
        """Settle nearby kinds in advance, so that their calls can use the fastest candidate without measuring."""
        start = time.monotonic()
        crash_count = self._measurement.crash_count
        for call, is_likely in self._call.other_kinds():
            limit = max(_LIKELY_SECONDS, timing_seconds) if is_likely else _UNLIKELY_FRACTION * timing_seconds
            tried: list[Candidate] = []
            while candidate := self._evidence.next_to_compare(call, tried):
                # Stop after a crash too: restarting a GPU sandbox takes longer than all of these comparisons.
                if time.monotonic() - start > limit or self._measurement.crash_count > crash_count:
                    return
                tried.append(candidate)
                self._settle(call, {candidate: []})
            if time.monotonic() - start > limit:
                return
