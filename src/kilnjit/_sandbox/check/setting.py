"""Defines Setting: what differs between the runs of a checked call. A correct call gives the same outputs in all."""

from __future__ import annotations

import enum
import sys
from collections.abc import Collection
from typing import NamedTuple

from kilnjit._devices.blocks import Side
from kilnjit._sandbox.check.messages import Placement
from kilnjit._sandbox.margins import POISONS

ALL_REGIONS = range(sys.maxsize)
# Repeated, these bytes read as negative floats, which change a min(). The POISONS (NaN, a huge number) may not.
_NEGATIVE_POISON = 0xFB
_MODEST_NEGATIVE_POISON = 0xC7  # About -100,000. Adding 1 changes it, so `x[i] += 1` in a margin shows.
_DISTINCT_MARGINS = 32


class Part(enum.Enum):
    """Memory whose content a correct call never depends on."""

    AFTER = enum.auto()
    BEFORE = enum.auto()
    GAPS = enum.auto()  # Between the elements of a strided array.
    OUTPUT = enum.auto()  # What an output holds before the call.
    FREED = enum.auto()  # A tensor that the call made, after the call has freed it.
    SHARED_MEMORY = enum.auto()  # GPU shared memory. It has no region, so 0 is used as its region index.


class Change(NamedTuple):
    """Gives some parts of some regions another poison byte."""

    parts: Collection[Part]
    regions: Collection[int] = ALL_REGIONS
    is_negative: bool = False


class Padding(NamedTuple):
    """Replaces the guards with poisoned memory, so that a call which faults can finish."""

    is_far: bool  # Also cover the distant addresses of an overflowed index.
    guarded: frozenset[tuple[int, Side]] = frozenset()  # These sides of these regions keep their guards.


class Setting(NamedTuple):
    placement: Placement
    poison: int = POISONS[0]
    change: Change | None = None
    protects_below: int = sys.maxsize  # A const region's pages are write-protected if its index is below this.
    padding: Padding | None = None
    watched: tuple[int, int] | None = None  # Find out which kernel writes to this (region, offset).
    # If not 0, work on other streams starts this many seconds late, and the outputs are read without waiting for it.
    delay: float = 0.0

    def poison_for(self, part: Part, region: int) -> int:
        """Return the poison byte. Outputs get a different byte, so poison copied into an output counts as a write."""
        poison = _other_poison(self.poison) if part is Part.OUTPUT else self.poison
        is_margin = part in (Part.AFTER, Part.BEFORE)
        if self.change and part in self.change.parts and region in self.change.regions:
            if self.change.is_negative:
                return _MODEST_NEGATIVE_POISON if is_margin else _NEGATIVE_POISON
            poison = _other_poison(poison)
        # A vectorised tail may copy one array's margin into another's, which shows only if the two differ.
        return poison - region % _DISTINCT_MARGINS if is_margin and poison == POISONS[1] else poison


def _other_poison(poison: int) -> int:
    return POISONS[1] if poison == POISONS[0] else POISONS[0]
