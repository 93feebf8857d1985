"""Defines the calls that an operator gives to the tuner. Its declaration lets it make up calls of other sizes."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._backends.device import Device
from kilnjit._capture import phantoms
from kilnjit._capture.arguments import Array, contiguous_strides, describe
from kilnjit._capture.phantoms import Phantom
from kilnjit._capture.snapshot import StagedCall
from kilnjit._formats.capture import ALIGNMENT
from kilnjit._op import call_arguments, shapes, staged_call
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import BaseFamily, Family
from kilnjit._op.spec import python_name
from kilnjit._op.staged_call import Arguments
from kilnjit._tune import kinds
from kilnjit._tune.call import Call, Candidate
from kilnjit.errors import ArgumentError

_MAX_GROWTH = 2  # A made-up call has at most this many times the real one's bytes, or else at most _SMALL_BYTES.
_SMALL_BYTES = 256 << 20
_MAX_PAIRED = 40  # This many of the likeliest changes are also tried in pairs.


class Contender(NamedTuple):
    operator: _core.Operator  # This is the operator with the candidate's values, and no tuning.
    family: Family


class Context(NamedTuple):
    """What all calls of one tuned family share."""

    family: BaseFamily
    contenders: Mapping[Candidate, Contender]  # The reference comes first.
    device: Device
    hardware: object  # Comparisons on another device count only if this is the same.


class _Change(NamedTuple):
    """How a made-up call differs. A size belongs to a slot, or to an axis of `...`, which is negative here."""

    sizes: Mapping[int, int] = {}
    remainders: Mapping[int, int] = {}  # By an array's position.
    passed: Mapping[int, Any] = {}


class OperatorCall(Call):
    def __init__(self, context: Context, scope: Scope, arrays: Sequence[Array | None], arguments: Arguments) -> None:
        """`arrays` are those that the function would get. An output that the caller has not given is None."""
        super().__init__([], context.device)
        self._context = context
        self._family = family = context.family
        self.scope = scope
        self._arrays = arrays
        self._arguments = arguments
        spec = family.roles.spec
        self._names = [python_name(array.name) for array in spec.arrays]
        others = {name: value for name, value in arguments.keywords.items() if name not in self._names}
        self._passed = call_arguments.match(family, arguments.positional[len(spec.inputs) :], others)
        self._batch = next(
            (
                len(scope.operands[position].shape) - len(array.dimensions)
                for position, array in enumerate(spec.inputs)
                if family.rules.arrays[position].has_batch
            ),
            0,
        )
        self.output_names = [array.name for array in spec.outputs]
        self.fixed_in_place = family.rules.aligned_arrays
        for candidate, contender in context.contenders.items():
            try:
                shapes.check_conditions(contender.family.rules.conditions, scope)
                self.candidates.append(candidate)
            except ArgumentError as error:
                self.refusals[candidate] = error
        seen = list(map(self._as_seen, range(len(arrays))))
        are_exact = [*(False for _ in seen), *family.rules.are_exact]
        self.kind = (_core.kind_of([*seen, *self._passed], are_exact, False), context.hardware)

    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        return self._context.contenders[candidate].family.callable_in(self.scope)

    def check(self, candidate: Candidate) -> None:
        shapes.check_conditions(
            self._context.contenders[candidate].family.variant_in(self.scope).conditions, self.scope
        )

    def stage(self, candidate: Candidate) -> StagedCall:
        operator, family = self._context.contenders[candidate]
        step = operator._bind_for_sandbox(*self._arguments.positional, **self._arguments.keywords)
        if not step._fill_copies() or step._describe()["variant"] is not family.variant_in(self.scope):
            raise ArgumentError("the sandbox would not run the same code as this call.")
        return staged_call.of_step(step)

    def extremes(self) -> tuple[Call, Call]:
        sizes = self._free_sizes
        least = {key: kinds.least_size(size, skip) for skip, (key, size) in enumerate(sizes.items())}
        greatest = {key: kinds.greatest_size(size) for key, size in sizes.items()}
        calls = []
        for new_sizes, other_real in ((least, kinds.least_real), (greatest, kinds.greatest_real)):
            passed = dict(enumerate(map(other_real, self._passed)))
            options = (self._made_up(_Change(chosen, {}, passed)) for chosen in (new_sizes, {}))
            calls.append(next((call for call in options if call and call.kind == self.kind), self))
        return calls[0], calls[1]

    def other_kinds(self) -> Iterator[tuple[Call, bool]]:
        likely, unlikely = self._changes()
        pairs = [
            _Change(*({**one, **other} for one, other in zip(first, second, strict=True)))
            for index, second in enumerate(likely[:_MAX_PAIRED])
            for first in likely[:index]
        ]
        seen = {self.kind}
        for changes in (likely, pairs, unlikely):
            for call in filter(None, map(self._made_up, changes)):
                if call.kind not in seen:
                    seen.add(call.kind)
                    yield call, changes is likely

    def with_arguments(self, replace: Callable[[Any], Any]) -> OperatorCall:
        count = len(self._family.roles.spec.inputs)
        given = []
        for array in map(self._given, range(count)):
            if isinstance(array, Phantom):  # It stands for an array of JAX.
                owner = replace(array.owner)
                given.append(Phantom(describe(owner) or array.array, owner))
            else:
                given.append(replace(array))
        return self._with(given, list(map(replace, self._passed)))

    def run_function(self, function: Callable[..., Any]) -> Any:
        spec = self._family.roles.spec
        outputs = self._names[len(spec.inputs) :]
        positional = [value.owner if isinstance(value, Phantom) else value for value in self._arguments.positional]
        return function(
            *positional, **{name: value for name, value in self._arguments.keywords.items() if name not in outputs}
        )

    def given_array(self, name: str) -> object:
        position = self._family.roles.spec.position_of(name)
        return None if position is None else self._given(position)

    def _given(self, position: int) -> Any:
        positional, keywords = self._arguments
        is_positional = position < min(len(positional), len(self._family.roles.spec.inputs))
        return positional[position] if is_positional else keywords.get(self._names[position])

    def _as_seen(self, position: int) -> Phantom | None:
        """Return what counts of an array for the kind. One that is copied is like a new one."""
        array, shape = self._arrays[position], self.scope.operands[position].shape
        if position < len(self._family.roles.spec.inputs) and not array:
            return None
        if not array:
            array = Array(phantoms.new_address(), "uint8", 1, shape, contiguous_strides(shape, 1), "host", -1, None)
        if not array.is_contiguous and self._family.roles.copies_strided(self._family.rules.arrays[position].name):
            array = array._replace(
                address=array.address * kinds.ALIGNMENT % 2**62, strides=contiguous_strides(shape, array.itemsize)
            )
        return Phantom(array._replace(dtype="other"))

    @functools.cached_property
    def _free_sizes(self) -> dict[int, int]:
        """Return the sizes that can change without another variant having to be built."""
        families = [self._context.contenders[candidate].family for candidate in self.candidates]
        nodes = [node for family in families for expression in family.rules.key for node in expression.node.walk()]
        slots = {slot: self.scope.slots[slot] for slot in range(len(self._family.roles.bound_names))}
        first = next((position for position, rule in enumerate(self._family.rules.arrays) if rule.has_batch), 0)
        sizes = slots | {~axis: size for axis, size in enumerate(self.scope.operands[first].shape[: self._batch])}
        if not nodes:
            return sizes
        return {
            key: size
            for key, size in sizes.items()
            if any(
                self._made_up(_Change({key: other})) for other in (size - 1, size // 2 + 1, size * 2) if other != size
            )
        }

    def _changes(self) -> tuple[list[_Change], list[_Change]]:
        """Return the likely changes, with the likeliest first, and then the less likely ones."""
        axes = [
            [_Change({key: other}) for other in kinds.sizes_in_bucket(size)] for key, size in self._free_sizes.items()
        ]
        axes += [[_Change({key: size * 2}), _Change({key: size // 2})] for key, size in self._free_sizes.items()]
        for index, value in enumerate(self._passed):
            is_real = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
            others: Sequence[Any] = [not value] if isinstance(value, bool) else kinds.REALS if is_real else []
            axes.append([_Change(passed={index: other}) for other in others])
        likely = [change for changes in itertools.zip_longest(*axes) for change in changes if change]
        # These come last, since they are the likeliest to make a candidate fault.
        for remainder in (4, 8, 2, 1):
            movable = [
                position for position, array in enumerate(self._arrays) if array and remainder % array.itemsize == 0
            ]
            likely += [_Change(remainders=dict.fromkeys(group, remainder)) for group in (movable, *zip(movable))]
        neighbours = [
            (key, other) for key, size in self._free_sizes.items() for other in (size // 2, size * 2, size // 4)
        ]
        return likely, [_Change({key: size}) for key, other in neighbours for size in kinds.sizes_in_bucket(other)]

    def _made_up(self, change: _Change) -> OperatorCall | None:
        """Return None for a call that the operator refuses, that is too large, or that needs other variants."""
        try:
            arrays = self._changed_arrays(change)
            passed = [change.passed.get(index, value) for index, value in enumerate(self._passed)]
            call = self._with([array and Phantom(array) for array in arrays], passed)
            shared = [candidate for candidate in call.candidates if candidate in self.candidates]
            if any(call.callable_of(item)._name != self.callable_of(item)._name for item in shared):
                return None
        except ArgumentError:
            return None
        limit = max(_MAX_GROWTH * self._element_count(), _SMALL_BYTES // 4)
        if (
            call.candidates[:1] != shared[:1]
            or not shared
            or not all(math.prod(item.shape) for item, array in zip(call.scope.operands, arrays, strict=True) if array)
            or call._element_count() > limit
        ):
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
        starts: dict[int, int] = {}  # Arrays that start at one address still do.
        arrays: list[Array | None] = []
        for position, (rule, array) in enumerate(zip(self._family.rules.arrays, self._arrays, strict=True)):
            shape = scope.operands[position].shape
            if not rule.has_any_shape:
                batch = [
                    change.sizes.get(~axis, size) for axis, size in enumerate(shape[: self._batch * rule.has_batch])
                ]
                shape = (*batch, *(scope.evaluate(dimension.size) for dimension in rule.dimensions))
            if min(shape, default=0) < 0:
                raise ArgumentError("a size is negative")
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
        keywords = {
            name or "": value
            for name, value in list(zip(family.rules.parameter_names, passed, strict=True))[len(leading) :]
            if value is not _core.DEFERRED
        }
        keywords |= dict(zip(self._names[count:], given[count:], strict=True))
        arrays = [None if value is None else describe(value) for value in given]
        operands = [array and _operand(array) for array in arrays]
        scope = family.bind_shapes(operands, call_arguments.integers(family, passed))
        shapes.check_conditions(family.rules.conditions, scope)
        return OperatorCall(self._context, scope, arrays, Arguments([*given[:count], *leading], keywords))


def _operand(array: Array) -> Operand:
    alignment = math.gcd(array.address, ALIGNMENT)
    return Operand(array.shape, tuple(stride // array.itemsize for stride in array.strides), alignment)


def _strides_like(array: Array, shape: Sequence[int]) -> tuple[int, ...]:
    """Return strides for another shape, with the array's order of axes and the same gaps after each."""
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
