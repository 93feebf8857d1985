"""Applies the environment variables that only torch's extension loader reads, such as CUDNN_HOME, to a toolchain."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._model.torch_install import PYTHON_LINK
from kilnjit._system.paths import absolute
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda.tools import CudaCompiler, Nvcc
from kilnjit._toolchains.host import wrappers
from kilnjit._toolchains.toolchain import Toolchain

NVCC_VARIABLE = "PYTORCH_NVCC"
_INCLUDE_LINK = f"{LINK_PREFIX}cudainc"
_CUDNN_LINK = f"{LINK_PREFIX}cudnn"
# Safe wrappers: they forward -dryrun to nvcc, and do not change the output of a real compile.
_COMPILER_CACHES = ("ccache", "sccache")
# Matches a script's command that only adds flags, such as `exec /opt/cuda/bin/nvcc -DFAST "$@"`.
_PLAIN_CALL = r'(exec +)?"?[\w/.+-]*nvcc"?( +([\w/.,+=:-]+|"\$@"))+'


def applied_to(toolchain: Toolchain[CudaCompiler], settings: Settings) -> Toolchain[CudaCompiler]:
    """Return the toolchain, extended with the folders in CUDA_INC_PATH and CUDNN_HOME or CUDNN_PATH."""
    nvcc = toolchain.tools
    assert isinstance(nvcc, Nvcc)
    links = {}
    includes = []
    link_flags = []
    folder = settings.get("CUDA_INC_PATH")
    if folder and folder != "/usr/include":  # `-isystem /usr/include` would break `#include_next`.
        links[_INCLUDE_LINK] = absolute(folder)
        includes.append(_INCLUDE_LINK)
    if folder := settings.get("CUDNN_HOME") or settings.get("CUDNN_PATH"):
        links[_CUDNN_LINK] = absolute(folder)
        if os.path.realpath(folder) != "/usr":
            includes.append(f"{_CUDNN_LINK}/include")
        link_flags += [f"-L{_CUDNN_LINK}/lib64", "-Xlinker", f"-rpath={absolute(folder)}/lib64"]
    nvcc = nvcc._replace(
        extra_includes=tuple(includes),
        extra_link_flags=tuple(link_flags),
        why_no_short_route=_why_no_short_route(nvcc, settings),
    )
    identity = {"folders in torch's variables": " ".join([*includes, *link_flags])} if links else {}
    return toolchain._replace(tools=nvcc, links={**toolchain.links, **links}, identity=toolchain.identity | identity)


def with_system_folders(preprocessor: Sequence[str], folders: Sequence[str]) -> tuple[str, ...]:
    """Insert `folders` as -isystem flags between torch's include folders and Python's, as torch does."""
    if not folders:
        return tuple(preprocessor)
    place = preprocessor.index(PYTHON_LINK) - 1
    added = [word for folder in folders for word in ("-isystem", folder)]
    return (*preprocessor[:place], *added, *preprocessor[place:])


def _why_no_short_route(nvcc: Nvcc, settings: Settings) -> str:
    """Return a reason not to prune headers, or "". A pruned build bypasses nvcc's wrapper, except for its flags."""
    if nvcc.why != NVCC_VARIABLE:
        return ""
    scripts = wrappers.read(nvcc.command, settings).scripts
    lines = [line.strip() for text in scripts.values() for line in text.splitlines()]
    commands = [line for line in lines if line and not line.startswith("#")]
    programs = nvcc.command[: len(nvcc.command) - len(wrappers.flags_of(nvcc.command))]
    unknown = [path for path in programs if os.path.basename(path) not in ("nvcc", *_COMPILER_CACHES)]
    has_other_program = any(settings.which(path) not in scripts for path in unknown)
    has_other_command = not all(re.fullmatch(_PLAIN_CALL, command) for command in commands)
    chooses_host_compiler = re.search(r"-ccbin|-bindir", " ".join([*nvcc.command, *commands]))
    if has_other_program or has_other_command or chooses_host_compiler:
        return f"{NVCC_VARIABLE} may do more than add flags to the nvcc command"
    return ""
