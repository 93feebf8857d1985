"""Makes *stand-ins*: programs that another build system takes for its compilers, and that run `kilnjit cc`.

CXX has to be one word, so each stand-in is a link to native/tools/launcher.c, which runs the command stored beside it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from kilnjit._cache.roots import Roots
from kilnjit._system import processes, scratch
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda.nvcc_command import is_plain
from kilnjit._toolchains.host.toolchain import command_in
from kilnjit.errors import ToolchainError

# pip's build isolation hides this environment's packages through PYTHONPATH. So Python gets -E, and today's path.
_START = (
    "import sys; sys.path[:0] = filter(None, sys.argv[1].split(':')); "
    "from kilnjit._packages.stand_in_main import main; main(sys.argv[2:])"
)
_NVCC_OF_TORCH = "the-nvcc-of-torch"  # A package's setup.py may still change CUDA_HOME, so the stand-in looks later.
_COMPILER_CACHES = ("ccache", "sccache")


def variables(settings: Settings, nvcc: str = _NVCC_OF_TORCH) -> dict[str, str]:
    """Return the environment variables that send the compiles of torch's BuildExtension and of CMake to kilnjit."""
    python = [sys.executable, "-E", "-P", "-c", _START, ":".join(settings.folders("PYTHONPATH"))]
    commands = {
        "cc": python,
        "c++": python + _chosen("CXX", "c++", settings),
        "nvcc": python + _chosen("PYTORCH_NVCC", nvcc, settings),
    }
    folder = _folder(digest_of(commands), settings)
    try:
        os.makedirs(folder, exist_ok=True)
        for name, command in commands.items():
            scratch.write_whole(f"{folder}/{name}.command", b"".join(os.fsencode(word) + b"\0" for word in command))
            with scratch.drafting(f"{folder}/{name}") as draft:
                os.symlink(processes.LAUNCHER, draft)
    except OSError as error:
        raise ToolchainError(f"{folder} cannot be written: {error.strerror}.") from None
    launchers = dict.fromkeys(("CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_CUDA_COMPILER_LAUNCHER"), f"{folder}/cc")
    # torch would put ccache in front, which cannot tell an object for on-demand kernels from an ordinary one.
    return {"CXX": f"{folder}/c++", "PYTORCH_NVCC": f"{folder}/nvcc", "TORCH_NO_COMPILER_WRAPPER": "1", **launchers}


def real_command(words: Sequence[str], settings: Settings) -> list[str]:
    """Return a command with any stand-in at its start replaced by the compiler that it stands for."""
    program, *arguments = words
    if os.path.realpath(program) == os.path.realpath(processes.LAUNCHER):
        with open(f"{program}.command", "rb") as file:
            stored = os.fsdecode(file.read()).split("\0")[:-1]
        if _START in stored:
            return real_command([*stored[stored.index(_START) + 2 :], *arguments], settings)
    if program == _NVCC_OF_TORCH:
        home = settings.get("CUDA_HOME") or settings.get("CUDA_PATH")
        program = f"{home}/bin/nvcc" if home else settings.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return [program, *arguments]


def without_compiler_cache(words: list[str]) -> list[str]:
    """Drop ccache or sccache from the start of a command, since kilnjit takes its place."""
    return words[1:] if len(words) > 1 and os.path.basename(words[0]) in _COMPILER_CACHES else words


def _chosen(variable: str, default: str, settings: Settings) -> list[str]:
    return without_compiler_cache(command_in(variable, settings) or [default])


def _folder(name: str, settings: Settings) -> str:
    """Return a folder whose path needs no quoting. Prefer one that lasts, since CMake remembers a compiler's path."""
    root = Roots(settings).written()
    if root and is_plain(root):
        return f"{root}/stand-ins/{name}"
    return scratch.create([folder for folder in settings.temp_folders if is_plain(folder)])
