"""Evaluates the integer expressions given to `kilnjit.op`, such as "cdiv(n, 256)", once their names are resolved.

Ordinary calls use native/core/expression.cpp. This version handles symbolic sizes, JAX tracing and error messages.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kilnjit._op.expressions import INT64, Expression, Node
from kilnjit.errors import ArgumentError

Size = Any  # An int, or a torch.SymInt.
_VALUE_BITS = 63
LEAST_ALIGNMENT = 16  # In bytes. Every framework's new arrays, and all XLA buffers, have at least this alignment.


class Operand(NamedTuple):
    """The properties of an array that expressions can use. `strides` is in elements, or None for a contiguous array."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    alignment: int = LEAST_ALIGNMENT


class Scope:
    """The arrays of one call, and the values of its named dimensions and integers. Each name has a numbered slot."""

    def __init__(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.slots: dict[int, Size] = {}
        self.origins: dict[int, str] = {}  # For each dimension's slot, the array that its size was read from.
        self.batch: tuple[Size, ...] = ()  # The sizes that `...` stands for in the declared shapes.
        self.batch_origin = ""  # The name of the array that `batch` was read from.

    def evaluate(self, expression: Expression) -> Size:
        try:
            return self._value(expression.node)
        except ArithmeticError as error:
            problem = "divides by zero" if isinstance(error, ZeroDivisionError) else str(error)
            text = f"{expression.place} {expression.text!r} {problem}{self.clause(', where ', expression)}."
            raise ArgumentError(text) from None

    def check(self, conditions: Iterable[Expression]) -> None:
        for condition in conditions:
            if self.evaluate(condition) == 0:
                raise ArgumentError(f"needs {condition.text}{self.clause(', but ', condition)}.")

    def clause(self, start: str, expression: Expression) -> str:
        """Return `start` followed by text such as "cols is 64, from x", or "" if the expression uses no names."""
        facts = dict.fromkeys(filter(None, map(self._fact, expression.node.walk())))
        return start + ", and ".join(facts) if facts else ""

    def _fact(self, node: Node) -> str:
        label = {"numel": f"numel({node.name})", "stride": f"stride({node.name}, {node.number})"}
        if not node.name:
            return ""
        if node.operation == "alignment":
            return f"{node.name} is aligned to {self.operands[node.position].alignment} bytes"
        try:
            fact = f"{label.get(node.operation, node.name)} is {self._value(node)}"
        except ArithmeticError:
            return ""
        is_from_array = node.operation == "slot" and node.position in self.origins
        return f"{fact}, from {self.origins[node.position]}" if is_from_array else fact

    def _value(self, node: Node) -> Size:
        match node.operation:
            case "number":
                return node.number
            case "slot":
                return self.slots[node.position]
            case "numel":
                return math.prod(self.operands[node.position].shape)
            case "stride":
                return _stride(self.operands[node.position], node)
            case "alignment":
                return self.operands[node.position].alignment
            case "named":
                return self._value(node.operands[0])
            case "and":
                first = self._value(node.operands[0])
                return self._value(node.operands[1]) if first != 0 else first
            case "or":
                first = self._value(node.operands[0])
                return first if first != 0 else self._value(node.operands[1])
            case "if":
                condition, if_true, if_false = node.operands
                return self._value(if_true if self._value(condition) != 0 else if_false)
        result = _OPERATIONS[node.operation](*map(self._value, node.operands))
        if isinstance(result, int) and result not in INT64:
            raise OverflowError("overflows 64 bits")
        return result


def _stride(operand: Operand, node: Node) -> Size:
    rank = len(operand.shape)
    if not -rank <= node.number < rank:
        raise ArithmeticError(f"asks for axis {node.number} of {node.name}, which has rank {rank}")
    axis = node.number % rank
    return math.prod(operand.shape[axis + 1 :]) if operand.strides is None else operand.strides[axis]


def _bucket(value: Size) -> int:
    power = 1
    while power < value:
        power *= 2
    return power


def _power(base: Size, exponent: Size) -> Size:
    exponent = int(exponent)
    if exponent < 0:
        raise ArithmeticError("has a negative exponent")
    if exponent > _VALUE_BITS + 1:  # Every base but 0, 1 and -1 overflows, and for those only the parity matters.
        exponent = _VALUE_BITS + 1 + exponent % 2
    return base**exponent


def _power_of_two(bits: Size) -> int:
    """Return 2**bits, for a shift. Shifting by more than 64 bits has the same effect as shifting by 64."""
    if bits < 0:
        raise ArithmeticError("shifts by a negative count")
    return 1 << min(int(bits), _VALUE_BITS + 1)


def _extreme(name: str, a: Size, b: Size) -> Size:
    """Return the minimum or the maximum. torch's functions keep a symbolic size symbolic."""
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b) if name == "min" else max(a, b)
    return getattr(sys.modules["torch"], f"sym_{name}")(a, b)


_OPERATIONS: dict[str, Callable[..., Size]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "<<": lambda value, bits: value * _power_of_two(bits),
    ">>": lambda value, bits: value // _power_of_two(bits),
    "&": lambda a, b: int(a) & int(b),
    "|": lambda a, b: int(a) | int(b),
    "^": lambda a, b: int(a) ^ int(b),
    "==": lambda a, b: 1 if a == b else 0,
    "<": lambda a, b: 1 if a < b else 0,
    "cdiv": lambda a, b: (a + b - 1) // b if b > 0 else -(-a // b),
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
    "bucket": _bucket,
}
