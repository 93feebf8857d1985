"""Compiles a .cu file that includes torch, after pruning unused declarations from its headers (the short route).

kilnjit runs the programs that nvcc would run, with the same flags, but on pruned text. The host code and the device
code are compiled in parallel and cached separately.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from kilnjit._model.recipe import VERBATIM
from kilnjit._system import parallel
from kilnjit._system.hashing import digest, digest_of
from kilnjit._toolchains.cuda import nvcc_stages
from kilnjit._toolchains.cuda.nvcc_stages import Command, Stages, only_flags, value_of, with_toolkit_as_system
from kilnjit._toolchains.cuda.tools import Nvcc
from kilnjit._toolchains.pruning import libraries, module_name, preprocessor_flags, route
from kilnjit._toolchains.pruning.host_object import HostObject
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.setbacks import BodiesNeeded, FullBuildNeeded, giving_up_on_errors
from kilnjit._toolchains.workspace import Workspace

# NVIDIA's generated code includes host_runtime.h twice, and each inclusion expands a different half of the header.
_RUNTIME_HEADER = b"""
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include "crt/host_runtime.h"
#include "crt/host_runtime.h"
"""
# Pruning must keep every name that NVIDIA's generated code uses: the names in host_runtime.h, and these.
_NAMES_IN_GENERATED_CODE = b"""
    dim3 uint3 size_t cudaStream_t cudaKernel_t cudaError_t cudaSuccess cudaLaunchKernel __cudaPushCallConfiguration
    threadIdx blockIdx blockDim gridDim warpSize exit memcpy __nv_lambda_preheader_injection
"""
NAMES_FILE = "generated.names"
# Pruning hides kernel bodies from cudafe++, so its warnings about unused declarations would be wrong.
_NO_WARNINGS_OF_UNUSED = "--diag_suppress=177,550"
# cudafe++ emits this placeholder body for each kernel template, and cicc supplies a real body for each instantiation.
# We replace the placeholder with an assembler error, which fires only if pruning lost a kernel that is launched.
_LAUNCH_OF_NO_KERNEL = b"{ ::cudaLaunchKernel(0, 0, 0, 0, 0, 0);}"
_REFUSAL_OF_NO_KERNEL = b'{ __asm__(".error \\"the device code lacks a kernel\\""); }'
# fatbinary writes the device code as one asm statement, which defines this label.
_FATBIN_LABEL = "fatbinData"
_FATBIN_DATA = r"(?ms)^asm\($.*?\);$"


def pruner_options(purpose: str) -> list[str]:
    return ["--globals", NAMES_FILE, "--for", purpose]


def compile_object(
    workspace: Workspace, nvcc: Nvcc, command: Sequence[str], source: str, output: str, kind: type[CudaSource]
) -> None:
    """Write an object to `output` that is equivalent to the result of this nvcc command."""
    stages = nvcc_stages.ask(workspace, command)
    has_one_of_each = len(stages.cudafe) == len(stages.fatbinary) == len(stages.compile_host) == 1
    if not (has_one_of_each and stages.cicc and len(stages.preprocess) == len(stages.cicc) + 1):
        raise FullBuildNeeded("nvcc has unusual stages for these flags")
    if "--device-c" in stages.cudafe[0]:
        raise FullBuildNeeded("its device code is relocatable")
    cuda_source = kind(workspace, nvcc, stages, source)
    cuda_source.prepare()
    if workspace.takes_short_route:
        route.compile_units(workspace, cuda_source.pruned_units, cuda_source.compile)
    else:
        cuda_source.compile()
    cuda_source.host_object.combine(["host.o", "fatbin.o"], output)


class CudaSource:
    """Runs nvcc's stages for one source. on_demand/host_object.py has subclasses that compile the kernels apart."""

    def __init__(self, workspace: Workspace, nvcc: Nvcc, stages: Stages, source: str) -> None:
        self._workspace = workspace
        self._stages = stages
        (self._cudafe,) = stages.cudafe
        self._compiler = nvcc.host
        self.units = [self._unit(flags, source) for flags in stages.preprocess]
        self._host_unit = next(unit for unit in self.units if unit.output in self._cudafe)

        self._host_source = value_of(self._cudafe, "--gen_c_file_name")
        self._fatbin_file = value_of(stages.fatbinary[0], "--embedded-fatbin")
        self._host_flags = only_flags(stages.compile_host[0], self._host_source)
        self._check_flags(self._host_flags)
        macros = [flag for flag in self._host_unit.command if preprocessor_flags.macro_of(flag)]
        flags = [*preprocessor_flags.without(self._host_flags), *macros]
        self.host_object = HostObject(workspace, nvcc.host, flags)
        self._id_file = value_of(self._cudafe, "--module_id_file_name")

    @property
    def pruned_units(self) -> list[Unit]:
        return self.units

    def prepare(self) -> None:
        parallel.side_by_side(
            self._list_names_in_generated_code,
            lambda: libraries.write_patterns(self._workspace, self._compiler, self._host_unit.command),
        )
        device_units = [unit for unit in self.units if unit is not self._host_unit]
        prepare_host_unit = functools.partial(self.host_object.prepare, self._host_unit)
        parallel.side_by_side(
            prepare_host_unit, *(functools.partial(self.prepare_device_unit, unit) for unit in device_units)
        )
        self._choose_module_id()

    def prepare_device_unit(self, unit: Unit) -> None:
        unit.prepare()

    def compile(self) -> None:
        self.host_object.compile(self._compile_own_code, self._host_unit.needed_support, self._host_unit.module_name)

    def _check_flags(self, flags: Sequence[str]) -> None:
        if self._workspace.takes_short_route:
            route.check_compiler(self._compiler, flags)

    def _unit(self, stage: Command, source: str) -> Unit:
        flags = only_flags(stage, source)
        self._check_flags(flags)
        if VERBATIM not in self._workspace.recipe.modes:
            flags = with_toolkit_as_system(flags)
        output = value_of(stage, "-o")
        purpose = "host-code" if output in self._cudafe else "device-code"
        main_file = self._workspace.main_file(source)
        return Unit(self._workspace, [*self._compiler.command, *flags], main_file, output, pruner_options(purpose))

    def _choose_module_id(self) -> None:
        """Write the *module id*, which keeps file-local names unique in a library.

        cudafe++ would derive the id from the text and pass it to cicc. With our own id, both can run in parallel.
        """
        recipe = self._workspace.recipe
        if VERBATIM in recipe.modes:  # Another source of the library may have the same path in its own workspace.
            unique_text = digest_of([recipe.flags, [digest(unit.unpruned_text()) for unit in self.units]])
        else:  # An edit then renames no symbols, so more stages come from the cache.
            unique_text = digest_of(recipe.sources[0].path)
        self._label = f"{_FATBIN_LABEL}_{unique_text}"
        self._workspace.write(self._id_file, f"_{unique_text[:8]}_7_unit_cu_{unique_text[8:16]}".encode())

    def _list_names_in_generated_code(self) -> None:
        header = self._workspace.write("runtime.cpp", _RUNTIME_HEADER)
        self._workspace.run([*self._compiler.command, *self._host_flags, "-E", "-dD", header, "-o", "runtime.ii"])
        names = set(re.findall(rb"[A-Za-z_]\w*", self._workspace.read("runtime.ii") + _NAMES_IN_GENERATED_CODE))
        self._workspace.write(NAMES_FILE, b"\n".join(sorted(names)))

    def _compile_own_code(self) -> None:
        parallel.side_by_side(self._run_cudafe, self._compile_device_code)
        self._embed_fatbin()

    def _embed_fatbin(self) -> None:
        """Write host.o, and fatbin.o with the device code."""
        self._split_fatbin()
        compile_fatbin = [*self.host_object.command, "-c", "fatbin.cpp", "-o", "fatbin.o"]
        parallel.side_by_side(self._compile_host_code, lambda: self._workspace.run(compile_fatbin))

    def _run_cudafe(self) -> None:
        command = [word for word in self._cudafe if word != "--gen_module_id_file"]
        command = nvcc_stages.without_workspace([command[0], _NO_WARNINGS_OF_UNUSED, *command[1:]])
        inputs = [self._id_file, self._host_unit.output]
        self._workspace.run_cached("host-source", command, inputs, [self._host_source], self._stages.variables)

    def _compile_device_code(self) -> None:
        for run, commands in ((self._compile_to_ptx, self._stages.cicc), (self._run_ptxas, self._stages.ptxas)):
            parallel.side_by_side(*(functools.partial(self._in_turn, run, command) for command in commands))
        nvcc_stages.check_calls(self._workspace, self._stages)
        self._workspace.run(self._stages.fatbinary[0], variables=self._stages.variables)

    def _in_turn(self, run: Callable[[Command], None], command: Command) -> None:
        with self._workspace.turn():
            run(command)

    def _compile_to_ptx(self, command: Command) -> None:
        self._run_cicc(command, next(unit.output for unit in self.units if unit.output in command))

    def _run_cicc(self, command: Command, source: str) -> None:
        inputs = [self._id_file, source]
        outputs = [value_of(command, "-o"), value_of(command, "--stub_file_name")]
        command = nvcc_stages.without_workspace(command)
        self._workspace.run_cached("device-code", command, inputs, outputs, self._stages.variables)

    def _run_ptxas(self, command: Command) -> None:
        inputs = [word for word in command if word.endswith(".ptx")]
        self._workspace.run_cached("machine-code", command, inputs, [value_of(command, "-o")], self._stages.variables)

    def _split_fatbin(self) -> None:
        """Move the embedded device code to fatbin.cpp, so that the host code only declares the data array."""
        label = self._label
        text = self._workspace.read(self._fatbin_file).decode().replace(_FATBIN_LABEL, label)
        data = re.search(_FATBIN_DATA, text)
        if not data or f'"{label}:' not in data[0]:
            raise FullBuildNeeded("this nvcc embeds device code in an unknown way")
        self._workspace.write("fatbin.cpp", f'asm(".weak {label}\\n.hidden {label}");\n{data[0]}\n'.encode())
        # The array's size is left out, so that the host code stays the same when the device code changes.
        declarations = re.sub(rf"{label}\[\d+\]", f"{label}[]", text.replace(data[0], ""))
        self._workspace.write(self._fatbin_file, declarations.encode())

    def _compile_host_code(self, last_flags: Sequence[str] = ()) -> None:
        source = self._workspace.read(self._host_source)
        self._workspace.write(self._host_source, source.replace(_LAUNCH_OF_NO_KERNEL, _REFUSAL_OF_NO_KERNEL))
        included_files = [value_of(self._cudafe, "--stub_file_name"), self._fatbin_file]
        flags = [flag for flag in self._host_flags if preprocessor_flags.macro_of(flag) != module_name.MACRO]
        command = [*self._compiler.command, *flags, *last_flags, "-c", self._host_source, "-o", "host.o"]
        # cudafe++ has accepted the user's code, so an error here probably comes from pruning.
        with giving_up_on_errors("g++ refused its pruned host code", BodiesNeeded):
            self._workspace.run_cached("host-code", command, [self._host_source, *included_files], ["host.o"])
