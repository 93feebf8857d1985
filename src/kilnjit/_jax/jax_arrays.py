"""Makes the arrays with which a call that came from JAX can be staged for a sandbox."""

from __future__ import annotations

from typing import Any

from kilnjit._jax import jax_call
from kilnjit._model.dtypes import dtype_name
from kilnjit._sandbox.capture import phantoms
from kilnjit._sandbox.capture.arguments import Array, contiguous_strides, describe
from kilnjit._sandbox.capture.phantoms import Phantom
from kilnjit._sandbox.staged_call import Arguments
from kilnjit.errors import CaptureError


def for_sandbox(call: jax_call.JaxCall) -> Arguments:
    """Return a call's arguments with phantoms for its inputs, so that the operator can make outputs like them."""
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
        shape, itemsize = tuple(array.shape), array.dtype.itemsize
        memory = "host" if family.device < 0 else family.callee.callable._program.platform.memory
        layout = (itemsize, shape, contiguous_strides(shape, itemsize), memory, family.device, None)
        return Phantom(Array(phantoms.new_address(), dtype_name(array.dtype) or "other", *layout))

    return Arguments([*map(phantom, call.inputs), *call.others.positional], call.others.keywords)
