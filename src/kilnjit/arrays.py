"""What the call core asks about Python objects: once for each type, or at each call for the unusual ones."""

from __future__ import annotations

import numbers
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from kilnjit import _core
from kilnjit.errors import ArgumentError
from kilnjit.signature import DTYPE_SIZES, dtype_name

_CPU, _CUDA, _OTHER_DEVICE = 1, 2, 12  # DLPack's numbers.
_NPU = -1  # native/array.cpp's own. DLPack would call it another device.

# Address, dtype, item size, shape and byte strides, device type, device, read-only, torch's.
Description = tuple[int, str, int, bytes, int, int, bool, bool]


def classify(kind: Any, has_buffer: bool) -> tuple[str, object]:
    """The name of a type's Exporter in native/exporter.h, and torch's DLPack table where that applies."""
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if "torch.Tensor" in bases:
        return ("unusual" if _is_wrapper(kind) else "torch"), getattr(kind, "__dlpack_c_exchange_api__", None)
    return _exporter(kind, bases, has_buffer), None


def _is_wrapper(tensor_type: Any) -> bool:
    """Fake, distributed and other such tensors intercept every operation, so their memory is not their value."""
    return tensor_type.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _exporter(kind: Any, bases: set[str], has_buffer: bool) -> str:
    by_base = {
        "numpy.ndarray": "numpy",
        "cupy.ndarray": "cupy",
        "numpy.void": "record",
        "numpy.bool": "boolean",
        "numpy.bool_": "boolean",
        "numpy.timedelta64": "unusual",
        "numpy.datetime64": "unusual",
        "numpy.str_": "unusual",
        "ctypes.c_void_p": "handle",
        "ctypes.c_char_p": "unusual",
        "_ctypes._Pointer": "unusual",
        "_ctypes.CFuncPtr": "unusual",
        "_ctypes._CData": "ctypes",
        "cuda.CUstream": "stream",
        "cuda.cudaStream_t": "stream",
    }
    if found := next((exporter for base, exporter in by_base.items() if base in bases), None):
        return found
    if hasattr(kind, "__dlpack__"):
        return "jax" if any(base.startswith(("jax.", "jaxlib.")) for base in bases) else "dlpack"
    if (
        any(hasattr(kind, name) for name in ("__cuda_stream__", "cuda_stream", "npu_stream"))
        or "cupy._BaseStream" in bases
    ):
        return "stream"
    if issubclass(kind, numbers.Integral):
        return "integer"
    if issubclass(kind, numbers.Complex) and not issubclass(kind, numbers.Real):
        return "complex"
    if has_buffer and (issubclass(kind, bytes) or "numpy.generic" not in bases):
        return "buffer"
    if hasattr(kind, "__len__") or hasattr(kind, "__cuda_array_interface__"):
        return "unusual"
    return "integer" if hasattr(kind, "__index__") else "real" if hasattr(kind, "__float__") else "unusual"


def numpy_element(dtype: Any) -> tuple[str, int]:
    name = "object" if dtype.hasobject else dtype_name(dtype) or ("record" if dtype.kind in "VS" else "other")
    return name, dtype.itemsize


def map_element(dtype: object) -> tuple[str, int]:
    if dtype == "tfloat32":
        return "tfloat32", 4
    if not (name := dtype_name(dtype)):
        raise ArgumentError(f"tensor_map's dtype= needs a NumPy or torch dtype, or 'tfloat32', but got {dtype!r}.")
    return name, DTYPE_SIZES[name]


def stream_getter(framework: str) -> Callable[[int], object]:
    module = sys.modules[framework]
    getter: Callable[[int], object] = (
        module._C._cuda_getCurrentRawStream if framework == "torch" else module.cuda.get_current_stream
    )
    return getter


def describe(value: Any) -> Description | None:
    """An array that the core cannot read by itself, or None if this is no array."""
    torch, ctypes = sys.modules.get("torch"), sys.modules.get("ctypes")
    if torch and isinstance(value, torch.Tensor):
        return _torch_tensor(value)
    if ctypes and isinstance(value, ctypes._Pointer | ctypes.c_char_p | type(ctypes.byref(ctypes.c_int()))):
        return _ctypes_pointer(value, ctypes)
    if interface := getattr(value, "__cuda_array_interface__", None):
        return _cuda_array(interface)
    return None


def _layout(shape: Sequence[int], strides: Sequence[int]) -> bytes:
    return struct.pack(f"{2 * len(shape)}q", *shape, *strides)


def _torch_tensor(tensor: Any) -> Description:
    if _is_wrapper(type(tensor)):
        raise TypeError(f"a {type(tensor).__name__} stands for other tensors. Pass the plain tensor that it wraps")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("it is lazily conjugated or negated. Pass x.resolve_conj().resolve_neg()")
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta or str(tensor.layout) != "torch.strided":
        raise TypeError("it is not a dense tensor with memory of its own")
    size, device = tensor.element_size(), tensor.device
    layout = _layout(tensor.shape, [stride * size for stride in tensor.stride()])
    where = {"cpu": _CPU, "cuda": _CUDA, "npu": _NPU}.get(device.type, _OTHER_DEVICE)
    return tensor.data_ptr(), dtype_name(tensor.dtype) or "other", size, layout, where, device.index or 0, False, True


def _ctypes_pointer(value: Any, ctypes: Any) -> Description:
    text = isinstance(value, ctypes.c_char_p)
    view = memoryview(b"" if text else value._type_() if isinstance(value, ctypes._Pointer) else value._obj)
    address = ctypes.cast(value, ctypes.c_void_p).value or 0
    dtype = _core.dtype_of_format(view.format, view.itemsize)
    layout = _layout([1 if address else 0], [view.itemsize])
    return address, dtype, view.itemsize, layout, _CPU, 0, text, False


def _cuda_array(interface: dict[str, Any]) -> Description:
    from kilnjit.backends.cuda import driver

    order, letter, size = interface["typestr"][0], interface["typestr"][1], int(interface["typestr"][2:])
    stem = {"i": "int", "u": "uint", "f": "float", "c": "complex"}.get(letter)
    dtype = "byte-swapped" if order == ">" else "bool" if letter == "b" else f"{stem}{8 * size}"
    shape, step = interface["shape"], size
    strides: list[int] = []
    for extent in reversed(shape):
        strides.insert(0, step)
        step *= extent
    address, readonly = interface["data"]
    if interface.get("stream"):
        driver.synchronize_stream(interface["stream"], address)
    layout = _layout(shape, interface.get("strides") or strides)
    return address or 0, dtype, size, layout, _CUDA, driver.device_of(address) if step else 0, readonly, False
