"""Gives a library's kernels and host functions the same `__device__` and `__constant__` variables.

In each CUDA context, the first binary that defines a `__device__` variable is its *holder*. Kernel binaries loaded
later are redirected to the holder's copy. Where redirection is impossible, mirrors.py keeps the copies equal.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from kilnjit import _devices
from kilnjit._cpp import demangling, variables
from kilnjit._cpp.host_image import HostImage
from kilnjit._devices.platform import Platform
from kilnjit._model.artifact import ANY, Access, EntryPoint, VariableUse
from kilnjit._variables import conflicts
from kilnjit._variables.conflicts import User
from kilnjit._variables.instance import Instance
from kilnjit._variables.mirrors import Copies, Location, Use


class _ContextVariables:
    """The variables of one library in one context."""

    def __init__(self, device: int, id: int, locate: Callable[[int, int, Instance, str, str], Location | None]) -> None:
        self.device = device
        self.locate = functools.cache(functools.partial(locate, device, id))
        self.copies = Copies(device, id, self.locate)
        self.first_holders: dict[tuple[object, str, str], Instance] = {}  # By build options, name and source file.
        # For each loaded kernel binary: the holder of each of its redirected variables, by variable name.
        self.holders: dict[Instance, dict[str, Instance]] = {}


class DeviceVariables:
    def __init__(self, has_one_source: bool) -> None:
        self._has_one_source = has_one_source
        self._contexts: dict[int, _ContextVariables] = {}
        self._images: dict[Instance, HostImage] = {}
        self._host_uses: dict[Use, None] = {}  # Past uses by host functions in any context, oldest first.
        self.written: set[str] = set()

    def add_host_code(self, instance: Instance, image: HostImage) -> None:
        self._images[instance] = image

    def uses_of_function(self, instance: Instance, entry: EntryPoint) -> list[Use]:
        """Return a host function's possible uses of device variables, whether direct or by the kernels it launches."""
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
        """Record how a host function may have used variables while the library had only one binary."""
        self._host_uses |= dict.fromkeys(uses)
        for context in self._contexts.values():
            context.copies.add(uses)
        self.written.update(use.variable for use in uses if use.writes)

    def use_function(self, uses: Sequence[Use]) -> None:
        """Record an imminent call of a host function. Update every context, since the function may switch devices."""
        _platform_of(uses).in_context(-1, self._context, for_loading=True)
        self._in_each_context(Copies.add, uses)
        self.written.update(use.variable for use in uses if use.writes)
        for use in uses:
            self._host_uses.pop(use, None)
            self._host_uses[use] = None

    @contextlib.contextmanager
    def mirroring(self, uses: Sequence[Use]) -> Iterator[None]:
        """Wrap a host function's call. First refresh its copies of variables, and afterwards update the others."""
        indirect = [use for use in uses if not use.is_direct]
        self._in_each_context(Copies.fetch, indirect)
        try:
            yield
        finally:
            self._in_each_context(Copies.publish, indirect)

    def use_kernel(self, instance: Instance, entry: EntryPoint, device: int, context_id: int) -> None:
        """Record a kernel's first launch in a context. Must be called before the kernel is loaded in that context."""
        context = self._with_module(instance, device, context_id)
        unit = variables.unit_of(instance.recipe.sources[0])
        report = instance.artifact.report
        constant_symbols = instance.kernels.constants()
        constants = {item.name for item in report.variables if item.symbol in constant_symbols}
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
        """Keep all copies of a variable in sync while Python reads or writes it through a kernel's `Symbol`."""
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
        """Return `unit`, a source file's id. Return "" if there is only one file, or device code is relocatable."""
        return "" if self._has_one_source or instance.recipe.is_relocatable else unit

    def _context(self, device: int, context_id: int) -> _ContextVariables:
        if context_id not in self._contexts:
            context = _ContextVariables(device, context_id, self._locate)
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

    def _with_module(self, instance: Instance, device: int, context_id: int) -> _ContextVariables:
        """Return the context's variables. If the binary is new to the context, redirect it to existing holders."""
        context = self._context(device, context_id)
        if instance.within or instance in context.holders:
            return context
        for host, image in self._images.items():
            for variable in image.device_variables:
                context.first_holders.setdefault((host.meaning, variable.name, self._unit(host, variable.unit)), host)

        unit = self._unit(instance, variables.unit_of(instance.recipe.sources[0]))
        holders = {}
        locations = {}
        for name, symbol, size in _movable_variables(instance):
            holder = context.first_holders.setdefault((instance.meaning, name, unit), instance)
            location = None if holder is instance else context.locate(holder, name, unit)
            if location and location[1] == size:
                holders[name] = holder
                locations[symbol] = location
        if not (locations and instance.kernels.redirect(locations, device, context_id)):
            holders = {}
        for holder in holders.values():
            instance.is_altered = holder.is_altered = True
        context.holders[instance] = holders
        return context

    def _locate(self, device: int, context_id: int, holder: Instance, name: str, unit: str) -> Location | None:
        if holder.is_host_code:
            declared = self._images[holder].device_variables
            wanted_unit = None if self._has_one_source else unit
            found = [item.node for item in declared if item.name == name and wanted_unit in (None, item.unit)]
            return holder.library.device_variable(int(found[0])) if len(found) == 1 else None
        named = [item.symbol for item in holder.artifact.report.variables if item.name == name]
        if len(named) != 1 or _is_of_unknown_source(holder, named[0]):
            return None
        return holder.kernels.variable(named[0], device, context_id)


def _platform_of(uses: Sequence[Use]) -> Platform:
    return _devices.for_recipe(uses[0].holder.recipe)


def _is_of_unknown_source(instance: Instance, symbol: str) -> bool:
    """Say whether a static variable's source file is unknown. Linking several files' device code loses that fact."""
    return len(instance.recipe.sources) > 1 and instance.kernels.is_static(symbol)


def _holder(context: _ContextVariables, instance: Instance, variable: str) -> Instance:
    return instance.within or context.holders[instance].get(variable, instance)


def _uses_of_kernels(instance: Instance, kernels: set[str], everything: Sequence[tuple[str, str]]) -> list[VariableUse]:
    """Return these kernels' variable uses. Assume that unanalysed code writes all the variables in `everything`."""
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


def _movable_variables(instance: Instance) -> Iterator[tuple[str, str, int]]:
    """Yield the name, the symbol and the size of each variable that can be redirected to another binary."""
    report = instance.artifact.report
    used = {use.variable for use in report.variable_uses or ()}
    with_addresses = {use.variable for use in report.variable_uses or () if use.holds_addresses}
    counts = collections.Counter(item.name for item in report.variables)
    sizes = instance.kernels.movable_variables()
    for item in report.variables:
        is_needed = item.is_state or item.name in used or ANY in used
        is_plain = counts[item.name] == 1 and with_addresses.isdisjoint((item.name, ANY))
        if item.symbol in sizes and is_needed and is_plain and not _is_of_unknown_source(instance, item.symbol):
            yield item.name, item.symbol, sizes[item.symbol]
