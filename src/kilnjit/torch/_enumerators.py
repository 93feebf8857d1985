"""Lets a torch operator take the name of an enumerator, for which a schema has no type that torch.compile supports."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kilnjit._api import queries
from kilnjit._api.program import Program
from kilnjit.errors import ArgumentError
from kilnjit.torch._schemas import Argument

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


def accept_names(operator: CustomOpDef, program: Program, arguments: Sequence[Argument]) -> None:
    """Make the operator's `__call__` replace each name by its number, before torch's dispatcher sees it."""
    by_position = {position: item.enum for position, item in enumerate(arguments) if item.enum}
    by_keyword = {item.name: item.enum for item in arguments if item.enum}
    if not by_position:
        return
    look_up = functools.cache(functools.partial(_number, program))

    def number(enum: str, name: str) -> object:
        return look_up(enum, name)

    # torch.compiler.assume_constant_result sets this too, but importing Dynamo for it would take a second.
    number._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def converted(value: object, enum: str | None) -> object:
        return number(enum, value) if enum and isinstance(value, str) else value

    def call(self: CustomOpDef, *args: Any, **keywords: Any) -> Any:
        positional = [converted(value, by_position.get(position)) for position, value in enumerate(args)]
        by_name = {name: converted(value, by_keyword.get(name)) for name, value in keywords.items()}
        return self._opoverload(*positional, **by_name)

    operator.__class__ = type(type(operator).__name__, (type(operator),), {"__call__": call})


def _number(program: Program, enum: str, name: str) -> object:
    if not re.fullmatch(r"(\w+::)*\w+", name):
        raise ArgumentError(f"{name!r} is no enumerator of {enum}.")
    scope = enum.removeprefix("const ").removeprefix("enum ")
    return queries.constant(program, f"{scope}::{name.rpartition('::')[2]}")
