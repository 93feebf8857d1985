"""Lets Python code have the call core check and pack a single value, just as it would an argument."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit import _core
from kilnjit._call.plan import Plan, make_plan
from kilnjit._model.signature import Signature, Type
from kilnjit.errors import ArgumentError, UnfitError

Complete = Callable[[Plan], Plan]  # Adds the conversions to a plan.

_VOID = Type("none", "void", "void", 0, 1)


class Packer(_core.Callable):
    """Poses as a host function of one parameter. It is bound to get the packed bytes, and never called."""

    def __init__(self, type: Type, complete: Complete = lambda plan: plan) -> None:
        self._plan = complete(make_plan(Signature("", _VOID, (type,), ("",)), {}))

    def _prepare(self, values: tuple[object, ...]) -> Plan:
        return self._plan

    def pack(self, value: object, kept: list[_core.Step], is_copied: bool = False) -> bytes:
        """Return the value's bytes, or raise UnfitError. `kept` receives what keeps their pointers valid.

        `is_copied` says that the caller is about to copy the elements of the value, which is an array.
        """
        try:
            step = self.bind(value)
            if is_copied:
                step._check_copy()
        except ArgumentError as error:
            raise UnfitError(error._about_value) from None
        kept.append(step)
        _, packed = step._describe()["arguments"][0]
        return packed
