"""Defines the objects that `compile()` returns."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kilnjit._api import reports
from kilnjit._api.binary import Binary
from kilnjit._api.program import Program
from kilnjit._build.obtain import obtain
from kilnjit._model.artifact import EntryPoint
from kilnjit._system import threads


@dataclass(frozen=True)
class Parameter:
    name: str | None
    type: str


@dataclass(frozen=True)
class Signature:
    name: str
    result: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        parameters = (f"{item.type} {item.name}" if item.name else item.type for item in self.parameters)
        return f"{self.name}({', '.join(parameters)})"


@dataclass(frozen=True)
class Resources:
    """A kernel's GPU resources. Registers and local memory are per thread, and static shared memory is per block."""

    registers: int = 0
    shared_bytes: int = 0
    local_bytes: int = 0
    spill_store_bytes: int = 0
    spill_load_bytes: int = 0


@dataclass(frozen=True)
class Compiled:
    """A function or kernel that has been built. `cached` is False if this `compile()` had to run the compiler."""

    signature: Signature
    cached: bool
    command: list[str]
    log: str
    # For a host function in a .cu file, each field of `resources` is the maximum over the file's kernels.
    resources: Resources | None
    _binary: Binary = dataclasses.field(repr=False, compare=False)
    _entry: EntryPoint = dataclasses.field(repr=False, compare=False)

    @property
    def path(self) -> Path:
        return Path(self._binary.path)

    @threads.cached_property
    def ptx(self) -> str | None:
        """Return the PTX, or None for host code."""
        return reports.ptx(self._binary)

    @threads.cached_property
    def sass(self) -> str | None:
        """Return the SASS, or None for host code. This needs cuobjdump or nvdisasm."""
        return reports.sass(self._binary, self._entry)


if TYPE_CHECKING:

    class CompiledKernel(Compiled):
        resources: Resources
        ptx: str
        sass: str


def compiled(program: Program, name: str | None, on_device: bool) -> Compiled:
    binary, entry = program.resolve(name, on_device)
    cached = binary.artifact.cached or binary.returned_by_compile or binary.instance is not None
    binary.returned_by_compile = True
    was_evicted = binary.artifact.path and not os.path.exists(binary.artifact.path)
    if was_evicted:
        artifact = obtain(binary.recipe, binary.settings)
        program.sources.register_build(program.sources.peek(), artifact)
        binary = Binary(binary.recipe, artifact, binary.options, binary.settings)
        cached = artifact.cached
    report = binary.artifact.report
    used = reports.resources(binary, entry)
    resources = None if used is None else Resources(**used)
    cpp = entry.signature
    assert cpp is not None
    parameters = tuple(map(Parameter, cpp.names, (type.text for type in cpp.types)))
    signature = Signature(cpp.name, cpp.result.text, parameters)
    return Compiled(signature, cached, list(report.command), report.log, resources, binary, entry)
