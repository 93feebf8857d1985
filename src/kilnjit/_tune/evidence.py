"""Records each candidate's time, and whether it matched the reference on each *kind* (group of similar calls)."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from kilnjit._cpp import diagnostics
from kilnjit._model.artifact import Artifact
from kilnjit._system.hashing import digest_of
from kilnjit._tune import trials
from kilnjit._tune.call import Candidate, TunableCall, TuningRules
from kilnjit._tune.store import CandidateOutcome, ChoiceStore, recipe_of
from kilnjit._tune.trials import Trial
from kilnjit.errors import (
    ArgumentError,
    CompileError,
    Error,
    InterruptedBuildError,
    LaunchError,
    NotPrebuiltError,
    ToolchainError,
)

MAX_COMPARED = 8  # For each kind of call, compare at most this many candidates, fastest first.
_UNAVAILABLE = (NotPrebuiltError, ToolchainError, InterruptedBuildError)  # Errors that are not a candidate's fault.


class Evidence:
    def __init__(self, label: str, candidates: Sequence[Candidate], rules: TuningRules, store: ChoiceStore) -> None:
        self.label = label
        self.rules = rules
        self.outcomes: dict[str, CandidateOutcome] = {}
        self._candidates = candidates
        self._positions = {candidate.name: position for position, candidate in enumerate(candidates)}
        self._store = store

    @property
    def has_times(self) -> bool:
        return any(outcome.seconds for outcome in self.outcomes.values())

    def of(self, candidate: Candidate) -> CandidateOutcome:
        return self.outcomes.get(candidate.name, CandidateOutcome())

    def is_dropped(self, candidate: Candidate) -> bool:
        """Say whether a candidate is ruled out for all calls.

        A mismatch rules it out only if the other side was the user's reference, or an earlier candidate that passed.
        """
        outcome = self.of(candidate)
        if outcome.seconds is not None or not outcome.problem:
            return False
        other = outcome.disagrees_with
        if not other or self.rules.reference:
            return True
        is_earlier = self._positions.get(other, math.inf) < self._positions[candidate.name]
        return is_earlier and self.outcomes.get(other, CandidateOutcome()).seconds is not None

    def ranked(self, call: TunableCall) -> list[Candidate]:
        """Return the candidates that are neither dropped nor known to reject the call, fastest first."""
        listed = [item for item in call.candidates if item.name in self._positions and item not in call.refusals]
        standing = [item for item in listed if not self.is_dropped(item)]
        return sorted(standing, key=lambda item: self.of(item).seconds or math.inf)

    def untimed(self, call: TunableCall) -> list[Candidate]:
        return [candidate for candidate in self.ranked(call) if self.of(candidate).seconds is None]

    def reference(self, call: TunableCall) -> Candidate | None:
        """Return the user's reference, or else the first candidate that accepts the call.

        A candidate stays the reference even if this machine cannot build it, since stored comparisons refer to it.
        """
        if self.rules.function:
            return None
        if isinstance(given := self.rules.reference, Candidate):
            if not self.is_dropped(given):
                self.takes(call, given)  # Called for its side effect: it records why the call is rejected.
            if self.is_dropped(given):
                raise LaunchError(f"the reference cannot be run: {self.of(given).problem}")
            return given
        for candidate in call.candidates:
            if not self.is_dropped(candidate) and self.takes(call, candidate):
                return candidate
            if isinstance(call.refusals.get(candidate), _UNAVAILABLE):
                return candidate
        return None

    def takes(self, call: TunableCall, candidate: Candidate) -> bool:
        if candidate in call.refusals:
            return False
        try:
            call.check(candidate)
        except (ArgumentError, CompileError, *_UNAVAILABLE) as error:
            self.note_error(call, candidate, error)
            return False
        return True

    def note_error(self, call: TunableCall, candidate: Candidate, error: Error) -> None:
        """Record a candidate's error. A compile error drops the candidate. Other errors apply only to this call."""
        if not isinstance(error, CompileError) or isinstance(error, _UNAVAILABLE):
            call.refusals[candidate] = error
            return
        messages = diagnostics.errors(error.log)
        problem = f"it does not compile: {messages[0].message}" if messages else str(error).partition("\n")[0]
        self.outcomes[candidate.name] = CandidateOutcome(problem=problem)
        recipe = recipe_of(call.callable_of(candidate), call.device.index_to_build_for)
        self._store.failed_builds.append((recipe, Artifact.of_failed_build(error._inputs)))

    def comparison(self, call: TunableCall, candidate: Candidate, kind: object) -> str:
        """Return a comparison's storage key: a digest of the kind, and of both functions' names with template args."""
        reference = self.reference(call)
        against = reference and [reference.name, call.callable_of(reference)._name]
        return digest_of([kind, call.callable_of(candidate)._name, against])[:16]

    def is_right(self, call: TunableCall, candidate: Candidate) -> bool | None:
        """Say whether a candidate matches the reference on this kind of call. Return None if that is not known."""
        outcome = self.of(candidate)
        if not (outcome.right_for or outcome.wrong_for):
            return None
        names = {self.comparison(call, candidate, kind) for kind in (call.kind, call.wide_kind)}
        if names & outcome.wrong_for:
            return False
        return True if names & outcome.right_for else None

    def next_to_compare(self, call: TunableCall, tried: Container[Candidate] = ()) -> Candidate | None:
        """Return the fastest candidate not yet compared on this kind of call. Return None if a faster one has matched.

        Even if the reference is the fastest, one other candidate is compared, since the reference may be wrong.
        """
        reference = self.reference(call)
        if reference in call.refusals:
            return None
        others = [item for item in self.ranked(call) if item is not reference]
        for candidate in [item for item in others if self.of(item).seconds or not reference][:MAX_COMPARED]:
            is_right = self.is_right(call, candidate)
            if (is_right or (is_right is None and candidate not in tried)) and self.takes(call, candidate):
                return None if is_right else candidate
        return None

    def trials(self, call: TunableCall) -> tuple[Trial, ...]:
        found = []
        for candidate in self._candidates:
            outcome = self.of(candidate)
            if candidate in call.refusals:
                outcome = CandidateOutcome(problem=trials.reason(call.refusals[candidate]))
            elif self.rules.is_plain_call and self.is_right(call, candidate) is False:
                outcome = CandidateOutcome(problem="it disagrees with the reference on calls of this kind")
            elif outcome.seconds is None and not outcome.problem:
                outcome = CandidateOutcome(problem="it has not been measured")
            found.append(Trial(candidate.values, outcome.seconds, outcome.detail or outcome.problem))
        return tuple(sorted(found, key=lambda trial: math.inf if trial.seconds is None else trial.seconds))

    def no_candidate(self, call: TunableCall) -> Error:
        errors = list(call.refusals.values())
        if len(errors) >= len(self._candidates) and len(set(map(trials.reason, errors))) == 1:
            return errors[0]  # All candidates reject the call for the same reason, so the call itself is wrong.
        heading = "no candidate is both runnable and right:" if self.rules.reference else "no candidate works:"
        reasons = [(trials.format_candidate(trial.candidate), trial.problem) for trial in self.trials(call)]
        return LaunchError(trials.listing(f"{self.label}\n  {heading}", reasons))
