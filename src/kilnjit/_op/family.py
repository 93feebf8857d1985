"""Defines Family: an operator's rules and variants (template instantiations) for one set of input dtypes and device."""

from __future__ import annotations

import abc
import contextlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kilnjit._api import deduction, prototypes
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._model import template_args
from kilnjit._op import shapes, variants
from kilnjit._op.evaluation import LEAST_ALIGNMENT, Operand, Scope, Size
from kilnjit._op.expressions import INT64, Expression
from kilnjit._op.instantiation import Instantiation
from kilnjit._op.roles import Roles
from kilnjit._op.rules import (
    ABSENT,
    NEW_DEVICE_ALIGNMENT,
    ArgumentRule,
    ArrayRule,
    Dimension,
    FamilyRules,
    IntegerParameter,
    Variant,
)
from kilnjit._op.spec import python_name
from kilnjit.errors import ArgumentError, CompileError


class Callee(NamedTuple):
    """The C++ function or kernel that an operator wraps."""

    callable: Function | Kernel
    name: str
    label: str  # The first line of each error message.

    @property
    def given_arguments(self) -> str:
        return template_args.split_name(self.name)[1]

    @property
    def program(self) -> Program:
        return self.callable._program

    @contextlib.contextmanager
    def labelling_errors(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            if isinstance(error, CompileError) or error._names_operator:
                raise
            raise self.error(str(error)) from None

    def error(self, text: str) -> ArgumentError:
        error = ArgumentError(f"{self.label}\n  {text}")
        error._names_operator = True
        return error


class PlannedCall(NamedTuple):
    scope: Scope
    variant: Variant
    has_work: bool


class BaseFamily(abc.ABC):
    """Plans the calls for one combination of input dtypes and device. A subclass selects each call's variant."""

    callee: Callee
    roles: Roles
    device: int
    rules: FamilyRules
    evident_dtypes: Mapping[str, str]  # By array name: the dtypes that are known without building a variant.

    @abc.abstractmethod
    def variant_in(self, scope: Scope) -> Variant: ...

    def bind_shapes(self, given: Sequence[Operand | None], integers: Sequence[Size]) -> Scope:
        new_alignment = LEAST_ALIGNMENT if self.device < 0 else NEW_DEVICE_ALIGNMENT
        with self.callee.labelling_errors():
            return shapes.bind(self.rules, len(self.roles.spec.inputs), given, integers, new_alignment)

    def output_dtypes(self, scope: Scope) -> list[str]:
        names = [output.name for output in self.roles.spec.outputs]
        if all(name in self.evident_dtypes for name in names):
            return [self.evident_dtypes[name] for name in names]
        return [use.dtype for use in self.variant_in(scope).arrays[len(self.roles.spec.inputs) :]]

    def plan(self, given: Sequence[Operand | None], integers: Sequence[int], must_run: bool = False) -> PlannedCall:
        """Check a call's sizes as the C++ core does.

        If all written arrays are empty, the call and its argument checks may be skipped, unless `must_run` is set.
        """
        scope = self.bind_shapes(given, integers)
        with self.callee.labelling_errors():
            scope.check(self.rules.conditions)
            variant = self.variant_in(scope)
            scope.check(variant.conditions)
            counts = [math.prod(operand.shape) for operand in scope.operands]
            written = [count for count, use in zip(counts, variant.arrays, strict=True) if use.is_written]
            has_work = must_run or any(written) or not written or variant.returns_result
            if has_work:
                self._check_arguments(variant, scope, counts)
        return PlannedCall(scope, variant, has_work)

    def _check_arguments(self, variant: Variant, scope: Scope, counts: Sequence[int]) -> None:
        for scratch in variant.scratch:
            shapes.scratch_shape(scratch, scope)
        for rule in variant.arguments:
            for expression in _expressions_in(rule):
                scope.evaluate(expression)
        if not variant.keyword_names:
            return
        grid = variant.arguments[-len(variant.keyword_names)]
        empty_axis = next((axis for axis in _expressions_in(grid) if scope.evaluate(axis) == 0), None)
        if not empty_axis:
            return
        problem = f"its grid has no blocks{scope.clause(', since ', empty_axis)}"
        present = [count for count, use in zip(counts, variant.arrays, strict=True) if use.dtype != ABSENT]
        if all(present) and not self.rules.integers:
            raise ArgumentError(f"{problem}, although no array is empty. To round a quotient up, use cdiv(a, b).")
        for position in range(len(self.roles.spec.inputs), len(counts)):
            if counts[position] and not variant.arrays[position].is_zeroed:
                name = self.rules.arrays[position].name
                raise ArgumentError(
                    f"{problem}, so nothing would write {name}. Give zeroed=[{name!r}], or launch at least one block."
                )


class Family(BaseFamily):
    def __init__(
        self, callee: Callee, roles: Roles, is_overloaded: bool, input_dtypes: Mapping[str, str], device: int
    ) -> None:
        self.callee = callee
        self.roles = roles
        self.device = device
        self._instantiation = Instantiation(callee.program, roles, input_dtypes, device)
        self._is_overloaded = is_overloaded
        self.evident_dtypes = self._instantiation.dtypes
        self._variants: dict[tuple[int, ...], Variant] = {}
        resolver = self._instantiation.resolver
        self.resolver = resolver
        self._late_conditions = [item for item in roles.spec.conditions if resolver.needs_compiler(item)]
        self.rules = FamilyRules(
            arrays=self._array_rules(),
            parameter_names=tuple(name and sys.intern(python_name(name)) for name in roles.passed_names()),
            integers=tuple(map(self._integer_parameter, roles.integer_names)),
            conditions=tuple(
                resolver.resolve(item) for item in roles.spec.conditions if item not in self._late_conditions
            ),
            key=tuple(self._instantiation.key.values()),
            aligned_arrays=roles.aligned_arrays,
            uses_sms=roles.uses_sms,
        )

    def variant(self, key: tuple[int, ...]) -> Variant:
        """Return the variant for these values of `rules.key`. Build its binary if necessary, but do not load it."""
        if key not in self._variants:
            with self.callee.labelling_errors():
                self._variants.setdefault(key, self._build_variant(key))
        return self._variants[key]

    def variant_in(self, scope: Scope) -> Variant:
        return self.variant(self._key_in(scope))

    def callable_in(self, scope: Scope) -> Function | Kernel:
        """Return the Function or Kernel that the call in `scope` would run. Nothing is built."""
        return self._callable(self._instantiation.arguments_for(self._key_in(scope)))

    def _key_in(self, scope: Scope) -> tuple[int, ...]:
        return tuple(int(scope.evaluate(expression)) for expression in self.rules.key)

    def _callable(self, arguments: Mapping[str, str]) -> Function | Kernel:
        return instance(self.callee, self.roles, self._is_overloaded, self._instantiation, arguments)

    def _array_rules(self) -> tuple[ArrayRule, ...]:
        spec = self.roles.spec
        unbound = set(self.roles.bound_names)
        rules = []
        for array in spec.arrays:
            if self.evident_dtypes.get(array.name) == ABSENT:
                rules.append(ArrayRule(array.name, has_any_shape=True))
                continue
            dimensions = []
            for declared in array.dimensions:
                size = self.resolver.resolve(declared)
                for node in size.node.walk():
                    if node.operation == "alignment":
                        raise size.error("a shape cannot depend on where an array starts.")
                    if node.operation in ("numel", "stride") and node.position >= len(spec.inputs):
                        raise size.error(f"a shape cannot depend on the output {node.name}.")
                binds = size.node.operation == "slot" and size.node.name in unbound and not array.is_optional
                if binds:
                    unbound.remove(size.node.name)
                dimensions.append(Dimension(size, binds))
            rule = ArrayRule(
                name=array.name,
                dimensions=tuple(dimensions),
                has_batch=array.has_batch,
                has_any_shape=array.has_any_shape,
                has_stride_expression=bool(self.roles.stride_axes(array.name, self.roles.all_expressions())),
                named_axes=self.roles.named_axes(array.name),
            )
            rules.append(rule)
        return tuple(rules)

    def _integer_parameter(self, name: str) -> IntegerParameter:
        position = self.roles.parameter_names.index(name)
        literal = prototypes.python_value(self.roles.prototype.defaults.get(position, ""))
        default = int(literal) if isinstance(literal, int) and literal in INT64 else None
        return IntegerParameter(self.roles.passed.index(position), self.roles.slots.index(name), default)

    def _build_variant(self, key: tuple[int, ...]) -> Variant:
        arguments = self._instantiation.arguments_for(key)
        callable = self._callable(arguments)
        if const_names := [array.name for array in self.roles.spec.inputs if array.is_const]:
            callable = type(callable)(self.callee.program, callable._name, const_names)
        return variants.build(callable, self.roles, self.device, self.evident_dtypes, arguments, self._late_conditions)


def instance(
    callee: Callee, roles: Roles, is_overloaded: bool, instantiation: Instantiation, arguments: Mapping[str, str]
) -> Function | Kernel:
    if not is_overloaded and (callee.given_arguments or not roles.prototype.is_template):
        return callee.callable
    overload = template_args.split_name(callee.name)[2]
    name = deduction.variant_name(roles.prototype, instantiation.in_order(arguments), is_overloaded or bool(overload))
    return type(callee.callable)(callee.program, name)


def _expressions_in(rule: ArgumentRule) -> Iterator[Expression]:
    if rule.expression:
        yield rule.expression
    for item in rule.items:
        yield from _expressions_in(item)
