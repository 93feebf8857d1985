"""Helpers that kilnjit's C++ calls to allocate the outputs of a `kilnjit.op` operator, and to work with autograd."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from kilnjit._call.refusals import show
from kilnjit.errors import ArgumentError


def empty(like: Any, shape: tuple[int, ...], dtype: str | None) -> Any:
    """Return a new array with the framework and device of `like`. `dtype` defaults to `like.dtype`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(like, torch.Tensor):
        if dtype and not hasattr(torch, dtype):
            raise ArgumentError(f"torch has no {dtype}, so it cannot make this operator's output.")
        return torch.empty(shape, dtype=getattr(torch, dtype) if dtype else like.dtype, device=like.device)
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(like, cupy.ndarray):
        with like.device:
            return cupy.empty(shape, numpy_dtype(dtype) if dtype else like.dtype)
    if not hasattr(like, "__array_namespace__"):
        raise ArgumentError(
            f"kilnjit cannot allocate an array like {show(like)}. Pass outputs by keyword, and use contiguous arrays."
        )
    namespace = like.__array_namespace__()
    return namespace.empty(shape, dtype=getattr(namespace, dtype) if dtype else like.dtype, device=like.device)


def assign_to_cupy_array(array: Any, value: object) -> None:
    with array.device:  # CuPy would otherwise use the current device, and its stream.
        array[...] = value


def numpy_table() -> object:
    module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
    return module._ARRAY_API


def numpy_dtype(name: str) -> object:
    numpy = sys.modules["numpy"]
    if hasattr(numpy, name):
        return numpy.dtype(getattr(numpy, name))
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise ArgumentError(f"NumPy has no {name} of its own. Install ml_dtypes, or pass torch tensors.") from None


def needs_gradient(value: Any) -> bool:
    """Say whether autograd is tracking a value, in reverse or forward mode."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return False
    if not ((value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)):
        return False
    return not (is_in_operator() or torch.is_inference_mode_enabled())


def is_in_operator() -> bool:
    """Say whether this thread is inside a torch operator's kernel, where autograd has already recorded the call."""
    torch = sys.modules["torch"]
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return bool(is_excluded and not torch.is_inference_mode_enabled())


def has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def note_write(value: Any) -> None:
    """If `value` is a tensor, tell autograd that it was modified in place."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not value.is_inference():
        torch.autograd.graph.increment_version(value)
