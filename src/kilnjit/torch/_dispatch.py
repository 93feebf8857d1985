"""Registers an operator's dispatcher kernels: a fast path for plain calls, and a check that no derivative is lost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from kilnjit import _core
from kilnjit._call.outputs import has_tangent
from kilnjit.errors import ArgumentError

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1")
_BACKEND_KEYS = ("CPU", "CUDA")
# The only dispatch keys of a plain call: one with ordinary tensors, and no active mode or transformation.
_PLAIN_KEYS = (*_BACKEND_KEYS, "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect")


def register(operator: CustomOpDef, mutated: Sequence[str], direct: Callable[..., Any], is_native: bool) -> None:
    """At each autograd key, install a *gate*: it sends plain calls to `direct`, and others to torch's autograd kernel.

    `direct` runs the operator and reports in-place writes to autograd. `is_native` means `direct` runs no Python.
    """
    import torch

    name = operator._qualname
    library: Any = operator._lib
    # torch's list of the kernels registered from Python. The gate skips its fast path if a user's kernel is listed.
    registered = torch.library._impls
    user_kernels = tuple(f"{operator._namespace}/{operator._name}/{key}" for key in _BACKEND_KEYS)
    gates = []
    for key in _AUTOGRAD_KEYS:
        general = _guarded(_autograd_kernel(operator, key), name, mutated)
        gate = _core.AutogradGate(direct, general, registered, user_kernels)
        gate.plain_keys = _plain_keys()
        library.impl(name, gate, key, with_keyset=True)
        gates.append(gate)

    # Kernels for inference mode and autograd's forward pass. The handle unregisters them if the operator is redefined.
    backends: Any = torch.library.Library(operator._namespace, "IMPL")  # type: ignore[no-untyped-call]
    library._registration_handles.append(SimpleNamespace(destroy=backends._destroy))
    if is_native:
        for key in _BACKEND_KEYS:
            backends.impl(name, direct, key)
        # Remove our kernels from torch's list. Otherwise the gate would mistake them for the user's, and torch would
        # reject the user's own kernels as duplicates.
        registered.difference_update(user_kernels)
        backends._op_impls.clear()

    def without_shortcuts(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            backends._destroy()
            for gate in gates:
                gate.plain_keys = 0
            return method(*args, **kwargs)

        return wrapper

    # The fast paths would bypass a user's kernel, so disable them when the user registers or toggles one.
    for method_name in ("register_kernel", "set_kernel_enabled"):
        setattr(operator, method_name, without_shortcuts(getattr(operator, method_name)))


def _plain_keys() -> int:
    """Return the bit mask of _PLAIN_KEYS, or 0 (no fast path) if this torch version does not expose the bits."""
    import torch

    if not hasattr(torch._C.DispatchKeySet, "raw_repr"):
        return 0
    bits = 0
    for key in _PLAIN_KEYS:
        bits |= torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
    return bits


def _autograd_kernel(operator: CustomOpDef, key: str) -> Callable[..., Any]:
    """Return torch's own autograd kernel for the operator, which applies the backward from `register_autograd`."""
    import torch

    if hasattr(torch.library, "get_kernel"):  # torch 2.9 and later.
        return torch.library.get_kernel(operator._qualname, key).call_boxed
    from torch._library.autograd import make_autograd_impl

    return make_autograd_impl(operator._opoverload, operator)


def _guarded(kernel: Callable[..., Any], name: str, mutated: Sequence[str]) -> Callable[..., Any]:
    """Wrap `kernel` to raise where torch would silently drop a derivative: in-place calls, and forward mode."""
    import torch

    def check(keys: object, *arguments: object) -> Any:
        for tensor in (item for item in arguments if isinstance(item, torch.Tensor)):
            is_recorded = tensor.requires_grad and torch.is_grad_enabled()
            if mutated and (is_recorded or has_tangent(tensor)):
                raise ArgumentError(
                    f"{name} writes to {', '.join(mutated)}, which autograd cannot follow, but got a tensor that "
                    "requires a gradient. Call the operator under torch.no_grad() or in an autograd.Function, or make "
                    "it write only outputs. In a kilnjit.op's shapes, put `const` before an input that is only read."
                )
            if has_tangent(tensor):
                raise ArgumentError(
                    f"{name} got a tensor with a tangent, but torch's custom operators have no forward-mode "
                    "derivative. Call the operator in an autograd.Function that defines jvp."
                )
        return kernel(keys, *arguments)

    return check
