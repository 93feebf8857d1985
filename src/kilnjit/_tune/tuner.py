"""Chooses the candidate for a call, and first finds out what it needs to know for that.

Candidates are timed once for a key, on the first call. Agreement is noted for each kind of call. A kind is settled by
a few made-up calls, and by the real call if there is one. The reference serves any kind that is not settled.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit._api.precompile import precompile
from kilnjit._bindings import diagnostics
from kilnjit._formats.choice import Choice
from kilnjit._recipe.artifact import Artifact
from kilnjit._replay.comparison.messages import Result, Style, Verdict
from kilnjit._system import counters, log, progress
from kilnjit._system.hashing import digest_of
from kilnjit._tune import measurement, trials
from kilnjit._tune.call import Call, Candidate, Rules
from kilnjit._tune.inputs import Data
from kilnjit._tune.measurement import Measurement
from kilnjit._tune.store import Outcome, Store, outcomes_in, recipe_of
from kilnjit._tune.trials import Trial
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CompileError,
    Error,
    InterruptedBuildError,
    LaunchError,
    NotPrebuiltError,
    ToolchainError,
)

_FUNCTION = "the reference"  # This stands for a reference in Python, where a candidate's name would.
_MAX_COMPARED = 8  # A kind is tried with at most this many of the quickest candidates.
_MAX_KINDS = 1000  # After this many real kinds of call for one key, further ones get the reference.
_MAX_ATTEMPTS = 1024  # A kind that its calls fail to settle is tried again at the 2nd, 4th, and so on up to this call.
# Likely kinds are settled in advance for as long as timing took, but at least for a second. Others get a fraction.
_LIKELY_SECONDS = 1.0
_UNLIKELY_FRACTION = 0.2
_UNAVAILABLE = (NotPrebuiltError, ToolchainError)  # These are not a candidate's fault.


class Decision(NamedTuple):
    candidate: Candidate
    is_final: bool  # The candidate serves every later call of this kind.
    revokes_others: bool  # A candidate that has served other kinds has been dropped.


class Tuner:
    def __init__(self, name: str, candidates: Sequence[Candidate], rules: Rules, store: Store, blank: Choice) -> None:
        """`blank` is the choice to store, with no trials."""
        self._name = name
        self._candidates = candidates
        self._positions = {candidate.name: position for position, candidate in enumerate(candidates)}
        self._rules = rules
        self._is_python = callable(rules.reference)
        self._store = store
        self.settings = store.settings
        self._choice = blank
        self.outcomes: dict[str, Outcome] = {}
        self.reads_store = True
        self.has_timed = False
        self.faults: list[str] = []  # Each is news for the user. The front end takes them out.
        self.obstacle: CaptureError | None = None  # This has kept the last call from being tried.
        self._attempts: collections.Counter[object] = collections.Counter()
        self._is_revoked = False
        self._function_takes_arguments = False  # A reference in Python may just return an array that it has.

    def adopt(self, choice: Choice | None) -> None:
        """Add what a stored choice knows."""
        if not choice:
            return
        self._store.note_use(choice)
        self._choice = self._choice._replace(files=choice.files, has_kinds=choice.has_kinds)
        for name, stored in outcomes_in(choice).items():
            own = self.outcomes.get(name, stored)
            kept = stored if stored.seconds is None and own.seconds is not None and own.right_for else own
            self.outcomes[name] = kept._replace(
                right_for=own.right_for | stored.right_for, wrong_for=own.wrong_for | stored.wrong_for
            )

    def choose(self, call: Call, may_time: bool, may_compare: bool) -> Decision:
        self.obstacle = None
        may_compare = may_compare or self._is_python
        can_be_run = call.can_be_run()
        is_open = bool(self._untimed(call) and may_time) or self._next_to_compare(call) is not None
        if can_be_run and may_compare and is_open and len(self._attempts) <= _MAX_KINDS:
            self._attempts[call.kind] += 1
            if self._is_python or self._attempts[call.kind].bit_count() == 1:
                self._investigate(call, may_time)
            is_open = self._next_to_compare(call) is not None and not self.obstacle
        may_be_settled = not can_be_run or 0 < self._attempts[call.kind] < _MAX_ATTEMPTS
        is_final = not (may_compare and is_open and may_be_settled)
        is_revoked, self._is_revoked = self._is_revoked, False
        return Decision(self._serving(call), is_final, is_revoked)

    def warn(self, shows_dropped: bool = True) -> None:
        if self.obstacle:
            log.warn(f"{self._name} is not tuned, since {str(self.obstacle).rstrip('.')}.")
        faults = [text for text in self.faults if shows_dropped or not text.startswith("dropped")]
        self.faults = []
        if faults:
            more = f" {len(faults) - 1} more failed. Print its trials to see them." if faults[1:] else ""
            log.warn(f"tuning {self._name} {faults[0].rstrip('.')}.{more}")

    def trials(self, call: Call) -> tuple[Trial, ...]:
        found = []
        for candidate in self._candidates:
            outcome = self.outcomes.get(candidate.name, Outcome(problem="it has not been measured"))
            if candidate in call.refusals:
                outcome = Outcome(problem=trials.reason(call.refusals[candidate]))
            found.append(Trial(candidate.values, outcome.seconds, _problem(outcome)))
        return trials.ranked(found)

    # What is known so far.

    def _serving(self, call: Call) -> Candidate:
        reference = self._reference(call)
        unavailable = call.refusals.get(reference) if reference else None
        for candidate in self._ranked(call):
            # An old bundle may hold only its winners, which are then all that can serve.
            is_old_winner = unavailable and not self._choice.has_kinds and candidate.name in self.outcomes
            if (candidate is reference or is_old_winner or self._verdict(call, candidate)) and self._takes(
                call, candidate
            ):
                return candidate
        if unavailable:
            raise unavailable
        if reference and (self._rules.reference is None or not self.outcomes or self._ranked(call)):
            return reference
        if agreed := next((item for item in self._ranked(call) if item in call.agreed), None):
            return agreed
        raise self._no_candidate(call)

    def _no_candidate(self, call: Call) -> Error:
        errors = list(call.refusals.values())
        if len(errors) >= len(self._candidates) and len(set(map(trials.reason, errors))) == 1:
            return errors[0]  # The mistake is in the call.
        if self._is_python and self._next_to_compare(call):
            cause = f"since {str(self.obstacle).rstrip('.')}" if self.obstacle else "during a graph's capture"
            return LaunchError(
                f"{self._choice.label}\n  no candidate can be compared with its reference in Python {cause}."
            )
        reasons = [(trials.format_candidate(trial.candidate), trial.problem) for trial in self.trials(call)]
        return LaunchError(trials.listing(f"{self._choice.label}\n  no candidate is both runnable and right:", reasons))

    def _standing(self, call: Call) -> list[Candidate]:
        return [item for item in call.candidates if item not in call.refusals and not self._is_dropped(item.name)]

    def _is_dropped(self, name: str) -> bool:
        """A mismatch counts only if its reference is the user's, or comes earlier and still passes."""
        outcome = self.outcomes.get(name)
        if outcome is None or outcome.seconds is not None or not outcome.problem:
            return False
        other = outcome.disagrees_with
        if not other or self._rules.reference:
            return True
        is_earlier = self._positions.get(other, math.inf) < self._positions[name]
        return is_earlier and self.outcomes.get(other, Outcome()).seconds is not None

    def _ranked(self, call: Call) -> list[Candidate]:
        contenders = [candidate for candidate in self._standing(call) if candidate.name in self._positions]
        return sorted(contenders, key=lambda item: self.outcomes.get(item.name, Outcome()).seconds or math.inf)

    def _untimed(self, call: Call) -> list[Candidate]:
        return [item for item in self._ranked(call) if self.outcomes.get(item.name, Outcome()).seconds is None]

    def _reference(self, call: Call) -> Candidate | None:
        """Return the first candidate that takes the call. One that cannot be built here stays the reference."""
        for candidate in () if self._is_python else call.candidates:
            if not self._is_dropped(candidate.name) and self._takes(call, candidate):
                return candidate
            if isinstance(call.refusals.get(candidate), _UNAVAILABLE):
                return candidate
            if candidate is self._rules.reference and candidate.name in self.outcomes:
                raise LaunchError(f"the reference cannot be run: {_problem(self.outcomes[candidate.name])}")
        return None

    def _takes(self, call: Call, candidate: Candidate) -> bool:
        if candidate not in call.refusals:
            try:
                call.check(candidate)
                return True
            except (ArgumentError, CompileError, LaunchError, ToolchainError) as error:
                self._note_error(call, candidate, error)
        return False

    def _note_error(self, call: Call, candidate: Candidate, error: Error) -> None:
        if not isinstance(error, CompileError) or isinstance(error, (InterruptedBuildError, *_UNAVAILABLE)):
            call.refusals[candidate] = error
            return
        messages = diagnostics.errors(error.log)
        problem = f"it does not compile: {messages[0].message}" if messages else str(error).partition("\n")[0]
        self.outcomes[candidate.name] = Outcome(problem=problem)
        recipe = recipe_of(call.callable_of(candidate), call.device.index_to_build_for)
        self._store.failed_builds.append((recipe, Artifact.of_failed_build(error._inputs)))

    def _token(self, call: Call, candidate: Candidate) -> str:
        """Name a comparison. Another variant of the candidate or of the reference is other code."""
        reference = self._reference(call)
        against = [reference.name, call.callable_of(reference)._name] if reference else _FUNCTION
        return digest_of([call.kind, call.callable_of(candidate)._name, against])[:16]

    def _verdict(self, call: Call, candidate: Candidate) -> bool | None:
        outcome = self.outcomes.get(candidate.name, Outcome())
        token = self._token(call, candidate) if outcome.right_for or outcome.wrong_for else ""
        return False if token in outcome.wrong_for else token in outcome.right_for or None

    def _next_to_compare(self, call: Call, tried: Iterable[Candidate] = ()) -> Candidate | None:
        """Even if the reference is the quickest, one other candidate is compared, since the reference may be wrong."""
        reference = self._reference(call)
        if reference in call.refusals:
            return None
        for candidate in [item for item in self._ranked(call) if item is not reference][:_MAX_COMPARED]:
            verdict = self._verdict(call, candidate)
            if verdict is not False and candidate not in tried and self._takes(call, candidate):
                return None if verdict else candidate
        return None

    # Finding out more.

    def _investigate(self, call: Call, may_time: bool) -> None:
        before = dict(self.outcomes)
        try:
            with self._store.claim(self._choice), measurement.start(call, self._rules) as measured:
                if self.reads_store:  # Another rank may have measured meanwhile.
                    self.adopt(self._store.read(self._choice.key))
                    before = dict(self.outcomes)
                self._measure(call, measured, self._untimed(call) if may_time else [])
                kept = self._storable(self.outcomes)
                if kept != self._storable(before) and any(outcome.seconds for outcome in kept.values()):
                    self._store.write(self._choice, kept)
                    self._choice = self._choice._replace(has_kinds=True)
                    self.reads_store = True
        except BaseException as error:
            self.outcomes = before
            self.faults.clear()
            if not isinstance(error, CaptureError):
                raise
            self.obstacle = error

    def _storable(self, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        """A function may differ in the next process, so agreement with one is never stored. Times are."""
        if not self._is_python:
            return outcomes
        return {name: Outcome(item.seconds) for name, item in outcomes.items() if item.seconds} | {
            name: item for name, item in outcomes.items() if item.problem and not (item.seconds or item.disagrees_with)
        }

    def _measure(self, call: Call, measured: Measurement, untimed: list[Candidate]) -> None:
        start = time.monotonic()
        if not self.outcomes:
            measured.sandbox.start()  # It gets ready while the candidates compile.
        untimed = self._build(call, untimed)
        if not (untimed or self._next_to_compare(call)):
            return
        with progress.showing("tuning"):
            if untimed:
                results = self._compare_on_call(call, measured, untimed, is_timed=True)
                self._settle(
                    call, measured, [item for item in self._ranked(call) if item in results][:_MAX_COMPARED], results
                )
            tried = set(untimed) - set(self._ranked(call)[_MAX_COMPARED:])
            while candidate := self._next_to_compare(call, tried):
                tried.add(candidate)
                self._settle(call, measured, [candidate], self._compare_on_call(call, measured, [candidate]))
            if (untimed or not self._choice.has_kinds) and not (self._is_python or measured.has_addresses):
                self._settle_other_kinds(call, measured, time.monotonic() - start)

    def _build(self, call: Call, candidates: list[Candidate]) -> list[Candidate]:
        """Build the candidates together, and return those that take the call."""
        callables = {}
        for candidate in [item for item in call.candidates if item in candidates or item is self._rules.reference]:
            try:
                callables[candidate] = call.callable_of(candidate)
            except ArgumentError as error:
                call.refusals[candidate] = error
        try:
            call.device.within(lambda: precompile(list(callables.values())))
        except CompileError as error:
            failures = dict(error.failures)
            for candidate in filter(lambda item: callables[item] in failures, callables):
                self._note_error(call, candidate, failures[callables[candidate]])
        if self._reference(call) in call.refusals:
            return []
        return [item for item in self._standing(call) if item in candidates and self._takes(call, item)]

    def _compare_on_call(
        self, call: Call, measured: Measurement, candidates: list[Candidate], is_timed: bool = False
    ) -> dict[Candidate, list[Result]]:
        """Compare on the call itself. A result that agrees is telling only if the call could have shown a fault."""
        while True:
            reference = self._reference(call) or next(iter(self._standing(call)), None)
            if reference is None:
                raise self._no_candidate(call)
            try:
                measured.survey(reference)
            except (ArgumentError, LaunchError) as error:
                call.refusals[reference] = error
                continue
            # The reference also runs as a candidate, which shows whether it writes all of its outputs.
            running = candidates if self._is_python else dict.fromkeys([reference, *candidates])
            running = [item for item in running if item in self._standing(call)]
            own, results = measured.compare(call, reference, running, measured.data, is_timed)
            if own.verdict == Verdict.AGREES:
                break
            if own.verdict == Verdict.FAILURE and not is_timed:
                return {}  # The call itself will raise that error.
            if measured.may_lack_state or not call.has_data:
                where = "in another process, which may lack some of its state" if call.has_data else "on random inputs"
                raise CaptureError(f"{reference.label} does not run {where}")
            if self._rules.reference or not is_timed:
                raise self._faulty(reference, _problem(own))
            self._drop(reference, own, reference)
        if not self._is_python:
            self._check_reference(call, measured, reference, results[reference])
            self._count_votes(call, measured, measured.data, reference, results)
        if is_timed:
            self._note_times(call, reference, results, len([item for item in candidates if item in results]))
        is_telling = own.is_telling and (not measured.is_warm_up or not call.has_data)
        call.agreed = [item for item, result in results.items() if result.verdict == Verdict.AGREES]
        return {item: [result._replace(is_telling=is_telling)] for item, result in results.items()}

    def _note_times(self, call: Call, reference: Candidate, results: dict[Candidate, Result], count: int) -> None:
        counters.measurements.add(count)
        self.has_timed = True
        # Stored times may be for other sizes than this call's, and the reference relates the two.
        earlier = self.outcomes.get(reference.name, Outcome()).seconds
        scale = earlier / (results[reference].seconds or earlier) if earlier and reference in results else 1.0
        for candidate, result in results.items():
            if result.verdict != Verdict.AGREES:
                self._drop(candidate, result, reference)
            elif candidate is not reference or not earlier:
                self.outcomes[candidate.name] = Outcome(max(result.seconds * scale, math.ulp(0)))

    def _check_reference(self, call: Call, measured: Measurement, reference: Candidate, again: Result) -> None:
        """`again` is the result of the reference's second run, in which it found other bytes in its outputs."""
        if again.verdict == Verdict.AGREES:
            return
        problem = f"{again.problem}. Declare such an array as zeroed= or scratch="
        if again.verdict != Verdict.UNWRITTEN:
            for _ in range(2):
                repeated = measured.compare(call, reference, [reference], measured.data, has_one_poison=True)
                if repeated.results.get(reference, again).verdict != Verdict.AGREES:
                    raise CaptureError(f"{reference.label} gives other outputs in each run")
            problem = (
                "it reads an output before writing it, or reads outside an array. If it adds to one, declare zeroed="
            )
        if measured.has_addresses:
            raise CaptureError("it has addresses that may not have reached another process")
        raise self._faulty(reference, problem)

    def _count_votes(
        self, call: Call, measured: Measurement, data: Data, reference: Candidate, results: dict[Candidate, Result]
    ) -> None:
        """Raise an error if two candidates agree against a reference that the user has not vouched for."""
        dissenters = measured.dissenters.setdefault(data, [])
        new = [item for item, result in results.items() if result.verdict == Verdict.DIFFERS]
        for candidate in () if self._rules.reference else new[:_MAX_COMPARED]:
            others = measured.compare(call, candidate, dissenters, data).results if dissenters else {}
            for other, result in others.items():
                if result.verdict == Verdict.AGREES:
                    problem = f"{other.label} and {candidate.label} agree against it: {results[candidate].detail}"
                    raise self._faulty(reference, f"{problem}. Put a right candidate first, or give reference=")
            dissenters.append(candidate)

    def _faulty(self, reference: Candidate, problem: str) -> LaunchError:
        return LaunchError(f"{self._choice.label}\n  the reference, {reference.label}, is faulty: {problem}.")

    def _settle(
        self, call: Call, measured: Measurement, candidates: list[Candidate], results: dict[Candidate, list[Result]]
    ) -> None:
        """Compare on made-up calls of this kind, and note the verdicts. `results` has those of a real call so far."""
        reference = self._reference(call)
        is_real = call is measured.call
        found = {
            item: results.get(item, [])
            for item in candidates
            if item is not reference and (item in results or not is_real)
        }
        for probe, data in measured.probes(call) if found else ():
            running = [
                item
                for item in found
                if item in probe.candidates and all(result.verdict != Verdict.CRASH for result in found[item])
            ]
            if not running or (reference and reference not in probe.candidates):
                continue
            try:
                own, compared = measured.compare(probe, reference or running[0], running, data)
            except CaptureError:  # There may be no room for larger arrays.
                continue
            agreeing = [result.verdict == Verdict.AGREES for result in compared.values()]
            if not reference:
                self._function_takes_arguments |= any(agreeing)
                if not self._function_takes_arguments and any(
                    result.is_telling for item in found for result in found[item]
                ):
                    continue
            elif not all(agreeing):
                if not measured.is_clean(probe, reference, data):
                    continue
                if (
                    probe is measured.call
                    and measured.is_warm_up
                    and data.style == Style.SIGNED
                    and not data.alters_variables
                ):
                    self._count_votes(probe, measured, data, reference, compared)
            for candidate, result in compared.items():
                problem = (
                    result.problem
                    and f"{result.problem} for {probe.label} with {data.style} random data".replace(
                        "real random", "random"
                    )
                )
                found[candidate].append(result._replace(problem=problem, is_telling=own.is_telling))
        for candidate, its_results in found.items():
            self._note_verdict(call, candidate, its_results, is_real)

    def _note_verdict(self, call: Call, candidate: Candidate, results: list[Result], is_real: bool) -> None:
        outcome = self.outcomes.get(candidate.name, Outcome())
        failures = [result for result in results if result.verdict != Verdict.AGREES]
        token = {self._token(call, candidate)}
        if failures and len(failures) < len(results):  # Its fault does not follow the kinds, so none of them is safe.
            self._drop(candidate, failures[0], self._reference(call))
        elif failures and is_real:
            self.outcomes[candidate.name] = outcome._replace(wrong_for=outcome.wrong_for | token)
            self.faults.append(f"keeps {candidate.label} from calls like this one: {_problem(failures[0])}")
        elif not failures and any(result.is_telling for result in results):
            self.outcomes[candidate.name] = outcome._replace(right_for=outcome.right_for | token)
        elif not failures and is_real and self._attempts[call.kind] == 1:
            self.faults.append(
                f"cannot tell whether {candidate.label} is right: the reference makes only zeros or NaNs"
            )

    def _drop(self, candidate: Candidate, result: Result, reference: Candidate | None) -> None:
        self._is_revoked |= bool(self.outcomes.get(candidate.name, Outcome()).right_for)
        outcome = Outcome(problem=result.problem, is_faulty=True, detail=result.detail)
        if result.verdict in (Verdict.DIFFERS, Verdict.UNWRITTEN):
            name, label = (
                (reference.name, reference.label) if reference and not self._is_python else (_FUNCTION, _FUNCTION)
            )
            outcome = outcome._replace(problem=f"it disagrees with {label}: {result.problem}", disagrees_with=name)
        elif result.verdict == Verdict.FAILURE and not result.detail:  # It is a launch that the GPU has refused.
            outcome = outcome._replace(is_faulty=False)
        self.outcomes[candidate.name] = outcome
        if outcome.is_faulty:
            self.faults.append(f"dropped {candidate.label}: {_problem(outcome)}")

    def _settle_other_kinds(self, call: Call, measured: Measurement, timing_seconds: float) -> None:
        """Settle kinds in advance, so that the winner also serves them where nothing may be measured."""
        start = time.monotonic()
        measured.has_crashed = False
        for other, is_likely in call.other_kinds():
            limit = max(_LIKELY_SECONDS, timing_seconds) if is_likely else _UNLIKELY_FRACTION * timing_seconds
            if time.monotonic() - start > limit or measured.has_crashed:  # After a fault, a GPU's sandbox must restart.
                return
            tried: set[Candidate] = set()
            while not measured.has_crashed and (candidate := self._next_to_compare(other, tried)):
                tried.add(candidate)
                self._settle(other, measured, [candidate], {})


def _problem(outcome: Outcome | Result) -> str:
    return f"{outcome.problem}: {outcome.detail}" if outcome.detail else outcome.problem
