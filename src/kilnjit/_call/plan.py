"""Turns a signature into a Plan, which tells the call core how to check and pack a call's arguments.

native/python/plan.cpp reads the fields of Plan and Parameter by name.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._call.signature import Signature, Type, vector_element

# A pointer to one of these says nothing about the type of its elements.
_UNTYPED = ("void", "byte", "char", "struct")
# A parameter takes arrays of its own dtype, unless it is listed here.
_ACCEPTED = {
    **dict.fromkeys(_UNTYPED, ("any",)),
    "address": ("address", "int64", "uint64"),
    "object": ("record", "uint8"),
    "library_class": ("record",),
    "function": (),
}
# The `dtypes=` option can give a parameter of one of these types a more exact one.
_NARROWABLE = (*_UNTYPED, "object", "library_class", "uint16")
_FLOATS = tuple(name for name in DTYPE_SIZES if "float" in name)
_ADDRESS_SIZE = 8


class Parameter(NamedTuple):
    """How the call core checks and packs one argument, or unpacks the result."""

    name: str | None
    kind: str  # See Type.kind.
    dtype: str
    accepted_dtypes: tuple[str, ...]  # An array must have one of these. "any" stands for all.
    warned_dtypes: tuple[str, ...]  # An array with one of these is accepted after a warning.
    size: int  # The packed argument takes this many bytes.
    align: int  # A pointer's address, or a value's place in the frame, must be a multiple of this.
    rank: int  # This and the next field are for a kilnjit::Tensor.
    element_size: int
    is_written: bool
    takes_stream: bool
    takes_text: bool


class Plan(NamedTuple):
    signature: Signature
    # This says what is called. It is "kernel", or one of three kinds of host function: "host" works on host memory,
    # "cuda_host" launches on a GPU, and "npu_host" launches on an NPU.
    target: str
    result: Parameter
    parameters: tuple[Parameter, ...]
    # A host function is called through a generated wrapper, which has this address.
    thunk: int = 0
    # This makes the error for a host function that has returned a CUDA status other than success.
    status_error: Callable[[int], Exception] | None = None
    # This makes an NPU current around a call, and yields its current stream.
    enter_device: Callable[[int], AbstractContextManager[int]] | None = None
    # This takes a device and a context id, and loads the kernel into that context. It returns a driver.LoadedKernel.
    load_kernel: Callable[[int, int], object] | None = None


def make_plan(signature: Signature, target: str, dtypes: Mapping[str, str]) -> Plan:
    """Return a plan without the fields that say what to run. `dtypes` is the option of that name."""
    types = []
    parameters = []
    for declared, name in zip(signature.types, signature.names, strict=True):
        narrowed = declared
        if name and name in dtypes and declared.dtype in _NARROWABLE:
            narrowed = declared._replace(dtype=dtypes[name])
        types.append(narrowed)
        parameters.append(_parameter(name, narrowed, declared, target))
    result = _parameter(None, signature.result, signature.result, target)
    return Plan(signature._replace(types=tuple(types)), target, result, tuple(parameters))


def device_kind(target: str, uses_device: bool) -> str:
    """Say where a call's memory is and its work runs: "host", "gpu" or "npu"."""
    if target in ("npu_host", "triton"):
        return "npu"
    return "gpu" if uses_device else "host"


def target_for_memory(memory: str) -> str:
    """Return a target that takes arrays in this kind of device memory."""
    return "npu_host" if memory == "npu" else "kernel"


def _parameter(name: str | None, type: Type, declared: Type, target: str) -> Parameter:
    """Plan one parameter. `declared` is its type as the compiler reported it, and `type` has `dtypes=` applied."""
    is_pointer = type.kind == "pointer"
    return Parameter(
        name=None if name is None else sys.intern(name),
        kind=type.kind,
        dtype=type.dtype,
        accepted_dtypes=_accepted_dtypes(type, declared),
        warned_dtypes=_warned_dtypes(type),
        size=_packed_size(type),
        align=type.align,
        rank=type.rank,
        element_size=type.size,
        is_written=not type.const,
        takes_stream=is_pointer and declared.dtype == "void",
        takes_text=is_pointer and type.dtype == "char" and type.const and target != "kernel",
    )


def _accepted_dtypes(type: Type, declared: Type) -> tuple[str, ...]:
    if type.kind == "record" and type.dtype != "library_class":
        return ("any",)
    if type.kind == "pointer" and declared.dtype == type.dtype == "uint16":
        # Code without a 16-bit float type keeps such numbers in uint16_t.
        return ("uint16", "float16", "bfloat16")
    return _ACCEPTED.get(type.dtype, (type.dtype,))


def _warned_dtypes(type: Type) -> tuple[str, ...]:
    """Return the float dtypes that differ from the elements of a vector type, such as float4.

    These get a warning instead of a refusal, because programs also use a float4* just to move bytes.
    """
    if type.dtype != "struct" or type.kind == "record":
        return ()
    element = vector_element(type)
    if element is None:
        return ()
    return tuple(name for name in _FLOATS if name != element)


def _packed_size(type: Type) -> int:
    if type.kind in ("pointer", "text"):
        return _ADDRESS_SIZE
    if type.kind == "tensor":
        # The address is followed by the shape and the strides, as 64-bit integers.
        return _ADDRESS_SIZE + 2 * 8 * type.rank
    return type.size
