"""Implements `Kernel.symbol`, which gives access to a `__device__` or `__constant__` variable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kilnjit import _core
from kilnjit._api import loading
from kilnjit._api.program import Program
from kilnjit._call import driver
from kilnjit.errors import ArgumentError


@dataclass(frozen=True)
class Symbol:
    """A variable on one device. Reading and writing wait for all of that device's work."""

    name: str
    address: int
    size: int
    device: int

    def read(self) -> bytes:
        """Return the variable's bytes. `numpy.frombuffer(symbol.read(), dtype)` gives its values."""
        return _core.in_context(self.device, lambda *_: driver.read_memory(self.address, self.size))

    def write(self, value: Any) -> None:
        """Set the variable from a NumPy array or scalar, a tensor, a ctypes object or bytes, of exactly its size."""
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
        _core.in_context(self.device, lambda *_: driver.write_memory(self.address, data))


def find(program: Program, kernel: str | None, name: str, device: int | None) -> Symbol:
    def in_context(device: int, context: int) -> Symbol:
        binary, _ = program.resolve(kernel, True, device)
        symbols = {variable.name: variable.symbol for variable in binary.artifact.report.variables}
        if name not in symbols:
            others = f"It has {', '.join(sorted(symbols))}." if symbols else "It has none that a kernel uses."
            raise ArgumentError(f"{binary.recipe.label} has no __device__ or __constant__ variable {name!r}. {others}")
        address, size = loading.load_kernels(program, binary, device).variable(symbols[name], device, context)
        return Symbol(name, address, size, device)

    return _core.in_context(-1 if device is None else device, in_context, True)
