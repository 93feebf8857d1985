"""Implements the Backend protocol for CUDA. Modules that only a build needs are imported at the first build."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from kilnjit._model.recipe import FROM_DEVICE_TEXT, UNLINKED
from kilnjit._toolchains.cuda import presets, targets
from kilnjit._toolchains.cuda.toolchain import find_toolchain
from kilnjit._toolchains.cuda.tools import CudaCompiler
from kilnjit._toolchains.protocol import Backend
from kilnjit.errors import Error, ToolchainError

if TYPE_CHECKING:
    from collections.abc import Sequence, Set

    from kilnjit._model.artifact import Artifact
    from kilnjit._model.layout import Layout
    from kilnjit._model.options import Options
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Type
    from kilnjit._system.settings import Settings

_DTYPE_NAMES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
}

# In TORCH_CUDA_ARCH_LIST, 10.0 means the target `100`, but kilnjit's first release built `100a` instead. To keep that
# release's prebuilt binaries usable, these targets also accept a binary with the `a` suffix.
_COVERED_BY_ARCH_SPECIFIC = ("100", "101", "103", "110", "120", "121")
# A fatbin is a header, which ends with the size of the rest, and then one image for each target.
_FATBIN_HEADER_BYTES = 16
_FATBIN_SIZE_OFFSET = 8
# Compiler messages for device code that refers to another file's device code, or that launches a kernel.
_NEEDS_DEVICE_LINK = (
    r"Unresolved extern|Undefined reference to|requires separate compilation mode|is treated as a static definition"
)


class CudaBackend(Backend[CudaCompiler]):
    name = "cuda"
    dtype_names = _DTYPE_NAMES
    find_toolchain = staticmethod(find_toolchain)
    compiler_names = ("nvrtc", "nvcc")
    has_targets = True
    has_kernels = True
    has_ptx = True

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        return targets.parse(text, origin)

    def target_without_device(self, why: Error, settings: Settings) -> tuple[str, ...]:
        if text := settings.get("TORCH_CUDA_ARCH_LIST"):
            return targets.parse(targets.as_torch_means(text), "TORCH_CUDA_ARCH_LIST")
        raise ToolchainError(
            f"the GPU to build for is not known, since {why} "
            "To compile with no GPU, give arch='90' or set KILNJIT_ARCH=90. For a torch extension, set the variable."
        ) from None

    def spell_target(self, target: str) -> str:
        return f"sm_{target}"

    def covers_target(self, built_for: Sequence[str], wanted: str) -> bool:
        return wanted in built_for or (wanted in _COVERED_BY_ARCH_SPECIFIC and f"{wanted}a" in built_for)

    def distance_to_device(self, built_for: Sequence[str], device_target: str) -> int | None:
        capability = targets.number_of(device_target)
        runnable = [targets.number_of(target) for target in built_for if targets.runs_on(target, capability)]
        return capability - max(runnable) if runnable else None

    def images_of(self, built_for: Sequence[str]) -> list[str]:
        return targets.images_of(built_for)

    def code_for_device(self, images: Sequence[str], device_target: str) -> list[str]:
        return targets.code_run_on(images, targets.number_of(device_target))

    def join_code(self, binaries: Sequence[bytes]) -> bytes:
        images = b"".join(binary[_FATBIN_HEADER_BYTES:] for binary in binaries)
        return binaries[0][:_FATBIN_SIZE_OFFSET] + len(images).to_bytes(8, "little") + images

    def common_devices(self) -> list[str]:
        return list(map(str, targets.COMMON_GPUS))

    def expand_options(self, options: Options, settings: Settings) -> Options:
        return super().expand_options(presets.with_flags(options, settings), settings)

    def compiler_for_command(self, compiler: str) -> str:
        # NVRTC is a library, so it has no command line.
        if compiler == "auto" or "nvrtc" in os.path.basename(compiler):
            return "nvcc"
        return compiler

    def can_batch(self, recipe: Recipe) -> bool:
        # A host function's resource report lists every kernel in its binary, so it must not share one with others.
        return recipe.kind != "shared" and FROM_DEVICE_TEXT not in recipe.modes

    def for_query(self, recipe: Recipe, with_types: bool) -> Recipe:
        if not recipe.is_device_code:
            return super().for_query(recipe, with_types)
        # With -rdc=true, calls to device functions in other files may stay unresolved.
        flags = ["-w", "-rdc=true", "-G"] if with_types else ["-w", "-rdc=true"]
        features = (*recipe.features, UNLINKED)
        return recipe._replace(flags=(*recipe.flags, *flags), target=recipe.target[:1], features=features)

    def known_layout(self, type: Type) -> Layout | None:
        from kilnjit._toolchains.cuda import vector_types

        return vector_types.layout_of(type)

    def needs_device_link(self, log: str) -> bool:
        return bool(re.search(_NEEDS_DEVICE_LINK, log))

    def memory_with_libraries(self) -> int:
        return 4 * 1024**3

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        if spaces == {"device"}:
            return f"{name} is a __device__ function, which only device code can call. Call it from a kernel."
        if spaces == {"kernel"} and not on_device:
            return f"{name} is a kernel. Launch it as lib.kernel({name!r})(..., grid=..., block=...)."
        return None

    def disassemble(self, artifact: Artifact, kernel: str | None, settings: Settings) -> str:
        from kilnjit._toolchains.cuda import disassembler

        return disassembler.sass(artifact, kernel, settings)

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]] | None:
        from kilnjit._toolchains.cuda import makefile

        if recipe.is_device_link:  # One nvcc command cannot both compile kernels and link them.
            return None
        return "NVCC", makefile.rebuild_arguments(recipe, sources)


BACKEND = CudaBackend()
