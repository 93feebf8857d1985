"""Turns a signature into a Plan, which tells the call core how to check and pack a call's arguments.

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
# The group is "" for a DLTensor, and "Managed" for the kinds that a function may keep and delete later.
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
    accepted_dtypes: tuple[str, ...]  # An array must have one of these. "any" stands for all.
    size: int  # Of the packed argument, in bytes.
    align: int  # Required of a pointer's address, or of a value's offset in the frame.
    rank: int  # `rank` and `element_size` are for a kilnjit::Tensor.
    element_size: int
    is_written: bool
    takes_stream: bool
    takes_text: bool
    is_reference: bool
    min_size: int  # The fewest bytes that an array may have. An empty one passes, except for a reference or an extent.
    has_extent: bool  # Declared with a length, as in `float x[8]`.
    takes_description: bool  # A DLTensor, which receives an array's description and not its elements.
    takes_read_only: bool  # A const DLTensor. Its type does not say whether the elements are written.

    # Compares an array's elements with a struct, unless their dtype is in `plain_dtypes`. See records.Checker.
    check_elements: Callable[[Any, str, int, int], bool] | None = None
    plain_dtypes: tuple[str, ...] = ()

    # An omitted argument becomes the current stream, `default_bytes`, or the result of calling `default_thunk`.
    may_be_left_out: bool = False
    default_bytes: bytes | None = None
    default_thunk: int = 0
    # Called for a value that the core cannot read. It returns a readable one or the same one, or raises UnfitError.
    convert: Convert | None = None

    # Set if a struct can be given by its fields: their indices in `Plan.parameters + Plan.fields`.
    fields: tuple[int, ...] | None = None
    # Updates the dict that was passed for a writable struct, from the struct's bytes before and after the call.
    write_back: Callable[[dict[str, Any], bytes, bytes], None] | None = None
    # For a field: the index of the argument that contains it, and its position there. See Layout.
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
    # The fields of the structs that can be given by fields. Those that can hold an array or a stream come first.
    fields: tuple[ParameterPlan, ...] = ()
    wrap_result: Convert | None = None  # Applied to every result except None.
    # Called with the index and the value of a refused argument. It returns a plan that may accept the value, or None.
    # Like a callable's `_prepare`, it may instead return a chooser among overloads.
    refine: Callable[[int, Any], "Plan | None"] | None = None
    mirror: Any = None  # For a host function that shares device variables. See _variables/library_state.py.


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
    """Return a basic plan. `for_function` adds a host function's address, and `conversions.attach` the conversions.

    `dtypes` is the option of that name. The platform is the host by default. Give `load_kernel` only for a kernel.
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
    # A stream is optional if every parameter after it is.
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
    """Plan one parameter. `declared` is its type as the compiler reported it, and `type` has `dtypes=` applied."""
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
        # Code without a 16-bit float type keeps such numbers in uint16_t.
        return ("uint16", "float16", "bfloat16")
    if dlpack_kind(type):
        return ("record",)
    if type.dtype == "struct":
        from kilnjit._model import vectors

        if dtypes := vectors.array_dtypes(type):
            return (*dtypes, "record")
    return _ACCEPTED.get(type.dtype, (type.dtype,))
