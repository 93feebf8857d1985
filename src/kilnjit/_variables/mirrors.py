"""Keeps the copies of a device variable equal, when a library's binaries cannot share the variable at one address.

Code cannot be redirected to another CUDA module's `__constant__` variable. In a host binary, no device variable can be
redirected, because the CUDA runtime loads the module. So the copies are synchronised before and after each host
function call, and each time Python accesses the variable through a `kilnjit.Symbol`.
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

Location = tuple[int, int]  # An address and a size.


class Use(NamedTuple):
    variable: str
    user: User
    holder: Instance  # The loaded binary whose copy of the variable is used.
    access: int
    is_direct: bool  # True for a kernel launch or a CUDA graph. These run without the copies being synchronised.
    holds_addresses: bool = False

    @property
    def writes(self) -> bool:
        return self.access > Access.READS


class Copies:
    """Tracks the copies of device variables in one context. That context must be current during every method call."""

    def __init__(self, device: int, context: int, locate: Callable[[Instance, str, str], Location | None]) -> None:
        """`locate(holder, variable, unit)` finds one binary's copy of a variable. `unit` identifies a source file."""
        self._device = device
        self._context = context
        self._locate = locate
        self._uses: dict[str, dict[Use, None]] = collections.defaultdict(dict)
        self._written: set[str] = set()

    def add(self, uses: Sequence[Use]) -> None:
        """Record upcoming uses. Raise LoadError if a use's copy cannot be kept equal to those of earlier uses."""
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
        """Call before `uses` run. Bring their copies up to date with what kernels have written to other copies."""
        for use in uses:
            writer = next((other for other in self._with_other_holders(use) if other.writes and other.is_direct), None)
            if writer:
                self._copy(writer, [use])

    def publish(self, uses: Iterable[Use]) -> None:
        """Call after `uses` have run. Propagate their possible writes to the other copies."""
        for use in uses:
            if use.writes and (others := self._with_other_holders(use)):
                self._copy(use, others)

    def _related(self, use: Use) -> list[Use]:
        return [other for other in self._uses[use.variable] if use.user.expects_to_share(other.user)]

    def _with_other_holders(self, use: Use) -> list[Use]:
        if use.variable not in self._written:
            return []
        return [other for other in self._related(use) if other.holder is not use.holder]

    def _check(self, use: Use, related: Sequence[Use]) -> None:
        group = [use, *related]
        if not any(item.writes for item in group):
            return
        for other in related:
            if other.holder is not use.holder and (why := self._why_not_shareable(use, other, group)):
                raise conflicts.refusal(use.variable, use.user, other.user, why)

    def _why_not_shareable(self, use: Use, other: Use, group: Sequence[Use]) -> str:
        if use.user.meaning != other.user.meaning:
            return conflicts.OTHER_OPTIONS
        if use.user.unit != other.user.unit:
            return "only one of the binaries has relocatable device code"
        if any(item.access == Access.EXPOSES for item in group):
            return "each binary has its own copy, and the address of one has been taken"
        if any(item.holds_addresses for item in group):
            return "it may hold the address of a function or a variable inside one of the binaries"
        if use.is_direct and other.is_direct and (use.writes or other.writes):
            return "each binary has its own copy, and a kernel or a CUDA graph writes to one of the copies"
        own = self._location(use)
        others = self._location(other)
        if not own or not others or own[1] != others[1]:
            return "its address in one of the binaries cannot be found"
        return ""

    def _location(self, use: Use) -> Location | None:
        return self._locate(use.holder, use.variable, use.user.unit)

    def _copy(self, source: Use, others: Iterable[Use]) -> None:
        origin = self._location(source)
        assert origin is not None
        address, size = origin
        destinations = {location[0] for location in map(self._location, others) if location}
        platform = _devices.for_recipe(source.holder.recipe)
        platform.copy_variable(address, destinations, size, self._device, self._context)
