"""Detects whether torch is tracing. A trace would silently miss a call that goes through kilnjit."""

from __future__ import annotations

import sys
from typing import Any


def active_tracer() -> str | None:
    """Return the name of this thread's active tracer, or None. Passive modes, such as a FLOP counter, are ignored."""
    torch = sys.modules["torch"]
    if torch._C._get_tracing_state() and not _is_in_autograd_function(torch):
        return "torch.jit.trace"
    keys, modes = torch._C.DispatchKey, torch._C._TorchDispatchModeKey
    has_modes = _is_on(torch, keys.Python)
    traces_before_dispatch = _is_on(torch, keys.PreDispatch) and torch._ops._get_dispatch_mode_pre_dispatch(modes.PROXY)
    if traces_before_dispatch or (has_modes and torch._C._get_dispatch_mode(modes.PROXY)):
        return "make_fx or torch.export"
    if has_modes and (torch._C._get_dispatch_mode(modes.FAKE) or torch._C._get_dispatch_mode(modes.FUNCTIONAL)):
        return "a trace with fake or functional tensors"
    return None


def tracer_of(tensor: Any) -> str | None:
    """Return the name of the trace or transform that probably explains why a tensor has no memory."""
    torch = sys.modules["torch"]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "vmap, grad or another transform of torch.func"
    return active_tracer()


def _is_on(torch: Any, key: object) -> bool:
    is_included = torch._C._dispatch_tls_is_dispatch_key_included(key)
    return bool(is_included and not torch._C._dispatch_tls_is_dispatch_key_excluded(key))


def _is_in_autograd_function(torch: Any) -> bool:
    """Calls inside an autograd.Function are safe: torch.jit.trace records a node that reruns the whole Function."""
    # torch disables forward-mode gradients in only two places: in `Function.forward`, and in inference mode.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
