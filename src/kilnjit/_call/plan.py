"""Turns a signature into a Plan, which tells the call core (kilnjit's C++) how to check and pack the arguments.

native/python/plan.cpp reads the fields of Plan and ParameterPlan by name.
"""

import enum
import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from kilnjit import _devices
from kilnjit._devices.host.loader import LoadedLibrary
from kilnjit._devices.platform import Platform
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.signature import Signature, Type
from kilnjit.errors import LoadError

Convert = Callable[[Any], Any]

LAUNCH_KEYWORDS = ("grid", "block", "smem", "cluster", "cooperative", "pdl")  # A launch also takes `stream`.

# A pointer with one of these dtypes does not constrain the dtype of the array that is passed.
_UNTYPED = ("void", "byte", "char", "struct")
# A parameter accepts arrays of its own dtype. For the dtypes listed here, it accepts the listed dtypes instead.
_ACCEPTED = {
    **dict.fromkeys(_UNTYPED, ("any",)),
    "address": ("address", "int64", "uint64"),
    "object": ("record", "uint8"),
    "library_class": ("record",),
    "function": (),
}
# The user's `dtypes=` option may replace these dtypes with a more specific one.
_NARROWABLE = (*_UNTYPED, "object", "library_class", "uint16")
# Group 1 is "" for DLTensor, and "Managed" for DLManagedTensor(Versioned). A callee may retain a managed tensor.
_DLPACK_TYPE = r"(?:(?:const|struct) )*DL(|Managed)Tensor(?:Versioned)?(?: const)? ?(?:[*&][\w ]*)?"
_DLTENSOR_SIZE = 48


class EntryKind(enum.StrEnum):
    PLAIN = "plain"  # A host function that works on host memory.
    LAUNCHER = "launcher"  # A host function that launches work on a device.
    KERNEL = "kernel"


class ParameterPlan(NamedTuple):
    """How the call core checks and packs one argument or one field of a struct, or unpacks the result."""

    name: str | None
    kind: str  # See Type.kind.
    dtype: str
    accepted_dtypes: tuple[str, ...]  # An array must have one of these dtypes. "any" is a wildcard.
    size: int  # Size of the packed argument, in bytes.
    align: int  # For a pointer, the required alignment of the address. Otherwise, that of the packed value.
    rank: int  # `rank` and `element_size` are for a kilnjit::Tensor.
    element_size: int
    is_written: bool
    takes_stream: bool
    takes_text: bool
    is_reference: bool
    min_size: int  # Minimum array size in bytes. An empty array is exempt, unless `is_reference` or `has_extent`.
    has_extent: bool  # Declared with a length, as in `float x[8]`.
    takes_description: bool  # A DLTensor parameter, which receives an array's shape, strides and address.
    takes_read_only: bool  # A const DLTensor. It accepts read-only arrays, though C++ could still write their data.

    # Checks that an array's elements match the C++ struct. Skipped for `plain_dtypes`. See records.Checker.
    check_elements: Callable[[Any, str, int, int], bool] | None = None
    plain_dtypes: tuple[str, ...] = ()

    # An omitted argument becomes the current stream, `default_bytes`, or the result of calling `default_thunk`.
    may_be_left_out: bool = False
    default_bytes: bytes | None = None
    default_thunk: int = 0
    # Converts a value that the core cannot read, or raises UnfitError. Returns the value as is if nothing applies.
    convert: Convert | None = None

    # For a struct that accepts a dict or tuple: the indices of its fields in `Plan.parameters + Plan.fields`.
    fields: tuple[int, ...] | None = None
    # Copies changes to a writable struct back into the caller's dict. Takes (dict, bytes before the call, bytes after).
    write_back: Callable[[dict[str, Any], bytes, bytes], None] | None = None
    # Only for a field: the index of the containing argument, and the field's position in that argument. See Layout.
    owner: int = 0
    offset: int = 0
    bit_offset: int = 0
    bit_size: int = 0


class Plan(NamedTuple):
    signature: Signature
    platform: Platform
    entry_kind: EntryKind
    result: ParameterPlan
    parameters: tuple[ParameterPlan, ...]
    thunk: int = 0  # The address of the generated wrapper through which a host function is called.
    status_error: Callable[[int], Exception] | None = None  # Builds the error for a returned status that is not 0.
    load_kernel: Callable[[int, int], object] | None = None  # Takes a device and a context. See LoadedKernels.kernel.
    # Fields of the struct arguments that accept a dict or tuple. Fields that can hold an array or stream come first.
    fields: tuple[ParameterPlan, ...] = ()
    wrap_result: Convert | None = None  # Applied to every result except None.
    # Called with the index and value of a rejected argument. Returns a new plan to retry with, or None to give up. Like
    # `_core.Callable._prepare`, it may instead return an object that chooses among overloads.
    refine: Callable[[int, Any], "Plan | None"] | None = None
    # A host function's binary has its own copy of the `__device__` variables. This object keeps that copy equal to
    # the copy that the library's kernels use. See _variables/library_state.py.
    mirror: Any = None


def for_function(platform: Platform, library: LoadedLibrary, entry: EntryPoint, dtypes: Mapping[str, str]) -> Plan:
    """Return the plan for a host function of a loaded library."""
    signature = entry.signature
    assert signature is not None
    thunk = library.find_thunk(entry.symbol)
    if not thunk:
        raise LoadError(f"{signature} cannot be called: its library does not export {entry.symbol}.")
    plan = make_plan(signature, dtypes, platform, find_thunk=library.find_thunk)
    return plan._replace(thunk=thunk, status_error=functools.partial(library.status_error, signature))


def make_plan(
    signature: Signature,
    dtypes: Mapping[str, str],
    platform: Platform | None = None,
    load_kernel: Callable[[int, int], object] | None = None,
    find_thunk: Callable[[str], int] | None = None,
) -> Plan:
    """Return a basic plan, which `for_function` and `conversions.attach` then complete.

    `dtypes` is the user's `dtypes=` option. `platform` defaults to the host. Pass `load_kernel` only for a kernel.
    """
    platform = platform or _devices.get("host")
    entry_kind = EntryKind.PLAIN if platform.is_host else EntryKind.LAUNCHER
    if load_kernel:
        entry_kind = EntryKind.KERNEL
    types = []
    parameters = []
    for declared, name in zip(signature.types, signature.names, strict=True):
        narrowed = declared
        if name and name in dtypes and declared.dtype in _NARROWABLE:
            narrowed = declared._replace(dtype=dtypes[name])
        types.append(narrowed)
        parameters.append(plan_parameter(name, narrowed, declared, entry_kind))
    for position, _, packed, symbol in signature.defaults:
        parameter = parameters[position]._replace(may_be_left_out=True)
        if not symbol:
            parameters[position] = parameter._replace(default_bytes=packed)
        elif find_thunk:
            parameters[position] = parameter._replace(default_thunk=find_thunk(symbol))
    # A stream parameter is optional if all later parameters are optional.
    for position in reversed(range(len(parameters))):
        if parameters[position].kind != "stream" and not parameters[position].may_be_left_out:
            break
        parameters[position] = parameters[position]._replace(may_be_left_out=True)
    result = plan_parameter(None, signature.result, signature.result, entry_kind)
    return Plan(
        signature._replace(types=tuple(types)), platform, entry_kind, result, tuple(parameters), load_kernel=load_kernel
    )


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


def plan_parameter(name: str | None, type: Type, declared: Type, entry_kind: EntryKind) -> ParameterPlan:
    """Plan one parameter. `declared` is the type from the compiler, and `type` is the same with `dtypes=` applied."""
    is_pointer = type.kind == "pointer"
    takes_description = dlpack_kind(type) == "plain" and entry_kind is not EntryKind.KERNEL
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
        takes_text=is_pointer and type.dtype == "char" and type.const and entry_kind is not EntryKind.KERNEL,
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
        # C++ code often stores float16 and bfloat16 values in uint16_t.
        return ("uint16", "float16", "bfloat16")
    if dlpack_kind(type):
        return ("record",)
    if type.dtype == "struct":
        from kilnjit._model import vectors

        if dtypes := vectors.array_dtypes(type):
            return (*dtypes, "record")
    return _ACCEPTED.get(type.dtype, (type.dtype,))
