"""Turns an operator call on JAX arrays into an XLA FFI call. The FFI handler is in native/core/xla_call.h."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._call import exporters
from kilnjit._call.outputs import numpy_dtype
from kilnjit._jax import mesh
from kilnjit._jax.call import JaxCall, is_traced
from kilnjit._jax.values import pack_values
from kilnjit._model.artifact import Artifact
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.numbers import NUMBER_KINDS
from kilnjit._model.signature import Type
from kilnjit._op import shapes
from kilnjit._op.call_arguments import CONST_ADVICE
from kilnjit._op.evaluation import Scope
from kilnjit._op.family import BaseFamily
from kilnjit._op.rules import ABSENT, ArgumentRule, Variant
from kilnjit._system import hashing
from kilnjit._variables.instance import has_variables
from kilnjit.errors import ArgumentError

_KERNEL_HANDLER = "kilnjit_kernel"
_FUNCTION_HANDLER = "kilnjit_function"
_KEY_DIGITS = 15  # A key with this many hex digits fits in a signed 64-bit XLA attribute.
# Outside jit, XLA compiles a program for each set of scalar values. After this many sets, scalars become an operand.
_MAX_EAGER_PROGRAMS = 4


class XlaBuffer(NamedTuple):
    dtype: str
    itemsize: int
    parameter: int | None
    is_zeroed: bool


class XlaTensorMap(NamedTuple):
    buffer: int
    parameter: int
    arguments: tuple[object, ...]  # Arguments for kilnjit.tensor_map. The first is a placeholder for the array.
    keyword_names: tuple[str, ...]


class XlaCall(NamedTuple):
    """A call, as registered with the FFI handler. native/python/xla.cpp reads these fields by name."""

    label: str
    step: _core.Step  # The bound call, with every argument that is known at trace time already packed.
    buffers: tuple[XlaBuffer, ...]
    maps: tuple[XlaTensorMap, ...]
    stream_parameters: tuple[int, ...]
    success: int | None
    returns_result: bool


class _FfiCall(NamedTuple):
    """A callable that takes the operands, makes the FFI call, and returns the outputs."""

    handler: str
    results: tuple[Any, ...]
    key: int
    values: bytes | None  # The packed sizes and scalars, or None if they are passed as the last operand.

    def __call__(self, *operands: Any) -> list[Any]:
        import jax

        axes = mesh.varying_axes(operands)
        types = [mesh.varying_type(result, axes) for result in self.results]
        attributes: dict[str, Any] = {} if self.values is None else {"values": self.values}
        # A kernel may not treat an extra leading axis as a batch, so vmap must call the kernel once for each item.
        ffi_call = jax.ffi.ffi_call(self.handler, types, vmap_method="sequential")
        return list(ffi_call(*(mesh.varied(operand, axes) for operand in operands), key=self.key, **attributes))


# An FFI key is the integer by which the handler finds a registered call. This maps each key to its Artifact (a built
# binary). If one source file is loaded twice, each load has its own global variables, and so needs its own keys.
_binaries: dict[int, object] = {}
# The FFI key of each registered call, indexed by (binary, the parts of the call other than sizes and scalars).
_keys: dict[tuple[object, object], int] = {}


def run(call: JaxCall) -> Any:
    """Make the call, or add it to the program that JAX is tracing. Return the outputs."""
    import jax

    family, inputs, passed, integers, _ = call
    spec = family.roles.spec
    if not spec.outputs:
        raise ArgumentError(_immutable("it has no outputs"))
    scope, variant, has_work = family.plan(call.operands(), integers)
    _check_suits_jax(family, variant, passed)
    arrays = [array for array in inputs if array is not None]
    results = [
        _result_type(f"the output {use.name}", operand.shape, use.dtype)
        for use, operand in zip(variant.arrays, scope.operands, strict=True)
        if use.is_output
    ]
    output_count = len(results)
    for scratch in variant.scratch:  # XLA allocates scratch arrays as extra results, which are dropped below.
        results.append(_result_type(scratch.name, shapes.scratch_shape(scratch, scope), scratch.dtype))
    if variant.returns_result:
        results.append(_result_type("its result", (), variant.signature.result.dtype))
    if not has_work:
        axes = mesh.varying_axes(arrays)
        outputs = [mesh.varied(jax.numpy.zeros(result.shape, result.dtype), axes) for result in results]
    else:
        ffi_call, data = _prepare(call, variant, scope, tuple(results))
        function = mesh.batchable(ffi_call) if any(map(_is_batched_or_on_mesh, arrays)) else ffi_call
        outputs = function(*arrays, *data)
    outputs = [*outputs[:output_count], *outputs[output_count + len(variant.scratch) :]]
    sharded = mesh.sharded_as_inputs(spec, inputs, outputs)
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
    """Register a call. Return the FFI callable, and any extra operands to pass after the inputs."""
    import numpy

    def register(*_: object) -> tuple[int, bytes]:
        return _register(call.family, variant, scope, call.passed)

    _register_handlers()
    platform = call.family.callee.program.platform
    is_kernel = bool(variant.keyword_names)
    # `register` binds the kernel with no arrays, which loads it on the current GPU. So make the call's GPU current.
    key, values = platform.in_context(call.family.device, register) if is_kernel else register()
    if _passes_values_as_data(call, key, values):
        # The handler blocks to read the values, so use the handler that XLA does not record in a command buffer.
        return _FfiCall(_FUNCTION_HANDLER, results, key, None), [numpy.frombuffer(values, "uint8")]
    return _FfiCall(_KERNEL_HANDLER if is_kernel else _FUNCTION_HANDLER, results, key, values), []


def _passes_values_as_data(call: JaxCall, key: int, values: bytes) -> bool:
    """Say whether to pass the packed sizes and scalars as an operand, instead of compiling them into the program.

    Reading that operand stalls a GPU. So compile in the first few sets of values, or every set under jit on a GPU.
    """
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
        "Make the function write to output arrays, and list those after '->' in the operator's shapes."
    )


def _check_suits_jax(family: BaseFamily, variant: Variant, passed: Sequence[object]) -> None:
    for array, use in zip(family.roles.spec.inputs, variant.arrays, strict=False):
        if use.is_written:
            problem = _immutable(f"it may write to its input {array.name}")
            raise ArgumentError(f"{problem} {CONST_ADVICE}")
    result = variant.signature.result
    if result.kind == "encoded":
        raise ArgumentError(f"it returns a {result.text}, whose memory XLA would never free.")
    if variant.returns_result and (result.kind not in (*NUMBER_KINDS, "status") or result.dtype == "longdouble"):
        raise ArgumentError(f'it returns a {result.text}, which cannot become a JAX array. Declare result="ignore".')
    defaults = {default.position for default in variant.signature.defaults}
    for position, type in enumerate(variant.signature.types):
        rule = variant.arguments[position]
        value = passed[rule.position] if position in family.roles.passed else rule.constant
        is_left_out = value is _core.DEFERRED and position not in defaults and type.kind != "stream"
        problem = "is missing." if is_left_out else _why_not_static(value, rule, type, bool(variant.keyword_names))
        if problem:
            raise ArgumentError(f"argument {variant.signature.label(position)!r} {problem}")


def _why_not_static(value: object, rule: ArgumentRule, type: Type, is_kernel: bool) -> str:
    """Arguments other than input arrays are packed once, at trace time. Return why this one cannot be, or else ""."""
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
        return "may be written to, but JAX would not see the change. Make it an output."
    if is_kernel and type.kind == "pointer" and isinstance(value, dict | tuple | list):
        return "is a pointer to a struct, which JAX would have to copy to each GPU. Make the kernel take it by value."
    return ""


@functools.cache
def _register_handlers() -> None:
    import jax

    handlers = _core.xla_handlers()
    for name, gpu_handler in ((_KERNEL_HANDLER, "recordable"), (_FUNCTION_HANDLER, "gpu")):
        jax.ffi.register_ffi_target(name, handlers["cpu"], platform="cpu")
        jax.ffi.register_ffi_target(name, handlers[gpu_handler], platform="CUDA")


def _register(family: BaseFamily, variant: Variant, scope: Scope, passed: Sequence[object]) -> tuple[int, bytes]:
    """Register a call, apart from its sizes and scalars. Return the FFI key, and the sizes and scalars packed as bytes.

    JAX's persistent cache outlives the process, so the key is a digest of the binary and of everything registered.
    """
    traced = _trace(family, variant, scope, passed)
    bound = traced.step._describe()
    if not bound["platform"].runs_under_jax:
        raise ArgumentError(f"it runs on {bound['platform'].noun}, but JAX cannot put arrays on that kind of device.")
    origin = bound["callable"]._origin(bound["device"] if bound["device"] >= 0 else None)
    _, artifact, entry = origin
    present = [operand for operand, use in zip(scope.operands, variant.arrays, strict=True) if use.dtype != ABSENT]
    scratch_shapes = [shapes.scratch_shape(scratch, scope) for scratch in variant.scratch]
    values = pack_values(bound, [*(operand.shape for operand in present), *scratch_shapes])
    left_out = tuple(value is _core.DEFERRED for value in passed)
    run_time_parts = repr([part for part in traced if part is not traced.step])
    shared = (entry.symbol, tuple(values.kept), left_out, run_time_parts)
    # A binary with no global variables is shared by every load of its source file, so those loads share FFI keys too.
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
        buffers.append(XlaBuffer(use.dtype, DTYPE_SIZES[use.dtype], parameters.get(position), use.is_zeroed))
    scratch_parameters = {rule.position: position for position, rule in enumerate(rules) if rule.source == "scratch"}
    for position, (_, dtype, is_zeroed, _) in enumerate(variant.scratch):
        buffers.append(XlaBuffer(dtype, DTYPE_SIZES[dtype], scratch_parameters.get(position), is_zeroed))
    maps = []
    for position, rule in enumerate(rules):
        if rule.source == "tensor_map":
            array, *keywords = rule.items
            assert isinstance(rule.constant, tuple)
            buffer = len(present) + array.position if array.source == "scratch" else present.index(array.position)
            maps.append(XlaTensorMap(buffer, position, ("array", *map(value_of, keywords)), rule.constant))
    return XlaCall(
        family.callee.label, step, tuple(buffers), tuple(maps), tuple(streams), variant.success, variant.returns_result
    )
