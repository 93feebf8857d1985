"""Implements `Kernel.symbol`, which gives access to a `__device__` or `__constant__` variable."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from kilnjit import _devices
from kilnjit._api import loading
from kilnjit._api.program import Program
from kilnjit._devices.device import Device
from kilnjit._model.artifact import Access
from kilnjit.errors import ArgumentError

T = TypeVar("T")
Accessing = Callable[[int, int, int], AbstractContextManager[None]]  # It takes an Access, a device and a context.


class Symbol:
    """A variable on one device. `read` and `write` first wait for all pending work on that device."""

    def __init__(self, name: str, address: int, size: int, device: Device, accessing: Accessing) -> None:
        self._name = name
        self._address = address
        self._size = size
        self._device = device
        self._accessing = accessing

    @property
    def name(self) -> str:
        return self._name

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> int:
        return self._device.index

    @property
    def address(self) -> int:
        """Return the device address. Raise an error if the library's binaries have separate copies of the variable."""
        return self._access(Access.EXPOSES, lambda: self._address)

    def read(self) -> bytes:
        """Return the variable's bytes. `numpy.frombuffer(symbol.read(), dtype)` gives its values."""
        return self._access(Access.READS, lambda: self._device.read_variable(self._address, self.size))

    def write(self, value: Any) -> None:
        """Set the variable from a NumPy array or scalar, tensor, ctypes object or bytes of exactly `size` bytes."""
        if hasattr(value, "untyped_storage"):
            import torch

            on_host = value.detach().resolve_conj().resolve_neg().cpu()
            value = on_host.contiguous().reshape(-1).view(torch.uint8).numpy()
        try:
            data = value.tobytes() if hasattr(value, "tobytes") else memoryview(value).tobytes()
        except TypeError:
            raise ArgumentError(
                f"{self.name} needs a value with a C type, such as numpy.float32(1.5), but got {type(value).__name__}."
            ) from None
        if len(data) != self.size:
            raise ArgumentError(
                f"{self.name} has {self.size} bytes, but got {len(data)}. Check the dtype and the length."
            )
        self._access(Access.WRITES, lambda: self._device.write_variable(self._address, data))

    def _access(self, access: int, work: Callable[[], T]) -> T:
        def in_context(device: int, context: int) -> T:
            with self._accessing(access, device, context):
                return work()

        return _devices.get(self._device.platform).in_context(self.device, in_context, for_loading=True)

    def __repr__(self) -> str:
        return f"<kilnjit.Symbol {self.name} of {self.size} bytes on {self._device.platform}:{self.device}>"


def find(program: Program, kernel: str | None, name: str, device: int | None) -> Symbol:
    def in_context(device: int, context: int) -> Symbol:
        binary, entry = program.resolve(kernel, True, device)
        symbols = {variable.name: variable.symbol for variable in binary.artifact.report.variables}
        if name not in symbols:
            others = f"It has {', '.join(sorted(symbols))}." if symbols else "It has none that a kernel uses."
            raise ArgumentError(f"{binary.recipe.label} has no __device__ or __constant__ variable {name!r}. {others}")
        instance = loading.load_kernels(program, binary, device)
        accessing = functools.partial(program.state.accessing, instance, entry.name, name)
        with accessing(Access.READS, device, context):
            address, size = instance.kernels.variable(symbols[name], device, context)
        return Symbol(name, address, size, program.platform.open_device(device), accessing)

    return program.platform.in_context(-1 if device is None else device, in_context, for_loading=True)
