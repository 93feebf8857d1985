"""Makes random inputs for a Python reference, which can only be given real arrays."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from kilnjit import _core
from kilnjit._call import outputs
from kilnjit._call.exporters import is_array
from kilnjit._sandbox.capture.arguments import describe
from kilnjit._sandbox.comparison.buffers import RANGES
from kilnjit._sandbox.comparison.messages import Style
from kilnjit._sandbox.python_reference import described, span_of
from kilnjit._sandbox.tolerances import is_floating
from kilnjit._tune.call import TunableCall


def with_random_floats(call: TunableCall, made: dict[int, Any]) -> TunableCall:
    return call.with_arguments(lambda value: random_like(value, made, call.may_drop_strides))


def random_like(value: Any, made: dict[int, Any], may_drop_strides: bool = False) -> Any:
    """If `value` is a float array, return a random array of the same shape and dtype. Otherwise return `value`.

    Strided arrays are replaced only with `may_drop_strides`. `made` caches each new array under the old array's
    address. An entry of None there means "do not replace".
    """
    array = describe(value) if is_array(value) else None
    if not (array and is_floating(array.dtype) and array.view().span[1]):
        return value
    if not (array.is_contiguous or may_drop_strides):
        return value
    if array.address not in made:
        jax = sys.modules.get("jax")
        is_jax = jax and isinstance(value, jax.Array)
        new = outputs.empty(sys.modules["numpy"].empty(0, value.dtype) if is_jax else value, array.shape, None)
        span = span_of(described(new))
        elements = ctypes.create_string_buffer(span.size)
        _core.fill_with_reals(ctypes.addressof(elements), span.size, array.dtype, *RANGES[Style.SIGNED], len(made))
        span.device.within(lambda: span.copy_in(ctypes.addressof(elements)))
        span.device.within(span.device.finish)
        made[array.address] = jax.device_put(new, value.sharding) if jax and is_jax else new
    new = made[array.address]
    return new if new is not None and new.shape == value.shape and new.dtype == value.dtype else value
