"""Completes the stored outcomes for one key of an operator, by measuring the candidates that have none.

The first candidate that runs is right by definition. A stored outcome counts only if it is in that candidate's group,
which means that the two have been compared. So reordering or removing candidates never leaves a wrong one in charge.
"""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._backends.device import Device
from kilnjit._op.evaluation import Scope
from kilnjit._op.measurement import Candidate, Measurement, Outcome
from kilnjit._op.staged_call import Arguments
from kilnjit._op.stored_outcomes import Key, Storage
from kilnjit._op.tune_spec import TuneSpec
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay.replay import sandbox_for
from kilnjit._system import counters, log
from kilnjit.errors import Error


class Tuner:
    def __init__(self, candidates: Sequence[Candidate], declared: Sequence[str], storage: Storage, key: Key) -> None:
        """`candidates` are those that the call's conditions allow. `declared` has the text of every one, in order."""
        self._candidates = candidates
        self._positions = {text: position for position, text in enumerate(declared)}
        self._storage = storage
        self._key = key
        self.known = storage.read(key)
        self.refusals: dict[str, Error] = {}
        self.measured: set[str] = set()
        self._failed_builds: list[tuple[Recipe, Artifact]] = []

    def remaining(self) -> list[Candidate]:
        """Return the candidates that are not known to be of no use."""
        return [item for item in self._candidates if item.text not in self.refusals and not self._is_dropped(item.text)]

    def missing(self) -> list[Candidate]:
        outcomes = self.known.outcomes
        reference = self._reference()
        if not reference:
            return self.remaining()
        compared = {text for text, outcome in outcomes.items() if outcome.group == outcomes[reference.text].group}
        return [item for item in self.remaining() if item.text not in compared]

    def warn_of_faults(self) -> None:
        """A faulty candidate probably shows a bug, which the others may have too.

        Each fault is reported when it is measured. The first candidate's is reported at every later use as well, since
        the comparison of the others rests on that candidate.
        """
        texts = [item.text for item in self._candidates if item is self._candidates[0] or item.text in self.measured]
        faulty = [text for text in texts if self.known.outcomes.get(text, Outcome()).is_faulty]
        if not faulty:
            return
        outcome = self.known.outcomes[faulty[0]]
        verb = "dropped" if outcome.seconds is None else "found a fault in"
        more = f" {len(faulty) - 1} more failed; print the operator's .tunings to see them." if faulty[1:] else ""
        name = self._candidates[0].family.callee.name
        log.warn(f"tuning {name} {verb} {faulty[0]}: {outcome.problem.rstrip('.')}.{more}")

    def complete(self, tuning: TuneSpec, device: Device, scope: Scope, arguments: Arguments) -> None:
        with self._storage.claim(self._key), sandbox_for(device.target, device.index) as sandbox:
            self.known = self._storage.read(self._key)  # Another rank may have stored it meanwhile.
            stored = dict(self.known.outcomes)
            if not stored:
                sandbox.start()  # It gets ready while the candidates compile.
            # There is a second round if a new first candidate disagrees with the stored ones.
            while missing := self.missing():
                self._measure(missing, Measurement(tuning, arguments, device, sandbox), scope)
            if self.known.outcomes != stored and self._reference():
                self._storage.write(self._key, self.known, self._failed_builds)

    def _is_dropped(self, text: str) -> bool:
        """A disagreement counts against a candidate only if the other is declared before it, and still stands."""
        outcome = self.known.outcomes.get(text)
        if outcome is None or outcome.seconds is not None:
            return False
        other = outcome.disagrees_with
        if not other:
            return True
        is_earlier = other in self._positions and self._positions[other] < self._positions[text]
        return is_earlier and self.known.outcomes.get(other, Outcome()).seconds is not None

    def _reference(self) -> Candidate | None:
        """Return the first candidate that is known to work, unless an earlier one has disagreed with another."""
        for candidate in self.remaining():
            if outcome := self.known.outcomes.get(candidate.text):
                return None if outcome.disagrees_with else candidate
        return None

    def _measure(self, missing: list[Candidate], measurement: Measurement, scope: Scope) -> None:
        outcomes = self.known.outcomes
        reference = self._reference()
        runnable = measurement.build(missing, scope)
        if runnable:
            self.measured.update(candidate.text for candidate in runnable)
            counters.measurements.add(len(runnable))
            measurement.run([*measurement.build([reference], scope), *runnable] if reference else runnable)
        self.refusals |= measurement.refusals
        self._failed_builds += measurement.failed_builds

        group = 1 + max((outcome.group for outcome in outcomes.values()), default=-1)
        scale = 1.0
        if reference and (again := measurement.outcomes.get(reference.text)) and again.seconds:
            # This call may have other sizes than the stored times are for, and the reference relates the two.
            group = outcomes[reference.text].group
            scale = (outcomes[reference.text].seconds or 0.0) / again.seconds
        for text, outcome in measurement.outcomes.items():
            outcomes[text] = outcome._replace(seconds=outcome.seconds and outcome.seconds * scale, group=group)
