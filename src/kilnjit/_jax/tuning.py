"""For a call on JAX arrays, chooses which of a tuned operator's candidates (configurations) to run."""

from __future__ import annotations

from typing import Any

from kilnjit import _core
from kilnjit._jax import staging
from kilnjit._jax.call import JaxCall
from kilnjit._sandbox.capture import phantoms
from kilnjit._tune import random_arrays
from kilnjit._tune.trials import NEEDS_REAL_DATA
from kilnjit._tune.tuned_call import OperatorCall
from kilnjit._tune.tuned_family import TunedFamily
from kilnjit.errors import ArgumentError

_MAX_CACHED_KINDS = 4096


def with_chosen_family(call: JaxCall) -> JaxCall:
    """Return the call, with its `family` (the rules and variants to use) replaced by that of the chosen candidate."""
    import jax

    family = call.family
    assert isinstance(family, TunedFamily)
    # XLA's buffers are all contiguous and equally aligned, so the choice depends only on shapes and other arguments.
    shapes = tuple(array if array is None else array.shape for array in call.inputs)
    key = (shapes, *call.integers, _core.kind_of(call.passed, family.rules.are_exact, True))
    if key in family.chosen_by_kind:
        return call._replace(family=family.chosen_by_kind[key])
    with jax.ensure_compile_time_eval():
        chosen, decision = family.choose(_call_to_tune(call, family))
    if decision.is_only_for_this_call and call.is_traced and all(0 not in shape for shape in shapes if shape):
        raise ArgumentError(NEEDS_REAL_DATA)
    if decision.revokes_others or len(family.chosen_by_kind) > _MAX_CACHED_KINDS:
        family.chosen_by_kind.clear()
    if decision.is_final:
        family.chosen_by_kind[key] = chosen
    return call._replace(family=chosen)


def _call_to_tune(call: JaxCall, family: TunedFamily) -> OperatorCall:
    import jax.numpy as jnp

    rules = family.tunable.rules
    is_runnable = True
    if call.is_traced and rules.function:
        # The Python function given as `reference=` cannot run on tracers. Random data can replace float inputs, but
        # not integer inputs, where random values may be invalid.
        zeros = [array if array is None else jnp.zeros(array.shape, array.dtype) for array in call.inputs]
        are_floats = all(array is None or jnp.issubdtype(array.dtype, jnp.inexact) for array in zeros)
        is_runnable = are_floats and not rules.as_given
        made: dict[int, Any] = {}
        call = call._replace(inputs=[random_arrays.random_like(array, made) for array in zeros])
    arguments = staging.with_phantoms(call)
    inputs = arguments.positional[: len(call.inputs)]
    arrays = [phantom and phantom.array._replace(address=phantoms.new_address()) for phantom in inputs]
    outputs = [None for _ in family.roles.spec.outputs]
    tuned_call = family.call_of(call.scope(), [*arrays, *outputs], arguments)
    tuned_call.has_data = not call.is_traced
    tuned_call.is_runnable = is_runnable
    return tuned_call
