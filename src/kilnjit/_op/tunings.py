"""Defines what an operator reports about its tuning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kilnjit._tune import trials
from kilnjit._tune.trials import Trial


@dataclass(frozen=True)
class Tuning:
    """What was tried for one key. `trials` runs from the quickest candidate to the slowest, and then the dropped.

    `origin` is "measured" or "stored". If measuring was not allowed, it may also be "nearest" or "first".
    """

    key: Mapping[str, int]
    dtypes: tuple[str, ...]
    device: str
    origin: str
    trials: tuple[Trial, ...]

    def __repr__(self) -> str:
        facts = [*(f"{name}={size}" for name, size in self.key.items()), *self.dtypes, self.device]
        return f"{', '.join(facts)}: {self.origin}\n{trials.table(self.trials)}"


class Tunings(list[Tuning]):
    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "nothing has been tuned yet"
