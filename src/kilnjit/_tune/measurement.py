"""Runs candidates in the sandbox, on one real call and on those that are made up from it."""

from __future__ import annotations

import contextlib
import functools
import json
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._capture.snapshot import StagedCall
from kilnjit._capture.spool import Spool
from kilnjit._formats import json_codec
from kilnjit._formats.capture import NoteKind
from kilnjit._replay import timing, warm_sandbox
from kilnjit._replay.comparison.messages import REFERENCE, Expected, Request, Result, Run, Style, Verdict
from kilnjit._replay.sandbox import Crashed, Sandbox, TimedOut
from kilnjit._replay.tolerances import is_floating
from kilnjit._tune import python_reference
from kilnjit._tune.call import Call, Candidate, Rules
from kilnjit._tune.inputs import ANY_INTEGER, Data, Inputs
from kilnjit.errors import ArgumentError, CaptureError, LaunchError, LoadError

_IDLE_SECONDS = 3  # New kinds of call tend to come in bursts, and starting a sandbox takes far longer than comparing.
_BATCH_SIZE = 32
_SETUP_SECONDS = 600  # Each run stops itself. This limit is for code that blocks that signal.
_MAX_INDEX_LIMITS = 3


class Comparison(NamedTuple):
    reference: Result
    results: dict[Candidate, Result]  # A candidate that refuses the call has none.


@contextlib.contextmanager
def start(call: Call, rules: Rules) -> Iterator[Measurement]:
    with (
        warm_sandbox.borrow("kilnjit._replay.comparison.child", call.device, _IDLE_SECONDS) as sandbox,
        Spool() as spool,
    ):
        yield Measurement(call, rules, sandbox, spool)


class Measurement:
    def __init__(self, call: Call, rules: Rules, sandbox: Sandbox, spool: Spool) -> None:
        self.sandbox = sandbox
        self.call = call
        self._rules = rules
        self._spool = spool
        self._inputs = Inputs(spool)
        self._expected: dict[Call, Expected] = {}
        self._usual_seconds = 0.0
        self.has_crashed = False
        self.dissenters: dict[Data, list[Candidate]] = {}

    def survey(self, reference: Candidate) -> None:
        """Look at the real call's inputs."""
        self._surveyed = reference
        with Spool() as spool:
            run = self._inputs.run_of(self.call, reference, Data(), spool)
        samples = self._inputs.samples(run)
        manifest = run.manifest
        self._integers = [sample for view, sample in samples.items() if not is_floating(view.dtype)]
        self._has_floats = len(self._integers) < len(samples)
        self._sizes = sorted({size for view in manifest.views for size in view.shape if size > 2}, reverse=True)
        self._has_variables = any(region.symbol for region in manifest.regions)
        self.has_addresses = bool(run.pointers) or NoteKind.UNFOLLOWED in manifest.note_kinds
        has_words = any(view.dtype in ("int64", "uint64") for view in samples)
        # The sandbox may then lack something that the call needs.
        self.may_lack_state = self.has_addresses or has_words or NoteKind.FRESH_STATE in manifest.note_kinds
        varied = [
            sample != sample[: view.itemsize] * (len(sample) // view.itemsize)
            for view, sample in samples.items()
            if sample and len(sample) > view.itemsize
        ]
        self.is_warm_up = not self.call.has_data or (bool(varied) and not any(varied))

    @property
    def data(self) -> Data:
        """Return the data of the call itself."""
        return Data() if self.call.has_data else Data(Style.SIGNED, limit=self._integer_limit)

    def probes(self, call: Call) -> Iterator[tuple[Call, Data]]:
        """Yield the made-up calls that settle this call's kind, each with its data."""
        if callable(self._rules.reference):
            yield call.with_arguments(functools.partial(python_reference.random_like, made={})), Data()
            return
        signed = Data(Style.SIGNED, seed=1, limit=self._integer_limit)
        if call is self.call:
            yield call, signed
            yield call, signed._replace(style=Style.LARGE)
        extremes = [call] if self.has_addresses else call.extremes() or [call]
        yield extremes[0], signed._replace(style=Style.POSITIVE, moves_arrays=not self.has_addresses)
        yield extremes[-1], signed._replace(seed=2)
        if call is self.call and self._has_variables:
            yield call, signed._replace(alters_variables=True)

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
        is_made_up = call is not self.call or data.style != Style.REAL
        # Made-up integers may be the bounds of a loop, so they get little time.
        is_doubtful = is_made_up and bool(self._usual_seconds or self._integers)
        timeout = timing.patience(rules.timeout, self._usual_seconds) if is_doubtful else rules.timeout
        results: dict[Candidate, Result] = {}
        while True:
            pending = [
                candidate for candidate in candidates if candidate not in results and candidate not in call.refusals
            ]
            with Spool() as spool:
                runs = self._runs_of(call, [reference, *pending[:_BATCH_SIZE]], data, spool)
                if reference not in runs:
                    return Comparison(Result(Verdict.FAILURE, str(call.refusals[reference])), {})
                batch = [candidate for candidate in pending if candidate in runs]
                request = Request(
                    folder=spool.folder,
                    log=spool.write(b"").file,
                    reference=runs[reference],
                    expected=self._expected_of(call, reference),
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
            results |= {batch[index]: result for index, result in logged.items()}
            self._usual_seconds = max(self._usual_seconds, own.seconds)
            if own.verdict != Verdict.AGREES or all(item in results or item in call.refusals for item in candidates):
                return Comparison(own, results)

    def is_clean(self, call: Call, reference: Candidate, data: Data) -> bool:
        """Say whether the reference runs, and makes the same outputs whatever it finds in and around them."""
        result = self.compare(call, reference, [reference], data).results.get(reference)
        return result is not None and result.verdict == Verdict.AGREES

    @functools.cached_property
    def _integer_limit(self) -> int | None:
        """Choose the widest range of integers on which the reference runs, since they may be data or indices."""
        are_blank = any(not sample or not any(sample) for sample in self._integers)
        if not self._integers or (self._has_floats and not are_blank):
            return None
        for limit in (ANY_INTEGER, *self._sizes[:_MAX_INDEX_LIMITS], 2) if are_blank else (ANY_INTEGER,):
            data = Data(Style.SIGNED, limit=limit)
            comparison = self.compare(self.call, self._surveyed, [self._surveyed], data)
            if comparison.reference.is_telling and comparison.results[self._surveyed].verdict == Verdict.AGREES:
                self.has_crashed = False
                return limit
        if not self.call.has_data:
            raise CaptureError("its reference does not work on random integers. Call it once outside jit")
        self.has_crashed = False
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

    def _expected_of(self, call: Call, candidate: Candidate) -> Expected | None:
        function = self._rules.reference
        if callable(function) and call not in self._expected:
            staged = call.stage(candidate)
            assert isinstance(staged, StagedCall)
            self._expected[call] = python_reference.run(function, call, staged, self._spool)
        return self._expected.get(call)

    def _ask(self, request: Request, spool: Spool) -> dict[int, Result]:
        """Return the result of each run that has started, by its index."""
        ending = ""
        runs_each = 1 + max(request.repeat, timing.LEAST_TIMED_CALLS)
        try:
            limit = _SETUP_SECONDS + request.timeout * runs_each * (1 + len(request.candidates))
            if problem := self.sandbox.ask(json_codec.dump(request), limit):
                raise CaptureError(problem)
        except (Crashed, TimedOut) as cause:
            has_hung = isinstance(cause, TimedOut) or cause.status == -signal.SIGALRM
            ending = "the call had not finished in time" if has_hung else f"the call crashed with {cause}"
        logged = dict(map(json.loads, spool.read(request.log).splitlines()))
        if not logged:
            raise CaptureError(f"its sandbox has failed: {self.sandbox.printed.strip().rpartition(chr(10))[2]}")
        results = {
            index: Result(*fields) if fields else Result(Verdict.CRASH, ending) for index, fields in logged.items()
        }
        self.has_crashed |= any(result.verdict == Verdict.CRASH for result in results.values())
        return results
