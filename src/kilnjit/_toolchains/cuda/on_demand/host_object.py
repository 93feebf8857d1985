"""Builds the object of a .cu file whose kernels are compiled apart from its host code: later, or in several parts.

cicc generates each kernel's host stub and registration, so it runs once on the device text without the kernels' bodies.
The object then gets other data in place of NVIDIA's fatbin, and the code in runtime/ to read that data.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from kilnjit._model.formats import device_text
from kilnjit._model.formats.device_text import DeviceStages, DeviceText, Summary
from kilnjit._system import parallel
from kilnjit._system.hashing import digest
from kilnjit._toolchains.cuda import short_route
from kilnjit._toolchains.cuda.nvcc_stages import Stages, value_of
from kilnjit._toolchains.cuda.on_demand import device_stages, gates, interception
from kilnjit._toolchains.cuda.on_demand.device_stages import DeviceCompiler
from kilnjit._toolchains.cuda.short_route import CudaSource
from kilnjit._toolchains.cuda.tools import Nvcc
from kilnjit._toolchains.pruning import libraries
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.workspace import Workspace

_UNKNOWN_REGISTRATION = rb"__cudaRegister(?!(?:Entry|Variable|Binary|All)\b)(\w+)"
_BEFORE_CPP17 = ("--c++03", "--c++11", "--c++14")
_HAS_VARIABLE_TEMPLATE = b"// kilnjit: a device variable is a template"  # The pruner writes this line.


class CannotDefer(Exception):
    """The source's kernels must be compiled with it. A Setback here would be caught by the pruner's retries."""


class _WithoutBodies(CudaSource):
    """Finds a source's kernels, and writes their host stubs, without compiling the kernels."""

    def __init__(self, workspace: Workspace, nvcc: Nvcc, stages: Stages, source: str) -> None:
        super().__init__(workspace, nvcc, stages, source)
        self._nvcc = nvcc
        # With several targets, nvcc uses the stubs of just one of them.
        self._stub_file = value_of(self._cudafe, "--stub_file_name")
        self._cicc = next(command for command in stages.cicc if self._stub_file in command)
        self._device_units = {value_of(command, "-o"): self._unit_of(command) for command in stages.cicc}
        self._stub_unit = self._unit_of(self._cicc)

    def _unit_of(self, cicc: Sequence[str]) -> Unit:
        return next(unit for unit in self.units if unit.output in cicc)

    def _run_front_ends(self) -> DeviceStages:
        """Write the host code and the stub file. Return the stages that would compile the kernels."""
        _, stages = parallel.side_by_side(self._run_cudafe, self._find_kernels)
        assert isinstance(stages, DeviceStages)
        return stages

    def _find_kernels(self) -> DeviceStages:
        workspace = self._workspace
        marked = workspace.read(self._stub_unit.output)
        has_gates = not any(word in _BEFORE_CPP17 for word in self._cicc)
        source = workspace.write("stubs.ii", gates.without_bodies(marked, writes_keys=has_gates))
        command = [source if word == self._stub_unit.output else word for word in self._cicc]
        self._run_cicc(device_stages.without_warnings(command), source)
        kernels = gates.keys_in(os.fsdecode(workspace.read(value_of(command, "-o"))))
        files = {name: workspace.read(name) for name in (self._id_file, libraries.FILE, short_route.NAMES_FILE)}
        return device_stages.from_nvcc(self._stages)._replace(
            files={name: content.decode(errors="surrogateescape") for name, content in files.items()},
            kernels=kernels,
            may_prune=workspace.takes_short_route,
        )

    def _why_stubs_need_bodies(self) -> str:
        """Say why the kernels cannot be compiled apart from the host code, or return ""."""
        if found := re.search(_UNKNOWN_REGISTRATION, self._workspace.read(self._stub_file)):
            kind = found[1].decode()
            return "it has a __managed__ variable" if kind == "ManagedVariable" else f"it registers a {kind}"
        # Only a kernel's body might instantiate the variable, which would then not be registered.
        if _HAS_VARIABLE_TEMPLATE in self._workspace.read(self._stub_unit.output):
            return "it has a template of a device variable"
        return ""

    def _compile_host_code_alone(self) -> None:
        lines = [
            f"#define KILNJIT_DATA {self._label}",
            f"#define KILNJIT_CUDA_MAJOR {self._nvcc.version[0]}",
            f'#include "{interception.FOLDER}/stubs.h"',
        ]
        self._workspace.write(self._fatbin_file, "".join(f"{line}\n" for line in lines).encode())
        # The linker cannot redirect the calls in an object for link-time optimisation, which holds no code.
        compile_own = functools.partial(self._compile_host_code, ["-fno-lto"])
        parallel.side_by_side(compile_own, lambda: interception.compile_runtime(self._workspace, self._nvcc))

    def _embed(self, assembly: Sequence[str]) -> None:
        """Write fatbin.o from lines of assembly, which must define `self._label`."""
        lines = [f".weak {self._label}", f".hidden {self._label}", *assembly, '.section .note.GNU-stack, ""', ""]
        self._workspace.write("fatbin.s", "\n".join(lines).encode())
        self._workspace.run([*self._compiler.command, "-c", "fatbin.s", "-o", "fatbin.o"])


class DeferredSource(_WithoutBodies):
    """Embeds the source's device text, from which each kernel is compiled at its first use."""

    def prepare_device_unit(self, unit: Unit) -> None:
        unit.preprocess()
        if unit is self._stub_unit:
            # The stubs depend only on host code and on declarations.
            unit.options = [*short_route.pruner_options("host-code"), "--mark-kernels"]
            unit.prune()

    @property
    def pruned_units(self) -> list[Unit]:
        return [self._host_unit, self._stub_unit]

    def _compile_own_code(self) -> None:
        workspace = self._workspace
        stages = self._run_front_ends()
        if reason := self._why_stubs_need_bodies():
            raise CannotDefer(reason)
        self._compile_host_code_alone()
        text = self._device_text(stages)
        workspace.write("device.text", text.to_bytes())
        section = f'.section {device_text.SECTION}, "a"'
        self._embed([section, ".balign 8", f"{self._label}:", '.incbin "device.text"', ".balign 8"])
        interception.redirect(workspace, self._nvcc, "host.o", interception.EVERYTHING)

    def _device_text(self, stages: DeviceStages) -> DeviceText:
        texts = {name: unit.unpruned_text() for name, unit in self._device_units.items()}
        body = device_text.pack_body(stages, texts)
        recipe = self._workspace.recipe
        source = recipe.sources[0]
        summary = Summary(
            device_text.FORMAT,
            source.name,
            source.lang,
            recipe.backend,
            self._nvcc.version,
            [*stages.images],
            digest(body),
        )
        return DeviceText(summary, f"{self._nvcc.root}/bin/nvcc", body)


class SplitSource(_WithoutBodies):
    """Embeds all the kernels. If there are many, they are compiled in several parts at once."""

    def prepare_device_unit(self, unit: Unit) -> None:
        unit.options.append("--mark-kernels")
        unit.prepare()

    def _compile_own_code(self) -> None:
        workspace = self._workspace
        texts = {name: workspace.read(unit.output) for name, unit in self._device_units.items()}
        stages = self._run_front_ends()
        if self._why_stubs_need_bodies() or device_stages.part_count(stages, workspace) == 1:
            for name, unit in self._device_units.items():
                workspace.write(unit.output, gates.with_every_body(texts[name]))
            self._compile_device_code()
            self._embed_fatbin()
            return
        parallel.side_by_side(self._compile_host_code_alone, lambda: self._embed_modules(stages, texts))
        interception.redirect(workspace, self._nvcc, "host.o", interception.REGISTRATION)

    def _embed_modules(self, stages: DeviceStages, texts: dict[str, bytes]) -> None:
        """Compile the kernels, and embed them with the table that `ModuleTable` in runtime/sources.h describes."""
        workspace = self._workspace
        modules = DeviceCompiler(workspace, self._nvcc.root, stages, list(stages.images)).all_kernels(texts)
        data = []
        table = [
            '.section .data.rel.ro, "aw"',
            ".balign 8",
            f"{self._label}:",
            '.asciz "kjparts"',
            f".quad {len(modules)}",
        ]
        for index, module in enumerate(modules):
            code = workspace.write(f"module{index}.code", module.code)
            symbols = workspace.write(f"module{index}.symbols", "\n".join(module.symbols).encode() + b"\0")
            data += ['.section .nv_fatbin, "a"', ".balign 8", f".L{code}:", f'.incbin "{code}"']
            data += [".section .rodata", f".L{symbols}:", f'.incbin "{symbols}"']
            table.append(f".quad .L{symbols}, .L{code}")
        self._embed([*data, *table])
