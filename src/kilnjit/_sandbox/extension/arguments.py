"""Packs a call's arguments and torch's settings into a pickle, and unpacks them onto other memory.

A tensor is packed as the name of its view. Whoever unpacks the call supplies the memory for the view's region.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.extension import functions, tensors
from kilnjit._sandbox.extension.functions import ExtensionCall
from kilnjit._sandbox.extension.tensors import Named
from kilnjit._sandbox.extension.torch_settings import TorchSettings
from kilnjit._variables.instance import may_be_address
from kilnjit.errors import CaptureError

_PROTOCOL = 5
# A pickle refers to each of these things by a tuple that starts with one of these words. Captures store them.
_TENSOR, _EMPTY_TENSOR, _MEMBER, _DEVICE, _STREAM = "tensor", "empty tensor", "member", "device", "stream"

# Takes a region's index and an offset in it. Returns a storage from there to the region's end.
StorageMaker = Callable[[int, int], torch.UntypedStorage]


def named_arguments(call: ExtensionCall) -> Named:
    return [*zip(call.function.names(call.args, call.keywords), call.args, strict=True), *call.keywords.items()]


class CallPacker(pickle.Pickler):
    def __init__(self, call: ExtensionCall, device: Device) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._call = call
        self._device = device
        self._argument = ""
        # By the id of each tensor. An object may make tensors while it is pickled, so these also keep them alive.
        self._named: dict[int, tuple[str, torch.Tensor]] = {}
        module = call.function.extension.module
        self._members = {id(member): path for path, member in functions.members(module)} if module else {}
        self.tensors: dict[str, torch.Tensor] = {}  # Those that have memory.
        self.with_addresses: list[str] = []  # The arguments that hold a raw address.

    def pack(self) -> bytes:
        arguments = named_arguments(self._call)
        header: dict[str, object] = {"names": [name for name, _ in arguments], "positional": len(self._call.args)}
        header["settings"] = TorchSettings.current(self._device)._asdict()
        pickle.dump(header, self._file, _PROTOCOL)
        for self._argument, value in arguments:
            for name, tensor in tensors.within([(self._argument, value)]):
                self._named.setdefault(id(tensor), (name, tensor))
            try:
                self.dump(value)
            except CaptureError:
                raise
            except Exception as error:  # Pickling runs the object's own code.
                raise CaptureError(f"{self._argument!r} cannot be sent to another process: {error}") from None
        return self._file.getvalue()

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if isinstance(value, torch.Tensor):
            return self._tensor_id(value)
        if isinstance(value, torch.device) and value.type == self._device.memory:
            return (_DEVICE,)
        if type(value) is int and value and value == self._device.stream:
            return (_STREAM,)
        if type(value) is int and value >> 32 and may_be_address(value):
            self.with_addresses.append(self._argument)
        if type(value).__module__ == "numpy" and getattr(value, "shape", None):
            raise CaptureError(f"{self._argument!r} is a NumPy array, and only an extension's tensors can be guarded")
        return (_MEMBER, self._members[id(value)]) if id(value) in self._members else None

    def _tensor_id(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        name, _ = self._named.setdefault(id(tensor), (f"{self._argument}.tensor{len(self._named)}", tensor))
        if not tensors.is_plain(tensor):
            raise CaptureError(f"{name!r} is not a plain strided tensor")
        flags = " ".join(flag for flag, holds in _FLAGS.items() if holds(tensor))
        gradient = tensors.gradient_of(tensor)
        if tensors.has_memory(tensor):
            self.tensors[name] = tensor
            return _TENSOR, name, flags, gradient, tensor.storage_offset()
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type
        return _EMPTY_TENSOR, name, flags, gradient, *layout


_FLAGS: dict[str, Callable[[torch.Tensor], bool]] = {
    "conj": torch.Tensor.is_conj,
    "neg": torch.Tensor.is_neg,
    "inference": torch.Tensor.is_inference,
    "leaf": lambda tensor: tensor.requires_grad and tensor.is_leaf,
    "computed": lambda tensor: tensor.requires_grad and not tensor.is_leaf,
}


class Unpacked(NamedTuple):
    named: Named
    args: list[Any]
    keywords: dict[str, Any]
    storages: list[torch.UntypedStorage]  # The tensors' memory lasts as long as these do.


class PackedCall:
    def __init__(self, manifest: Manifest, device: Device, module: object) -> None:
        assert manifest.extension
        self._data = bytes.fromhex(manifest.extension.call)
        self._manifest = manifest
        self._device = device
        self._members = dict(functions.members(module)) if module else {}
        self._header: dict[str, Any] = pickle.loads(self._data)
        self.settings = TorchSettings(**self._header["settings"])

    def unpack(self, make_storage: StorageMaker) -> Unpacked:
        file = io.BytesIO(self._data)
        pickle.load(file)
        unpacker = _Unpacker(file, self._manifest, self._device, self._members, make_storage)
        named = []
        for name in self._header["names"]:
            try:
                named.append((name, unpacker.load()))
            except Exception as error:  # Unpickling runs the object's own code.
                raise CaptureError(f"{name!r} cannot be rebuilt in another process: {error}") from None
        count = self._header["positional"]
        args = [value for _, value in named[:count]]
        return Unpacked(named, args, dict(named[count:]), list(unpacker.storages.values()))


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, file: io.BytesIO, manifest: Manifest, device: Device, members: Mapping[str, Any], maker: StorageMaker
    ) -> None:
        super().__init__(file)
        self._device = device
        self._members = members
        self._make_storage = maker
        self._views = {view.name: view for view in manifest.views}
        self.storages: dict[tuple[int, int], torch.UntypedStorage] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def persistent_load(self, reference: Sequence[Any]) -> object:
        kind, *details = reference
        if kind == _MEMBER:
            return self._members[details[0]]
        if kind == _DEVICE:
            return torch.device(self._device.memory, self._device.index)
        if kind == _STREAM:
            return self._device.stream
        name, flags, gradient, *layout = details
        if name not in self._tensors:
            with torch.inference_mode("inference" in flags):
                tensor = self._on_memory(name, *layout) if kind == _TENSOR else _without_memory(*layout)
                self._tensors[name] = _with_flags(tensor, flags.split())
            if gradient is not None:
                tensor.grad = gradient
        return self._tensors[name]

    def _on_memory(self, name: str, storage_offset: int) -> torch.Tensor:
        view = self._views[name]
        # torch counts a tensor's offset in elements, so the storage must start a whole number of them earlier.
        first, start = divmod(view.offset, view.itemsize)
        if (view.region, start) not in self.storages:
            self.storages[view.region, start] = self._make_storage(view.region, start)
        storage: Any = self.storages[view.region, start]
        if storage_offset > first:
            # The original storage begins before the region. Keep the offset, but supply no memory for that part.
            before = (storage_offset - first) * view.itemsize
            size = before + storage.nbytes()
            storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr() - before, storage.device, size)
            first = storage_offset
        strides = [stride // view.itemsize for stride in view.strides]
        tensor = torch.empty(0, dtype=getattr(torch, view.dtype), device=storage.device)
        return tensor.set_(storage, first, view.shape, strides)


def _without_memory(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _with_flags(tensor: torch.Tensor, flags: Sequence[str]) -> torch.Tensor:
    torch._C._set_conj(tensor, "conj" in flags)
    torch._C._set_neg(tensor, "neg" in flags)
    if "computed" in flags:
        with torch.enable_grad():
            _GiveHistory.apply(tensor, torch.empty(0, requires_grad=True))  # type: ignore[no-untyped-call]
    return tensor.requires_grad_() if "leaf" in flags else tensor


class _GiveHistory(torch.autograd.Function):
    """Makes a tensor need a gradient, without making it a leaf, which torch would not let a call change in place."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        return None, None


def storage_for(manifest: Manifest, device: Device, index: int, start: int, before: int = 0) -> torch.UntypedStorage:
    """Have torch allocate a storage for a region, from its byte `start` on, with `before` more bytes in front."""
    region = manifest.regions[index]
    place = torch.device("cpu") if region.memory == "host" else torch.device(region.memory, device.index)
    return torch.empty(before + region.size - start, dtype=torch.uint8, device=place).untyped_storage()
