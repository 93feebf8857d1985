"""Keeps the copies of device variables equal, in one context.

A `__constant__` variable is part of its module, and the CUDA runtime loads each host library's module by itself. Such
variables have no common address, so they are copied around each host function and each use of a Symbol.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kilnjit import _devices
from kilnjit._model.artifact import Access
from kilnjit._variables import conflicts
from kilnjit._variables.conflicts import User
from kilnjit._variables.instance import Instance

Place = tuple[int, int]  # An address and a size.


class Use(NamedTuple):
    variable: str
    user: User
    holder: Instance  # Its copy is the one that is used.
    access: int
    is_direct: bool  # kilnjit cannot copy around it. That is so for a kernel, and for a call in a CUDA graph.
    holds_addresses: bool = False

    @property
    def writes(self) -> bool:
        return self.access > Access.READS


class Copies:
    """The context must be current in each method."""

    def __init__(self, device: int, context: int, locate: Callable[[Instance, str, str], Place | None]) -> None:
        """`locate` takes a holder, and a variable's name and unit."""
        self._device = device
        self._context = context
        self._locate = locate
        self._uses: dict[str, dict[Use, None]] = collections.defaultdict(dict)
        self._written: set[str] = set()

    def add(self, uses: Sequence[Use]) -> None:
        """Note uses that are about to happen. Raise LoadError if they could not see the earlier ones."""
        new = [use for use in uses if use not in self._uses[use.variable]]
        contested = [use for use in new if use.writes or use.variable in self._written]
        for use in contested:
            self._check(use, self._related(use))
        for use in contested:
            related = self._related(use)
            writers = sorted((other for other in related if other.writes), key=lambda other: not other.is_direct)
            if writers and all(other.holder is not use.holder for other in related):
                self._copy(writers[0], [use])
        for use in new:
            self._uses[use.variable][use] = None
        self._written.update(use.variable for use in new if use.writes)

    def fetch(self, uses: Iterable[Use]) -> None:
        """Bring what kernels have written to another copy."""
        for use in uses:
            writer = next((other for other in self._apart(use) if other.writes and other.is_direct), None)
            if writer:
                self._copy(writer, [use])

    def publish(self, uses: Iterable[Use]) -> None:
        """Bring what these uses may have written to the other copies."""
        for use in uses:
            if use.writes and (others := self._apart(use)):
                self._copy(use, others)

    def _related(self, use: Use) -> list[Use]:
        return [other for other in self._uses[use.variable] if use.user.may_mean_the_same(other.user)]

    def _apart(self, use: Use) -> list[Use]:
        if use.variable not in self._written:
            return []
        return [other for other in self._related(use) if other.holder is not use.holder]

    def _check(self, use: Use, related: Sequence[Use]) -> None:
        group = [use, *related]
        if not any(item.writes for item in group):
            return
        for other in related:
            if other.holder is not use.holder and (why := self._why_apart(use, other, group)):
                raise conflicts.refusal(use.variable, use.user, other.user, why)

    def _why_apart(self, use: Use, other: Use, group: Sequence[Use]) -> str:
        if use.user.meaning != other.user.meaning:
            return conflicts.OTHER_OPTIONS
        if use.user.unit != other.user.unit:
            return "only one of them has its device code linked"
        if any(item.access == Access.EXPOSES for item in group):
            return "each has its own copy, and the address of one has been taken"
        if any(item.holds_addresses for item in group):
            return "it may hold the address of a function or a variable of one binary"
        if use.is_direct and other.is_direct and (use.writes or other.writes):
            return "each has its own copy, and a kernel or a CUDA graph writes one"
        own = self._place(use)
        others = self._place(other)
        if not own or not others or own[1] != others[1]:
            return "its address in one of them cannot be found"
        return ""

    def _place(self, use: Use) -> Place | None:
        return self._locate(use.holder, use.variable, use.user.unit)

    def _copy(self, source: Use, others: Iterable[Use]) -> None:
        origin = self._place(source)
        assert origin is not None
        address, size = origin
        destinations = {place[0] for place in map(self._place, others) if place}
        platform = _devices.for_recipe(source.holder.recipe)
        platform.copy_variable(address, destinations, size, self._device, self._context)
