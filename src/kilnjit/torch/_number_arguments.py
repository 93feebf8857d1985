"""Overrides a torch operator's `__call__` to handle two kinds of argument before torch's dispatcher sees them.

An enumerator's name is converted to its value, since torch.compile supports no schema type for "str or int". A tensor
that needs a gradient is rejected as a number argument, since torch would convert the tensor and lose the gradient.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kilnjit._api import queries
from kilnjit._api.program import Program
from kilnjit._call.outputs import has_tangent
from kilnjit.errors import ArgumentError
from kilnjit.torch._schemas import SchemaArgument

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


def override_call(operator: CustomOpDef, program: Program, arguments: Sequence[SchemaArgument]) -> None:
    import torch

    reals = [(index, item.name) for index, item in enumerate(arguments) if item.type.startswith(("float", "Scalar"))]
    enum_by_position = {position: item.enum for position, item in enumerate(arguments) if item.enum}
    enum_by_name = {item.name: item.enum for item in arguments if item.enum}
    if not (reals or enum_by_name):
        return
    label = operator._qualname
    dispatch = operator._opoverload._op
    is_compiling = torch.compiler.is_dynamo_compiling
    look_up = functools.cache(functools.partial(_enumerator, program))

    def enumerator(enum: str, name: str) -> object:
        return look_up(enum, name)

    # Same effect as torch.compiler.assume_constant_result, which would spend a second importing Dynamo.
    enumerator._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def converted(value: object, enum: str | None) -> object:
        return enumerator(enum, value) if enum and isinstance(value, str) else value

    def refuse_gradient(name: str, tensor: torch.Tensor) -> None:
        if (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor):
            raise ArgumentError(
                f"{label} takes {name!r} as a number, but got a tensor that needs a gradient, which a number cannot "
                "have. Detach the tensor, or make the C++ parameter a pointer, so that the operator takes a tensor."
            )

    def call(self: CustomOpDef, /, *args: Any, **keywords: Any) -> Any:
        for position, name in reals:
            value = args[position] if position < len(args) else keywords.get(name, 0.0)
            if type(value) is not float and isinstance(value, torch.Tensor):  # The first test is a fast path.
                refuse_gradient(name, value)
        if enum_by_name:
            args = tuple([converted(value, enum_by_position.get(position)) for position, value in enumerate(args)])
            keywords = {name: converted(value, enum_by_name.get(name)) for name, value in keywords.items()}
        # Dynamo must trace the OpOverload. Eager calls skip that Python wrapper, to offset the cost of the checks.
        return (self._opoverload if is_compiling() else dispatch)(*args, **keywords)

    operator.__class__ = type(type(operator).__name__, (type(operator),), {"__call__": call})


def _enumerator(program: Program, enum: str, name: str) -> object:
    if not re.fullmatch(r"(\w+::)*\w+", name):
        raise ArgumentError(f"{name!r} is not an enumerator of {enum}.")
    scope = enum.removeprefix("const ").removeprefix("enum ")
    return queries.constant(program, f"{scope}::{name.rpartition('::')[2]}")
