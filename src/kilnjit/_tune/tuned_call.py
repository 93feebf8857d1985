"""Wraps a `kilnjit.op` call for the tuner, and derives synthetic calls of other sizes from the op's declared shapes.

A *kind* is a group of similar calls. A *family* holds an op's rules for one device and one set of input dtypes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._devices.device import Device
from kilnjit._model.dtypes import contiguous_strides
from kilnjit._model.formats.capture import ALIGNMENT
from kilnjit._op import call_arguments, shapes
from kilnjit._op.call_arguments import Arguments
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import BaseFamily, Family
from kilnjit._op.spec import python_name
from kilnjit._sandbox.capture import phantoms
from kilnjit._sandbox.capture.arguments import Array, describe
from kilnjit._sandbox.capture.phantoms import Phantom
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._tune import kinds
from kilnjit._tune.call import Candidate, TunableCall
from kilnjit.errors import ArgumentError

_MAX_GROWTH = 2  # A synthetic call may be at most this many times as large as the real call.
_FEW_ELEMENTS = 64 << 20  # A synthetic call with up to this many elements is always allowed.
_MAX_PAIRED = 40  # This many of the likeliest changes to a call are also tried in pairs.


class FamilySetup(NamedTuple):
    """State shared by all calls of a tuned operator with the same input dtypes and device."""

    family: BaseFamily
    families: Mapping[Candidate, Family]  # The reference comes first.
    operators: Mapping[Candidate, _core.Operator]  # For each candidate, an untuned operator with its settings.
    device: Device
    hardware: object  # Part of each call's `kind` key, so that tuning results are reused only on similar devices.


class _Change(NamedTuple):
    """How a synthetic call differs from the real call."""

    sizes: Mapping[int, int] = {}  # New sizes. The key is an index in `Scope.slots`, or ~axis for a batch axis.
    remainders: Mapping[int, int] = {}  # New addresses modulo ALIGNMENT, keyed by the array's position.
    passed: Mapping[int, Any] = {}  # New values, keyed by position among the arguments that follow the inputs.


class OperatorCall(TunableCall):
    may_drop_strides = True  # The operator's declaration computes any stride arguments from the arrays.

    def __init__(self, setup: FamilySetup, scope: Scope, arrays: Sequence[Array | None], arguments: Arguments) -> None:
        """`arrays` lists the inputs and then the outputs, with None for an output that the caller did not pass."""
        super().__init__([], setup.device)
        self._setup = setup
        self._family = family = setup.family
        self.scope = scope
        self._arrays = arrays
        self._arguments = arguments
        spec = family.roles.spec
        self._names = [python_name(array.name) for array in spec.arrays]
        others = {name: value for name, value in arguments.keywords.items() if name not in self._names}
        self._passed = call_arguments.match(family, arguments.positional[len(spec.inputs) :], others)
        self.has_reals = any(map(kinds.is_real, self._passed))
        self.output_names = [array.name for array in spec.outputs]
        self.fixed_in_place = family.rules.aligned_arrays
        for candidate, own_family in setup.families.items():
            try:
                scope.check(own_family.rules.conditions)
                self.candidates.append(candidate)
            except ArgumentError as error:
                self.refusals[candidate] = error
        seen = list(map(self._as_seen, range(len(arrays))))
        values = [*seen, *self._passed]
        are_exact = [False] * len(seen) + list(family.rules.are_exact)
        self.kind = (_core.kind_of(values, are_exact, True), setup.hardware)
        # `kind` depends in part on whether 3, 5 and 7 divide the sizes. `wide_kind` ignores that for the dimensions
        # that the op's shapes name. It cannot for other dimensions, since synthetic calls never vary those.
        unnamed = [array if rule.has_any_shape else None for array, rule in zip(seen, family.rules.arrays, strict=True)]
        odd_factors = _core.kind_of([*unnamed, *self._passed], are_exact, True)
        self.wide_kind = (_core.kind_of(values, are_exact, False), odd_factors, setup.hardware)

    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        return self._setup.families[candidate].callable_in(self.scope)

    def check(self, candidate: Candidate) -> None:
        variant = self._setup.families[candidate].variant_in(self.scope)
        self.scope.check(variant.conditions)

    def stage(self, candidate: Candidate) -> StagedCall:
        operator, family = self._setup.operators[candidate], self._setup.families[candidate]
        step = operator._bind_for_sandbox(*self._arguments.positional, **self._arguments.keywords)
        if not step._fill_copies() or step._describe()["variant"] is not family.variant_in(self.scope):
            raise ArgumentError("the sandbox would not run the same code as this call.")
        return StagedCall(step)

    def extremes(self) -> tuple[TunableCall, TunableCall]:
        sizes = self._free_sizes
        least = {key: kinds.least_size(size, skip) for skip, (key, size) in enumerate(sizes.items())}
        greatest = {key: kinds.greatest_size(size) for key, size in sizes.items()}
        smallest = self._of_this_wide_kind(least, kinds.least_real)
        if smallest:
            smallest.has_least_sizes = True
        largest = self._of_this_wide_kind(greatest, kinds.greatest_real)
        return (
            smallest or self._of_this_wide_kind({}, kinds.least_real) or self,
            largest or self._of_this_wide_kind({}, kinds.greatest_real) or self,
        )

    def other_kinds(self) -> Iterator[tuple[TunableCall, bool]]:
        likely, unlikely = self._changes()
        pairs = [
            _Change(*({**one, **other} for one, other in zip(first, second, strict=True)))
            for index, second in enumerate(likely[:_MAX_PAIRED])
            for first in likely[:index]
            if not any(one.keys() & other.keys() for one, other in zip(first, second, strict=True))
        ]
        seen = {self.wide_kind}
        for changes in (likely, pairs, unlikely):
            for call in filter(None, map(self._made_up, changes)):
                if call.wide_kind not in seen:
                    seen.add(call.wide_kind)
                    yield call, changes is likely

    def with_arguments(self, replace: Callable[[Any], Any]) -> OperatorCall:
        count = len(self._family.roles.spec.inputs)
        given = []
        for array in map(self._given, range(count)):
            if isinstance(array, Phantom):  # A placeholder for a JAX array.
                owner = replace(array.owner)
                given.append(Phantom(describe(owner) or array.array, owner))
            else:
                given.append(replace(array))
        return self._with(given, list(map(replace, self._passed)))

    def run_function(self, function: Callable[..., Any]) -> Any:
        spec = self._family.roles.spec
        outputs = self._names[len(spec.inputs) :]
        positional = [value.owner if isinstance(value, Phantom) else value for value in self._arguments.positional]
        keywords = {name: value for name, value in self._arguments.keywords.items() if name not in outputs}
        return function(*positional, **keywords)

    def given_array(self, name: str) -> object:
        position = self._family.roles.spec.position_of(name)
        return None if position is None else self._given(position)

    def _given(self, position: int) -> Any:
        positional, keywords = self._arguments
        is_positional = position < min(len(positional), len(self._family.roles.spec.inputs))
        return positional[position] if is_positional else keywords.get(self._names[position])

    def _as_seen(self, position: int) -> Phantom | None:
        """Return an array as the C++ function will see it: copied inputs and new outputs are contiguous and aligned."""
        array, shape = self._arrays[position], self.scope.operands[position].shape
        if position < len(self._family.roles.spec.inputs) and not array:
            return None
        if not array:
            array = phantoms.new_array(shape, "uint8", 1, "host", -1)
        if not array.is_contiguous and self._family.roles.copies_strided(self._family.rules.arrays[position].name):
            address = array.address * kinds.ALIGNMENT % 2**62  # A fake address: aligned, and unique to this array.
            array = array._replace(address=address, strides=contiguous_strides(shape, array.itemsize))
        return Phantom(array._replace(dtype="other"))

    @functools.cached_property
    def _free_sizes(self) -> dict[int, int]:
        """Return the sizes that can change without requiring another template instantiation."""
        families = [self._setup.families[candidate] for candidate in self.candidates]
        slots = {slot: self.scope.slots[slot] for slot in range(len(self._family.roles.bound_names))}
        sizes = slots | {~axis: size for axis, size in enumerate(self.scope.batch)}
        if not any(family.rules.key for family in families):
            return sizes
        return {key: size for key, size in sizes.items() if self._can_change(key, size)}

    def _can_change(self, key: int, size: int) -> bool:
        other_sizes = {size - 1, size // 2 + 1, size * 2} - {size}
        return any(self._made_up(_Change({key: other})) for other in other_sizes)

    def _changes(self) -> tuple[list[_Change], list[_Change]]:
        """Return two lists of ways in which a later call may differ: likely (likeliest first), and unlikely."""
        axes = [
            [_Change({key: other}) for other in kinds.sizes_in_bucket(size)] for key, size in self._free_sizes.items()
        ]
        axes += [[_Change({key: size * 2}), _Change({key: size // 2})] for key, size in self._free_sizes.items()]
        for index, value in enumerate(self._passed):
            if isinstance(value, bool):
                axes.append([_Change(passed={index: not value})])
            elif kinds.is_real(value):
                axes.append([_Change(passed={index: other}) for other in kinds.REALS])
        likely = [change for changes in itertools.zip_longest(*axes) for change in changes if change]
        # Misaligned arrays come last, since they are the likeliest to crash the sandbox.
        for remainder in (4, 8, 2, 1):
            movable = [
                position for position, array in enumerate(self._arrays) if array and remainder % array.itemsize == 0
            ]
            likely += [_Change(remainders=dict.fromkeys(group, remainder)) for group in (movable, *zip(movable))]
        neighbours = [
            (key, other) for key, size in self._free_sizes.items() for other in (size // 2, size * 2, size // 4)
        ]
        return likely, [_Change({key: size}) for key, other in neighbours for size in kinds.sizes_in_bucket(other)]

    def _of_this_wide_kind(self, sizes: Mapping[int, int], other_real: Callable[[Any], Any]) -> OperatorCall | None:
        passed = dict(enumerate(map(other_real, self._passed)))
        call = self._made_up(_Change(sizes, {}, passed))
        return call if call and call.wide_kind == self.wide_kind else None

    def _made_up(self, change: _Change) -> OperatorCall | None:
        """Build a synthetic call. Return None if it is invalid, too large, or needs other template instantiations."""
        try:
            arrays = self._changed_arrays(change)
            passed = [change.passed.get(index, value) for index, value in enumerate(self._passed)]
            call = self._with([array and Phantom(array) for array in arrays], passed)
            shared = [candidate for candidate in call.candidates if candidate in self.candidates]
            if any(call.callable_of(item)._name != self.callable_of(item)._name for item in shared):
                return None
        except ArgumentError:
            return None
        has_known_reference = shared and call.candidates[0] is shared[0]
        has_empty_array = any(array and 0 in array.shape for array in arrays)
        is_too_large = call._element_count() > max(_MAX_GROWTH * self._element_count(), _FEW_ELEMENTS)
        if not has_known_reference or has_empty_array or is_too_large:
            return None
        call.candidates, call.has_data = shared, False
        call.label = ", ".join(
            f"{name}{list(array.shape)}" + (" unaligned" if array.address % kinds.ALIGNMENT else "")
            for name, array in zip(self._names, arrays, strict=True)
            if array
        )
        return call

    def _element_count(self) -> int:
        return sum(math.prod(operand.shape) for operand in self.scope.operands)

    def _changed_arrays(self, change: _Change) -> list[Array | None]:
        scope = Scope(list(self.scope.operands))
        scope.slots = self.scope.slots | {key: size for key, size in change.sizes.items() if key >= 0}
        scope.batch = tuple(change.sizes.get(~axis, size) for axis, size in enumerate(self.scope.batch))
        starts: dict[int, int] = {}  # Arrays with the same address in the real call also get the same new address.
        arrays: list[Array | None] = []
        for position, (rule, array) in enumerate(zip(self._family.rules.arrays, self._arrays, strict=True)):
            shape = scope.operands[position].shape if rule.has_any_shape else shapes.shape_of(rule, scope)
            scope.operands[position] = Operand(shape)
            if array:
                remainder = change.remainders.get(position, array.address % ALIGNMENT)
                address = starts.setdefault(array.address, phantoms.new_address() + remainder)
                array = array._replace(address=address, shape=shape, strides=_strides_like(array, shape))
            arrays.append(array)
        return arrays

    def _with(self, given: Sequence[Any], passed: Sequence[Any]) -> OperatorCall:
        family = self._family
        given = [*given, *(None for _ in self._names[len(given) :])]
        count = len(family.roles.spec.inputs)
        leading = list(itertools.takewhile(lambda value: value is not _core.DEFERRED, passed))
        trailing = list(zip(family.rules.parameter_names, passed, strict=True))[len(leading) :]
        keywords = {name or "": value for name, value in trailing if value is not _core.DEFERRED}
        keywords |= dict(zip(self._names[count:], given[count:], strict=True))
        arrays = [None if value is None else describe(value) for value in given]
        operands = [array and _operand(array) for array in arrays]
        scope = family.bind_shapes(operands, call_arguments.integers(family, passed))
        scope.check(family.rules.conditions)
        return OperatorCall(self._setup, scope, arrays, Arguments([*given[:count], *leading], keywords))


def _operand(array: Array) -> Operand:
    alignment = math.gcd(array.address, ALIGNMENT)
    return Operand(array.shape, tuple(stride // array.itemsize for stride in array.strides), alignment)


def _strides_like(array: Array, shape: Sequence[int]) -> tuple[int, ...]:
    """Return strides for a new shape, keeping the array's axis order and the padding after each axis."""
    if array.is_contiguous:
        return contiguous_strides(tuple(shape), array.itemsize)
    strides = list(array.strides)
    old_reach = new_reach = 0
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if stride := abs(strides[axis]):
            new_stride = max(stride + new_reach - old_reach, array.itemsize)
            old_reach, new_reach = stride * array.shape[axis], new_stride * shape[axis]
            strides[axis] = new_stride if strides[axis] > 0 else -new_stride
    return tuple(strides)
