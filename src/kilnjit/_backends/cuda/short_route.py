"""Compiles a .cu file that includes torch by the short route.

This runs the very programs that nvcc would run, with its flags, but gives them pruned text. The host code and the
device code are compiled side by side and cached apart.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from kilnjit._backends.cuda import nvcc_steps
from kilnjit._backends.cuda.nvcc_steps import Command, Steps, only_flags, value_of, with_toolkit_as_system
from kilnjit._backends.cuda.tools import Nvcc
from kilnjit._backends.host import short_route as host
from kilnjit._backends.pruning import prefix, preprocessor_flags, route, support
from kilnjit._backends.pruning.unit import Unit
from kilnjit._backends.workspace import FullBuildNeeded, Workspace
from kilnjit._system import parallel
from kilnjit._system.hashing import digest_of
from kilnjit.errors import CompileError, InterruptedBuildError

# The code that NVIDIA's programs generate includes this header twice, and gets another half of it each time.
_RUNTIME_HEADER = b"""
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include "crt/host_runtime.h"
#include "crt/host_runtime.h"
"""
# Besides the names in that header, the generated code uses these.
_NAMES_IN_GENERATED_CODE = b"""
    dim3 uint3 size_t cudaStream_t cudaKernel_t cudaError_t cudaSuccess cudaLaunchKernel __cudaPushCallConfiguration
    threadIdx blockIdx blockDim gridDim warpSize exit memcpy __nv_lambda_preheader_injection
"""
_MACRO_OF_NVCC = r"-D__(CUDACC|NVCC|CUDA_ARCH|CUDA_API)"
_NAMES_FILE = "generated.names"
# The pruner leaves an empty variable in place of each unused device variable. The host code lacks that variable, and
# may lack the empty constants of NVIDIA's libraries too. It never asks for their addresses, so they are not registered.
_UNUSED_REGISTRATION = rb"__cudaRegisterVariable\([^;]*(kilnjit_unused_|::(cuda|thrust|cub)::)[^;]*, 1UL,[^;]*;"
# fatbinary writes the device code as one asm statement, which defines this label.
_FATBIN_LABEL = "fatbinData"
_FATBIN_DATA = r"(?ms)^asm\($.*?\);$"


def compile_object(workspace: Workspace, nvcc: Nvcc, command: Sequence[str], source: str, output: str) -> None:
    """Write to `output` what nvcc would, if it were run with this command."""
    steps = nvcc_steps.ask(workspace, command)
    compile = _Compile(workspace, nvcc, steps, source)
    route.compile_units(workspace, compile.units, compile.run)
    host.combine(workspace, nvcc.host, ["host.o", "fatbin.o", *compile.host_unit.support_objects()], output)


class _Compile:
    def __init__(self, workspace: Workspace, nvcc: Nvcc, steps: Steps, source: str) -> None:
        self._workspace = workspace
        self._steps = steps
        self._compiler = nvcc.host
        self._prefix_headers = prefix.headers_of(workspace.recipe.sources[0].text)
        self.units = [self._unit(flags, source) for flags in steps.preprocess]
        self.host_unit = next(unit for unit in self.units if unit.output in steps.cudafe)

        self._host_source = value_of(steps.cudafe, "--gen_c_file_name")
        self._host_flags = only_flags(steps.compile_host, self._host_source)
        route.check_compiler(nvcc.host, self._host_flags)
        self._host_command = [*nvcc.host.command, *preprocessor_flags.without_any(self._host_flags)]
        self._list_names_in_generated_code()

        # The module id makes private names unique among the files of a library. cudafe++ would derive it from the text
        # and hand it to cicc. With a fixed one, the two can run at the same time, and edits do not rename anything.
        self._unique_text = digest_of(workspace.recipe.sources[0].path)
        self._id_file = value_of(steps.cudafe, "--module_id_file_name")
        workspace.write(self._id_file, f"_{self._unique_text[:8]}_7_unit_cu_{self._unique_text[8:16]}".encode())

    def run(self) -> None:
        jobs = [functools.partial(self._compile_support, name) for name in self.host_unit.needed_support]
        parallel.side_by_side(self._compile_own_code, *jobs)

    def _compile_support(self, name: str) -> None:
        # g++ cannot compile headers that were preprocessed as CUDA, so they are preprocessed again as plain C++.
        command = [word for word in self.host_unit.command if not re.match(_MACRO_OF_NVCC, word)]
        support.from_headers(self._workspace, name, command, self._prefix_headers)

    def _unit(self, step: Command, source: str) -> Unit:
        flags = only_flags(step, source)
        route.check_compiler(self._compiler, flags)
        output = value_of(step, "-o")
        command = [*self._compiler.command, *with_toolkit_as_system(flags)]
        options = ["--globals", _NAMES_FILE]
        if output not in self._steps.cudafe:
            options.append("--device")
        return Unit(self._workspace, command, source, output, options, uses_support=bool(self._prefix_headers))

    def _list_names_in_generated_code(self) -> None:
        header = self._workspace.write("runtime.cpp", _RUNTIME_HEADER)
        self._workspace.run([*self._compiler.command, *self._host_flags, "-E", "-dD", header, "-o", "runtime.ii"])
        names = set(re.findall(rb"[A-Za-z_]\w*", self._workspace.read("runtime.ii") + _NAMES_IN_GENERATED_CODE))
        self._workspace.write(_NAMES_FILE, b"\n".join(names))

    def _compile_own_code(self) -> None:
        parallel.side_by_side(self._run_cudafe, self._compile_device_code)
        self._split_fatbin()
        parallel.side_by_side(self._compile_host_code, self._compile_fatbin)

    def _run_cudafe(self) -> None:
        command = [word for word in self._steps.cudafe if word != "--gen_module_id_file"]
        self._workspace.run(self._without_workspace(command), variables=self._steps.variables)

    def _compile_device_code(self) -> None:
        parallel.side_by_side(*(functools.partial(self._run_cicc, command) for command in self._steps.cicc))
        parallel.side_by_side(*(functools.partial(self._run_ptxas, command) for command in self._steps.ptxas))
        self._workspace.run(self._steps.fatbinary, variables=self._steps.variables)

    def _run_cicc(self, command: Command) -> None:
        inputs = [self._id_file, *(unit.output for unit in self.units if unit.output in command)]
        outputs = [value_of(command, "-o"), value_of(command, "--stub_file_name")]
        command = self._without_workspace(command)
        self._workspace.run_cached("device-code", command, inputs, outputs, self._steps.variables)

    def _run_ptxas(self, command: Command) -> None:
        inputs = [word for word in command if word.endswith(".ptx")]
        self._workspace.run_cached("machine-code", command, inputs, [value_of(command, "-o")], self._steps.variables)

    def _without_workspace(self, command: Command) -> Command:
        """Make the source's path relative, since the workspace's own path would keep a step from being reused."""
        path = value_of(command, "--orig_src_path_name")
        return [os.path.basename(path) if word == path else word for word in command]

    def _split_fatbin(self) -> None:
        """Move the device code out of the file that the host code includes, and into fatbin.cpp."""
        included_file = value_of(self._steps.fatbinary, "--embedded-fatbin")
        label = f"{_FATBIN_LABEL}_{self._unique_text}"
        text = self._workspace.read(included_file).decode().replace(_FATBIN_LABEL, label)
        data = re.search(_FATBIN_DATA, text)
        if not data or f'"{label}:' not in data[0]:
            raise FullBuildNeeded("this nvcc embeds device code in an unknown way")
        self._workspace.write("fatbin.cpp", f'asm(".globl {label}\\n.hidden {label}");\n{data[0]}\n'.encode())
        # The array's size is left out, so that the host code stays the same when the device code changes.
        declarations = re.sub(rf"{label}\[\d+\]", f"{label}[]", text.replace(data[0], ""))
        self._workspace.write(included_file, declarations.encode())

    def _compile_fatbin(self) -> None:
        self._workspace.run([*self._host_command, "-c", "fatbin.cpp", "-o", "fatbin.o"])

    def _compile_host_code(self) -> None:
        stub_file = value_of(self._steps.cudafe, "--stub_file_name")
        self._workspace.write(stub_file, re.sub(_UNUSED_REGISTRATION, b"", self._workspace.read(stub_file)))
        # cudafe++ leaves the bodies of kernels under `#if 0`, so they are gone once its output is preprocessed.
        self._workspace.run([*self._compiler.command, *self._host_flags, "-E", self._host_source, "-o", "host.ii"])
        command = [*self._host_command, "-c", "host.ii", "-o", "host.o"]
        try:
            self._workspace.run_cached("host-code", command, ["host.ii"], ["host.o"])
        except InterruptedBuildError:
            raise
        except CompileError as error:
            # cudafe++ has accepted the user's code, so the fault may lie in the code that it has generated.
            raise FullBuildNeeded(f"g++ refused its pruned host code ({route.first_line(error)})") from None
