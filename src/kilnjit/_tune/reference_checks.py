"""Checks that the reference, which tuning compares all other candidates with, is itself reliable on a call.

Candidates run in a separate process, the sandbox. These checks raise LaunchError if the reference is faulty. They raise
CaptureError if the sandbox may be to blame or the result is unclear. The call then runs the reference, untuned.
"""

from __future__ import annotations

from collections.abc import Mapping

from kilnjit._sandbox.comparison.messages import RunResult, Style, Verdict
from kilnjit._tune.call import Candidate, TunableCall, TuningRules
from kilnjit._tune.evidence import MAX_COMPARED
from kilnjit._tune.inputs import InputData
from kilnjit._tune.measurement import Measurement
from kilnjit.errors import CaptureError, LaunchError


class ReferenceChecks:
    def __init__(self, label: str, rules: TuningRules, call: TunableCall, measurement: Measurement) -> None:
        self._label = label
        self._rules = rules
        self._call = call
        self._measurement = measurement
        self._dissenters: dict[InputData, list[Candidate]] = {}

    def report_failure(self, reference: Candidate, result: RunResult, is_timed: bool) -> None:
        """Handle a failed run of the reference. No other candidate takes over, since the call itself may be wrong."""
        if not self._call.has_data:
            raise CaptureError(f"{reference.label} does not work on random inputs. Call it once outside jax.jit")
        if self._measurement.survey.may_lack_state and reference not in self._call.refusals:
            raise CaptureError(f"{reference.label} fails in the tuning process, which may lack this process's state")
        # FAILURE means an exception or an error status. The real call will raise that too, so usually just return.
        if result.verdict != Verdict.FAILURE or (is_timed and self._rules.is_plain_call):
            raise self._error(reference, f"fails on this call: {result.detail or result.problem}")

    def check_second_run(self, reference: Candidate, again: RunResult) -> None:
        """Raise unless the reference gave the same outputs when rerun with different filler bytes in unused memory."""
        if again.verdict == Verdict.AGREES:
            return
        measurement = self._measurement
        problem = f"{again.problem}. If that is intended, declare the array in zeroed= or scratch="
        if again.verdict != Verdict.UNWRITTEN:
            data = measurement.own_data(reference)
            if not all(measurement.is_steady(self._call, reference, data, has_one_poison=True) for _ in range(2)):
                raise CaptureError(f"{reference.label} gives other outputs in each run")
            problem = "it reads outside an array, or reads an unwritten output. List accumulated outputs in zeroed="
        if measurement.survey.has_addresses:
            raise CaptureError("the call's data may hold pointers to memory that the tuning process lacks")
        raise self._error(reference, f"is faulty: {problem}")

    def count_votes(self, reference: Candidate, results: Mapping[Candidate, RunResult], data: InputData) -> None:
        """Raise if two candidates match each other but not the reference, unless the user chose the reference."""
        if self._rules.reference:
            return
        dissenters = self._dissenters.setdefault(data, [])
        differing = [candidate for candidate, result in results.items() if result.verdict == Verdict.DIFFERS]
        for candidate in differing[:MAX_COMPARED]:
            if ally := self._first_agreeing(candidate, dissenters, data):
                problem = f"{ally.label} and {candidate.label} agree against it: {results[candidate].detail}"
                if data.style != Style.REAL:
                    problem += ". The inputs were random. List in as_given= any input that must keep its real values"
                advice = "Put a correct candidate first, or pass reference= (on the command line, --trust-first)"
                raise self._error(reference, f"is faulty: {problem}. {advice}")
            dissenters.append(candidate)

    def _first_agreeing(self, candidate: Candidate, others: list[Candidate], data: InputData) -> Candidate | None:
        results = self._measurement.compare(self._call, candidate, others, data).results if others else {}
        return next((other for other, result in results.items() if result.verdict == Verdict.AGREES), None)

    def _error(self, reference: Candidate, problem: str) -> LaunchError:
        return LaunchError(f"{self._label}\n  the reference, {reference.label}, {problem.rstrip('.')}.")
