"""Makes the arrays with which a call that came from JAX can be staged for a sandbox."""

from __future__ import annotations

import ctypes
from typing import Any

from kilnjit._call.outputs import numpy_dtype
from kilnjit._op import jax_call
from kilnjit._op.spec import python_name
from kilnjit._op.staged_call import Arguments

_VERSIONED_CAPSULE = b"dltensor_versioned"
_FLAGS_OFFSET = 24  # The place of `flags` in DLManagedTensorVersioned.
_READ_ONLY = 1


class _Output:
    """Hides that an array is JAX's, so that it is taken as an output. Only the sandbox's copy of it is written."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __dlpack__(self, **keywords: object) -> object:
        capsule = self._array.__dlpack__(**keywords)
        _allow_writes(capsule)
        return capsule

    def __dlpack_device__(self) -> object:
        return self._array.__dlpack_device__()


def _allow_writes(capsule: object) -> None:
    """Clear the flag with which JAX, since 0.12.2, marks what it exports as read-only."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _VERSIONED_CAPSULE)
    except ValueError:  # A capsule from before DLPack 1.0 has no flags.
        return
    ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value &= ~_READ_ONLY


def concrete_arguments(call: jax_call.JaxCall) -> Arguments:
    """Return a call's arguments, with random arrays in place of those that are being traced, and with outputs."""
    import jax
    import numpy

    family, inputs, _, _, others = call
    scope = call.scope()
    devices = jax.local_devices()
    device = next((item for item in devices if item.local_hardware_id == family.device), devices[0])
    if family.device < 0:
        device = jax.local_devices(backend="cpu")[0]
    generator = numpy.random.default_rng(0)

    def concrete(array: Any) -> Any:
        if array is None:
            return None
        if not jax_call.is_traced(array):
            return jax.device_put(array, device)
        if jax.dtypes.issubdtype(array.dtype, numpy.inexact):
            elements = generator.standard_normal(array.shape, "float32")
        else:
            elements = generator.integers(2, size=array.shape)  # Small integers are the likeliest to be valid indices.
        return jax.device_put(numpy.asarray(elements).astype(array.dtype), device)

    keywords = dict(others.keywords)
    operands = scope.operands[len(inputs) :]
    with jax.ensure_compile_time_eval():
        arrays = list(map(concrete, inputs))
        for output, operand, dtype in zip(
            family.roles.spec.outputs, operands, family.output_dtypes(scope), strict=True
        ):
            zeros = numpy.zeros(operand.shape, numpy_dtype(dtype))  # type: ignore[call-overload]
            keywords[python_name(output.name)] = _Output(jax.device_put(zeros, device))
    return Arguments([*arrays, *others.positional], keywords)
