"""Turns a call of an operator with JAX's arrays into a call of XLA's FFI. native/core/xla_call.h runs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._call.outputs import numpy_dtype
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import Family
from kilnjit._op.rules import ArgumentRule, Variant
from kilnjit._system import hashing
from kilnjit.errors import ArgumentError

_KERNEL_TARGET = "kilnjit_kernel"
_FUNCTION_TARGET = "kilnjit_function"
_KEY_DIGITS = 15  # A key of this many hexadecimal digits fits in XLA's signed integer.


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    parameter: int | None
    is_zeroed: bool


class Map(NamedTuple):
    buffer: int
    parameter: int
    arguments: tuple[object, ...]  # These are the arguments of kilnjit.tensor_map. The first stands for the array.
    keyword_names: tuple[str, ...]


class XlaCall(NamedTuple):
    """native/python/xla.cpp reads these fields by name."""

    label: str
    step: _core.Step  # This has packed every argument that is known while the call is traced.
    buffers: tuple[Buffer, ...]
    maps: tuple[Map, ...]
    stream_parameters: tuple[int, ...]


# This has the binary that each key calls into. Two loads of one source have the same content, but each its own globals.
_binaries: dict[int, object] = {}


def is_traced(value: object) -> bool:
    import jax

    return isinstance(value, jax.core.Tracer)


def as_array(name: str, value: Any) -> Any:
    import jax

    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise ArgumentError(f"argument {name!r} needs an array, but got {value!r}.")
    if not all(isinstance(size, int) for size in value.shape):
        raise ArgumentError(f"argument {name!r} has the symbolic shape {value.shape}. JAX must know its sizes.")
    return value if isinstance(value, jax.Array) else jax.numpy.asarray(value)


def device_of(array: Any, is_kernel: bool) -> int:
    """Return the GPU to build for. A traced array has no device yet, so JAX's first one stands for it."""
    import jax

    device = jax.local_devices()[0] if is_traced(array) else next(iter(array.devices()))
    if device.platform == "cpu":
        return 0 if is_kernel else -1
    return int(device.local_hardware_id or 0)


def call(family: Family, inputs: Sequence[Any], passed: Sequence[object], integers: Sequence[int]) -> Any:
    """Return the outputs. In `passed`, an argument that was left out is `_core.DEFERRED`."""
    import jax

    spec = family.roles.spec
    if not spec.outputs:
        raise ArgumentError(_immutable("it has no outputs"))
    operands = [Operand(tuple(array.shape)) for array in inputs]
    scope, variant, has_work = family.plan([*operands, *(None for _ in spec.outputs)], integers)
    _check_suits_jax(family, variant, passed)
    results = []
    for position in range(len(inputs), len(spec.arrays)):
        dtype = numpy_dtype(variant.arrays[position].dtype)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            name = spec.arrays[position].name
            raise ArgumentError(f"the output {name} is {dtype}, which JAX has only if jax_enable_x64 is set.")
        results.append(jax.ShapeDtypeStruct(scope.operands[position].shape, dtype))
    if has_work:
        _register_handlers()
        key = _register(family, variant, scope, passed)
        target = _KERNEL_TARGET if variant.keyword_names else _FUNCTION_TARGET
        # A kernel's leading dimensions need not be independent of each other, so vmap calls it once for each item.
        outputs = jax.ffi.ffi_call(target, results, vmap_method="sequential")(*inputs, key=key)
    else:
        outputs = [jax.numpy.zeros(result.shape, result.dtype) for result in results]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _immutable(problem: str) -> str:
    return (
        f"{problem}, but JAX's arrays cannot be changed in place. "
        "Make each input const, and have the function write outputs, which follow '->' in its shapes."
    )


def _check_suits_jax(family: Family, variant: Variant, passed: Sequence[object]) -> None:
    import jax

    for array, use in zip(family.roles.spec.inputs, variant.arrays, strict=False):
        if use.is_written:
            raise ArgumentError(_immutable(f"it writes to its input {array.name}"))
    if variant.signature.result.kind == "encoded":
        raise ArgumentError(f"it returns a {variant.signature.result.text}, which XLA could not release.")
    defaults = {default.position for default in variant.signature.defaults}
    for position, value in zip(family.roles.passed, passed, strict=True):
        label = f"argument {variant.signature.label(position)!r}"
        if value is _core.DEFERRED:
            if position not in defaults and variant.signature.types[position].kind != "stream":
                raise ArgumentError(f"{label} is missing.")
        elif any(map(is_traced, jax.tree.leaves(value))):
            raise ArgumentError(
                f"{label} is being traced, but only the inputs in its shapes can be. "
                "Mark it static in jax.jit, or take it through a pointer and name it in the shapes."
            )
        elif callable(value):
            raise ArgumentError(f"{label} is a Python function, which cannot be called from XLA.")
        elif variant.arguments[position].source == "written" and value is not None:
            raise ArgumentError(_immutable(f"it may write to {label}"))


@functools.cache
def _register_handlers() -> None:
    import jax

    handlers = _core.xla_handlers()
    for target, gpu_handler in ((_KERNEL_TARGET, "recordable"), (_FUNCTION_TARGET, "gpu")):
        jax.ffi.register_ffi_target(target, handlers["cpu"], platform="cpu")
        jax.ffi.register_ffi_target(target, handlers[gpu_handler], platform="CUDA")


def _register(family: Family, variant: Variant, scope: Scope, passed: Sequence[object]) -> int:
    """Register the call, and return its key.

    JAX's persistent cache outlives the process, so the key is a digest of the binary and of all that was packed.
    """
    traced = _trace(family, variant, scope, passed)
    bound = traced.step._describe()
    if bound["target"] == "npu_host":
        raise ArgumentError("it runs on an NPU, which JAX's arrays are never on.")
    origin = bound["callable"]._origin(bound["device"] if bound["device"] >= 0 else None)
    _, artifact, entry = origin
    # A default argument is part of the binary, and a deferred one has not been packed.
    packed = [data.hex() for value, data in bound["arguments"] if value is not None]
    left_out = [value is _core.DEFERRED for value in passed]
    content = [hashing.digest(artifact.binary), entry.symbol, packed, left_out, bound["launch"], repr(traced[2:])]
    for repeat in itertools.count():
        key = int(hashing.digest_of([content, repeat])[:_KEY_DIGITS], 16)
        if _binaries.setdefault(key, artifact) is artifact:
            break
    _core.register_xla_call(key, traced)
    return key


def _trace(family: Family, variant: Variant, scope: Scope, passed: Sequence[object]) -> XlaCall:
    def value_of(rule: ArgumentRule) -> Any:
        if rule.expression:
            return scope.evaluate(rule.expression)
        if rule.source == "tuple":
            return tuple(map(value_of, rule.items))
        if rule.source == "constant":
            return rule.constant
        if rule.source in ("array", "tensor_map"):
            return _core.DEFERRED
        value = passed[rule.position]
        return _core.DEFERRED if value is None and rule.source == "passed_or_default" else value

    rules = variant.arguments[: len(variant.signature.types)]
    values = list(map(value_of, variant.arguments))
    streams = [position for position, value in enumerate(values) if value is _core.CURRENT_STREAM]
    for position in streams:
        values[position] = _core.DEFERRED
    launch = dict(zip(variant.keyword_names or (), values[len(rules) :], strict=True))
    step = variant.callable.bind(*values[: len(rules)], **launch)

    parameters = {rule.position: position for position, rule in enumerate(rules) if rule.source == "array"}
    buffers = []
    for position, (operand, use) in enumerate(zip(scope.operands, variant.arrays, strict=True)):
        if use.dtype not in DTYPE_SIZES:
            raise ArgumentError(f"{family.rules.arrays[position].name} has a dtype that kilnjit does not know.")
        buffers.append(
            Buffer(operand.shape, use.dtype, DTYPE_SIZES[use.dtype], parameters.get(position), use.is_zeroed)
        )
    maps = []
    for position, rule in enumerate(rules):
        if rule.source == "tensor_map":
            array, *keywords = rule.items
            assert isinstance(rule.constant, tuple)
            maps.append(Map(array.position, position, ("array", *map(value_of, keywords)), rule.constant))
    return XlaCall(family.entry.label, step, tuple(buffers), tuple(maps), tuple(streams))
