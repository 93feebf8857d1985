"""Implements the Backend protocol for CUDA. Modules that only a build needs are imported at the first build."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from kilnjit import _core
from kilnjit._devices.cuda import loader
from kilnjit._model.recipe import UNLINKED
from kilnjit._toolchains.cuda import presets, targets, toolkits
from kilnjit._toolchains.cuda.toolchain import find_toolchain
from kilnjit._toolchains.cuda.tools import CudaCompiler
from kilnjit._toolchains.protocol import Backend

if TYPE_CHECKING:
    from collections.abc import Sequence, Set

    from kilnjit._devices.device import Device
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.layout import Layout
    from kilnjit._model.options import Options
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Type
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.protocol import LoadedKernels, LoadedLibrary
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace

_DTYPE_NAMES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
}

# In TORCH_CUDA_ARCH_LIST, 10.0 asks for `100`, but bundles from kilnjit's first release hold `100a` for it. Those
# bundles must stay usable, so for these targets an architecture-specific binary is accepted too.
_COVERED_BY_ARCH_SPECIFIC = ("100", "101", "103", "110", "120", "121")
# The compilers say one of these things about device code that refers to another file's, or that launches a kernel.
_NEEDS_DEVICE_LINK = (
    r"Unresolved extern|Undefined reference to|requires separate compilation mode|is treated as a static definition"
)


class CudaBackend(Backend[CudaCompiler]):
    name = "cuda"
    dtype_names = _DTYPE_NAMES
    compiler_names = ("nvrtc", "nvcc")
    has_targets = True
    has_kernels = True
    has_ptx = True
    device_kind = "gpu"

    def choose_target(self, arch: str, settings: Settings, device: int | None) -> tuple[str, ...]:
        return targets.choose(arch, settings, device)

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        return targets.parse(text, origin)

    def spell_target(self, target: str) -> str:
        return f"sm_{target}"

    def covers_target(self, built_for: Sequence[str], wanted: str) -> bool:
        return wanted in built_for or (wanted in _COVERED_BY_ARCH_SPECIFIC and f"{wanted}a" in built_for)

    def distance_to_device(self, built_for: Sequence[str], device_target: str) -> int | None:
        capability = targets.number_of(device_target)
        runnable = [targets.number_of(target) for target in built_for if targets.runs_on(target, capability)]
        return capability - max(runnable) if runnable else None

    def common_devices(self) -> list[str]:
        return list(map(str, targets.COMMON_GPUS))

    def expand_options(self, options: Options, settings: Settings) -> Options:
        return super().expand_options(presets.with_flags(options, settings), settings)

    def find_toolchain(self, recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[CudaCompiler]:
        return find_toolchain(recipe, settings, cached_probe)

    def compile(
        self, recipe: Recipe, toolchain: Toolchain[CudaCompiler], workspace: Workspace, objects: Sequence[Artifact]
    ) -> Output:
        from kilnjit._toolchains.cuda import compiler

        return compiler.compile(recipe, toolchain, workspace, objects)

    def command(self, recipe: Recipe, toolchain: Toolchain[CudaCompiler], output: str) -> list[str]:
        from kilnjit._toolchains.cuda import compiler

        return compiler.command(recipe, toolchain, output)

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        return loader.CudaLibrary(artifact, recipe)

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._toolchains.cuda import doctor

        return doctor.checks(settings, cached_probe)

    def compiler_for_command(self, compiler: str) -> str:
        # NVRTC is a library, so it has no command line.
        if compiler == "auto" or "nvrtc" in os.path.basename(compiler):
            return "nvcc"
        return compiler

    def can_batch(self, recipe: Recipe) -> bool:
        # A host function reports the resources of all the kernels in its binary, so other variants would change them.
        return recipe.kind != "shared"

    def for_query(self, recipe: Recipe, with_types: bool) -> Recipe:
        if recipe.kind != "cubin":
            return super().for_query(recipe, with_types)
        # Relocatable code may call the device functions of other files.
        flags = ["-w", "-rdc=true", "-G"] if with_types else ["-w", "-rdc=true"]
        features = (*recipe.features, UNLINKED)
        return recipe._replace(flags=(*recipe.flags, *flags), target=recipe.target[:1], features=features)

    def multiprocessor_count(self, device: int) -> int | None:
        from kilnjit._devices.cuda import driver

        return driver.multiprocessor_count(device if device >= 0 else driver.current_device())

    def known_layout(self, type: Type) -> Layout | None:
        from kilnjit._toolchains.cuda import vector_types

        return vector_types.layout_of(type)

    def needs_device_link(self, log: str) -> bool:
        return bool(re.search(_NEEDS_DEVICE_LINK, log))

    def memory_with_libraries(self) -> int:
        return 4 * 1024**3

    def load_kernels(self, artifact: Artifact, recipe: Recipe) -> LoadedKernels:
        return loader.CudaKernels(artifact, recipe)

    def kernels_within(
        self, library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
    ) -> LoadedKernels | None:
        from kilnjit._devices.cuda import shared_kernels

        assert isinstance(library, loader.CudaLibrary)
        return shared_kernels.find(library, library_artifact, artifact, recipe)

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        if spaces == {"device"}:
            return f"{name} is a __device__ function, which only device code can call. Call it from a kernel."
        if spaces == {"kernel"} and not on_device:
            return f"{name} is a kernel. Launch it as lib.kernel({name!r})(..., grid=..., block=...)."
        return None

    def disassemble(self, artifact: Artifact, kernel: str | None, settings: Settings) -> str:
        from kilnjit._toolchains.cuda import disassembler

        return disassembler.sass(artifact, kernel, settings)

    def open_device(self, target: str, index: int, stream: int) -> Device:
        from kilnjit._devices.cuda.device import Gpu

        return Gpu(index, stream)

    def current_device(self, index: int | None) -> Device | None:
        from kilnjit._devices.cuda import driver

        index = driver.device_in_use() if index is None else index
        return None if index is None else self.open_device("kernel", index, _core.current_stream(index))

    def find_sanitizer(self, settings: Settings) -> str | None:
        folders = (folder for toolkit in toolkits.search(settings) for folder in toolkit.folders("bin"))
        names = ["compute-sanitizer", *(f"{folder}/compute-sanitizer" for folder in folders)]
        return next(filter(None, map(settings.which, names)), None)

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]] | None:
        from kilnjit._toolchains.cuda import makefile

        if recipe.is_device_link:  # One nvcc command cannot both compile kernels and link them.
            return None
        return "NVCC", makefile.rebuild_arguments(recipe, sources)


BACKEND = CudaBackend()
