"""Checks a call's arrays against their declared shapes, as native/core/shapes.cpp does, but with error messages."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from kilnjit._op.evaluation import Operand, Scope, Size
from kilnjit._op.expressions import INT64
from kilnjit._op.rules import MAX_RANK, ArrayRule, Dimension, FamilyRules, Scratch
from kilnjit.errors import ArgumentError


def bind(
    rules: FamilyRules, input_count: int, given: Sequence[Operand | None], integers: Sequence[Size], new_alignment: int
) -> Scope:
    """Find the size of each named dimension, and check all shapes. Compute the shapes of outputs that are not given."""
    scope = Scope([operand or Operand(()) for operand in given])
    for parameter, value in zip(rules.integers, integers, strict=True):
        scope.slots[parameter.slot] = value
    inputs = [(rule, scope.operands[position].shape) for position, rule in enumerate(rules.arrays[:input_count])]
    for rule, shape in inputs:
        _bind_names(rule, shape, scope)
    for rule, shape in inputs:
        _check_sizes(rule, shape, scope)
    for position in range(input_count, len(rules.arrays)):
        rule = rules.arrays[position]
        if operand := given[position]:
            _check_rank(rule, operand.shape)
            _check_sizes(rule, operand.shape, scope)
        else:
            scope.operands[position] = Operand(shape_of(rule, scope), alignment=new_alignment)
    return scope


def scratch_shape(scratch: Scratch, scope: Scope) -> tuple[Size, ...]:
    dimensions = tuple(Dimension(size, binds=False) for size in scratch.sizes)
    return shape_of(ArrayRule(scratch.name, dimensions), scope)


def _check_rank(rule: ArrayRule, shape: tuple[Size, ...]) -> None:
    count = len(rule.dimensions)
    if len(shape) < count or (len(shape) > count and not (rule.has_batch or rule.has_any_shape)):
        texts = [dimension.size.text for dimension in rule.dimensions]
        declared = ", ".join(["...", *texts] if rule.has_batch else texts)
        wanted = f"at least {count}" if rule.has_batch else count
        raise ArgumentError(
            f"{rule.name} has the shape {shape}, of rank {len(shape)}, but {rule.name}[{declared}] has rank {wanted}."
        )


def _bind_names(rule: ArrayRule, shape: tuple[Size, ...], scope: Scope) -> None:
    _check_rank(rule, shape)
    leading_count = len(shape) - len(rule.dimensions)
    if rule.has_batch and not scope.batch_origin:
        scope.batch, scope.batch_origin = shape[:leading_count], rule.name
    for axis, dimension in enumerate(rule.dimensions, leading_count):
        if dimension.binds:
            scope.slots[dimension.size.node.position] = shape[axis]
            scope.origins[dimension.size.node.position] = rule.name


def _check_sizes(rule: ArrayRule, shape: tuple[Size, ...], scope: Scope) -> None:
    leading = shape[: len(shape) - len(rule.dimensions)]
    if rule.has_batch and (len(leading) != len(scope.batch) or not all(map(_are_equal, leading, scope.batch))):
        raise ArgumentError(
            f"{rule.name} has the leading dimensions {leading}, but ... is {scope.batch}, from {scope.batch_origin}."
        )
    for axis, dimension in enumerate(rule.dimensions, len(leading)):
        size = dimension.size
        wanted = scope.evaluate(size)
        if _are_equal(shape[axis], wanted):
            continue
        on_axis = f" on axis {axis}" if len(shape) > 1 else ""
        if size.node.operation == "number":
            cause = f"it is declared with {wanted}"
        elif size.node.operation in ("slot", "named"):
            cause = scope.clause("", size)
        else:
            cause = f"{size.text} is {wanted}{scope.clause(', since ', size)}"
        raise ArgumentError(f"{rule.name} has {shape[axis]} elements{on_axis}, but {cause}.")


def _are_equal(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    # torch._check makes torch assume that the symbolic sizes are equal. `if a == b` would fail on data-dependent sizes.
    try:
        sys.modules["torch"]._check(a == b)
    except RuntimeError:
        return False
    return True


def shape_of(rule: ArrayRule, scope: Scope) -> tuple[Size, ...]:
    sizes = []
    for dimension in rule.dimensions:
        size = scope.evaluate(dimension.size)
        if isinstance(size, int) and size < 0:
            cause = scope.clause(", since ", dimension.size)
            raise ArgumentError(f"{rule.name} would have {size} elements for {dimension.size.text}{cause}.")
        sizes.append(size)
    shape = (*scope.batch, *sizes) if rule.has_batch else tuple(sizes)
    count = math.prod(max(size, 1) for size in shape if isinstance(size, int))
    if len(shape) > MAX_RANK or count not in INT64:
        raise ArgumentError(f"{rule.name} would have the shape {shape}, which is too large.")
    return shape
