"""Helps the call core, the C++ that packs a call's arguments, to read Python objects such as arrays and streams.

The core has several ways to read an object. Each has a label, such as "torch" or "dlpack", called an *exporter*. The
core calls `classify` once per Python type to get its label. It calls `describe` for each object labelled "unusual".
"""

import functools
import numbers
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilnjit import _core, _devices
from kilnjit._model.dtypes import DTYPE_SIZES, contiguous_strides, dtype_name
from kilnjit.errors import ArgumentError

# DLPack's device types.
_CPU = 1
_CUDA = 2
_OTHER_DEVICE = 12

_LEGACY_STREAM = 1  # CU_STREAM_LEGACY, the CUDA driver's alias for stream 0.

# Maps a base class to the exporter for it and its subclasses. The first match wins.
_EXPORTER_BY_BASE = {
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
    "torch.Stream": "stream",
    "cuda.CUstream": "stream",
    "cuda.cudaStream_t": "stream",
}
_STREAM_ATTRIBUTES = ("__cuda_stream__", "cuda_stream", "npu_stream")
# The letters for numbers in the `typestr` of a __cuda_array_interface__.
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}

NO_MEMORY = "it has no memory for its elements, as when its storage has been freed or it is being traced"


class ArrayDescription(NamedTuple):
    """An array that the call core cannot read by itself. native/python/read_array.cpp reads these fields by name."""

    address: int
    dtype: str
    itemsize: int
    layout: bytes  # The shape and then the strides in bytes, as 64-bit integers.
    device_type: int
    device: int
    is_readonly: bool = False
    is_torch: bool = False
    has_length: bool = True  # False for a ctypes pointer: more elements may follow the one that it points to.


def classify(cls: Any, has_buffer: bool) -> tuple[str, object]:
    """Return (exporter, probe) for a type. The exporters are listed in native/python/exporter.h.

    The core reads the C structures of torch and NumPy arrays directly. To check that it has their layout right, the
    core first reads the probe, a sample array with known contents. For all other types, the probe is None.
    """
    bases = set()
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        bases.add(f"{package}.{base.__name__}")
    if "torch.Tensor" in bases:
        if _is_wrapper(cls):
            return "unusual", None
        from kilnjit._call import torch_probe

        return "torch", torch_probe.probe()
    if "numpy.ndarray" in bases:
        return "numpy", sys.modules["numpy"].zeros((2, 3), "float32").T
    return _exporter(cls, bases, has_buffer), None


def describe(value: Any) -> ArrayDescription | None:
    """Describe an array that the core cannot read by itself. Return None if the value is not an array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _describe_torch_tensor(value)
    if ctypes := sys.modules.get("ctypes"):
        byref_type = type(ctypes.byref(ctypes.c_int()))
        if isinstance(value, ctypes._Pointer | ctypes.c_char_p | byref_type):
            return _describe_ctypes_pointer(value, ctypes)
    if interface := getattr(value, "__cuda_array_interface__", None):
        return _describe_cuda_array(interface)
    description = getattr(value, "kilnjit_description", None)  # Set by Phantom, kilnjit's placeholder for an array.
    return description if isinstance(description, ArrayDescription) else None


@functools.cache
def device_type_of(memory: str) -> int:
    """Return DLPack's device type for a kind of memory, such as "cuda". torch's device types use the same names."""
    return _devices.for_memory(memory).memories.get(memory, _OTHER_DEVICE)


def is_array(value: object) -> bool:
    """Say whether a value exports DLPack, and is not one of NumPy's scalars."""
    numpy = sys.modules.get("numpy")
    return hasattr(value, "__dlpack__") and not (numpy and isinstance(value, numpy.generic))


def numpy_element(dtype: Any) -> tuple[str, int]:
    """Return kilnjit's name for a NumPy dtype, and its size."""
    if dtype.hasobject:
        return "object", dtype.itemsize
    if name := dtype_name(dtype):
        return name, dtype.itemsize
    if dtype.kind in ("V", "S"):  # Structured types and byte strings.
        return "record", dtype.itemsize
    return "other", dtype.itemsize


def map_element(dtype: object) -> tuple[str, int]:
    """Return the name and size of the element type that was given to `tensor_map`."""
    if dtype == "tfloat32":
        return "tfloat32", 4
    name = dtype_name(dtype)
    if not name:
        raise ArgumentError(f"tensor_map's dtype= needs a NumPy or torch dtype, or 'tfloat32', but got {dtype!r}.")
    return name, DTYPE_SIZES[name]


def stream_getter(framework: str) -> Callable[[int], object]:
    """Return a function that takes a device and returns the framework's current stream on it."""
    module = sys.modules[framework]
    getter: Callable[[int], object] = _current_torch_stream
    if framework == "cupy":
        getter = module.cuda.get_current_stream
    elif framework == "torch":
        getter = getattr(module._C, "_cuda_getCurrentRawStream", getter)
    return getter


def jax_export_function() -> Callable[[object], object] | None:
    """Return a faster form of JAX's __dlpack__, if available. That form returns None for a multi-device array."""
    export = getattr(sys.modules.get("jaxlib._jax"), "buffer_to_dlpack_managed_tensor", None)
    if not export:
        return None
    on_one_device = sys.modules["jax"].sharding.SingleDeviceSharding

    def export_array(array: Any) -> object:
        # Export the only shard. A DLPack capsule of the array itself would become invalid when the array is deleted.
        return export(array.addressable_data(0)) if type(array.sharding) is on_one_device else None

    return export_array


def torch_started_getter() -> Callable[[], object] | None:
    """Return None while torch is being imported. Otherwise return a function that says if torch has started CUDA."""
    cuda = sys.modules["torch.cuda"]
    is_initialized: Callable[[], object] | None = getattr(cuda, "is_initialized", None)
    # Reading torch's private `_initialized` flag is faster than a Python call. Use it only if `is_initialized` does.
    code = getattr(is_initialized, "__code__", None)
    if "_initialized" in getattr(code, "co_names", ()):
        return functools.partial(getattr, cuda, "_initialized")
    return is_initialized


def torch_stream_handle(stream: Any) -> int | None:
    """Return the CUDA handle of a torch.Stream. Return None for other objects, and for streams of other devices."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda"):
        return None
    cuda_stream = torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
    return int(cuda_stream.cuda_stream)


def memory_owner(value: Any) -> object:
    """Return the object that keeps an array's memory alive.

    For a torch tensor, return its storage, because `set_` can point the tensor itself at different memory.
    """
    torch = sys.modules.get("torch")
    return value.untyped_storage() if torch and isinstance(value, torch.Tensor) else value


def wait_for_interface(array: Any, stream: int) -> None:
    """Wait for the stream that an array's __cuda_array_interface__ names, unless the call runs on that same stream."""
    from kilnjit._devices.cuda import driver

    interface = getattr(array, "__cuda_array_interface__", {})
    array_stream = interface.get("stream")
    call_stream = stream or _LEGACY_STREAM
    if array_stream and array_stream != call_stream:
        driver.synchronize_stream(array_stream, address=interface["data"][0])


def _exporter(cls: Any, bases: set[str], has_buffer: bool) -> str:
    for base, exporter in _EXPORTER_BY_BASE.items():
        if base in bases:
            return exporter
    if hasattr(cls, "__dlpack__") and "numpy.generic" not in bases:  # NumPy's scalars have it since version 2.6.
        is_jax = any(base.startswith(("jax.", "jaxlib.")) for base in bases)
        return "jax" if is_jax else "dlpack"
    if any(hasattr(cls, name) for name in _STREAM_ATTRIBUTES) or "cupy._BaseStream" in bases:
        return "stream"
    if issubclass(cls, numbers.Integral):
        return "integer"
    if issubclass(cls, numbers.Complex) and not issubclass(cls, numbers.Real):
        return "complex"
    if has_buffer and (issubclass(cls, bytes) or "numpy.generic" not in bases):
        return "buffer"
    if hasattr(cls, "__len__") or hasattr(cls, "__cuda_array_interface__"):
        return "unusual"
    if hasattr(cls, "__index__"):
        return "integer"
    if hasattr(cls, "__float__"):
        return "real"
    return "unusual"


def _is_wrapper(tensor_type: Any) -> bool:
    """Say whether a tensor type intercepts every operation, as fake and distributed tensors do.

    The memory of such a tensor does not hold its value.
    """
    return tensor_type.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _current_torch_stream(device: int) -> object:
    return sys.modules["torch"].cuda.current_stream(device if device >= 0 else None)


def _describe_torch_tensor(tensor: Any) -> ArrayDescription:
    if _is_wrapper(type(tensor)):
        raise TypeError(f"a {type(tensor).__name__} holds no data itself. Pass the plain tensor that it wraps")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("it is lazily conjugated or negated. Pass x.resolve_conj().resolve_neg()")
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta or str(tensor.layout) != "torch.strided":
        raise TypeError("it is not a dense tensor with memory of its own")
    if tensor.numel() and not _storage_holds_all_elements(tensor):
        raise TypeError(NO_MEMORY)
    if "torch_npu" in sys.modules:
        from kilnjit._devices.ascend import torch_npu

        torch_npu.check_format(tensor)
    itemsize = tensor.element_size()
    byte_strides = [stride * itemsize for stride in tensor.stride()]
    return ArrayDescription(
        address=tensor.data_ptr(),
        dtype=dtype_name(tensor.dtype) or "other",
        itemsize=itemsize,
        layout=_pack_layout(tensor.shape, byte_strides),
        device_type=_CPU if tensor.device.type == "cpu" else device_type_of(tensor.device.type),
        device=tensor.device.index or 0,
        is_torch=True,
    )


def _storage_holds_all_elements(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    last_element = tensor.storage_offset()
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last_element += (extent - 1) * stride
    needed_bytes = (last_element + 1) * tensor.element_size()
    return bool(storage.data_ptr() and needed_bytes <= storage.nbytes())


def _describe_ctypes_pointer(value: Any, ctypes: Any) -> ArrayDescription:
    """Describe a pointer as an array of length 1, or 0 if null. A `ctypes.byref` extends to the end of its object."""
    is_text = isinstance(value, ctypes.c_char_p)
    if is_text:
        element = memoryview(b"")
    elif isinstance(value, ctypes._Pointer):
        element = memoryview(value._type_())
    else:  # The value comes from ctypes.byref.
        element = memoryview(value._obj)
    address = ctypes.cast(value, ctypes.c_void_p).value or 0
    length = 1 if address else 0
    has_length = hasattr(value, "_obj")
    if has_length:
        remaining = ctypes.addressof(value._obj) + ctypes.sizeof(value._obj) - address
        length = max(remaining // max(element.itemsize, 1), 0)
    return ArrayDescription(
        address=address,
        dtype=_core.dtype_of_format(element.format, element.itemsize),
        itemsize=element.itemsize,
        layout=_pack_layout([length], [element.itemsize]),
        device_type=_CPU,
        device=0,
        is_readonly=is_text,
        has_length=has_length,
    )


def _describe_cuda_array(interface: dict[str, Any]) -> ArrayDescription:
    from kilnjit._devices.cuda import driver

    dtype, itemsize = _parse_typestr(interface["typestr"])
    shape = interface["shape"]
    address, is_readonly = interface["data"]
    strides = interface.get("strides") or contiguous_strides(shape, itemsize)
    is_empty = itemsize == 0 or 0 in shape
    return ArrayDescription(
        address=address or 0,
        dtype=dtype,
        itemsize=itemsize,
        layout=_pack_layout(shape, strides),
        device_type=_CUDA,
        device=0 if is_empty else driver.device_of(address),
        is_readonly=is_readonly,
    )


def _parse_typestr(typestr: str) -> tuple[str, int]:
    """Return the dtype and item size for an array interface's type, such as "<f4"."""
    byte_order = typestr[0]
    kind = typestr[1]
    itemsize = int(typestr[2:])
    if byte_order == ">":
        return "byte-swapped", itemsize
    if kind == "b":
        return "bool", itemsize
    return f"{_TYPESTR_KINDS.get(kind)}{8 * itemsize}", itemsize


def _pack_layout(shape: Sequence[int], strides: Sequence[int]) -> bytes:
    return struct.pack(f"{2 * len(shape)}q", *shape, *strides)
