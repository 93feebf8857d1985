"""Words the ArgumentError for an argument that the call core refused."""

from __future__ import annotations

import reprlib
from typing import Any

from kilnjit import _core
from kilnjit._call import exporters
from kilnjit._call.dtypes import DTYPE_SIZES, dtype_name
from kilnjit._call.signature import Signature, Type, vector_element
from kilnjit._system import log
from kilnjit.errors import ArgumentError, suggestion

_LAUNCH = {
    "grid": "a number of blocks, or up to three: at most 2**31 - 1, 65535 and 65535",
    "block": "a number of threads, or up to three: 1 to 1024 in all, and at most 64 in z",
    "smem": "a number of bytes",
    "stream": "a stream object or handle",
    "cluster": "a positive number of blocks, or up to three",
    "cooperative": "True or False",
    "pdl": "True or False",
}


def argument_error(who: Signature | str, reason: str, index: int, value: Any, detail: Any) -> ArgumentError:
    if isinstance(who, str):
        text = f"argument 'x' {_about_array(reason, value, detail)}"
    elif index < 0:
        text = _about_call(who, reason, detail)
    else:
        name = who.names[index]
        text = f"argument {repr(name) if name else index + 1} {_about_value(who.types[index], reason, value, detail)}"
    error = ArgumentError(f"{who}\n  {text}")
    error.__cause__ = detail if reason == "unreadable" and isinstance(detail, BaseException) else None
    return error


def warn_of_dtype(signature: Signature, index: int, found: str) -> None:
    type, name = signature.types[index], signature.names[index]
    way_out = f"give dtypes={{{name!r}: {found!r}}}" if name else "pass kilnjit.pointer(x)"
    log.warn_once(
        (str(signature), index),
        f"{signature}\n  argument {repr(name) if name else index + 1} points to vectors of {vector_element(type)}, "
        f"but got {found} elements. If the function only moves their bytes, {way_out}.",
    )


def _about_call(signature: Signature, reason: str, detail: Any) -> str:
    match reason:
        case "too_many":
            return f"takes {len(signature.types)} arguments, but got {detail}."
        case "keyword" if detail in _LAUNCH:
            return f"is a host function, so it takes no {detail}=. Launch keywords are for lib.kernel(...)."
        case "keyword" if None in signature.names:
            return f"has no known parameter {detail!r}. Pass those that the source does not name by position."
        case "keyword":
            advice = suggestion(detail, [*signature.names, *_LAUNCH])
            return f"has no parameter {detail!r}.{advice or ' Shared memory is smem=.' * detail.startswith('shared')}"
        case "launch_missing":
            return f"needs {detail}=: {_LAUNCH[detail]}."
        case "launch_value":
            clash = " Pass the kernel's own parameter of that name by position." * (detail[0] in signature.names)
            return f"{detail[0]}= needs {_LAUNCH[detail[0]]}, but got {_show(detail[1])}.{clash}"
        case "cluster":
            return f"grid={detail[:3]} must be a multiple of cluster={detail[3:]}, since both count blocks."
        case "two_streams":
            return "got torch and CuPy arrays, whose current streams differ. Name the stream to use."
        case _:
            return f"could not read the current stream: {detail}"


def _about_value(type: Type, reason: str, given: Any, detail: Any) -> str:
    value = given.value if isinstance(given, _core.strided | _core.pointer) else given
    match reason:
        case "missing":
            return "is missing. C++ default arguments are not applied."
        case "twice":
            return "was given twice."
        case "type" | "dtype" if type.dtype in ("object", "library_class", "function"):
            return f"needs {_made_in_cpp(type)}, but got {_show(value)}."
        case "type" | "stream":
            return f"needs {_wanted(type)}, but got {_show(value)}.{_way_out(type, given)}"
        case "range" if type.kind == "integer":
            bits = 1 if type.dtype == "bool" else 8 * type.size
            low = -(1 << (bits - 1)) if type.dtype.startswith("int") else 0
            return f"needs an integer from {low} to {low + (1 << bits) - 1}, but got {_show(value)}."
        case "range":
            return f"needs a number that a double can hold, but got {_show(value)}."
        case "dtype":
            return _about_dtype(type, value, detail)
        case "alignment":
            address = detail % 2**64  # The call core gives it as a signed number.
            return f"needs an address that is a multiple of {type.align}, but got {address:#x}. Pass an aligned copy."
        case "size":
            return f"needs exactly the {type.size} bytes of {type.text}, but got {detail}. Check fields and padding."
        case "itemsize":
            return f"needs elements of {type.size} bytes, but got {_show(value)} with elements of {detail}."
        case "rank":
            return f"needs an array of rank {type.rank}, but got rank {detail}. Reshape it."
        case "moved":
            return "got a tensor map whose tensor has been given other memory since. Make the map again."
        case "nul":
            return "needs text without a NUL character, at which C would stop. Pass bytes and a length."
        case _:
            return _about_array(reason, value, detail)


def _about_array(reason: str, value: Any, detail: Any) -> str:
    torch = _is_torch(value)
    match reason:
        case "strides":
            copy = "x.contiguous()" if torch else "x.copy()"
            strides = value.stride() if torch else getattr(value, "strides", "?")
            return (
                f"needs a C-contiguous array, but got shape {tuple(getattr(value, 'shape', ()))} with strides "
                f"{strides}. Pass {copy}, or kilnjit.strided(x) if the function handles the strides."
            )
        case "readonly":
            return (
                f"may be written to, but got {_show(value)} that is read-only. "
                "Pass a writable array, or make the parameter const."
            )
        case "uneven":
            return "needs strides that are whole elements, but got a field of a packed record. Pass a copy."
        case "lazy":
            return "got a lazily conjugated or negated view. Pass x.resolve_conj().resolve_neg()."
        case "no_memory":
            return f"got {_show(value)} that cannot be passed: {exporters.NO_MEMORY}."
        case "host_memory":
            move = "x.cuda() or x.pin_memory()" if torch else "torch.as_tensor(x).cuda() or cupy.asarray(x)"
            return f"needs GPU or pinned memory, but got {_show(value)} in ordinary host memory. Pass {move}."
        case "device_memory":
            return (
                f"needs host memory, but got {_show(value)} on a GPU. Copy it to the host, "
                "or pass kilnjit.pointer(x) if the function expects a device address."
            )
        case "not_npu":
            return (
                f"needs NPU memory, but got {_show(value)} on {getattr(value, 'device', 'the host')}. Pass x.npu(), "
                "or kilnjit.pointer(x) if only the host reads it. For the CPU simulator, load with arch='sim'."
            )
        case "foreign":
            where = getattr(value, "device", "another kind of device")
            return f"needs host or CUDA memory, but got {_show(value)} on {where}."
        case "two_devices":
            kind = value.device.type if torch else "cuda"
            return f"is on {kind}:{detail[0]}, but an earlier one is on {kind}:{detail[1]}. Move them to one device."
        case _:
            cause = str(detail).partition("\n")[0].rstrip(".")
            if torch and (value.is_meta or str(value.layout) != "torch.strided"):
                cause = f"a {'meta' if value.is_meta else value.layout} tensor has no dense memory"
            return f"got {_show(value)} that cannot be passed: {cause}."


def _about_dtype(type: Type, value: Any, found: str) -> str:
    if type.dtype not in DTYPE_SIZES:
        wanted = "addresses or 64-bit integers" if type.dtype == "address" else "numbers or records"
        return f"needs {wanted}, but got {_show(value)}."
    got = _show(value) if hasattr(value, "dtype") and found != "byte-swapped" else f"{found} elements"
    way_out = f"x.to(torch.{type.dtype})" if _is_torch(value) else f'x.astype("{type.dtype}")'
    advice = f" Convert it with {way_out}." if hasattr(value, "dtype") else ""
    return f"needs {type.dtype} elements, but got {got}.{advice}"


def _made_in_cpp(type: Type) -> str:
    if type.dtype == "function":
        return "the address of a native function, as kilnjit.pointer(address), or None"
    if type.kind == "record":
        return f"a {type.text}, which only C++ can make. Take a pointer and a length instead"
    return f"a {type.text.rstrip('*')} that C++ has made, as kilnjit.pointer(address), or None"


def _wanted(type: Type) -> str:
    array = f"an array of {type.dtype}" if type.dtype in DTYPE_SIZES else "an array"
    return {
        "pointer": f"{array}, or None",
        "tensor": f"{array} of rank {type.rank}",
        "integer": "True or False" if type.dtype == "bool" else "an integer",
        "real": "a real number",
        "complex": "a number",
        "stream": "a stream object or handle, or None for the current stream",
        "tensor_map": "kilnjit.tensor_map(x, box=...)",
    }.get(type.kind, f"a ctypes structure, a NumPy record or bytes of size {type.size}")


def _way_out(type: Type, value: Any) -> str:
    if type.kind == "pointer" and (isinstance(value, int) or value.__class__.__name__ == "c_void_p"):
        return " Wrap an address in kilnjit.pointer(address)."
    if type.kind in ("pointer", "tensor") and isinstance(value, list | tuple):
        return " Make an array of it first."
    if type.kind in ("integer", "real") and hasattr(value, "__dlpack__"):
        return " For a one-element array, pass x.item()."
    return " Round it with int(x)." if type.kind == "integer" and hasattr(value, "__float__") else ""


def _is_torch(value: object) -> bool:
    return any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in type(value).__mro__)


def _show(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "__dlpack__"):
        text = f"{dtype_name(value.dtype) or value.dtype} {'tensor' if _is_torch(value) else 'array'}"
    elif value is None:
        return "None"
    elif isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    elif isinstance(value, int | float | complex | str | tuple | list) or hasattr(value, "dtype"):
        return f"the {type(value).__name__} {reprlib.repr(value)}"
    else:
        text = f"{type(value).__name__} object"
    return f"{'an' if text[0] in 'aeio' else 'a'} {text}"
