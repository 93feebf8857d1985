"""Makes Inductor, the back end of torch.compile, build its CUTLASS kernels with kilnjit."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import Any

from kilnjit import _devices
from kilnjit._api import build_files
from kilnjit._model import sources
from kilnjit._model.options import Options
from kilnjit._system import settings
from kilnjit.errors import ArgumentError, CompileError, ToolchainError

# The supported torch versions, and the C++ standard that Inductor uses in each. kilnjit replaces the private method
# CUDACodeCache.compile, so read that method's source before adding a version.
KNOWN_VERSIONS = {"2.11": 17, "2.13": 20}
_KINDS = {"o": "object", "so": "shared", "exe": "executable"}
_PTXAS_INFO = ["-Xptxas=--warn-on-local-memory-usage", "-Xptxas=--warn-on-spills", "--source-in-ptx"]


def use_for_inductor(enabled: bool = True) -> None:
    """Make Inductor build its CUTLASS kernels with kilnjit in this process. `enabled=False` undoes that."""
    from torch._inductor.codecache import CUDACodeCache

    if enabled:
        _standard()  # Raises for an unsupported torch version, before anything is patched.
        setattr(CUDACodeCache, "compile", classmethod(_compile))  # noqa: B010
    elif getattr(vars(CUDACodeCache).get("compile"), "__func__", None) is _compile:
        del CUDACodeCache.compile  # The class then inherits torch's own method again.


def _standard() -> int:
    import torch

    version = ".".join(torch.__version__.split(".")[:2])
    if version not in KNOWN_VERSIONS:
        raise ToolchainError(
            f"kilnjit supports Inductor in torch {' and '.join(KNOWN_VERSIONS)}, but this is {torch.__version__}. "
            "Nothing was changed, and Inductor still builds its kernels without kilnjit."
        )
    return KNOWN_VERSIONS[version]


def _options(extra_args: Sequence[str]) -> Options:
    from torch._inductor import config
    from torch._inductor.codegen.cuda.cuda_env import get_cuda_arch

    cutlass, cuda = config.cutlass, config.cuda
    chosen = _devices.choose_target("cuda", get_cuda_arch() or "", settings.read())
    arch = [f"sm_{name.removesuffix('+PTX')}+PTX" for name in chosen]  # Inductor embeds each target's own PTX.
    flags = ["-w", cutlass.compile_opt_level]
    if cuda.enable_ptxas_info:
        flags += _PTXAS_INFO
    given = {
        "arch": arch,
        "std": _standard(),
        "compiler": cuda.cuda_cxx or "nvcc",
        "cutlass": cutlass.cutlass_dir if os.path.isdir(f"{cutlass.cutlass_dir}/include") else True,
        "flags": [*flags, *(word for argument in extra_args for word in shlex.split(argument))],
        "lto": bool(cuda.enable_cuda_lto),
        "debug": bool(cutlass.enable_debug_info),
        "fast_math": bool(cutlass.use_fast_math),
        "keep": bool(cuda.enable_ptxas_info),
    }
    return Options().updated(given)._replace(print_log=bool(cuda.enable_ptxas_info))


def _compile(
    cls: Any, source_code: str, dst_file_ext: str, extra_args: list[str] | None = None
) -> tuple[str, str, str]:
    """Replacement for CUDACodeCache.compile. Return the output's path, Inductor's cache key, and the source's path."""
    from torch._inductor.exc import CUDACompileError

    if dst_file_ext not in _KINDS:
        raise ArgumentError(f"Inductor asked for a .{dst_file_ext} file. kilnjit builds {', '.join(_KINDS)}.")
    key, source_path = cls.write(source_code, dst_file_ext)
    output = source_path.removesuffix("cu") + dst_file_ext  # Inductor expects the output at this path.
    files = sources.Sources([sources.from_text(source_code, "cuda", "inductor")])
    try:
        build_files.build_sources(files, _KINDS[dst_file_ext], output, _options(extra_args or ()))
    except CompileError as error:  # Inductor's autotuner skips a failed candidate only on CUDACompileError.
        raise CUDACompileError(error.command, error.log or str(error)) from error
    return output, key, source_path
