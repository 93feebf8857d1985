"""Loads a captured call's binary into this process, and binds the call to memory that holds the captured inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kilnjit import _devices
from kilnjit._api.callables import Prepared
from kilnjit._call import statuses
from kilnjit._call.plan import for_function, make_plan
from kilnjit._devices.device import Device
from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact, EntryPoint, Report
from kilnjit._model.formats.capture import SOURCES, Argument, Manifest, View
from kilnjit._model.signature import ADDRESS_SIZE, Signature, Type
from kilnjit._sandbox import rebuild
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._system.run_paths import with_run_paths

if TYPE_CHECKING:
    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import LoadedKernels


def captured_binary(folder: str, manifest: Manifest) -> bytes:
    binary = capture_folder.read_blob(folder, manifest.binary)
    if manifest.recipe and manifest.run_paths:
        library_folders = [f"{folder}/{SOURCES}/{path}" for path in manifest.run_paths]
        binary = with_run_paths(binary, manifest.recipe.to_recipe().run_paths, library_folders)
    return binary


class Memory:
    """The memory regions that hold a call's arrays, at their addresses in this process."""

    def __init__(self, manifest: Manifest, device: Device, addresses: Sequence[int]) -> None:
        self._regions = manifest.regions
        self._device = device
        self.addresses = addresses

    def of_region(self, index: int) -> Span:
        region = self._regions[index]
        return Span(self._device, region.memory, self.addresses[index], region.size)

    def of_view(self, view: View) -> Span:
        return self.of_region(view.region).part(*view.span)

    def load_input(self, index: int, folder: str) -> None:
        region = self._regions[index]
        if region.input:
            transfer.load(self.of_region(index), folder, region.input)
        else:
            transfer.fill(self.of_region(index), bytes.fromhex(region.fill))


class RestoredCall:
    def __init__(
        self, manifest: Manifest, device: Device, binary: bytes, loaded: dict[bytes, Any] | None = None
    ) -> None:
        """Load the binary. `loaded` is an optional cache of the binaries that are loaded already."""
        self._manifest = manifest
        self._device = device
        self._binary = binary
        self._launch = manifest.launch
        self._loaded = {} if loaded is None else loaded
        self.variable_addresses: dict[int, int] = {}  # By region index, for the binary's global variables.
        self.library: LoadedLibrary | None = None  # Set for a host function.
        self._callable = None if manifest.is_foreign else self._load()

    def allocate(self) -> Memory:
        addresses = []
        for index, region in enumerate(self._manifest.regions):
            address = self.variable_addresses.get(index)
            if not address:
                # Put the region at the very end of the allocation, so that a sanitizer sees a 1-byte overrun.
                allocation = self._device.allocate(region.memory, region.remainder + region.size)
                address = allocation + region.remainder
            addresses.append(address)
        return Memory(self._manifest, self._device, addresses)

    def bind(self, memory: Memory) -> Callable[[], Any]:
        arguments = [self._pack(argument, memory) for argument in self._manifest.arguments]
        if not self._callable:
            return self._device.bind_foreign_kernel(self._binary, self._manifest, b"".join(arguments))
        if self._launch:
            return self._callable.bind(*arguments, **self._launch._asdict(), stream=self._device.stream)
        return self._callable.bind(*arguments)

    def _load(self) -> Prepared:
        manifest, symbol = self._manifest, self._manifest.symbol
        assert manifest.recipe is not None
        recipe = relocation.with_local_torch(manifest.recipe.to_recipe())
        platform = _devices.get(manifest.platform)
        artifact = Artifact(self._binary, suffix="", report=Report(), inputs={}, links={})
        if artifact.binary not in self._loaded:
            load = platform.load_kernels if self._launch else platform.load_library
            self._loaded[artifact.binary] = load(artifact, recipe)
        module = self._loaded[artifact.binary]
        if not self._launch:
            self.library = module
            self._find_library_variables(module)
            entry = EntryPoint(manifest.name, None, symbol, self._packed_signature())
            function = Prepared(for_function(platform, module, entry, {}))
            if manifest.success is not None:
                function._plan = statuses.checking(function._plan, manifest.success)
            return function
        self._find_variables(module)
        load_kernel = functools.partial(module.kernel, symbol)
        return Prepared(make_plan(self._packed_signature(), {}, platform, load_kernel))

    def _find_variables(self, kernels: LoadedKernels) -> None:
        """Look up each captured variable in the loaded binary. Record its address only if the size is unchanged."""
        platform = _devices.get(self._manifest.platform)
        for index, region in enumerate(self._manifest.regions):
            if region.symbol:
                look_up = functools.partial(kernels.variable, region.symbol)
                address, size = platform.in_context(self._device.index, look_up, for_loading=True)
                if size == region.size:
                    self.variable_addresses[index] = address

    def _find_library_variables(self, library: LoadedLibrary) -> None:
        """Record the addresses of a host library's variables. Each `region.symbol` is an offset in that library."""
        for index, region in enumerate(self._manifest.regions):
            if region.symbol and region.memory == "host":
                self.variable_addresses[index] = library.base + int(region.symbol)
            elif region.symbol and (place := library.device_variable(int(region.symbol))):
                self.variable_addresses[index] = place[0]

    def _packed_signature(self) -> Signature:
        """Return a signature that takes each argument as an opaque struct, since the arguments are packed already."""
        arguments = self._manifest.arguments
        types = tuple(Type("record", item.type, "struct", rebuild.packed_size(item), item.align) for item in arguments)
        names = tuple(item.name for item in arguments)
        return Signature(self._manifest.name, self._manifest.result.to_type(), types, names)

    def _pack(self, argument: Argument, memory: Memory) -> bytes:
        """Return an argument's bytes, with this process's stream and addresses in place of the captured ones."""
        if argument.kind == "value":
            packed = bytearray.fromhex(argument.packed)
            for field in argument.fields:
                packed[field.place : field.place + rebuild.packed_size(field)] = self._pack(field, memory)
            return bytes(packed)
        if argument.kind == "stream":
            return _pack_address(self._device.stream)
        if argument.kind == "ffts":
            return _pack_address(self._device.ffts_address())
        address = memory.addresses[argument.region] + argument.offset
        if argument.map:
            return bytes(self._device.encode_tensor_map(argument.map, address))
        return _pack_address(address) + bytes.fromhex(argument.packed)[ADDRESS_SIZE:]


def _pack_address(address: int) -> bytes:
    return int(address).to_bytes(ADDRESS_SIZE, "little")
