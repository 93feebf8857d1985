"""Decides what an operator does with the C++ function's return value: return it, check it as a status, or ignore it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit._api.callables import Function
from kilnjit._api.program import Program
from kilnjit._call import statuses
from kilnjit._call.plan import Plan
from kilnjit._model import numbers
from kilnjit._model.signature import Type
from kilnjit._op.spec import IGNORE, RETURN, Spec
from kilnjit.errors import ArgumentError

if TYPE_CHECKING:
    from kilnjit._api.binary import Binary
    from kilnjit._model.artifact import EntryPoint


class ResultUse(NamedTuple):
    is_returned: bool = False  # The operator returns the C++ return value, after its output arrays if it has any.
    success: int | None = None  # If set, the return value is a status code, and only this code means success.


def use_of(spec: Spec, result: Type) -> ResultUse:
    declared = spec.result
    if declared == IGNORE or (declared is None and result.kind == "none"):
        return ResultUse()
    if result.kind == "none":
        raise ArgumentError(f"returns nothing, so it cannot have result={declared!r}.")
    if declared == RETURN or (declared is None and not spec.outputs):
        return ResultUse(is_returned=True)
    if result.kind == "status":  # kilnjit's C++ core already checks CUDA status codes.
        if declared:
            raise ArgumentError(f"returns a {result.text}, for which success is 0 and not {declared}.")
        return ResultUse()
    if result.kind != "integer":
        raise ArgumentError(
            f'returns a {result.text}, which is not a status. Declare result="return" to get it, or result="ignore".'
        )
    success = int(result.dtype == "bool" if declared is None else declared)
    if success not in _range_of(result):
        raise ArgumentError(f"returns a {result.text}, which can never be result={declared}.")
    return ResultUse(success=success)


def _range_of(integer: Type) -> range:
    if integer.dtype == "bool":
        return range(2)
    count = 1 << 8 * integer.size
    return range(count) if integer.dtype.startswith("u") else range(-count // 2, count // 2)


class OperatorFunction(Function):
    """A Function that applies `change` to each Plan (how to pack and return values), for direct calls and `bind`."""

    def __init__(
        self,
        program: Program,
        name: str | None,
        const_names: Collection[str] = (),
        change: Callable[[Plan], Plan] = lambda plan: plan,
    ) -> None:
        super().__init__(program, name, const_names)
        self._change = change

    def _completed(self, plan: Plan, binary: Binary, entry: EntryPoint) -> Plan:
        return self._changed(super()._completed(plan, binary, entry))

    def _changed(self, plan: Plan) -> Plan:
        def refine(index: int, value: object) -> Plan | None:
            refined = plan.refine(index, value) if plan.refine else None
            return refined and self._changed(refined)

        return self._change(plan)._replace(refine=refine)


def checking_status(function: Function, success: int) -> Function:
    return _with_change(function, lambda plan: statuses.checking(plan, success))


def following(function: Function, outputs: tuple[Any, ...]) -> Function:
    """Wrap `function` to return `(*outputs, result)`. An operator's `bind` uses this."""

    def change(plan: Plan) -> Plan:
        if plan.result.kind not in (*numbers.NUMBER_KINDS, "status"):
            raise ArgumentError(f"{plan.signature}\n  does not support bind(), because its result is not a number.")
        return plan._replace(wrap_result=lambda result: (*outputs, result))

    return _with_change(function, change)


def _with_change(function: Function, change: Callable[[Plan], Plan]) -> Function:
    return OperatorFunction(function._program, function._name, function._const_names, change)
