"""Gives a library's kernels and host functions the same `__device__` and `__constant__` variables.

In each context, the first binary that has a `__device__` variable holds it, and later cubins are redirected there.
Where that is not possible, mirrors.py keeps the copies equal.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence

from kilnjit import _devices
from kilnjit._cpp import demangling, variables
from kilnjit._cpp.host_image import HostImage
from kilnjit._devices.platform import Platform
from kilnjit._model.artifact import ANY, Access, EntryPoint, VariableUse
from kilnjit._system import elf
from kilnjit._variables import conflicts
from kilnjit._variables.conflicts import User
from kilnjit._variables.instance import Instance
from kilnjit._variables.mirrors import Copies, Place, Use

_PRIVATE_SYMBOL = r"__nv_static_|_INTERNAL_|_GLOBAL__N_"


class _Context:
    """The variables of one library in one context."""

    def __init__(self, device: int, id: int, locate: Callable[[int, int, Instance, str, str], Place | None]) -> None:
        self.device = device
        self.locate = functools.cache(functools.partial(locate, device, id))
        self.copies = Copies(device, id, self.locate)
        self.homes: dict[tuple[object, str, str], Instance] = {}  # By meaning, name and unit.
        self.holders: dict[Instance, dict[str, Instance]] = {}  # For each loaded cubin, its redirected variables.


class DeviceVariables:
    def __init__(self, has_one_source: bool) -> None:
        self._has_one_source = has_one_source
        self._contexts: dict[int, _Context] = {}
        self._images: dict[Instance, HostImage] = {}
        self._host_uses: dict[Use, None] = {}  # These have happened, in any context. The latest writes come last.
        self.written: set[str] = set()

    def add_host_code(self, instance: Instance, image: HostImage) -> None:
        self._images[instance] = image

    def uses_of_function(self, instance: Instance, entry: EntryPoint) -> list[Use]:
        """Return what a host function may do, by itself or through the kernels that it may launch."""
        image = self._images[instance]
        reached = image.reached_by(entry)
        function = conflicts.function_of(entry.name)
        own_access = Access.EXPOSES if "cudaGetSymbolAddress" in reached else Access.WRITES
        found = [
            VariableUse(function, variable.name, variable.unit, own_access, False)
            for variable in image.device_variables
            if variable.node in reached
        ]
        kernels = {kernel.name for node, kernel in image.kernels.items() if node in reached}
        if kernels:
            everything = [(variable.name, variable.unit) for variable in image.device_variables]
            found += _uses_of_kernels(instance, kernels, everything)
        return [self._use(instance, function, item, instance, is_direct=False) for item in found]

    def note_earlier(self, uses: Sequence[Use]) -> None:
        """Note what a host function may have done while its binary was the library's only one."""
        self._host_uses |= dict.fromkeys(uses)
        for context in self._contexts.values():
            context.copies.add(uses)
        self.written.update(use.variable for use in uses if use.writes)

    def use_function(self, uses: Sequence[Use]) -> None:
        """Note that a host function is about to be called. It may visit any GPU."""
        _platform_of(uses).in_context(-1, self._context, for_loading=True)
        self._in_each_context(Copies.add, uses)
        self.written.update(use.variable for use in uses if use.writes)
        for use in uses:
            self._host_uses.pop(use, None)
            self._host_uses[use] = None

    @contextlib.contextmanager
    def mirroring(self, uses: Sequence[Use]) -> Iterator[None]:
        """Let a host function see what kernels have written, and let all others see what it writes."""
        indirect = [use for use in uses if not use.is_direct]
        self._in_each_context(Copies.fetch, indirect)
        try:
            yield
        finally:
            self._in_each_context(Copies.publish, indirect)

    def use_kernel(self, instance: Instance, entry: EntryPoint, device: int, context_id: int) -> None:
        """Note a kernel's first launch in a context, before it is loaded there."""
        context = self._with_module(instance, device, context_id)
        unit = variables.unit_of(instance.recipe.sources[0])
        constants = _constants(instance)
        report = instance.artifact.report
        everything = [(item.name, unit) for item in report.variables if item.is_state or report.variable_uses]
        uses = []
        for item in _uses_of_kernels(instance, {demangling.readable(entry.symbol)}, everything):
            if item.variable in constants:
                item = item._replace(access=Access.READS)
            holder = _holder(context, instance, item.variable)
            uses.append(self._use(instance, conflicts.function_of(entry.name), item, holder, is_direct=True))
        context.copies.add(uses)
        self._note_writes(uses)

    @contextlib.contextmanager
    def accessing(
        self, instance: Instance, kernel: str, variable: str, access: int, device: int, context_id: int
    ) -> Iterator[None]:
        """Let a Symbol of a kernel read or write one variable."""
        context = self._with_module(instance, device, context_id)
        item = VariableUse(kernel, variable, variables.unit_of(instance.recipe.sources[0]), access, False)
        holder = _holder(context, instance, variable)
        uses = [self._use(instance, conflicts.function_of(kernel), item, holder, is_direct=False)]
        context.copies.add(uses)
        self._note_writes(uses)
        context.copies.fetch(uses)
        yield
        context.copies.publish(uses)

    def _note_writes(self, uses: Sequence[Use]) -> None:
        for use in uses:
            if use.writes:
                self.written.add(use.variable)
                use.holder.is_altered = True

    def _use(self, instance: Instance, function: str, item: VariableUse, holder: Instance, is_direct: bool) -> Use:
        user = User(function, instance.meaning, self._unit(instance, item.unit))
        return Use(item.variable, user, holder, item.access, is_direct, item.holds_addresses)

    def _unit(self, instance: Instance, unit: str) -> str:
        """Each source has its own variables, unless the device code is linked."""
        return "" if self._has_one_source or instance.recipe.is_relocatable else unit

    def _context(self, device: int, context_id: int) -> _Context:
        if context_id not in self._contexts:
            context = _Context(device, context_id, self._locate)
            latest_first = list(reversed(self._host_uses))
            for use in sorted(latest_first, key=lambda use: not use.writes):
                context.copies.add([use])
            self._contexts[context_id] = context
        return self._contexts[context_id]

    def _in_each_context(self, work: Callable[[Copies, Sequence[Use]], None], uses: Sequence[Use]) -> None:
        def visit(_: int, context_id: int) -> None:
            if context_id in self._contexts:
                work(self._contexts[context_id].copies, uses)

        if uses:
            for device in {context.device for context in self._contexts.values()}:
                _platform_of(uses).in_context(device, visit, for_loading=True)

    def _with_module(self, instance: Instance, device: int, context_id: int) -> _Context:
        """Return the context, after redirecting a cubin that is new there to the variables that others have."""
        context = self._context(device, context_id)
        if instance.within or instance in context.holders:
            return context
        for host, image in self._images.items():
            for stand_in in image.device_variables:
                context.homes.setdefault((host.meaning, stand_in.name, self._unit(host, stand_in.unit)), host)

        unit = self._unit(instance, variables.unit_of(instance.recipe.sources[0]))
        homes = {}
        places = {}
        for name, symbol, size in _movable_variables(instance):
            home = context.homes.setdefault((instance.meaning, name, unit), instance)
            place = None if home is instance else context.locate(home, name, unit)
            if place and place[1] == size:
                homes[name] = home
                places[symbol] = place
        if not (places and instance.kernels.redirect(places, device, context_id)):
            homes = {}
        for home in homes.values():
            instance.is_altered = home.is_altered = True
        context.holders[instance] = homes
        return context

    def _locate(self, device: int, context_id: int, holder: Instance, name: str, unit: str) -> Place | None:
        if holder.is_host_code:
            stand_ins = self._images[holder].device_variables
            wanted_unit = None if self._has_one_source else unit
            found = [item.node for item in stand_ins if item.name == name and wanted_unit in (None, item.unit)]
            return holder.library.device_variable(int(found[0])) if len(found) == 1 else None
        named = [item.symbol for item in holder.artifact.report.variables if item.name == name]
        if len(named) != 1 or _is_of_unknown_source(holder, named[0]):
            return None
        return holder.kernels.variable(named[0], device, context_id)


def _platform_of(uses: Sequence[Use]) -> Platform:
    return _devices.for_recipe(uses[0].holder.recipe)


def _is_of_unknown_source(instance: Instance, symbol: str) -> bool:
    """Say whether a variable is static in one of several sources. A linked cubin does not say in which."""
    return len(instance.recipe.sources) > 1 and bool(re.search(_PRIVATE_SYMBOL, symbol))


def _holder(context: _Context, instance: Instance, variable: str) -> Instance:
    return instance.within or context.holders[instance].get(variable, instance)


def _uses_of_kernels(instance: Instance, kernels: set[str], everything: Sequence[tuple[str, str]]) -> list[VariableUse]:
    """`everything` has the name and unit of each variable. Code that cannot be seen may write any of them."""
    known = instance.artifact.report.variable_uses
    if known is None:
        known = tuple(VariableUse(kernel, ANY, "", Access.WRITES, False) for kernel in kernels)
    found = []
    for use in known:
        if use.kernel in kernels and use.variable == ANY:
            found += [use._replace(variable=name, unit=unit) for name, unit in everything]
        elif use.kernel in kernels:
            found.append(use)
    return found


def _symbols_of(instance: Instance) -> dict[str, elf.ElfSymbol]:
    cubin = next(elf.embedded(instance.artifact.binary), None)
    return {symbol.name: symbol for symbol in cubin.symbols} if cubin else {}


def _constants(instance: Instance) -> set[str]:
    defined = _symbols_of(instance)
    return {item.name for item in instance.artifact.report.variables if _is_constant(defined.get(item.symbol))}


def _is_constant(symbol: elf.ElfSymbol | None) -> bool:
    return bool(symbol and symbol.section and symbol.section.name.startswith(".nv.constant"))


def _movable_variables(instance: Instance) -> Iterator[tuple[str, str, int]]:
    """Yield the name, the symbol and the size of each variable that a cubin could have in another module."""
    report = instance.artifact.report
    used = {use.variable for use in report.variable_uses or ()}
    with_addresses = {use.variable for use in report.variable_uses or () if use.holds_addresses}
    counts = collections.Counter(item.name for item in report.variables)
    defined = _symbols_of(instance)
    for item in report.variables:
        symbol = defined.get(item.symbol)
        is_needed = item.is_state or item.name in used or ANY in used
        is_plain = counts[item.name] == 1 and with_addresses.isdisjoint((item.name, ANY))
        can_move = is_plain and not _is_constant(symbol) and not _is_of_unknown_source(instance, item.symbol)
        if symbol and is_needed and can_move:
            yield item.name, item.symbol, symbol.size
