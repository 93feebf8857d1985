"""Registers an operator's kernels, which refuse to lose a derivative, and let plain calls skip torch's Python."""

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
# A call has no other keys if its tensors are ordinary ones, and no mode or transformation is active.
_PLAIN_KEYS = (*_BACKEND_KEYS, "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect")


def register(operator: CustomOpDef, mutated: Sequence[str], direct: Callable[..., Any], is_native: bool) -> None:
    """`direct` runs the operator and tells autograd what it writes. `is_native` says that it runs no Python."""
    import torch

    name = operator._qualname
    library: Any = operator._lib
    # torch lists each kernel that Python code registers. The gate takes no shortcut while the user has one there.
    registered = torch.library._impls
    user_kernels = tuple(f"{operator._namespace}/{operator._name}/{key}" for key in _BACKEND_KEYS)
    gates = []
    for key in _AUTOGRAD_KEYS:
        general = _guarded(_autograd_kernel(operator, key), name, mutated)
        gate = _core.AutogradGate(direct, general, registered, user_kernels)
        gate.plain_keys = _plain_keys()
        library.impl(name, gate, key, with_keyset=True)
        gates.append(gate)

    # Inference mode and autograd's forward pass reach these kernels. torch destroys them if the operator is redefined.
    backends: Any = torch.library.Library(operator._namespace, "IMPL")  # type: ignore[no-untyped-call]
    library._registration_handles.append(SimpleNamespace(destroy=backends._destroy))
    if is_native:
        for key in _BACKEND_KEYS:
            backends.impl(name, direct, key)
        # Unlist them, or the gate would take them for the user's, and torch would refuse the user's as duplicates.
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

    # The shortcuts would bypass a kernel of the user's own.
    for method_name in ("register_kernel", "set_kernel_enabled"):
        setattr(operator, method_name, without_shortcuts(getattr(operator, method_name)))


def _plain_keys() -> int:
    """Return the bits of _PLAIN_KEYS. If this torch hides them, return 0, which turns the shortcut off."""
    import torch

    if not hasattr(torch._C.DispatchKeySet, "raw_repr"):
        return 0
    bits = 0
    for key in _PLAIN_KEYS:
        bits |= torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr()
    return bits


def _autograd_kernel(operator: CustomOpDef, key: str) -> Callable[..., Any]:
    """Return the autograd kernel that torch has made for the operator. It applies what register_autograd was given."""
    import torch

    if hasattr(torch.library, "get_kernel"):  # torch 2.9 and later.
        return torch.library.get_kernel(operator._qualname, key).call_boxed
    from torch._library.autograd import make_autograd_impl

    return make_autograd_impl(operator._opoverload, operator)


def _guarded(kernel: Callable[..., Any], name: str, mutated: Sequence[str]) -> Callable[..., Any]:
    """Refuse the derivatives that torch would silently drop: those of in-place calls, and forward-mode ones."""
    import torch

    def check(keys: object, *arguments: object) -> Any:
        for tensor in (item for item in arguments if isinstance(item, torch.Tensor)):
            is_recorded = tensor.requires_grad and torch.is_grad_enabled()
            if mutated and (is_recorded or has_tangent(tensor)):
                raise ArgumentError(
                    f"{name} writes to {', '.join(mutated)}, which autograd cannot follow, but got a tensor that "
                    "requires a gradient. Call it under torch.no_grad() or in an autograd.Function, or have it "
                    "write only outputs. In an op's shapes, `const` before a name says that it is only read."
                )
            if has_tangent(tensor):
                raise ArgumentError(
                    f"{name} got a tensor with a tangent, but torch's custom operators have no forward-mode "
                    "derivative. Call it in an autograd.Function that defines jvp."
                )
        return kernel(keys, *arguments)

    return check
