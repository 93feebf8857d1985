"""Makes sample tensors, which native/python/torch_api.cpp uses to verify its direct reads of torch's C++ structures."""

import contextlib
import sys
import threading
from typing import Any, NamedTuple


class KnownTensor(NamedTuple):
    """A tensor, with the expected values of its internals as torch's Python API reports them."""

    tensor: object
    impl: int
    storage: int
    data: int
    size: int
    storage_offset: int
    version: int
    requires_grad: bool
    dispatch_keys: int = 0
    is_copied_on_write: bool = False


class TorchProbe(NamedTuple):
    exchange_api: object  # The capsule with torch's table of DLPack functions.
    plain: KnownTensor
    # If the fields below are unset, torch_api.cpp reads only a tensor's storage directly, and asks torch for the rest.
    other: KnownTensor | None = None
    usual_keys: int = 0  # The dispatch keys that are on in a new thread.
    key_guard: object = None  # A context manager that turns `guarded_key` on.
    guarded_key: int = 0
    autograd_key: int = 0


_probes: list[TorchProbe] = []


def probe() -> TorchProbe | None:
    """Return the samples. Before torch 2.10 added the DLPack C API, return None: tensors are then read via Python."""
    torch = sys.modules["torch"]
    if not _probes and hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        # Use a new thread, because the calling thread may be under a trace or in inference mode.
        thread = threading.Thread(target=_add_full_probe, args=(torch,))
        with contextlib.suppress(RuntimeError):  # No thread can be started while Python exits.
            thread.start()
            thread.join()
        if not _probes:
            _add_storage_probe(torch)
    return _probes[0] if _probes else None


def _add_full_probe(torch: Any) -> None:
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # Many of these torch APIs are private.
        plain = torch.empty(0, dtype=torch.uint8, device="cpu")
        plain.set_(torch.UntypedStorage(64), 7, (2, 3), (5, 1))
        original = torch.empty(9, dtype=torch.float32, device="cpu")
        address = original.data_ptr()
        other = original._lazy_clone().requires_grad_()
        for _ in range(3):
            torch.autograd.graph.increment_version(other)
        key = torch._C.DispatchKey.PreDispatch
        _probes.append(
            TorchProbe(
                exchange_api=torch.Tensor.__dlpack_c_exchange_api__,
                plain=_known(plain, plain.untyped_storage().data_ptr())._replace(dispatch_keys=_keys(torch, plain)),
                other=_known(other, address)._replace(dispatch_keys=_keys(torch, other), is_copied_on_write=True),
                usual_keys=torch._C._dispatch_tls_local_include_set().raw_repr(),
                key_guard=torch._C._IncludeDispatchKeyGuard(key),
                guarded_key=torch._C.DispatchKeySet(key).raw_repr(),
                autograd_key=torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality).raw_repr(),
            )
        )


def _add_storage_probe(torch: Any) -> None:
    with contextlib.suppress(AttributeError, RuntimeError):
        tensor = torch.frombuffer(bytearray(40), dtype=torch.uint8)  # No dispatch mode can make this a fake tensor.
        _probes.append(TorchProbe(torch.Tensor.__dlpack_c_exchange_api__, _known(tensor, tensor.data_ptr())))


def _known(tensor: Any, address: int) -> KnownTensor:
    """The caller passes the data pointer as `address`, because reading it here would copy a copy-on-write storage."""
    storage = tensor.untyped_storage()
    return KnownTensor(
        tensor=tensor,
        impl=tensor._cdata,
        storage=storage._cdata,
        data=address,
        size=storage.nbytes(),
        storage_offset=tensor.storage_offset(),
        version=0 if tensor.is_inference() else tensor._version,
        requires_grad=tensor.requires_grad,
    )


def _keys(torch: Any, tensor: Any) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())
