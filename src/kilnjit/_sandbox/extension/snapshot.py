"""Saves a call of a torch extension, in the caller's process."""

from __future__ import annotations

import functools
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch

from kilnjit import _devices
from kilnjit._cpp import variables as cpp_variables
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import (
    Argument,
    Blob,
    Manifest,
    NoteKind,
    Region,
    ResultValue,
    StoredExtension,
    StoredType,
    View,
    stored_target,
)
from kilnjit._sandbox import host_variables, indirect_state
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture.arguments import UnplacedView
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._sandbox.extension import arguments, tensors, variables
from kilnjit._sandbox.extension.functions import ExtensionCall
from kilnjit._sandbox.extension.loaded import LoadedExtension
from kilnjit._sandbox.host_variables import LiveVariable
from kilnjit._sandbox.manifests import RESULT, VECTOR_BYTES
from kilnjit.errors import CaptureError

_NO_RESULT = StoredType("none", "void", "void", 0, 1)  # The results are in `StoredExtension`.


def identity_of(call: ExtensionCall) -> object:
    """Return a key that identifies a distinct call. The key ignores floats, addresses and the tensors' contents."""

    def essence(value: object) -> object:
        if isinstance(value, torch.Tensor) and tensors.is_plain(value):
            layout = value.dtype, value.device, value.shape, value.stride(), value.data_ptr() % VECTOR_BYTES
            return layout, value.requires_grad, essence(tensors.gradient_of(value))
        return None if isinstance(value, float | complex) else tensors.value_of("", value)

    _refuse_if_unsafe(call)
    leaves = tensors.leaves("", [call.args, call.keywords])
    device = _device_of(call)
    modes = torch.is_grad_enabled(), bool(device.stream), device.within(device.is_recording_a_graph)
    return call.function, modes, tuple((name, essence(leaf)) for name, leaf in leaves)


def _refuse_if_unsafe(call: ExtensionCall) -> None:
    if call.function.path.endswith((".__init__", ".__setstate__")):  # Pickling the object would read garbage.
        raise CaptureError("it constructs an object")
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise CaptureError("torch.jit.trace is recording it")


def _device_of(call: ExtensionCall) -> Device:
    """Return the device of the call's tensors. Without such tensors, an extension may still use its own platform's."""
    leaves = [leaf for _, leaf in tensors.leaves("", [call.args, call.keywords])]
    places = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and not (leaf.is_cpu or leaf.is_meta)}
    if len(places) > 1:
        raise CaptureError(f"its tensors are on several devices: {', '.join(sorted(map(str, places)))}")
    if places:
        place = places.pop()
        if device := _devices.for_memory(place.type).current_device(place.index):
            return device
        raise CaptureError(f"its tensors are on {place}, which kilnjit cannot use")
    recipe = call.function.extension.recipe
    platform = _devices.for_recipe(recipe) if recipe else _devices.get("host")
    if platform.is_host or not torch.get_device_module(platform.memory).is_available():
        return Device()
    return platform.current_device(torch.get_device_module(platform.memory).current_device()) or Device()


class ExtensionSnapshot(BaseSnapshot):
    def __init__(self, call: ExtensionCall) -> None:
        _refuse_if_unsafe(call)
        extension = call.function.extension
        super().__init__(_device_of(call), extension.recipe, extension.artifact)
        self.call = call
        named = arguments.named_arguments(call)
        self.manifest = Manifest(
            name=call.function.name,
            signature=f"{call.function.name}({', '.join(name for name, _ in named)})",
            target=stored_target(self.device.platform, is_kernel=False),
            device="",
            binary=self._binary_blob(),
            symbol=extension.factory,
            result=_NO_RESULT,
            arguments=tuple(_shown(name, value) for name, value in named),
            regions=(),
            views=(),
        )

    def _describe_call(self) -> None:
        extension = self.call.function.extension
        packer = arguments.CallPacker(self.call, self.device)
        packed = packer.pack()
        self._packer = packer  # It keeps alive the tensors that pickling has made.
        views = [UnplacedView(tensors.view_of(*item), tensors.memory_of(item[1])) for item in packer.tensors.items()]
        if strange := {item.memory for item in views} - {"host", self.device.memory}:
            raise CaptureError(f"an argument holds a tensor in {strange.pop()} memory")
        self._group_into_regions(views)
        for name in dict.fromkeys(packer.with_addresses):
            self.note(NoteKind.UNFOLLOWED, f"{name} is a raw address, which was not followed.")
        indirect_state.note_stored_addresses(self)
        pinned = {view.region for view in self.manifest.views if self._is_pinned(packer.tensors[view.name])}
        path = "" if extension.recipe else extension.artifact.path or ""
        stored = StoredExtension(extension.name, self.call.function.path, packed.hex(), path, tuple(sorted(pinned)))
        self.manifest = self.manifest._replace(extension=stored)
        host_variables.carry(self, list(self._variables(extension)))

    def _is_pinned(self, tensor: torch.Tensor) -> bool:
        return not self.device.is_host and tensor.is_cpu and tensor.is_pinned()

    def _variables(self, extension: LoadedExtension) -> Iterator[LiveVariable]:
        image, found = variables.of(extension.artifact.binary)
        constants = _constants_of(extension)
        for variable in found:
            name, key, symbol = variable
            if name.removeprefix("guard variable for ") in constants:
                continue
            address = variable.address_in(extension.handle)
            place = None if variable.is_local else self.device.variable_behind(extension.handle, address)
            if place:
                yield LiveVariable(name, Region(self.device.memory, place[1], symbol=key), place[0], None, False)
            elif address:
                region = Region("host", symbol.size, symbol=key)
                yield LiveVariable(name, region, address, image.value(symbol), variable.is_local)

    def save_outputs(self, folder: str, result: object) -> None:
        self.device.within(self.device.finish)
        named = arguments.named_arguments(self.call)
        outputs = [*tensors.within(named), *tensors.leaves(RESULT, result)]
        views: list[View] = []
        values: list[ResultValue] = []
        for index, output in enumerate(outputs):
            path = Path(folder, f"output-{index}.bin")
            with open(path, "wb") as file:
                saved = tensors.save([output], file)
            values += saved.values.values()
            for array in saved.arrays.values():
                views.append(array.view._replace(output=_blob_of(path)))
                self.unforeseen_bytes += path.stat().st_size if output[0].startswith(RESULT) else 0
            if not saved.arrays:
                path.unlink()
        assert self.manifest.extension
        extension = self.manifest.extension._replace(outputs=tuple(views), values=tuple(values))
        self.manifest = self.manifest._replace(extension=extension, outcome="returned")
        capture_folder.write(folder, self.manifest)


@functools.lru_cache(maxsize=16)
def _constants_of(extension: LoadedExtension) -> set[str]:
    """Return the variables that the sources declare const. Another process initialises them to the same values."""
    _, found = variables.of(extension.artifact.binary)
    texts = [source.text for source in extension.recipe.sources] if extension.recipe else []
    # The scan matches identifiers, so a const local elsewhere could pass for a global's declaration.
    candidates = [variable.name for variable in found if variable.is_declared_static_or_const]
    return cpp_variables.constants_among(candidates, texts)


def _shown(name: str, value: object) -> Argument:
    leaves = [leaf for _, leaf in tensors.leaves(name, value)]
    count = sum(isinstance(leaf, torch.Tensor) for leaf in leaves)
    is_simple = all(tensors.value_of(name, leaf).text for leaf in leaves)
    shown = ""
    if is_simple:
        shown = reprlib.repr(value)
    elif count:
        shown = f"{count} tensor{'' if count == 1 else 's'}"
    return Argument(name, type(value).__name__, "python", "", shown=shown)


def _blob_of(path: Path) -> Blob:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return Blob(path.name, path.stat().st_size, checksum)
