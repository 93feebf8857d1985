"""Finds the gradients that an operator would lose, because their tensors are not among its schema's tensors."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kilnjit import _core
from kilnjit._call.outputs import has_tangent
from kilnjit.errors import ArgumentError
from kilnjit.torch._schemas import Argument

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

_REAL = ("float", "Scalar")


def is_within(value: Any) -> bool:
    """Say whether a value is, or holds, a tensor that requires a gradient or has a tangent."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return bool(value.requires_grad or (torch.autograd.forward_ad._current_level >= 0 and has_tangent(value)))
    if isinstance(value, dict | tuple | list):
        return any(map(is_within, value.values() if isinstance(value, dict) else value))
    # A tensor map refers to one object, which is its array.
    return isinstance(value, _core.TensorMap) and is_within(gc.get_referents(value))


def refuse_for_numbers(operator: CustomOpDef, arguments: Sequence[Argument]) -> None:
    """Check the real numbers in the operator's `__call__`. torch makes a tensor a number before any kernel sees it."""
    import torch

    numbers = [(position, item.name) for position, item in enumerate(arguments) if item.type.startswith(_REAL)]
    if not numbers:
        return
    label = operator._qualname
    dispatch = operator._opoverload._op
    is_compiling = torch.compiler.is_dynamo_compiling
    converting: Any = type(operator).__call__ if any(item.enum for item in arguments) else None

    def check(name: str, value: object) -> None:
        if not isinstance(value, torch.Tensor):
            return
        if (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value):
            raise ArgumentError(
                f"{label} takes {name!r} as a number, but got a tensor that needs a gradient, which a number cannot "
                "have. Take it by pointer, as a tensor of the operator, or detach it."
            )

    def call(self: CustomOpDef, /, *args: Any, **keywords: Any) -> Any:
        for position, name in numbers:
            value = args[position] if position < len(args) else keywords.get(name, 0.0)
            if type(value) is not float:
                check(name, value)
        if converting:
            return converting(self, *args, **keywords)
        # Dynamo must see the overload. Other calls skip its Python wrapper, which pays for the check.
        return (self._opoverload if is_compiling() else dispatch)(*args, **keywords)

    operator.__class__ = type(type(operator).__name__, (type(operator),), {"__call__": call})
