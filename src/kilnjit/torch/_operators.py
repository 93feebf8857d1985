"""Defines `custom_op`, which registers an Op, a Function or a Kernel with torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._op.op import BaseOp
from kilnjit.errors import ArgumentError
from kilnjit.torch import _compile_cache, _dispatch, _number_arguments
from kilnjit.torch._callable_operator import CallableOperator
from kilnjit.torch._declared_operator import DeclaredOperator

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef


def custom_op(
    name: str,
    function: BaseOp | Function | Kernel,
    /,
    *,
    outputs: Mapping[str, Callable[..., Any]] | None = None,
    computed: Mapping[str, object] | None = None,
    **launch: object,
) -> CustomOpDef:
    """Register `function` as the operator `name`, such as "mylib::add".

    An Op needs no keywords: its declared shapes and C++ signature give the schema and the fake kernel.

    A Function or Kernel is built now, to learn its signature. The operator takes the C++ parameters, except streams and
    the names in `outputs` and `computed`. `outputs` maps each output parameter to a function that allocates the tensor.
    Each `computed` entry and launch keyword is a constant or a function. All these functions receive the operator's
    arguments by parameter name, as in `outputs={"y": lambda x: torch.empty_like(x)}`.
    """
    import torch

    if not isinstance(function, BaseOp | Function | Kernel):
        raise ArgumentError(f"custom_op needs a kilnjit Op, Function or Kernel, but got {function!r}.")
    if not isinstance(name, str) or name.count("::") != 1:
        raise ArgumentError(f"custom_op needs a name such as 'mylib::add', but got {name!r}.")
    form: DeclaredOperator | CallableOperator
    if not isinstance(function, BaseOp):
        form = CallableOperator(function, outputs or {}, computed or {}, launch)
    elif outputs or computed or launch:
        raise ArgumentError(f"custom_op takes no keywords for {function!r}, since an Op already declares all it needs.")
    else:
        form = DeclaredOperator(function)
    schema = form.schema
    operator = torch.library.custom_op(name, form.run, mutates_args=schema.mutated, schema=schema.text)
    operator.register_fake(form.run_fake)
    _compile_cache.add(name, lambda: [schema.text, form.output_facts()])
    _number_arguments.override_call(operator, form.program, schema.arguments)
    _dispatch.register(operator, schema.mutated, form.run_directly, form.is_native)
    return operator
