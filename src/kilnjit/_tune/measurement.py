"""Runs tuning candidates in the sandbox process, on one real call and on synthetic calls (*probes*) derived from it."""

from __future__ import annotations

import contextlib
import functools
import json
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._sandbox import python_reference, timing
from kilnjit._sandbox.capture.arguments import describe
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.comparison.messages import (
    REFERENCE,
    CandidateRun,
    ComparisonRequest,
    Expected,
    RunResult,
    Style,
    Verdict,
)
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._tune import kinds, random_arrays, trials
from kilnjit._tune.call import Candidate, TunableCall, TuningRules
from kilnjit._tune.inputs import InputData, Inputs, Survey
from kilnjit.errors import ArgumentError, CaptureError, LaunchError, LoadError

_PROGRAM = "kilnjit._sandbox.comparison.child"
_IDLE_SECONDS = 3  # Keep the sandbox alive: comparisons come in bursts, and start-up takes far longer than comparing.
_BATCH_SIZE = 32
# SIGALRM ends a run that takes too long. In case the code blocks that signal, each request also has an overall time
# limit, which includes this allowance for set-up.
_SETUP_SECONDS = 600


class Comparison(NamedTuple):
    reference: RunResult
    results: dict[Candidate, RunResult]  # Omits the candidates that reject the call.


@contextlib.contextmanager
def start(call: TunableCall, rules: TuningRules) -> Iterator[Measurement]:
    with Sandbox.borrow(_PROGRAM, call.device, _IDLE_SECONDS) as sandbox, Spool() as spool:
        yield Measurement(call, rules, sandbox, spool)


class Measurement:
    def __init__(self, call: TunableCall, rules: TuningRules, sandbox: Sandbox, spool: Spool) -> None:
        self.sandbox = sandbox
        self.crash_count = 0
        self._call = call
        self._rules = rules
        self._spool = spool
        self.inputs = Inputs(spool, rules.as_given)
        self._surveyed: Candidate | None = None
        self._expected: dict[TunableCall, Expected] = {}
        self._made: dict[int, object] = {}  # Random replacements for the call's arrays, by the original's address.
        self._usual_seconds = 0.0

    @functools.cached_property
    def survey(self) -> Survey:
        assert self._surveyed is not None
        return self.inputs.survey(self._call, self._surveyed)

    @property
    def can_change_sizes(self) -> bool:
        return not (self._rules.function or self.survey.has_addresses)

    def own_data(self, reference: Candidate) -> InputData:
        """Return the real call's data, or random data if the call has only shapes. Call this before using `survey`."""
        self._surveyed = reference
        return InputData() if self._call.has_data else InputData(Style.SIGNED, limit=self._integer_limit)

    def probes(self, call: TunableCall) -> Iterator[tuple[TunableCall, InputData]]:
        """Yield the probes that decide whether a candidate is correct for calls like this one, each with its data."""
        if self._rules.function:
            yield from ((probe, InputData()) for probe in self._probes_for_function)
            return
        signed = InputData(Style.SIGNED, seed=1, limit=self._integer_limit)
        if call is self._call:
            yield call, signed
            yield call, signed._replace(style=Style.LARGE)
        least, greatest = call.extremes() if self.can_change_sizes else (call, call)
        yield least, signed._replace(style=Style.POSITIVE, moves_arrays=self.can_change_sizes)
        yield greatest, signed._replace(seed=2)
        if call is self._call and self.survey.has_variables:
            yield call, signed._replace(style=Style.POSITIVE, alters_variables=True)

    def compare(
        self,
        call: TunableCall,
        reference: Candidate,
        candidates: Sequence[Candidate],
        data: InputData,
        is_timed: bool = False,
        has_one_poison: bool = False,
    ) -> Comparison:
        """Compare candidates with `reference`. With a Python function as reference, pass any valid candidate there."""
        rules = self._rules
        timeout = rules.timeout
        if data.style != Style.REAL and (self._usual_seconds or data.limit is not None):
            timeout = timing.patience(timeout, self._usual_seconds)  # A random integer may be a huge loop bound.
        results: dict[Candidate, RunResult] = {}
        pending = list(candidates)
        while True:
            with Spool() as spool:
                runs = self._runs_of(call, [reference, *pending[:_BATCH_SIZE]], data, spool)
                if reference not in runs:
                    return Comparison(RunResult(Verdict.FAILURE, trials.reason(call.refusals[reference])), {})
                batch = [candidate for candidate in pending if candidate in runs]
                request = ComparisonRequest(
                    folder=spool.folder,
                    log=spool.write(b"").file,
                    reference=runs[reference],
                    expected=self._expected_of(call, reference) if rules.function else None,
                    candidates=tuple(runs[candidate] for candidate in batch),
                    style=data.style,
                    rtol=rules.rtol,
                    atol=rules.atol,
                    timeout=timeout,
                    is_timed=is_timed,
                    repeat=rules.repeat,
                    has_one_poison=has_one_poison,
                )
                logged = self._ask(request, spool)
            own = logged.pop(REFERENCE)
            self._usual_seconds = max(self._usual_seconds, own.seconds)
            results |= {batch[index]: result for index, result in logged.items()}
            pending = [
                candidate for candidate in pending if candidate not in results and candidate not in call.refusals
            ]
            if own.verdict != Verdict.AGREES or not pending:
                return Comparison(own, results)

    def is_steady(self, call: TunableCall, reference: Candidate, data: InputData, has_one_poison: bool = False) -> bool:
        """Say whether the reference gives the same outputs in two runs."""
        results = self.compare(call, reference, [reference], data, has_one_poison=has_one_poison).results
        return reference in results and results[reference].verdict == Verdict.AGREES

    def ignores_an_input(self, probe: TunableCall, candidate: Candidate) -> bool:
        """Say whether a Python reference ignores an argument, as when it reads the real array from a closure."""
        staged = self._call.stage(candidate)
        assert isinstance(staged, StagedCall)
        written = {view.region for view in staged.manifest.views if view.written}
        others = [self._call, *(other for other in self._probes_for_function[:1] if other is not probe)]
        for address, array in self._made.items():
            place = staged.place_of(address)
            if array is not None and place and place[0] not in written:
                others.append(random_arrays.with_random_floats(self._call, {**self._made, address: None}))
        digests = [self._expected_of(call, candidate).digest(self._spool.folder) for call in (probe, *others)]
        return digests[0] in digests[1:]

    @functools.cached_property
    def _probes_for_function(self) -> list[TunableCall]:
        """Return the probes for a Python reference. It needs actual arrays, so only floats change, never sizes."""
        for name in self._rules.as_given:
            if array := describe(self._call.given_array(name)):
                self._made[array.address] = None
        try:
            random = random_arrays.with_random_floats(self._call, self._made)
        except ArgumentError:  # The operator's `where=` condition rejects the strides of the random arrays.
            return []
        if all(array is None for array in self._made.values()):
            return []
        if not random.has_reals:
            return [random]
        return [random, random.with_arguments(kinds.least_real), random.with_arguments(kinds.greatest_real)]

    @functools.cached_property
    def _integer_limit(self) -> int | None:
        """Return the largest bound for random integers at which the reference works. The integers may be indices."""
        limits, reference = self.survey.integer_limits, self._surveyed
        assert reference is not None
        for limit in limits:
            own, results = self.compare(self._call, reference, [reference], InputData(Style.SIGNED, limit=limit))
            if own.is_conclusive and results[reference].verdict == Verdict.AGREES:
                return limit
        if limits and not self._call.has_data:
            raise CaptureError("no candidate works on random inputs. Call the operator once outside jax.jit")
        return None

    def _runs_of(
        self, call: TunableCall, candidates: Sequence[Candidate], data: InputData, spool: Spool
    ) -> dict[Candidate, CandidateRun]:
        runs = {}
        remainders: dict[object, int] = {}  # Each candidate allocates new outputs. Give them all the same alignment.
        for candidate in dict.fromkeys(candidates):
            try:
                run = self.inputs.run_of(call, candidate, data, spool)
            except (ArgumentError, LaunchError, LoadError) as error:
                call.refusals[candidate] = error
                continue
            regions = list(run.manifest.regions)
            for view in run.manifest.views:
                remainder = remainders.setdefault(run.names[view.name], regions[view.region].remainder)
                regions[view.region] = regions[view.region]._replace(remainder=remainder)
            runs[candidate] = run._replace(manifest=run.manifest._replace(regions=tuple(regions)))
        return runs

    def _expected_of(self, call: TunableCall, candidate: Candidate) -> Expected:
        if call not in self._expected:
            staged = call.stage(candidate)
            assert isinstance(staged, StagedCall) and self._rules.function
            try:
                self._expected[call] = python_reference.run(self._rules.function, call, staged, self._spool)
            except Exception as error:
                if call is self._call:
                    raise
                raise CaptureError(f"the reference does not work on random inputs: {error}") from None
        return self._expected[call]

    def _ask(self, request: ComparisonRequest, spool: Spool) -> dict[int, RunResult]:
        """Send a request to the sandbox. Return the result of each run that started, keyed by the run's index."""
        ending = ""
        runs_each = 1 + max(request.repeat, timing.LEAST_TIMED_CALLS)
        try:
            limit = _SETUP_SECONDS + request.timeout * runs_each * (1 + len(request.candidates))
            self.sandbox.ask(request, limit)
        except (Crashed, TimedOut) as cause:
            has_hung = isinstance(cause, TimedOut) or cause.status == -signal.SIGALRM
            crashed = f"the call crashed: its process ended with {cause}"
            ending = "the call had not finished in time" if has_hung else crashed
        logged = dict(map(json.loads, spool.read(request.log).splitlines()))
        if not logged:
            raise CaptureError(f"its test process failed: {self.sandbox.printed.strip().rpartition(chr(10))[2]}")
        results = {
            index: RunResult(*fields) if fields else RunResult(Verdict.CRASH, ending)
            for index, fields in logged.items()
        }
        self.crash_count += any(result.verdict == Verdict.CRASH for result in results.values())
        return results
