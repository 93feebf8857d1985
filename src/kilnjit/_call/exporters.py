"""What the call core asks about Python objects: once for each type, or at each call for the unusual ones."""

import functools
import numbers
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._call.dtypes import DTYPE_SIZES, dtype_name
from kilnjit.errors import ArgumentError

_CPU, _CUDA, _OTHER_DEVICE = 1, 2, 12  # DLPack's numbers.
_LEGACY_STREAM = 1  # The driver's other name for stream 0.
_NPU = -1  # native/array.cpp's own. DLPack would call it another device.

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


def classify(kind: Any, has_buffer: bool) -> tuple[str, object]:
    """The name of a type's Exporter in native/exporter.h, and what the core needs to test that it can read one."""
    bases = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    if "torch.Tensor" in bases:
        return ("unusual", None) if _is_wrapper(kind) else ("torch", torch_probe())
    if "numpy.ndarray" in bases:
        return "numpy", sys.modules["numpy"].zeros((2, 3), "float32").T
    return _exporter(kind, bases, has_buffer), None


class TorchProbe(NamedTuple):
    """A tensor, and what torch says about it. native/python/torch_api.cpp tests its reading of tensors against this."""

    exchange_api: object  # This is the capsule with torch's table of DLPack functions.
    tensor: object
    impl: int
    storage: int
    data: int
    size: int


def torch_probe() -> TorchProbe | None:
    torch = sys.modules["torch"]
    try:
        tensor = torch.frombuffer(bytearray(40), dtype=torch.uint8)  # No dispatch mode can make this a fake tensor.
        storage = tensor.untyped_storage()
        table = torch.Tensor.__dlpack_c_exchange_api__
        return TorchProbe(table, tensor, tensor._cdata, storage._cdata, storage.data_ptr(), storage.nbytes())
    except (AttributeError, RuntimeError):
        return None


def _is_wrapper(tensor_type: Any) -> bool:
    """Fake, distributed and other such tensors intercept every operation, so their memory is not their value."""
    return tensor_type.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def _exporter(kind: Any, bases: set[str], has_buffer: bool) -> str:
    by_base = {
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
    getter: Callable[[int], object] = module.cuda.get_current_stream if framework == "cupy" else _torch_stream
    return getattr(module._C, "_cuda_getCurrentRawStream", getter) if framework == "torch" else getter


def _torch_stream(device: int) -> object:
    return sys.modules["torch"].cuda.current_stream(device if device >= 0 else None)


def torch_started_getter() -> Callable[[], object] | None:
    """A function that says whether torch has started CUDA. None while torch is still being imported."""
    cuda = sys.modules["torch.cuda"]
    public: Any = getattr(cuda, "is_initialized", None)
    # Reading the flag runs no Python code, but is right only if torch's own function reads it too.
    if "_initialized" in getattr(getattr(public, "__code__", None), "co_names", ()):
        return functools.partial(getattr, cuda, "_initialized")
    return public  # type: ignore[no-any-return]


def torch_stream_handle(stream: Any) -> int | None:
    """Of a torch.Stream, which may be on any kind of device. None if it is not on a GPU."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda"):
        return None
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(torch.cuda.Stream(**fields).cuda_stream)


def memory_owner(value: Any) -> object:
    """What keeps an array's memory alive. A torch tensor can be given other memory, so it is its storage."""
    torch = sys.modules.get("torch")
    return value.untyped_storage() if torch and isinstance(value, torch.Tensor) else value


def wait_for_interface(array: Any, stream: int) -> None:
    """Wait for the stream that a __cuda_array_interface__ names, unless the work goes to that very stream."""
    from kilnjit._call import driver

    interface = array.__cuda_array_interface__
    own = interface.get("stream")
    if own and own != (stream or _LEGACY_STREAM):
        driver.synchronize_stream(own, interface["data"][0])


def describe(value: Any) -> ArrayDescription | None:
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


def _torch_tensor(tensor: Any) -> ArrayDescription:
    if _is_wrapper(type(tensor)):
        raise TypeError(f"a {type(tensor).__name__} stands for other tensors. Pass the plain tensor that it wraps")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("it is lazily conjugated or negated. Pass x.resolve_conj().resolve_neg()")
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta or str(tensor.layout) != "torch.strided":
        raise TypeError("it is not a dense tensor with memory of its own")
    size, device = tensor.element_size(), tensor.device
    if tensor.numel():
        storage = tensor.untyped_storage()
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if not storage.data_ptr() or (tensor.storage_offset() + last + 1) * size > storage.nbytes():
            raise TypeError(NO_MEMORY)
    layout = _layout(tensor.shape, [stride * size for stride in tensor.stride()])
    where = {"cpu": _CPU, "cuda": _CUDA, "npu": _NPU}.get(device.type, _OTHER_DEVICE)
    dtype = dtype_name(tensor.dtype) or "other"
    return ArrayDescription(tensor.data_ptr(), dtype, size, layout, where, device.index or 0, is_torch=True)


def _ctypes_pointer(value: Any, ctypes: Any) -> ArrayDescription:
    text = isinstance(value, ctypes.c_char_p)
    view = memoryview(b"" if text else value._type_() if isinstance(value, ctypes._Pointer) else value._obj)
    address = ctypes.cast(value, ctypes.c_void_p).value or 0
    dtype = _core.dtype_of_format(view.format, view.itemsize)
    layout = _layout([1 if address else 0], [view.itemsize])
    return ArrayDescription(address, dtype, view.itemsize, layout, _CPU, 0, is_readonly=text)


def _cuda_array(interface: dict[str, Any]) -> ArrayDescription:
    from kilnjit._call import driver

    order, letter, size = interface["typestr"][0], interface["typestr"][1], int(interface["typestr"][2:])
    stem = {"i": "int", "u": "uint", "f": "float", "c": "complex"}.get(letter)
    dtype = "byte-swapped" if order == ">" else "bool" if letter == "b" else f"{stem}{8 * size}"
    shape, step = interface["shape"], size
    strides: list[int] = []
    for extent in reversed(shape):
        strides.insert(0, step)
        step *= extent
    address, readonly = interface["data"]
    layout = _layout(shape, interface.get("strides") or strides)
    device = driver.device_of(address) if step else 0
    return ArrayDescription(address or 0, dtype, size, layout, _CUDA, device, is_readonly=readonly)
