"""Matches a call's arguments to the parameters of a `kj.op`, when the inputs are JAX arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._call.refusals import show
from kilnjit._op import call_arguments
from kilnjit._op.call_arguments import Arguments
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import BaseFamily
from kilnjit._op.op import BaseOp, dtypes_of
from kilnjit._op.spec import python_name
from kilnjit.errors import ArgumentError


class JaxCall(NamedTuple):
    family: BaseFamily
    inputs: Sequence[Any]
    passed: Sequence[object]  # The arguments after the input arrays, in order. An omitted one is `_core.DEFERRED`.
    integers: Sequence[int]  # The values of the integer arguments that the operator's expressions use.
    others: Arguments  # The same arguments as `passed`, in the form that the caller wrote.

    @property
    def is_traced(self) -> bool:
        return any(map(is_traced, self.inputs))

    def operands(self) -> list[Operand | None]:
        operands = [Operand(() if array is None else tuple(array.shape)) for array in self.inputs]
        given = [*operands, *(None for _ in self.family.roles.spec.outputs)]
        if not self.family.rules.aligned_arrays:
            return given
        # `bind_shapes` assumes more alignment for a None output than XLA guarantees, so give each output an Operand.
        return [Operand(operand.shape) for operand in self.family.bind_shapes(given, self.integers).operands]

    def scope(self) -> Scope:
        scope = self.family.bind_shapes(self.operands(), self.integers)
        scope.check(self.family.rules.conditions)
        return scope


def match_call(op: BaseOp, args: Sequence[Any], given_keywords: Mapping[str, Any]) -> JaxCall:
    keywords = dict(given_keywords)
    names = [python_name(array.name) for array in op._spec.inputs]
    others = args[len(names) :]
    given = [*args[: len(names)], *(keywords.pop(name, None) for name in names[len(args) :])]
    inputs = list(map(_as_array, names, given))
    for output in op._spec.outputs:
        if keywords.pop(python_name(output.name), None) is not None:
            raise ArgumentError(f"cannot write to {output.name}=, since JAX makes every output itself.")
    family = op._family(dtypes_of(inputs), _device_of(inputs[0], op._callee.callable._on_device))
    passed = call_arguments.match(family, others, keywords)
    return JaxCall(family, inputs, passed, call_arguments.integers(family, passed), Arguments(others, keywords))


def is_traced(value: object) -> bool:
    import jax

    return isinstance(value, jax.core.Tracer)


def _as_array(name: str, value: Any) -> Any:
    import jax
    import numpy

    if value is None:
        return None
    if not isinstance(value, jax.Array | numpy.ndarray):
        raise ArgumentError(f"argument {name!r} needs a JAX or NumPy array here, but got {show(value)}.")
    if not all(isinstance(size, int) for size in value.shape):
        raise ArgumentError(f"argument {name!r} has the symbolic shape {value.shape}. JAX must know its sizes.")
    return value if isinstance(value, jax.Array) else jax.numpy.asarray(value)


def _device_of(array: Any, is_kernel: bool) -> int:
    """Return the GPU to build for, or -1 for the host. A traced array has no device, so assume JAX's first device."""
    import jax

    device = jax.local_devices()[0] if array is None or is_traced(array) else next(iter(array.devices()))
    if device.platform == "cpu":
        return 0 if is_kernel else -1
    return int(device.local_hardware_id or 0)
