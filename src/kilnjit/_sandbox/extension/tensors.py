"""Names the tensors within a call's arguments and results, describes them, and saves their values."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import torch

from kilnjit._model.dtypes import contiguous_strides
from kilnjit._model.formats.capture import ResultValue, StoredType, View
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs

Named = list[tuple[str, Any]]

# A Python float is compared as a float32, since most extensions compute it as one.
_VALUE_TYPES = {
    bool: StoredType("integer", "bool", "bool", 1, 1),
    int: StoredType("integer", "int", "int64", 8, 8),
    float: StoredType("real", "float", "float32", 4, 4),
    complex: StoredType("complex", "complex", "complex64", 8, 4),
}
_SHOWN_BY_REPR = (str, bytes, type(None), enum.Enum, torch.dtype, torch.layout, torch.memory_format)


def leaves(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Yield (name, value) for each item within lists, tuples and dicts, such as ("grads[2]", tensor)."""
    items: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    else:
        yield name, value
        return
    for key, item in items:
        yield from leaves(f"{name}[{key!r}]", item)


def within(named: Named) -> Named:
    """Return each distinct tensor within some values. A tensor's `.grad` follows that tensor."""
    found: dict[int, tuple[str, Any]] = {}
    for name, leaf in (item for pair in named for item in leaves(*pair)):
        if isinstance(leaf, torch.Tensor):
            found.setdefault(id(leaf), (name, leaf))
            if (gradient := gradient_of(leaf)) is not None:
                found.setdefault(id(gradient), (f"{name}.grad", gradient))
    return list(found.values())


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def memory_of(tensor: torch.Tensor) -> str:
    return "host" if tensor.is_cpu else tensor.device.type


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is an ordinary strided array."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or not torch._C._has_storage(tensor)
    return not (is_special or is_wrapper or torch._is_functional_tensor(tensor))


def has_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel()) and not tensor.is_meta


def view_of(name: str, tensor: torch.Tensor) -> View:
    """Return a View that has no region yet, so its `offset` is the tensor's address."""
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(name, 0, tensor.data_ptr(), dtype, itemsize, tuple(tensor.shape), strides, written=True)


def save(outputs: Named, file: BinaryIO) -> SavedOutputs:
    """Append each tensor to a file, as a contiguous array."""
    saved = SavedOutputs({}, {})
    for name, value in outputs:
        if isinstance(value, torch.Tensor) and not (value.is_meta or value.is_nested):
            saved.arrays[name] = _save_tensor(name, value, file)
        else:
            saved.values[name] = value_of(name, value)
    return saved


def _save_tensor(name: str, tensor: torch.Tensor, file: BinaryIO) -> SavedArray:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.to_dense().resolve_conj().resolve_neg().contiguous().cpu()
    view = view_of(name, tensor)
    view = view._replace(offset=0, strides=contiguous_strides(view.shape, view.itemsize))
    saved = SavedArray(view, file.name, file.tell())
    if tensor.numel():
        file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return saved


def value_of(name: str, value: object) -> ResultValue:
    if type(value) in _VALUE_TYPES:
        return ResultValue(name, _VALUE_TYPES[type(value)], repr(value))
    is_comparable = isinstance(value, _SHOWN_BY_REPR) or hasattr(type(value), "__members__")
    return ResultValue(
        name, StoredType("text", type(value).__name__, "char", 0, 1), repr(value) if is_comparable else None
    )
