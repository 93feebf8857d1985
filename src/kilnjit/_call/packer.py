"""Lets Python code check and pack a single value, using the C++ code that checks and packs a call's arguments."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit import _core
from kilnjit._call.plan import Plan, make_plan
from kilnjit._model.signature import Signature, Type
from kilnjit.errors import ArgumentError, UnfitError

Complete = Callable[[Plan], Plan]  # Adds value converters, such as from enum names to numbers, to a packing plan.

_VOID = Type("none", "void", "void", 0, 1)


class Packer(_core.Callable):
    """A fake host function with one parameter. It is never called: `bind` alone checks and packs the argument."""

    def __init__(self, type: Type, complete: Complete = lambda plan: plan) -> None:
        self._plan = complete(make_plan(Signature("", _VOID, (type,), ("",)), {}))

    def _prepare(self, values: tuple[object, ...]) -> Plan:
        return self._plan

    def pack(self, value: object, kept: list[_core.Step], is_copied: bool = False) -> bytes:
        """Return the packed bytes, or raise UnfitError. Append to `kept` an object that keeps packed pointers valid.

        Set `is_copied` if the value is an array whose elements the caller is about to copy.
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
