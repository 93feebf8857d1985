"""Picks the fastest candidate whose results match those of the reference implementation. Each tuning key has one Tuner.

A *kind* is a group of similar calls. A candidate must be verified for each kind before it is trusted with that kind.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._model.formats.choice import Choice
from kilnjit._system import log, threads
from kilnjit._tune import measurement, trials
from kilnjit._tune.call import Candidate, TunableCall, TuningRules
from kilnjit._tune.evidence import Evidence
from kilnjit._tune.inputs import Incomparable
from kilnjit._tune.investigation import Investigation
from kilnjit._tune.store import CandidateOutcome, ChoiceStore, outcomes_in
from kilnjit.errors import ArgumentError, CaptureError, LaunchError

_MAX_KINDS = 1000  # Compare at most this many kinds of call for each key. Further kinds run the reference.
_MAX_ATTEMPTS = 1024  # If a kind has no verdict yet, retry on its 2nd, 4th, 8th call and so on, up to this count.


class Decision(NamedTuple):
    candidate: Candidate
    is_final: bool  # The decision can be cached for all later calls of this kind.
    revokes_others: bool  # A candidate was dropped, so the cached decisions for other kinds are invalid.
    is_only_for_this_call: bool = False  # The candidate matched the reference, but on data that proves little.


class Tuner:
    def __init__(
        self, name: str, candidates: Sequence[Candidate], rules: TuningRules, store: ChoiceStore, blank: Choice
    ) -> None:
        """`blank` is a Choice (a storable tuning result) that so far holds only its key and label."""
        self.evidence = Evidence(blank.label, candidates, rules, store)
        self.store = store
        self.reads_store = True
        self.has_timed = False
        self._has_investigated = False
        self._name = name
        self._choice = blank
        self._attempts: collections.Counter[object] = collections.Counter()
        self._lock = threads.Lock()

    def adopt(self, choice: Choice | None) -> None:
        """Merge a stored choice into the evidence."""
        if choice:
            self.store.note_use(choice)
            self._choice = self._choice._replace(files=choice.files, has_kinds=choice.has_kinds)
            for name, stored in outcomes_in(choice).items():
                self.evidence.outcomes[name] = self.evidence.outcomes.get(name, stored).joined(stored)

    def choose(self, call: TunableCall, may_measure: bool) -> Decision:
        evidence = self.evidence
        with self._lock.held():
            trusted = {name for name, outcome in evidence.outcomes.items() if outcome.right_for}
            is_open = self._is_open(call, may_measure)
            obstacle = None
            if is_open and call.can_be_run():
                obstacle = self._attempt(call, may_measure)
                has_given_up = obstacle or self._attempts[call.kind] >= _MAX_ATTEMPTS
                is_open = not has_given_up and self._is_open(call, may_measure)
            revokes_others = any(not evidence.outcomes[name].right_for for name in trusted)
            if candidate := self._trusted(call, obstacle):
                return Decision(candidate, not is_open, revokes_others)
            return Decision(self._agreeing(call, obstacle), False, revokes_others, is_only_for_this_call=True)

    def _is_open(self, call: TunableCall, may_measure: bool) -> bool:
        """Say whether more timing or comparing could change the choice."""
        if may_measure and self.evidence.untimed(call):
            return True
        # A Python reference never runs in place of a candidate, so comparing must be allowed even if measuring is not.
        may_compare = self.evidence.rules.function or (may_measure and len(self._attempts) <= _MAX_KINDS)
        return bool(may_compare and self.evidence.next_to_compare(call))

    def _attempt(self, call: TunableCall, may_measure: bool) -> CaptureError | None:
        """Time and compare the candidates if an attempt is due. Return any error that prevented a trial run."""
        evidence = self.evidence
        torch = sys.modules.get("torch")
        may_time = may_measure and not (torch and torch.are_deterministic_algorithms_enabled())
        attempt = self._attempts[call.kind] + 1
        is_due = evidence.rules.function or attempt.bit_count() == 1 or (may_time and not self._has_investigated)
        if is_due and ((may_time and evidence.untimed(call)) or evidence.next_to_compare(call)):
            before = dict(evidence.outcomes)
            try:
                investigation = self._investigate(call, may_time)
            except BaseException as error:
                evidence.outcomes = before
                if isinstance(error, Incomparable) and evidence.rules.is_plain_call and not before:
                    raise ArgumentError(f"{evidence.label}\n  cannot be tuned: {error} Use arrays instead.") from None
                if not isinstance(error, CaptureError):
                    raise
                return error
            self._has_investigated = True
            self.has_timed |= investigation.has_timed
            self._warn(investigation, shows_doubts=attempt == 1)
        self._attempts[call.kind] = attempt
        return None

    def _investigate(self, call: TunableCall, may_time: bool) -> Investigation:
        evidence = self.evidence
        with self.store.claim(self._choice), measurement.start(call, evidence.rules) as measured:
            if self.reads_store:  # Another process may have stored a choice while this one waited for the lock.
                self.adopt(self.store.read(self._choice.key))
            before = self._storable()
            if not before:
                measured.sandbox.start()  # Let the sandbox start up while the candidates compile.
            investigation = Investigation(evidence, call, measured)
            investigation.run(evidence.untimed(call) if may_time else [], settles_others=not self._choice.has_kinds)
            outcomes = self._storable()
            if outcomes != before and any(outcome.seconds for outcome in outcomes.values()):
                self.store.write(self._choice, outcomes)
                self._choice = self._choice._replace(has_kinds=True)
        return investigation

    def _storable(self) -> dict[str, CandidateOutcome]:
        """Return the outcomes to store. Omit comparisons with a Python reference, whose code may later change."""
        outcomes = self.evidence.outcomes
        if not self.evidence.rules.function:
            return dict(outcomes)
        return {
            name: item._replace(right_for=frozenset(), wrong_for=frozenset())
            for name, item in outcomes.items()
            if item.seconds or (item.problem and not item.disagrees_with)
        }

    def _warn(self, investigation: Investigation, shows_doubts: bool) -> None:
        are_in_trials = self.evidence.rules.is_plain_call and not self._attempts  # `kilnjit.tune` prints its trials.
        faults = [] if are_in_trials else list(investigation.faults)
        faults += investigation.doubts if shows_doubts else []
        if faults:
            more = f" {len(faults) - 1} more failed. The tuning results show why." if faults[1:] else ""
            log.warn(f"tuning {self._name} {faults[0].rstrip('.')}.{more}")

    def _trusted(self, call: TunableCall, obstacle: CaptureError | None) -> Candidate | None:
        """Return the fastest candidate that is verified for this kind of call. Fall back to the reference."""
        evidence = self.evidence
        reference = evidence.reference(call)
        missing = call.refusals.get(reference) if reference else None
        lacks_reference = missing and not isinstance(missing, ArgumentError)
        if obstacle and reference:
            log.warn(f"{self._name} is not tuned, since {str(obstacle).rstrip('.')}.")
        for candidate in evidence.ranked(call):
            # Bundles from early releases store no kinds, and may lack the reference. Then trust the stored winner.
            is_old_winner = lacks_reference and not self._choice.has_kinds and evidence.of(candidate).seconds
            is_trusted = candidate is reference or is_old_winner or evidence.is_right(call, candidate)
            if is_trusted and evidence.takes(call, candidate):
                return candidate
        if isinstance(missing, ArgumentError):
            raise ArgumentError(f"its reference does not take this call: {trials.reason(missing)}")
        if missing:
            raise missing
        return reference

    def _agreeing(self, call: TunableCall, obstacle: CaptureError | None) -> Candidate:
        """Return a candidate that matched on this call's data. This is the fallback if the reference is in Python."""
        evidence = self.evidence
        for candidate in evidence.ranked(call):
            if candidate in call.agreed and evidence.takes(call, candidate):
                return candidate
        if evidence.rules.function and evidence.next_to_compare(call):
            cause = "here. First make such a call outside CUDA graph capture and jax.jit"
            if obstacle:
                cause = f"since {str(obstacle).rstrip('.')}"
            raise LaunchError(f"{evidence.label}\n  no candidate can be compared with its reference in Python {cause}.")
        raise evidence.no_candidate(call)
