"""Turns a signature into a Plan, which tells the call core how to check and pack a call's arguments.

native/python/plan.cpp reads the fields of Plan and ParameterPlan by name.
"""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from kilnjit._model.signature import Signature, Type

LAUNCH_KEYWORDS = ("grid", "block", "smem", "cluster", "cooperative", "pdl")  # A launch also takes `stream`.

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
# This captures "" for a DLTensor, and "Managed" for the kinds that a function may keep and delete later.
_DLPACK_TYPE = r"(?:(?:const|struct) )*DL(|Managed)Tensor(?:Versioned)?(?: const)? ?(?:[*&][\w ]*)?"
_DLTENSOR_SIZE = 48


class ParameterPlan(NamedTuple):
    """How the call core checks and packs one argument or one field of a struct, or unpacks the result."""

    name: str | None
    kind: str  # See Type.kind.
    dtype: str
    accepted_dtypes: tuple[str, ...]  # An array must have one of these. "any" stands for all.
    size: int  # The packed argument takes this many bytes.
    align: int  # A pointer's address, or a value's place in the frame, must be a multiple of this.
    rank: int  # This and the next field are for a kilnjit::Tensor.
    element_size: int
    is_written: bool
    takes_stream: bool
    takes_text: bool
    is_reference: bool
    min_size: int  # An array needs this many bytes. Except for a reference or an extent, it may also be empty.
    has_extent: bool
    takes_description: bool  # It is a DLTensor, which gets an array's description and not its elements.
    takes_read_only: bool  # It is a const DLTensor, which does not say whether the elements are written.

    # This compares an array's elements with a struct, unless their dtype is among the plain ones. See records.Checker.
    check_elements: Callable[[Any, str, int, int], bool] | None = None
    plain_dtypes: tuple[str, ...] = ()

    # A value that is left out is the current stream, or these bytes, or what this thunk makes.
    may_be_left_out: bool = False
    default_bytes: bytes | None = None
    default_thunk: int = 0
    # This turns a value that the core cannot read into one that it can, or returns it as it is, or raises UnfitError.
    convert: Callable[[Any], Any] | None = None

    # A struct can be given by its fields if this has their indices. An index counts `Plan.parameters`, and then goes
    # on into `Plan.fields`.
    fields: tuple[int, ...] | None = None
    # After a call, this gets the dict that a writable struct was given as, and its bytes from before and after.
    write_back: Callable[[dict[str, Any], bytes, bytes], None] | None = None
    # A field is at this place in the struct of the argument whose index is `owner`. See Layout.
    owner: int = 0
    offset: int = 0
    bit_offset: int = 0
    bit_size: int = 0


class Plan(NamedTuple):
    signature: Signature
    # This says what is called. It is "kernel", or one of three kinds of host function: "host" works on host memory,
    # "cuda_host" launches on a GPU, and "npu_host" launches on an NPU.
    target: str
    result: ParameterPlan
    parameters: tuple[ParameterPlan, ...]
    # A host function is called through a generated wrapper, which has this address.
    thunk: int = 0
    # This makes the error for a host function that has returned a CUDA status other than success.
    status_error: Callable[[int], Exception] | None = None
    # This makes an NPU current around a call, and yields its current stream.
    enter_device: Callable[[int], AbstractContextManager[int]] | None = None
    # This takes a device and a context id, and loads the kernel into that context. It returns a driver.LoadedKernel.
    load_kernel: Callable[[int, int], object] | None = None
    # These are the fields of the structs that are described. Those that can hold an array or a stream come first.
    fields: tuple[ParameterPlan, ...] = ()
    wrap_result: Callable[[Any], Any] | None = None  # This is applied to any result but None.
    # This gets the index and the value of a refused argument. It returns a plan that may take the value, or None.
    # It may also return a chooser among overloads, as a callable's `_prepare` may.
    refine: Callable[[int, Any], "Plan | None"] | None = None
    mirror: Any = None  # A host function of a .cu file may have a Mirror of _variables/library_state.py.


def make_plan(
    signature: Signature, target: str, dtypes: Mapping[str, str], find_thunk: Callable[[str], int] | None = None
) -> Plan:
    """Return a plan without the fields that say what to run, or those that `conversions.attach` adds.

    `dtypes` is the option of that name. `find_thunk` returns the thunk that a symbol of a host library points to.
    """
    types = []
    parameters = []
    for declared, name in zip(signature.types, signature.names, strict=True):
        narrowed = declared
        if name and name in dtypes and declared.dtype in _NARROWABLE:
            narrowed = declared._replace(dtype=dtypes[name])
        types.append(narrowed)
        parameters.append(plan_parameter(name, narrowed, declared, target))
    for position, _, packed, symbol in signature.defaults:
        parameter = parameters[position]._replace(may_be_left_out=True)
        if not symbol:
            parameters[position] = parameter._replace(default_bytes=packed)
        elif find_thunk:
            parameters[position] = parameter._replace(default_thunk=find_thunk(symbol))
    # A stream may also be left out if all that follows it may be.
    for position in reversed(range(len(parameters))):
        if parameters[position].kind != "stream" and not parameters[position].may_be_left_out:
            break
        parameters[position] = parameters[position]._replace(may_be_left_out=True)
    result = plan_parameter(None, signature.result, signature.result, target)
    return Plan(signature._replace(types=tuple(types)), target, result, tuple(parameters))


def with_const(plan: Plan, names: Collection[str]) -> Plan:
    """Return the plan that the function would have if the parameters of these names were declared const."""
    is_named = [name in names for name in plan.signature.names]
    types = [
        type._replace(const=type.const or named) for type, named in zip(plan.signature.types, is_named, strict=True)
    ]
    parameters = [
        item._replace(is_written=False, takes_read_only=True) if named else item
        for item, named in zip(plan.parameters, is_named, strict=True)
    ]
    return plan._replace(signature=plan.signature._replace(types=tuple(types)), parameters=tuple(parameters))


def device_kind(target: str, uses_device: bool) -> str:
    """Say where a call's memory is and its work runs: "host", "gpu" or "npu"."""
    if target in ("npu_host", "triton"):
        return "npu"
    return "gpu" if uses_device else "host"


def target_for_memory(memory: str) -> str:
    """Return a target that takes arrays in this kind of device memory."""
    return "npu_host" if memory == "npu" else "kernel"


def plan_parameter(name: str | None, type: Type, declared: Type, target: str) -> ParameterPlan:
    """Plan one parameter. `declared` is its type as the compiler reported it, and `type` has `dtypes=` applied."""
    is_pointer = type.kind == "pointer"
    takes_description = dlpack_kind(type) == "plain" and target in ("host", "cuda_host")
    return ParameterPlan(
        name=None if name is None else sys.intern(name),
        kind=type.kind,
        dtype=type.dtype,
        accepted_dtypes=("any",) if takes_description else _accepted_dtypes(type, declared),
        size=type.packed_size,
        align=type.align,
        rank=type.rank,
        element_size=type.size,
        is_written=takes_description or not (type.const or type.map_use == "loads"),
        takes_stream=is_pointer and declared.dtype == "void",
        takes_text=is_pointer and type.dtype == "char" and type.const and target != "kernel",
        is_reference=type.is_reference,
        min_size=max(type.extent, 1) * type.size if type.kind in ("pointer", "span") else 0,
        has_extent=type.extent > 0,
        takes_description=takes_description,
        takes_read_only=takes_description and "const" in type.text,
    )


def dlpack_kind(type: Type) -> str | None:
    """Return "plain" for a DLTensor, "managed" for a DLManagedTensor of either version, and None for other types."""
    match = re.fullmatch(_DLPACK_TYPE, type.text) if "DL" in type.text and type.kind != "span" else None
    if not match:
        return None
    if match[1]:
        return "managed"
    return "plain" if type.size in (0, _DLTENSOR_SIZE) else None


def _accepted_dtypes(type: Type, declared: Type) -> tuple[str, ...]:
    if type.kind == "record" and type.dtype != "library_class":
        return ("any",)
    if type.kind == "pointer" and declared.dtype == type.dtype == "uint16":
        # Code without a 16-bit float type keeps such numbers in uint16_t.
        return ("uint16", "float16", "bfloat16")
    if dlpack_kind(type):
        return ("record",)
    if type.dtype == "struct":
        from kilnjit._model import vectors

        if dtypes := vectors.array_dtypes(type):
            return (*dtypes, "record")
    return _ACCEPTED.get(type.dtype, (type.dtype,))
