"""Runs candidates in the sandbox, on one real call and on those that are made up from it."""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._sandbox import timing, warm_sandbox
from kilnjit._sandbox.capture.arguments import describe
from kilnjit._sandbox.capture.snapshot import StagedCall
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.comparison.messages import REFERENCE, Expected, Request, Result, Run, Style, Verdict
from kilnjit._sandbox.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._tune import kinds, python_reference, trials
from kilnjit._tune.call import Call, Candidate, Rules
from kilnjit._tune.inputs import Data, Inputs, Survey
from kilnjit.errors import ArgumentError, CaptureError, LaunchError, LoadError

_IDLE_SECONDS = 3  # New kinds of call tend to come in bursts, and starting a sandbox takes far longer than comparing.
_BATCH_SIZE = 32
_SETUP_SECONDS = 600  # Each run stops itself. This limit is for code that blocks that signal.


class Comparison(NamedTuple):
    reference: Result
    results: dict[Candidate, Result]  # A candidate that refuses the call has none.


@contextlib.contextmanager
def start(call: Call, rules: Rules) -> Iterator[Measurement]:
    with (
        warm_sandbox.borrow("kilnjit._sandbox.comparison.child", call.device, _IDLE_SECONDS) as sandbox,
        Spool() as spool,
    ):
        yield Measurement(call, rules, sandbox, spool)


class Measurement:
    def __init__(self, call: Call, rules: Rules, sandbox: Sandbox, spool: Spool) -> None:
        self.sandbox = sandbox
        self.crash_count = 0
        self._call = call
        self._rules = rules
        self._spool = spool
        self._inputs = Inputs(spool, rules.as_given)
        self._surveyed: Candidate | None = None
        self._expected: dict[Call, Expected] = {}
        self._made: dict[int, object] = {}
        self._usual_seconds = 0.0

    @functools.cached_property
    def survey(self) -> Survey:
        assert self._surveyed is not None
        return self._inputs.survey(self._call, self._surveyed)

    @property
    def saving_seconds(self) -> float:
        return self._inputs.saving_seconds

    @property
    def can_change_sizes(self) -> bool:
        return not (self._rules.function or self.survey.has_addresses)

    def own_data(self, reference: Candidate) -> Data:
        """Return the data of the call itself. This comes first, since it names the candidate to survey it with."""
        self._surveyed = reference
        return Data() if self._call.has_data else Data(Style.SIGNED, limit=self._integer_limit)

    def probes(self, call: Call) -> Iterator[tuple[Call, Data]]:
        """Yield the made-up calls that settle this call's kind, each with its data."""
        if self._rules.function:
            yield from ((probe, Data()) for probe in self._probes_for_function)
            return
        signed = Data(Style.SIGNED, seed=1, limit=self._integer_limit)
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
        call: Call,
        reference: Candidate,
        candidates: Sequence[Candidate],
        data: Data,
        is_timed: bool = False,
        has_one_poison: bool = False,
    ) -> Comparison:
        """With a reference in Python, `reference` is any candidate that takes the call."""
        rules = self._rules
        timeout = rules.timeout
        if data.style != Style.REAL and (self._usual_seconds or data.limit is not None):
            timeout = timing.patience(timeout, self._usual_seconds)  # A made-up integer may be the bound of a loop.
        results: dict[Candidate, Result] = {}
        pending = list(candidates)
        while True:
            with Spool() as spool:
                runs = self._runs_of(call, [reference, *pending[:_BATCH_SIZE]], data, spool)
                if reference not in runs:
                    return Comparison(Result(Verdict.FAILURE, trials.reason(call.refusals[reference])), {})
                batch = [candidate for candidate in pending if candidate in runs]
                request = Request(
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

    def is_steady(self, call: Call, reference: Candidate, data: Data, has_one_poison: bool = False) -> bool:
        """Say whether the reference makes the same outputs in two runs."""
        results = self.compare(call, reference, [reference], data, has_one_poison=has_one_poison).results
        return reference in results and results[reference].verdict == Verdict.AGREES

    def ignores_an_input(self, probe: Call, candidate: Candidate) -> bool:
        """Say whether a reference in Python uses a value of its own in place of a made-up argument."""
        staged = self._call.stage(candidate)
        assert isinstance(staged, StagedCall)
        written = {view.region for view in staged.snapshot.manifest.views if view.written}
        others = [self._call, *(other for other in self._probes_for_function[:1] if other is not probe)]
        for address in self._made:
            if (
                self._made[address] is not None
                and (place := staged.snapshot.place_of(address))
                and place[0] not in written
            ):
                others.append(self._call.with_random_floats({**self._made, address: None}))
        digests = [self._expected_of(call, candidate).digest(self._spool.folder) for call in (probe, *others)]
        return digests[0] in digests[1:]

    @functools.cached_property
    def _probes_for_function(self) -> list[Call]:
        """A reference in Python needs real arrays, so only their floats and the real numbers are made up."""
        for name in self._rules.as_given:
            if array := describe(self._call.given_array(name)):
                self._made[array.address] = None
        try:
            random = self._call.with_random_floats(self._made)
        except ArgumentError:  # A condition asks for the strides of the real call.
            return []
        if all(array is None for array in self._made.values()):
            return []
        if not random.has_reals:
            return [random]
        return [random, random.with_arguments(kinds.least_real), random.with_arguments(kinds.greatest_real)]

    @functools.cached_property
    def _integer_limit(self) -> int | None:
        """Choose the widest range on which the reference works, since integers may be data or indices."""
        limits, reference = self.survey.integer_limits, self._surveyed
        assert reference is not None
        for limit in limits:
            own, results = self.compare(self._call, reference, [reference], Data(Style.SIGNED, limit=limit))
            if own.is_telling and results[reference].verdict == Verdict.AGREES:
                return limit
        if limits and not self._call.has_data:
            raise CaptureError("no candidate works on random inputs. Call it once outside jit")
        return None

    def _runs_of(self, call: Call, candidates: Sequence[Candidate], data: Data, spool: Spool) -> dict[Candidate, Run]:
        runs = {}
        remainders: dict[object, int] = {}  # Each candidate gets new outputs, which must be aligned alike.
        for candidate in dict.fromkeys(candidates):
            try:
                run = self._inputs.run_of(call, candidate, data, spool)
            except (ArgumentError, LaunchError, LoadError) as error:
                call.refusals[candidate] = error
                continue
            regions = list(run.manifest.regions)
            for view in run.manifest.views:
                remainder = remainders.setdefault(run.names[view.name], regions[view.region].remainder)
                regions[view.region] = regions[view.region]._replace(remainder=remainder)
            runs[candidate] = run._replace(manifest=run.manifest._replace(regions=tuple(regions)))
        return runs

    def _expected_of(self, call: Call, candidate: Candidate) -> Expected:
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

    def _ask(self, request: Request, spool: Spool) -> dict[int, Result]:
        """Return the result of each run that has started, by its index."""
        ending = ""
        runs_each = 1 + max(request.repeat, timing.LEAST_TIMED_CALLS)
        try:
            limit = _SETUP_SECONDS + request.timeout * runs_each * (1 + len(request.candidates))
            if problem := self.sandbox.ask(pickle.dumps(request).hex(), limit):
                raise CaptureError(problem)
        except (Crashed, TimedOut) as cause:
            has_hung = isinstance(cause, TimedOut) or cause.status == -signal.SIGALRM
            ending = (
                "the call had not finished in time" if has_hung else f"the call crashed: its process ended with {cause}"
            )
        logged = dict(map(json.loads, spool.read(request.log).splitlines()))
        if not logged:
            raise CaptureError(f"its sandbox has failed: {self.sandbox.printed.strip().rpartition(chr(10))[2]}")
        results = {
            index: Result(*fields) if fields else Result(Verdict.CRASH, ending) for index, fields in logged.items()
        }
        self.crash_count += any(result.verdict == Verdict.CRASH for result in results.values())
        return results
