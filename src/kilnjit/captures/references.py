"""What a stored tuning choice remembers of a reference that is a Python function. It is the same in every process."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import numbers
import types
from collections.abc import Iterator
from typing import Any

from kilnjit.callables import Function, Kernel
from kilnjit.signature import dtype_name


def identity(reference: object) -> object:
    """Its code, and the functions and plain values that it reaches by a bare name within its own package."""
    seen: set[int] = set()
    home: list[str] = []

    def of(item: Any) -> object:
        if isinstance(item, numbers.Number | str | bytes | enum.Enum | Function | Kernel | None):
            return repr(item)
        if isinstance(item, set | frozenset):
            return sorted(str(of(member)) for member in item)
        if isinstance(item, types.FunctionType | list | dict):
            if id(item) in seen:
                return "seen"
            seen.add(id(item))
        return [*map(of, parts(item))] or dtype_name(item) or getattr(item, "__qualname__", type(item).__name__)

    def parts(item: Any) -> Iterator[object]:
        if isinstance(item, types.CodeType):
            yield from (item.co_code, item.co_names, item.co_consts)
        elif isinstance(item, types.MethodType):
            yield item.__func__
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, tuple | list | dict):
            yield from item.items() if isinstance(item, dict) else item
        elif callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
            yield item.__wrapped__
        if isinstance(item, types.FunctionType):
            package = item.__globals__.get("__name__", "").partition(".")[0]
            home[:] = home or [package]
            yield item.__code__
            if [package] == home:  # Another library's variables may differ in each process.
                yield from (item.__defaults__, item.__kwdefaults__, *_held(item))
                yield from map(item.__globals__.get, _globals(item.__code__))

    return of(reference)


def _held(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It was never assigned.
            yield cell.cell_contents


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, types.CodeType) else ()
