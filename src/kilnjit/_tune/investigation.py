"""Times the candidates on one real call, and settles that call's kind and others like it.

A kind is settled by a few made-up calls, and by the real call if there is one. A candidate must agree with the
reference on all of those, and at least one of them must have been able to show a fault.
"""

from __future__ import annotations

import math
import time

from kilnjit._api.precompile import precompile
from kilnjit._sandbox.comparison.messages import Result, Style, Verdict
from kilnjit._system import counters, progress
from kilnjit._tune.call import Call, Candidate
from kilnjit._tune.findings import MAX_COMPARED, Findings
from kilnjit._tune.inputs import Data
from kilnjit._tune.measurement import Measurement
from kilnjit._tune.reference_checks import ReferenceChecks
from kilnjit._tune.store import Outcome
from kilnjit.errors import ArgumentError, CaptureError, CompileError, LaunchError, LoadError

# Likely kinds are settled in advance for as long as timing took, or half a second. Others get a fraction of that time.
_LIKELY_SECONDS = 0.5
_UNLIKELY_FRACTION = 0.2

Results = dict[Candidate, list[Result]]


def _is_refused_launch(result: Result) -> bool:
    """Say whether a run never started, as when a kernel needs more shared memory than the GPU has."""
    return result.verdict == Verdict.FAILURE and not result.detail


class Investigation:
    def __init__(self, findings: Findings, call: Call, measurement: Measurement) -> None:
        self._findings = findings
        self._call = call
        self._measurement = measurement
        self._checks = ReferenceChecks(findings.label, findings.rules, call, measurement)
        self.has_timed = False
        self.faults: list[str] = []  # These and the doubts are for a warning.
        self.doubts: list[str] = []

    def run(self, untimed: list[Candidate], settles_others: bool) -> None:
        findings, call = self._findings, self._call
        start = time.monotonic()
        untimed = self._build(untimed)
        with progress.showing("tuning"):
            tried: list[Candidate] = []
            if untimed:
                results = self._compare_on_call(untimed, is_timed=True)
                tried = [candidate for candidate in findings.ranked(call) if candidate in results][:MAX_COMPARED]
                self._settle(call, {candidate: results[candidate] for candidate in tried})
            while candidate := findings.next_to_compare(call, tried):
                tried.append(candidate)
                self._settle(call, self._compare_on_call([candidate], is_timed=False))
            if tried and (untimed or settles_others) and self._measurement.can_change_sizes:
                self._settle_other_kinds(time.monotonic() - start - self._measurement.saving_seconds)

    def _build(self, candidates: list[Candidate]) -> list[Candidate]:
        """Build the candidates together, and return those that take the call."""
        findings, call = self._findings, self._call
        callables = {}
        for candidate in call.candidates if candidates else ():
            try:
                if candidate in candidates or candidate is findings.rules.reference:
                    callables[candidate] = call.callable_of(candidate)
            except ArgumentError as error:
                call.refusals[candidate] = error
        try:
            call.device.within(lambda: precompile(callables.values()))
        except CompileError as error:
            failures = dict(error.failures)
            for candidate in [item for item in callables if callables[item] in failures]:
                findings.note_error(call, candidate, failures[callables[candidate]])
                if candidate is call.candidates[0] and findings.is_dropped(candidate) and not findings.rules.reference:
                    self.faults.append(f"dropped its reference, {candidate.label}: {findings.of(candidate).problem}")
        for candidate in [item for item in findings.untimed(call) if item in callables and findings.takes(call, item)]:
            try:
                call.stage(candidate)
            except (ArgumentError, LaunchError, LoadError) as error:
                call.refusals[candidate] = error
        is_reference_missing = findings.reference(call) in call.refusals
        return [] if is_reference_missing else [item for item in findings.untimed(call) if item in callables]

    def _compare_on_call(self, candidates: list[Candidate], is_timed: bool) -> Results:
        findings, call, measurement = self._findings, self._call, self._measurement
        reference = findings.reference(call)
        candidates = [candidate for candidate in candidates if candidate in findings.ranked(call)]
        # The reference also runs as a candidate, which shows whether it writes all of its outputs.
        running = list(dict.fromkeys([reference, *candidates] if reference else candidates))
        if not running:
            raise findings.no_candidate(call)
        own, results = measurement.compare(call, running[0], running, measurement.own_data(running[0]), is_timed)
        if is_timed and _is_refused_launch(own) and running[0] is not findings.rules.reference:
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
        is_telling = own.is_telling and not measurement.survey.is_uniform
        return {candidate: [result._replace(is_telling=is_telling)] for candidate, result in results.items()}

    def _note_times(self, first: Candidate, results: dict[Candidate, Result]) -> None:
        self.has_timed = True
        # Stored times may be for other sizes than this call's, and the reference relates the two.
        earlier = self._findings.of(first).seconds
        scale = earlier / (results[first].seconds or earlier) if earlier else 1.0
        for candidate, result in results.items():
            if result.verdict != Verdict.AGREES:
                self._drop(candidate, result)
            elif self._findings.of(candidate).seconds is None:
                self._findings.outcomes[candidate.name] = Outcome(max(result.seconds * scale, math.ulp(0)))

    def _settle(self, call: Call, results: Results) -> None:
        """Compare these candidates on made-up calls of this kind too, and note the verdicts."""
        reference = self._findings.reference(call)
        results = {candidate: found for candidate, found in results.items() if candidate is not reference}
        kind = call.kind
        for probe, data in self._measurement.probes(call) if results else ():
            if reference and reference not in probe.candidates:
                continue
            crashed = [item for item in results if any(result.verdict == Verdict.CRASH for result in results[item])]
            running = [item for item in results if item in probe.candidates and item not in crashed]
            found = self._compare_on_probe(probe, data, reference, running) if running else {}
            for candidate, result in found.items():
                is_telling = result.is_telling and probe.wide_kind == call.wide_kind
                results[candidate].append(result._replace(is_telling=is_telling))
            # A candidate that is not running is kept from those sizes by its conditions.
            if probe.has_least_sizes and (not running or any(result.is_telling for result in found.values())):
                kind = call.wide_kind
        for candidate in results:
            self._note_verdict(call, candidate, results[candidate], kind)

    def _compare_on_probe(
        self, probe: Call, data: Data, reference: Candidate | None, running: list[Candidate]
    ) -> dict[Candidate, Result]:
        """Return no results if the reference itself cannot be relied on for this made-up call."""
        measurement = self._measurement
        try:
            own, results = measurement.compare(probe, reference or running[0], running, data)
            agreeing = [result.verdict == Verdict.AGREES for result in results.values()]
            if not reference and not any(agreeing) and measurement.ignores_an_input(probe, running[0]):
                return {}
        except CaptureError:  # There may be no room for larger arrays, or a function may refuse random ones.
            return {}
        if reference and not all(agreeing):
            if not measurement.is_steady(probe, reference, data):
                return {}
            if probe is self._call and measurement.survey.is_uniform and data.style == Style.SIGNED:
                self._checks.count_votes(reference, results, data)  # The real call gave the candidates no chance to.
        where = f" on random data for {probe.label}"
        return {
            candidate: Result(verdict, problem + where, detail and detail + where, seconds, own.is_telling)
            for candidate, (verdict, problem, detail, seconds, _) in results.items()
        }

    def _note_verdict(self, call: Call, candidate: Candidate, results: list[Result], kind: object) -> None:
        findings = self._findings
        outcome, name = findings.of(candidate), findings.comparison(call, candidate, kind)
        failures = [result for result in results if result.verdict != Verdict.AGREES]
        if failures and len(failures) < len(results):  # Its fault does not follow the kinds, so none of them is safe.
            self._drop(candidate, failures[0])
        elif not failures and any(result.is_telling for result in results):
            findings.outcomes[candidate.name] = outcome._replace(right_for=outcome.right_for | {name})
        elif call is not self._call:
            pass  # A real call of that kind will show whether the candidate or the reference is at fault.
        elif failures:
            findings.outcomes[candidate.name] = outcome._replace(wrong_for=outcome.wrong_for | {name})
            self.faults.append(f"keeps {candidate.label} from such calls: {failures[0].detail or failures[0].problem}")
        else:
            self.doubts.append(
                f"cannot vouch for {candidate.label}: the inputs were constant, or the outputs were 0 or NaN"
            )

    def _drop(self, candidate: Candidate, result: Result) -> None:
        outcome = Outcome(problem=result.problem, is_faulty=not _is_refused_launch(result), detail=result.detail)
        if result.verdict in (Verdict.DIFFERS, Verdict.UNWRITTEN):
            reference = self._findings.reference(self._call) or Candidate("function", "the reference", {})
            start = f"it disagrees with {reference.label}: "
            outcome = Outcome(
                None, start + result.problem, reference.name, True, detail=start + (result.detail or result.problem)
            )
        self._findings.outcomes[candidate.name] = outcome
        if outcome.is_faulty:
            self.faults.append(f"dropped {candidate.label}: {outcome.detail or outcome.problem}")

    def _settle_other_kinds(self, timing_seconds: float) -> None:
        """Settle kinds in advance, so that the winner also serves them where nothing may be measured."""
        start = time.monotonic()
        crash_count = self._measurement.crash_count
        for call, is_likely in self._call.other_kinds():
            limit = max(_LIKELY_SECONDS, timing_seconds) if is_likely else _UNLIKELY_FRACTION * timing_seconds
            tried: list[Candidate] = []
            while candidate := self._findings.next_to_compare(call, tried):
                # After a fault, a GPU's sandbox has to start again, which takes longer than all of these comparisons.
                if time.monotonic() - start > limit or self._measurement.crash_count > crash_count:
                    return
                tried.append(candidate)
                self._settle(call, {candidate: []})
            if time.monotonic() - start > limit:
                return
