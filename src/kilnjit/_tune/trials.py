"""Defines the results that tuning reports for its candidates, and formats the results as tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MAX_CANDIDATES_IN_ERROR = 10

# Raised by `bind()` and under JAX, which reuse a candidate on new data, if only trivial data has been checked.
NEEDS_REAL_DATA = (
    "this call's inputs are constant or its outputs are all 0 or NaN, so no candidate is known to be right for"
    " other data. First make a call with real data."
)


@dataclass(frozen=True)
class Trial:
    candidate: Mapping[str, Any]
    seconds: float | None  # The median time, or None if the candidate was dropped.
    problem: str  # Why the candidate was dropped, or what is wrong with one that was kept.


@dataclass(frozen=True)
class Tuning:
    """The results for one tuning key. `trials` runs from fastest to slowest, with the dropped candidates last.

    `origin` is "measured" or "stored". If measuring was not allowed, it may be "nearest" (the stored choice with the
    closest sizes was used) or "first" (the first candidate was used).
    """

    key: Mapping[str, int]
    dtypes: tuple[str, ...]
    device: str
    origin: str
    trials: tuple[Trial, ...]

    def __repr__(self) -> str:
        facts = [*(f"{name}={size}" for name, size in self.key.items()), *self.dtypes, self.device]
        return f"{', '.join(facts)}: {self.origin}\n{table(self.trials)}"


class Tunings(list[Tuning]):
    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "nothing has been tuned yet"


def reason(error: Exception) -> str:
    """Return an error's message without the function signature that precedes it."""
    return str(error).splitlines()[-1].strip()


def format_candidate(candidate: Mapping[str, Any]) -> str:
    if not candidate:
        return "as it is"
    return ", ".join(f"{name}={value}" for name, value in candidate.items())


def listing(heading: str, reasons: Iterable[tuple[str, str]]) -> str:
    """Build an error message that lists the first few candidates, each with the reason why it cannot be used."""
    lines = [f"{candidate}: {reason}" for candidate, reason in reasons]
    return "\n    ".join([heading, *lines[:_MAX_CANDIDATES_IN_ERROR]])


def table(ranked_trials: Sequence[Trial]) -> str:
    best_seconds = ranked_trials[0].seconds or 1.0
    rows = [f"{'rank':>4}  {'time':>13}  {'':>7}  candidate"]
    for rank, trial in enumerate(ranked_trials, 1):
        name = format_candidate(trial.candidate)
        if trial.seconds is None:
            rows.append(f"{'-':>4}  {'dropped':>13}  {'':>7}  {name}: {trial.problem}")
        else:
            rows.append(f"{rank:>4}  {trial.seconds * 1e6:>10.1f} us  {trial.seconds / best_seconds:>5.2f} x  {name}")
            rows[-1] += f": {trial.problem}" if trial.problem else ""
    return "\n".join(rows)
