"""Writes the error message for an argument that was refused by the core, the C++ that checks and packs arguments.

The core reports a *reason*, which is a short word such as "dtype", and a *detail*, whose meaning depends on the reason.
"""

from __future__ import annotations

import reprlib
from typing import Any

from kilnjit import _core, _devices
from kilnjit._call import exporters, tracers
from kilnjit._call.plan import dlpack_kind
from kilnjit._model import vectors
from kilnjit._model.dtypes import DTYPE_SIZES, dtype_name
from kilnjit._model.signature import Signature, Type
from kilnjit.errors import ArgumentError, UnfitError, suggestion

_LAUNCH_KEYWORDS = {
    "grid": "a number of blocks, or up to three numbers (x, y, z): at most 2**31 - 1, 65535 and 65535",
    "block": "a number of threads, or up to three numbers (x, y, z): 1 to 1024 in all, and at most 64 in z",
    "smem": "a number of bytes",
    "stream": "a stream object or handle",
    "cluster": "a positive number of blocks, or up to three such numbers (x, y, z)",
    "cooperative": "True or False",
    "pdl": "True or False",
}
_MAX_SHOWN_BITS = 256  # For an integer with more bits, messages show the bit count instead of the digits.


def argument_error(callee: Signature | str | None, reason: str, index: int, value: Any, detail: Any) -> BaseException:
    """Return the error for a refusal.

    `callee` is the C++ function's signature, or the name of a kilnjit function whose array argument is `x`. `callee`
    is None for an array that was given to a `kj.op`'s `bind()`, but that the C++ function does not itself receive.
    `index` is the argument's position, or negative if the whole call was refused.
    """
    if reason == "unfit" and not isinstance(detail, UnfitError):
        return detail  # type: ignore[no-any-return]  # An exception that is not the value's fault. Pass it on.
    if callee is None:
        return ArgumentError(f"an array given to an operator's bind() {about_array(reason, value, detail)}")
    about_value = ""
    if isinstance(callee, str):
        text = f"argument 'x' {about_array(reason, value, detail)}"
    elif index < 0:
        text = _about_call(callee, reason, detail)
    else:
        about_value = _about_struct(callee, index, reason, value, detail)
        about_value = about_value or _about_value(_type_at(callee, index), reason, value, detail)
        text = f"{_argument_label(callee, index)} {about_value}"
        if index >= len(callee.types):
            about_value = f"in its field {_field_label(callee, index).removeprefix('arg0.')!r} {about_value}"
    error = ArgumentError(f"{callee}\n  {text}")
    error._about_value = about_value
    has_cause = reason == "unreadable" and isinstance(detail, BaseException)
    error.__cause__ = detail if has_cause else None
    return error


def _type_at(signature: Signature, index: int) -> Type:
    return [*signature.types, *(field.type for field in signature.fields)][index]


def _field_label(signature: Signature, index: int) -> str:
    """Return a label such as "params.shape[2]" for a field, or "params" for the argument itself."""
    count = len(signature.types)
    return signature.label(index) if index < count else signature.fields[index - count].label


def _about_struct(signature: Signature, index: int, reason: str, value: Any, detail: Any) -> str:
    """Explain a refusal that concerns a struct's fields. Return "" for any other refusal."""
    if reason == "missing" and index >= len(signature.types):
        return "is missing, and has no initialiser that is a constant independent of the other fields."
    if reason == "field_count":
        return f"takes {detail[0]} items, but got {detail[1]}."
    if reason != "field_names":
        return ""
    start = _field_label(signature, index) + "."
    labels = [field.label.removeprefix(start) for field in signature.fields if field.label.startswith(start)]
    names = [label for label in labels if label.isidentifier()]
    given = value._asdict() if hasattr(value, "_asdict") else value
    unknown = next((name for name in given if name not in names), None)
    return f"has no field {unknown!r}.{suggestion(unknown, names) or ' It has ' + ', '.join(sorted(names)) + '.'}"


def _argument_label(signature: Signature, index: int) -> str:
    if index >= len(signature.types):
        return f"field {_field_label(signature, index)!r}"
    name = signature.names[index]
    return f"argument {name!r}" if name else f"argument {index + 1}"


def _about_call(signature: Signature, reason: str, detail: Any) -> str:
    match reason:
        case "too_many":
            return f"takes {len(signature.types)} arguments, but got {detail}."
        case "keyword":
            return _about_unknown_keyword(signature, detail)
        case "launch_missing":
            return f"needs {detail}=: {_LAUNCH_KEYWORDS[detail]}."
        case "launch_value":
            keyword, value = detail
            text = f"{keyword}= needs {_LAUNCH_KEYWORDS[keyword]}, but got {show(value)}."
            if keyword in signature.names:
                text += " Pass the kernel's own parameter of that name by position."
            return text
        case "cluster":
            grid, cluster = detail[:3], detail[3:]
            return f"grid={grid} must be a multiple of cluster={cluster}, since both count blocks."
        case "traced":
            return _about_trace(detail)
        case "two_streams":
            return "got torch and CuPy arrays, whose current streams differ. Name the stream to use."
        case _:
            return f"could not read the current stream: {detail}"


def _about_trace(tracer: str) -> str:
    advice = "Register the function with kilnjit.torch.custom_op, and call that operator."
    return f"cannot be used under {tracer}, which would miss the call. {advice}"


def _about_unknown_keyword(signature: Signature, keyword: str) -> str:
    if keyword in _LAUNCH_KEYWORDS:
        return f"is a host function, so it takes no {keyword}=. Launch keywords are for lib.kernel(...)."
    if None in signature.names:
        return f"has no known parameter {keyword!r}. If a parameter's name is not known, pass it by position."
    advice = suggestion(keyword, [*signature.names, *_LAUNCH_KEYWORDS])
    if not advice and keyword.startswith("shared"):
        advice = " Shared memory is smem=."
    return f"has no parameter {keyword!r}.{advice}"


def _about_value(type: Type, reason: str, given: Any, detail: Any) -> str:
    value = given.value if isinstance(given, _core.strided | _core.pointer) else given
    match reason:
        case "missing":
            return "is missing."
        case "unfit":
            return str(detail)
        case "bits":
            return f"is a bit-field for an integer from {detail[0]} to {detail[1]}, but got {show(value)}."
        case "null":
            return f"is a reference, so it cannot be {show(value)}."
        case "length":
            return _about_length(type, value, detail)
        case "undescribable":
            return f"is a {type.text}, but got {show(value)}, which DLPack cannot describe."
        case "dtype" if dlpack_kind(type) and value is _core.DEFERRED:
            return f"is a {type.text}, which kilnjit cannot make under JAX. Declare the parameter as a kilnjit::Tensor."
        case "type" | "dtype" if dlpack_kind(type) and exporters.is_array(value):
            return (
                f"is a {type.text}, but got {show(value)}. kilnjit converts an array to DLPack only for a DLTensor of "
                "a host function. Declare the parameter as a kilnjit::Tensor, or in a host function as a DLTensor."
            )
        case "twice":
            return "was given twice."
        case "type" | "dtype" if type.dtype in ("object", "library_class", "function"):
            return f"needs {_wanted_native_object(type)}, but got {show(value)}."
        case "type" | "stream":
            return f"needs {_wanted(type)}, but got {show(value)}.{_conversion_advice(type, given)}"
        case "range" if type.kind == "integer":
            lowest, highest = _integer_range(type)
            return f"needs an integer from {lowest} to {highest}, but got {show(value)}."
        case "range":
            return f"needs a number that a double can hold, but got {show(value)}."
        case "dtype":
            return _about_dtype(type, value, detail)
        case "alignment":
            address = detail % 2**64  # The core reports the address as a signed number.
            return f"needs an address that is a multiple of {type.align}, but got {address:#x}. Pass an aligned copy."
        case "size":
            got = f"{detail} in {show(value)}"
            return f"needs exactly the {type.size} bytes of {type.text}, but got {got}. Check fields and padding."
        case "itemsize":
            return f"needs elements of {type.size} bytes, but got {show(value)} with elements of {detail}."
        case "rank":
            return f"needs an array of rank {type.rank}, but got rank {detail}. Reshape it."
        case "moved":
            return "got a tensor map whose array has been given other memory since the map was made. Make a new map."
        case "nul":
            return "needs text without a NUL character, since C would end the string there. Pass bytes and a length."
        case _:
            return about_array(reason, value, detail)


def about_array(reason: str, value: Any, detail: Any) -> str:
    is_torch = _is_torch(value)
    if is_torch and reason in ("unreadable", "no_memory") and (tracer := tracers.tracer_of(value)):
        return f"got {show(value)} that cannot be passed, since a call {_about_trace(tracer)}"
    match reason:
        case "traced":
            return _about_trace(detail)
        case "gradient":
            return (
                "has a tensor that needs a gradient, which autograd cannot follow through this call. Use "
                "kilnjit.torch.custom_op with register_autograd, or an autograd.Function. To drop the gradient, pass "
                "x.detach(). Calling under torch.no_grad() also works, unless x has a forward-mode tangent."
            )
        case "changed":
            return f"has changed its {detail} since the step was made. Call bind() again."
        case "dangling":
            return "is a view of a NumPy array that has been resized since bind() was called. Bind a new view."
        case "strides":
            copy = "x.contiguous()" if is_torch else "x.copy()"
            shape = tuple(getattr(value, "shape", ()))
            strides = value.stride() if is_torch else getattr(value, "strides", "?")
            return (
                f"needs a C-contiguous array, but got shape {shape} with strides "
                f"{strides}. Pass {copy}, or kilnjit.strided(x) if the function handles the strides."
            )
        case "readonly":
            return (
                f"may be written to, but got {show(value)} that is read-only. "
                "Pass a writable array, or make the parameter const."
            )
        case "uneven":
            return "needs strides that are whole elements, but got a field of a packed record. Pass a copy."
        case "lazy":
            return "got a lazily conjugated or negated view. Pass x.resolve_conj().resolve_neg()."
        case "no_memory":
            return f"got {show(value)} that cannot be passed: {exporters.NO_MEMORY}."
        case "host_memory":
            move = "x.cuda() or x.pin_memory()" if is_torch else "torch.as_tensor(x).cuda() or cupy.asarray(x)"
            return f"needs GPU or pinned memory, but got {show(value)} in ordinary host memory. Pass {move}."
        case "device_memory":
            return (
                f"needs host memory, but got {show(value)} on a GPU. Copy it to the host, "
                "or pass kilnjit.pointer(x) if the function expects a device address."
            )
        case "memory":
            is_on_host = (_core.describe(value) or {}).get("device_type") == exporters.device_type_of("host")
            where = getattr(value, "device", "the host" if is_on_host else "another kind of device")
            return _devices.get(detail).about_wrong_memory(f"{show(value)} on {where}")
        case "two_devices":
            kind = value.device.type if is_torch else "cuda"
            device, earlier = detail
            return f"is on {kind}:{device}, but an earlier one is on {kind}:{earlier}. Move them to one device."
        case _:
            return f"got {show(value)} that cannot be passed: {_why_unreadable(value, detail)}."


def _why_unreadable(value: Any, error: object) -> str:
    if _is_torch(value):
        if value.is_meta:
            return "a meta tensor has no dense memory"
        if str(value.layout) != "torch.strided":
            return f"a {value.layout} tensor has no dense memory"
    first_line = str(error).partition("\n")[0]
    return first_line.rstrip(".")


def _about_length(type: Type, value: Any, size: int) -> str:
    wanted = f"{max(type.extent, 1) * type.size} bytes"
    if type.extent:
        wanted = f"{type.extent} elements or {wanted}"
    return f"refers to {wanted}, but got {show(value)} of {size} bytes. Its type is {type.text}."


def _about_dtype(type: Type, value: Any, found: str) -> str:
    if element := vectors.element_dtype(type):
        return (
            f"is a {type.text}, whose vectors hold {element}, but got {found} elements. Convert them, "
            f"or name {found!r} in dtypes= if the function only moves their bytes."
        )
    if type.dtype not in DTYPE_SIZES:
        wanted = "addresses or 64-bit integers" if type.dtype == "address" else "numbers or records"
        return f"needs {wanted}, but got {show(value)}."
    if not hasattr(value, "dtype"):
        return f"needs {type.dtype} elements, but got {found} elements."
    got = "byte-swapped elements" if found == "byte-swapped" else show(value)
    conversion = f"x.to(torch.{type.dtype})" if _is_torch(value) else f'x.astype("{type.dtype}")'
    return f"needs {type.dtype} elements, but got {got}. Convert it with {conversion}."


def _integer_range(type: Type) -> tuple[int, int]:
    if type.dtype == "bool":
        return 0, 1
    bits = 8 * type.size
    if type.dtype.startswith("int"):
        return -(1 << (bits - 1)), (1 << (bits - 1)) - 1
    return 0, (1 << bits) - 1


def _wanted_native_object(type: Type) -> str:
    """Describe the value that a parameter needs, for a type that only C++ can construct."""
    if type.dtype == "function":
        return "a Python function on the host, the address of a native one as kilnjit.pointer(address), or None"
    if type.kind == "record":
        return f"a {type.text}, which only C++ can make. Make the function take a pointer and a length instead"
    return f"a {type.text.rstrip('*&')} that C++ has made, as the pointer that a function returned"


def _wanted(type: Type) -> str:
    array = f"an array of {type.dtype}" if type.dtype in DTYPE_SIZES else "an array"
    match type.kind:
        case "pointer":
            return f"{array}, or None"
        case "span":
            return array
        case "tensor":
            return f"{array} of rank {type.rank}"
        case "integer":
            return "True or False" if type.dtype == "bool" else "an integer"
        case "real":
            return "a real number"
        case "complex":
            return "a number"
        case "stream":
            return "a stream object or handle, or None for the current stream"
        case "tensor_map":
            return "kilnjit.tensor_map(x, box=...)"
        case _:
            return _wanted_struct(type)


def _wanted_struct(type: Type) -> str:
    if type.text.endswith("]"):
        return f"a tuple or an array for {type.text}"
    as_bytes = f"a ctypes structure, a NumPy record or bytes of size {type.size}"
    return f"a dict or a tuple of its fields, or {as_bytes}" if type.dtype == "struct" else as_bytes


def _conversion_advice(type: Type, value: Any) -> str:
    if type.kind == "pointer" and (isinstance(value, int) or value.__class__.__name__ == "c_void_p"):
        return " Wrap an address in kilnjit.pointer(address)."
    if type.kind in ("pointer", "tensor") and isinstance(value, list | tuple):
        return " Make an array of it first."
    if type.kind in ("integer", "real") and exporters.is_array(value):
        return " For a one-element array, pass x.item()."
    if type.kind == "integer" and hasattr(value, "__float__"):
        return " Round it with int(x)."
    return ""


def _is_torch(value: object) -> bool:
    return any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in type(value).__mro__)


def show(value: Any) -> str:
    """Describe a value for a message, as in "a float64 array" or "the int 3"."""
    if hasattr(value, "dtype") and exporters.is_array(value):
        dtype = dtype_name(value.dtype) or value.dtype
        noun = "tensor" if _is_torch(value) else "array"
        return _with_article(f"{dtype} {noun}")
    if getattr(getattr(value, "dtype", None), "names", None):
        return f"a record of dtype {value.dtype}"
    if value is None:
        return "None"
    if isinstance(value, int) and value.bit_length() > _MAX_SHOWN_BITS:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, int | float | complex | str | tuple | list) or hasattr(value, "dtype"):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    return _with_article(f"{type(value).__name__} object")


def _with_article(text: str) -> str:
    # "u" is not treated as a vowel, because of "a uint8 array".
    return f"an {text}" if text[0] in "aeio" else f"a {text}"
