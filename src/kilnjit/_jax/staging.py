"""Prepares a call on JAX arrays to run in a sandbox process, for checking or tuning."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import start_observing_if_asked
from kilnjit._jax.call import JaxCall, match_call
from kilnjit._model.dtypes import dtype_name
from kilnjit._op.call_arguments import Arguments
from kilnjit._op.op import BaseOp
from kilnjit._op.spec import python_name
from kilnjit._sandbox import tally
from kilnjit._sandbox.capture import phantoms, sessions
from kilnjit._sandbox.capture.arguments import describe
from kilnjit._sandbox.capture.phantoms import Phantom
from kilnjit._system import log, settings
from kilnjit.errors import ArgumentError, CaptureError


def bind_to_check(op: BaseOp, args: Sequence[Any], keywords: Mapping[str, Any]) -> _core.Step:
    """Bind a call for `kilnjit.check`. The arrays may come from JAX or from any other framework."""
    jax = sys.modules.get("jax")
    first = args[0] if args else keywords.get(python_name(op._spec.inputs[0].name))
    if jax and isinstance(first, jax.Array):
        with op._callee.labelling_errors():
            call = match_call(op, args, keywords)
            if call.is_traced:
                raise ArgumentError("cannot be checked while JAX traces it. Pass real arrays.")
            args, keywords = with_phantoms(call)
    return op._bind_for_sandbox(*args, **keywords)


def check_if_asked(op: BaseOp, call: JaxCall) -> None:
    """Check the call if KILNJIT_CHECK is set. XLA bypasses the hook in the C++ core that checks other calls."""
    if not sessions.guard and settings.is_set("KILNJIT_CHECK"):
        start_observing_if_asked()
    if not sessions.guard:
        return
    if call.is_traced:
        name = op._callee.name
        tally.count_unchecked(name, "JAX traced it")
        log.warn_once(("traced", name), f"{name} is not checked while JAX traces it. Use jax.disable_jit().")
        return
    args, keywords = with_phantoms(call)
    step = op._bind_for_sandbox(*args, **keywords)
    if step._fill_copies():
        sessions.guard(step)


def with_phantoms(call: JaxCall) -> Arguments:
    """Return the arguments with a Phantom (placeholder array) for each input, so that the outputs are Phantoms too."""
    import jax

    family = call.family
    devices = jax.local_devices(backend="cpu" if family.device < 0 else None)
    device = next((item for item in devices if item.local_hardware_id == family.device), devices[0])

    def phantom(array: Any) -> Phantom | None:
        if array is None:
            return None
        if not call.is_traced:
            placed = jax.device_put(array, device).block_until_ready()
            described = describe(placed)
            if not described:
                raise CaptureError(f"JAX does not give the address of its {array.dtype} array")
            return Phantom(described, owner=placed)
        memory = "host" if family.device < 0 else family.callee.program.platform.memory
        dtype = dtype_name(array.dtype) or "other"
        return Phantom(phantoms.new_array(tuple(array.shape), dtype, array.dtype.itemsize, memory, family.device))

    return Arguments([*map(phantom, call.inputs), *call.others.positional], call.others.keywords)
