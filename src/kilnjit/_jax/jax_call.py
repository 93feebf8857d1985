"""Turns a call of an operator with JAX's arrays into a call of XLA's FFI. native/core/xla_call.h runs it."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._call import exporters
from kilnjit._call.outputs import numpy_dtype
from kilnjit._call.refusals import show
from kilnjit._jax import jax_mesh, jax_values
from kilnjit._model.artifact import Artifact
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.numbers import NUMBER_KINDS
from kilnjit._model.signature import Type
from kilnjit._op import shapes
from kilnjit._op.call_arguments import CONST_ADVICE
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import BaseFamily
from kilnjit._op.rules import ABSENT, ArgumentRule, Variant
from kilnjit._sandbox.staged_call import Arguments
from kilnjit._system import hashing
from kilnjit._variables.instance import has_variables
from kilnjit.errors import ArgumentError

_KERNEL_TARGET = "kilnjit_kernel"
_FUNCTION_TARGET = "kilnjit_function"
_KEY_DIGITS = 15  # A key of this many hexadecimal digits fits in XLA's signed integer.
# Outside jit, XLA compiles a program for each distinct call. After this many, one program takes the values as data.
_MAX_EAGER_PROGRAMS = 4


class JaxCall(NamedTuple):
    """A call with JAX's arrays, whose arguments have been matched to the operator's parameters."""

    family: BaseFamily
    inputs: Sequence[Any]
    passed: Sequence[object]  # An argument that was left out is `_core.DEFERRED`.
    integers: Sequence[int]
    others: Arguments  # These are the arguments other than the inputs, as they were given.

    @property
    def is_traced(self) -> bool:
        return any(map(is_traced, self.inputs))

    def operands(self) -> list[Operand | None]:
        operands = [Operand(() if array is None else tuple(array.shape)) for array in self.inputs]
        given = [*operands, *(None for _ in self.family.roles.spec.outputs)]
        if not self.family.rules.aligned_arrays:
            return given
        # XLA promises less alignment for an output than other frameworks do.
        return [Operand(operand.shape) for operand in self.family.bind_shapes(given, self.integers).operands]

    def scope(self) -> Scope:
        scope = self.family.bind_shapes(self.operands(), self.integers)
        shapes.check_conditions(self.family.rules.conditions, scope)
        return scope


class Buffer(NamedTuple):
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
    success: int | None
    returns_result: bool


class _FfiCall(NamedTuple):
    """A function of the operands, which returns the outputs."""

    target: str
    results: tuple[Any, ...]
    key: int
    values: bytes | None  # If it is None, the values are the last operand.

    def __call__(self, *operands: Any) -> list[Any]:
        import jax

        axes = jax_mesh.varying_axes(operands)
        types = [jax_mesh.varying_type(result, axes) for result in self.results]
        attributes: dict[str, Any] = {} if self.values is None else {"values": self.values}
        # A kernel's leading dimensions need not be independent of each other, so vmap calls it once for each item.
        ffi_call = jax.ffi.ffi_call(self.target, types, vmap_method="sequential")
        return list(ffi_call(*(jax_mesh.varied(operand, axes) for operand in operands), key=self.key, **attributes))


# This has the binary behind each key. Two loads of one source need different keys, because each has its own globals.
_binaries: dict[int, object] = {}
# The key of each registered call, by its binary and by what it shares with other calls.
_keys: dict[tuple[object, object], int] = {}


def is_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_traced(value: object) -> bool:
    import jax

    return isinstance(value, jax.core.Tracer)


def as_array(name: str, value: Any) -> Any:
    import jax
    import numpy

    if value is None:
        return None
    if not isinstance(value, jax.Array | numpy.ndarray):
        raise ArgumentError(f"argument {name!r} needs an array of JAX or NumPy here, but got {show(value)}.")
    if not all(isinstance(size, int) for size in value.shape):
        raise ArgumentError(f"argument {name!r} has the symbolic shape {value.shape}. JAX must know its sizes.")
    return value if isinstance(value, jax.Array) else jax.numpy.asarray(value)


def device_of(array: Any, is_kernel: bool) -> int:
    """Return the GPU to build for. A traced array has no device yet, so JAX's first one stands for it."""
    import jax

    device = jax.local_devices()[0] if array is None or is_traced(array) else next(iter(array.devices()))
    if device.platform == "cpu":
        return 0 if is_kernel else -1
    return int(device.local_hardware_id or 0)


def call(matched: JaxCall) -> Any:
    """Return the outputs."""
    import jax

    family, inputs, passed, integers, _ = matched
    spec = family.roles.spec
    if not spec.outputs:
        raise ArgumentError(_immutable("it has no outputs"))
    scope, variant, has_work = family.plan(matched.operands(), integers)
    _check_suits_jax(family, variant, passed)
    arrays = [array for array in inputs if array is not None]
    results = [
        _result_type(f"the output {use.name}", operand.shape, use.dtype)
        for use, operand in zip(variant.arrays, scope.operands, strict=True)
        if use.is_output
    ]
    output_count = len(results)
    for scratch in variant.scratch:  # XLA makes these as further results, which are then dropped.
        results.append(_result_type(scratch.name, shapes.scratch_shape(scratch, scope), scratch.dtype))
    if variant.returns_result:
        results.append(_result_type("its result", (), variant.signature.result.dtype))
    if not has_work:
        axes = jax_mesh.varying_axes(arrays)
        outputs = [jax_mesh.varied(jax.numpy.zeros(result.shape, result.dtype), axes) for result in results]
    else:
        ffi_call, data = _prepare(matched, variant, scope, tuple(results))
        function = jax_mesh.batchable(ffi_call) if any(map(_is_batched_or_on_mesh, arrays)) else ffi_call
        outputs = function(*arrays, *data)
    outputs = [*outputs[:output_count], *outputs[output_count + len(variant.scratch) :]]
    sharded = jax_mesh.sharded_as_inputs(spec, inputs, outputs)
    return sharded[0] if len(sharded) == 1 else tuple(sharded)


def _is_batched_or_on_mesh(array: Any) -> bool:
    import jax

    return is_traced(array) and (hasattr(array, "batch_dim") or not jax.typeof(array).sharding.mesh.empty)


def _result_type(label: str, shape: tuple[int, ...], dtype_name: str) -> Any:
    import jax

    dtype = numpy_dtype(dtype_name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentError(f"{label} is {dtype}, which JAX has only if jax_enable_x64 is set.")
    return jax.ShapeDtypeStruct(shape, dtype)


def _prepare(call: JaxCall, variant: Variant, scope: Scope, results: tuple[Any, ...]) -> tuple[_FfiCall, list[Any]]:
    """Register a call. Return its function, and the operands that follow the inputs."""
    import numpy

    def register(*_: object) -> tuple[int, bytes]:
        return _register(call.family, variant, scope, call.passed)

    _register_handlers()
    is_kernel = bool(variant.keyword_names)
    # No array says which GPU a kernel is loaded on, so the family's is made current.
    key, values = (
        call.family.callee.callable._program.platform.in_context(call.family.device, register)
        if is_kernel
        else register()
    )
    if _passes_values_as_data(call, key, values):
        # The handler waits for the data, so XLA must not record it in a command buffer.
        return _FfiCall(_FUNCTION_TARGET, results, key, None), [numpy.frombuffer(values, "uint8")]
    return _FfiCall(_KERNEL_TARGET if is_kernel else _FUNCTION_TARGET, results, key, values), []


def _passes_values_as_data(call: JaxCall, key: int, values: bytes) -> bool:
    """A GPU must wait to read such data, so the first few values go into the program, as all do under jit there."""
    if call.is_traced and call.family.device >= 0:
        return False
    compiled = _values_in_programs(key, tuple(array.shape for array in call.inputs if array is not None))
    if len(compiled) < _MAX_EAGER_PROGRAMS:
        compiled.add(values)
    return values not in compiled


@functools.lru_cache(maxsize=4096)
def _values_in_programs(key: int, shapes: object) -> set[bytes]:
    return set()


def _immutable(problem: str) -> str:
    return (
        f"{problem}, but JAX's arrays cannot be changed in place. "
        "Have the function write outputs, which follow '->' in its shapes."
    )


def _check_suits_jax(family: BaseFamily, variant: Variant, passed: Sequence[object]) -> None:
    for array, use in zip(family.roles.spec.inputs, variant.arrays, strict=False):
        if use.is_written:
            problem = _immutable(f"it may write to its input {array.name}")
            raise ArgumentError(f"{problem} {CONST_ADVICE}")
    result = variant.signature.result
    if result.kind == "encoded":
        raise ArgumentError(f"it returns a {result.text}, which XLA could not release.")
    if variant.returns_result and (result.kind not in (*NUMBER_KINDS, "status") or result.dtype == "longdouble"):
        raise ArgumentError(f'it returns a {result.text}, which cannot be an array of JAX. Declare result="ignore".')
    defaults = {default.position for default in variant.signature.defaults}
    for position, type in enumerate(variant.signature.types):
        rule = variant.arguments[position]
        value = passed[rule.position] if position in family.roles.passed else rule.constant
        is_left_out = value is _core.DEFERRED and position not in defaults and type.kind != "stream"
        problem = "is missing." if is_left_out else _why_not_static(value, rule, type, bool(variant.keyword_names))
        if problem:
            raise ArgumentError(f"argument {variant.signature.label(position)!r} {problem}")


def _why_not_static(value: object, rule: ArgumentRule, type: Type, is_kernel: bool) -> str:
    """Say why an argument that is not an input cannot be packed once, for every run of a compiled program."""
    import jax

    if rule.source == "tensor_map" or value is None or value is _core.DEFERRED:
        return ""
    leaves = jax.tree.leaves(value)
    if type.kind not in ("pointer", "tensor", "span") and any(map(is_traced, leaves)):
        return "is being traced, but only the inputs in its shapes can be. Mark it static in jax.jit."
    if any(map(exporters.is_array, leaves)):
        return "has an array, which JAX can only pass if the shapes name it. For an optional one, write `?` after it."
    if callable(value):
        return "is a Python function, which cannot be called from XLA."
    if rule.source == "written":
        return "may be written to, which JAX cannot follow. Make it an output."
    if is_kernel and type.kind == "pointer" and isinstance(value, dict | tuple | list):
        return "would need a copy on each GPU. Take the struct by value."
    return ""


@functools.cache
def _register_handlers() -> None:
    import jax

    handlers = _core.xla_handlers()
    for target, gpu_handler in ((_KERNEL_TARGET, "recordable"), (_FUNCTION_TARGET, "gpu")):
        jax.ffi.register_ffi_target(target, handlers["cpu"], platform="cpu")
        jax.ffi.register_ffi_target(target, handlers[gpu_handler], platform="CUDA")


def _register(family: BaseFamily, variant: Variant, scope: Scope, passed: Sequence[object]) -> tuple[int, bytes]:
    """Register what the call shares with those that have other sizes and numbers. Return its key, and its values.

    JAX's persistent cache outlives the process, so the key is a digest of the binary and of all that is registered.
    """
    traced = _trace(family, variant, scope, passed)
    bound = traced.step._describe()
    if not bound["platform"].runs_under_jax:
        raise ArgumentError(f"it runs on {bound['platform'].noun}, which JAX's arrays are never on.")
    origin = bound["callable"]._origin(bound["device"] if bound["device"] >= 0 else None)
    _, artifact, entry = origin
    present = [operand for operand, use in zip(scope.operands, variant.arrays, strict=True) if use.dtype != ABSENT]
    scratch_shapes = [shapes.scratch_shape(scratch, scope) for scratch in variant.scratch]
    values = jax_values.of_call(bound, [*(operand.shape for operand in present), *scratch_shapes])
    left_out = tuple(value is _core.DEFERRED for value in passed)
    run_time_parts = repr([part for part in traced if part is not traced.step])
    shared = (entry.symbol, tuple(values.kept), left_out, run_time_parts)
    # A binary with no variables is loaded once, however often its source is.
    owner = id(artifact) if has_variables(artifact) else artifact.binary
    if (owner, shared) not in _keys:
        if mirror := bound["callable"]._mirror:
            mirror.note_direct_calls()
        key = _new_key(artifact, shared)
        _core.register_xla_call(key, traced)
        _keys[owner, shared] = key
    return _keys[owner, shared], values.data


def _new_key(artifact: Artifact, shared: object) -> int:
    content = [hashing.digest(artifact.binary), shared]
    keys = (int(hashing.digest_of([content, repeat])[:_KEY_DIGITS], 16) for repeat in itertools.count())
    return next(key for key in keys if _binaries.setdefault(key, artifact) is artifact)


def _trace(family: BaseFamily, variant: Variant, scope: Scope, passed: Sequence[object]) -> XlaCall:
    def value_of(rule: ArgumentRule) -> Any:
        if rule.expression:
            return scope.evaluate(rule.expression)
        if rule.source == "tuple":
            return tuple(map(value_of, rule.items))
        if rule.source == "constant":
            return rule.constant
        if rule.source in ("array", "scratch", "tensor_map"):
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
    present = [position for position, use in enumerate(variant.arrays) if use.dtype != ABSENT]
    buffers = []
    for position in present:
        use = variant.arrays[position]
        if use.dtype not in DTYPE_SIZES:
            raise ArgumentError(f"{family.rules.arrays[position].name} has a dtype that kilnjit does not know.")
        if position in parameters:
            step._check_deferred(
                parameters[position], use.dtype, DTYPE_SIZES[use.dtype], scope.operands[position].shape
            )
        buffers.append(Buffer(use.dtype, DTYPE_SIZES[use.dtype], parameters.get(position), use.is_zeroed))
    scratch_parameters = {rule.position: position for position, rule in enumerate(rules) if rule.source == "scratch"}
    for position, (_, dtype, is_zeroed, _) in enumerate(variant.scratch):
        buffers.append(Buffer(dtype, DTYPE_SIZES[dtype], scratch_parameters.get(position), is_zeroed))
    maps = []
    for position, rule in enumerate(rules):
        if rule.source == "tensor_map":
            array, *keywords = rule.items
            assert isinstance(rule.constant, tuple)
            buffer = len(present) + array.position if array.source == "scratch" else present.index(array.position)
            maps.append(Map(buffer, position, ("array", *map(value_of, keywords)), rule.constant))
    return XlaCall(
        family.callee.label, step, tuple(buffers), tuple(maps), tuple(streams), variant.success, variant.returns_result
    )
