"""Gives an operator's outputs the types that JAX needs on a mesh of devices.

Under shard_map, an array's type lists the mesh axes along which the array varies. JAX's FFI does not infer these axes
for its results. With the wrong axes, JAX would add or omit a psum in the gradient.

On a mesh with explicit axes, the type also says how each dimension is sharded. FFI results come back unsharded, so they
must be resharded. Otherwise JAX rejects an output where it expects an input's type, as in the carry of a scan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kilnjit._op.spec import ArraySpec, Spec
from kilnjit.errors import ArgumentError

Axes = frozenset[object]


def varying_axes(arrays: Sequence[Any]) -> Axes:
    """Return the mesh axes along which any of the arrays differs from one device to the next."""
    import jax

    types = [jax.typeof(array).manual_axis_type for array in arrays if isinstance(array, jax.core.Tracer)]
    if any(type.unreduced for type in types):
        raise ArgumentError("it got an unreduced array, of which each device has only a part. Apply psum to it first.")
    return frozenset(axis for type in types for axis in type.varying)


def varied(array: Any, axes: Axes) -> Any:
    """Return the array, with `axes` added to the varying mesh axes in its type."""
    import jax

    missing = axes and axes - varying_axes([array])
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def varying_type(result: Any, axes: Axes) -> Any:
    import jax

    if not axes:
        return result
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.sharding.PartitionSpec())
    axis_type = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding, manual_axis_type=axis_type)


def sharded_as_inputs(spec: Spec, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Shard each output dimension like the first sharded input dimension that has the same key in `_dimensions`."""
    import jax

    mesh = None
    splits: dict[object, Any] = {}
    for declared, array in zip(spec.inputs, inputs, strict=True):
        if array is None or not any(parts := jax.typeof(array).sharding.spec):
            continue
        mesh = (jax.typeof(array) if isinstance(array, jax.core.Tracer) else array).sharding.mesh
        for dimension, part in zip(_dimensions(declared, array.ndim), parts, strict=False):
            if part:
                splits.setdefault(dimension, part)
    if not splits:
        return outputs
    sharded = list(outputs)  # The last item may be the C++ return value, which is not in `spec.outputs`.
    for position, declared in enumerate(spec.outputs):
        parts = [splits.get(dimension) for dimension in _dimensions(declared, outputs[position].ndim)]
        if any(parts):
            sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*_without_repeats(parts)))
            sharded[position] = jax.sharding.reshard(outputs[position], sharding)
    return sharded


def _dimensions(declared: ArraySpec, rank: int) -> list[object]:
    """Return a key for each dimension: its position if `...` covers it, or else its size expression, such as `n`."""
    if declared.has_any_shape:
        return []
    return [*range(rank - len(declared.dimensions)), *(size.node for size in declared.dimensions)]


def _without_repeats(parts: Sequence[Any]) -> list[Any]:
    """A mesh axis can shard only one dimension of an array, so replace each later use of an axis with None."""
    used: set[object] = set()
    kept = []
    for part in parts:
        axes = set(part) if isinstance(part, tuple) else {part}
        if used.isdisjoint(axes):
            used |= axes
            kept.append(part)
        else:
            kept.append(None)
    return kept


@functools.lru_cache(maxsize=64)
def batchable(function: Callable[..., list[Any]]) -> Any:
    """Wrap the function so that vmap loops over the batch, and traces the function again for one item.

    The new trace is needed because an item of a sharded batch varies along more mesh axes than the first trace saw.
    The wrapper is jitted and cached. Otherwise vmap and shard_map would recompile it on every call outside jit.
    """
    import jax

    with_rule = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    def for_each_item(size: int, are_batched: Sequence[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
        batches = {index: array for index, array in enumerate(arrays) if are_batched[index]}
        mesh_axis = jax.typeof(next(iter(batches.values()))).sharding.spec[0]
        if mesh_axis is not None:  # A loop cannot run along an axis with explicit sharding.
            batches = {index: _with_first_axis_on(batch, None) for index, batch in batches.items()}

        def call_one(items: dict[int, Any]) -> list[Any]:
            return list(with_rule(*(items.get(index, array) for index, array in enumerate(arrays))))

        outputs = jax.lax.map(call_one, batches)
        if mesh_axis is not None:
            outputs = [_with_first_axis_on(output, mesh_axis) for output in outputs]
        return outputs, [True for _ in outputs]

    with_rule.def_vmap(for_each_item)
    return jax.jit(with_rule)


def _with_first_axis_on(array: Any, mesh_axis: object) -> Any:
    import jax

    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec(mesh_axis)))
