"""Loads a saved call's extension into the sandbox process, and makes the call."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kilnjit import _core, _devices
from kilnjit._api.callables import Prepared
from kilnjit._call.plan import for_function
from kilnjit._devices.device import Device
from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact, EntryPoint, Report
from kilnjit._model.formats.capture import Manifest
from kilnjit._model.signature import Signature, Type
from kilnjit._sandbox import host_variables
from kilnjit._sandbox.extension import functions, variables
from kilnjit._sandbox.extension.arguments import Unpacked
from kilnjit._system.interception import Importer
from kilnjit.errors import CaptureError, LaunchError

# These errors of torch's may be due to the sandbox. It lacks the operators that Python or another library defines, and
# the part of a storage that lies outside the arguments' views.
_ERRORS_OF_THE_SANDBOX = ("Could not find schema for", "Could not run '", "setStorage: ")


def is_for_this_torch(manifest: Manifest) -> bool:
    recipe = manifest.recipe and manifest.recipe.to_recipe()
    if not (recipe and recipe.framework):
        return True
    local = relocation.with_local_torch(recipe).framework
    return bool(local and local.abi == recipe.framework.abi)


class RestoredExtension:
    def __init__(self, manifest: Manifest, binary: bytes) -> None:
        assert manifest.extension
        self.binary = binary
        self._name = manifest.extension.name
        self._image, self._variables = variables.of(binary)
        if manifest.recipe:
            recipe = manifest.recipe.to_recipe()
            self._platform = _devices.for_recipe(recipe)
            self._library = self._platform.load_library(Artifact(binary, ".so", Report(), {}, {}), recipe)
            self._file = self._library.file
            handle = self._library.handle
        else:
            self._file = manifest.extension.path
            handle = Importer.of_file(self._file).handle
        self.importer = Importer(handle, self._image)
        self.module: object = None
        self._plain_values: dict[int, bytes] = {}  # By address: each variable's value after loading.
        self._other_values: dict[int, bytes] = {}  # The same, for the variables that cannot be reset.
        self._note_variables()

    def function(self, manifest: Manifest) -> Callable[..., Any]:
        assert manifest.extension
        path = manifest.extension.function
        has_module = _core.symbol_address(self.importer.handle, f"PyInit_{self._name}")
        if self.module is None and (has_module or manifest.symbol):
            self.module = self._from_factory(path, manifest.symbol) if manifest.symbol else self._import()
            self._note_variables()
        try:
            if "::" in path:
                return functions.operator_named(path)  # type: ignore[no-any-return]
            return functools.reduce(getattr, path.split("."), self.module)  # type: ignore[return-value]
        except AttributeError:
            raise CaptureError(f"by itself, the extension {self._name} has no {path}") from None

    def variable_addresses(self, manifest: Manifest, device: Device) -> dict[int, int]:
        """Return the address of each variable that is among the manifest's regions, by the region's index."""
        by_key = {variable.key: variable for variable in self._variables}
        addresses = {}
        for index, region in enumerate(manifest.regions):
            variable = by_key.get(region.symbol)
            address = variable and variable.symbol.size == region.size and variable.address_in(self.importer.handle)
            if not address:
                continue
            if region.memory == "host":
                addresses[index] = address
            elif place := device.variable_behind(self.importer.handle, address):
                addresses[index] = place[0]
        return addresses

    def reset_variables(self) -> None:
        """Undo what earlier calls did to the plain variables, so that each run is like a first call."""
        for address, value in self._plain_values.items():
            ctypes.memmove(address, value, len(value))

    @property
    def is_as_loaded(self) -> bool:
        """Say whether `reset_variables` would bring back the state after loading."""
        return all(ctypes.string_at(address, len(value)) == value for address, value in self._other_values.items())

    def variables_that_gained_addresses(self) -> list[str]:
        """Return the variables in which calls have stored a tensor or a pointer since the last reset."""
        initial = self._plain_values | self._other_values
        names = []
        for variable in self._variables:
            address = variable.address_in(self.importer.handle)
            value = ctypes.string_at(address, variable.symbol.size) if address else b""
            if value != initial.get(address) and host_variables.holds_heap_address(value):
                names.append(variable.name)
        return names

    def _note_variables(self) -> None:
        self._plain_values.clear()
        for variable in self._variables:
            if address := variable.address_in(self.importer.handle):
                value = ctypes.string_at(address, variable.symbol.size)
                # A thread-local variable may not have been constructed yet, and would not be again after a reset.
                can_be_reset = not (variable.is_thread_local or host_variables.holds_address(value))
                values = self._plain_values if can_be_reset else self._other_values
                values[address] = value

    def _import(self) -> object:
        loader = importlib.machinery.ExtensionFileLoader(self._name, self._file)
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(self._name, loader, origin=self._file))
        loader.exec_module(module)
        return module

    def _from_factory(self, name: str, symbol: str) -> object:
        signature = Signature(name, Type("integer", "unsigned long", "uint64", 8, 8), (), ())
        factory = Prepared(for_function(self._platform, self._library, EntryPoint(name, None, symbol, signature), {}))
        return SimpleNamespace(**{name: ctypes.cast(factory(), ctypes.py_object).value})


def call(function: Callable[..., Any], unpacked: Unpacked) -> Any:
    """Make a call. If it raises, raise a LaunchError."""
    try:
        return function(*unpacked.args, **unpacked.keywords)
    except Exception as error:
        text, *details = str(error).strip().splitlines() or [""]
        if text.endswith(":") and details:  # pybind11 lists the function's signatures below.
            text += f" {details[0].strip()}"
        if isinstance(error, torch.OutOfMemoryError) or text.startswith(_ERRORS_OF_THE_SANDBOX):
            raise CaptureError(f"in another process, it fails with: {text.partition('. ')[0]}") from None
        failure = LaunchError(f"raised {type(error).__name__}: {text}")
    raise failure  # Raised here, the error keeps no reference to the call's tensors.
