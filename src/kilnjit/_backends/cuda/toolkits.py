"""Where CUDA toolkits are, in the order in which they are preferred. It only looks at folders."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system.paths import absolute
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

INSTALL = "Install NVIDIA's compilers with pip install 'kilnjit[cuda13]', or set CUDA_HOME to a toolkit."


class Toolkit(NamedTuple):
    root: str
    why: str
    explicit: bool = False
    nvcc: tuple[str, ...] = ()  # The command, if there is one.
    siblings: tuple[str, ...] = ()  # CUDA 12's wheels have a root for each part.

    def folders(self, *names: str) -> list[str]:
        machine = {"aarch64": "sbsa"}.get(os.uname().machine, os.uname().machine)
        roots = (f"{self.root}/targets/{machine}-linux", self.root, *self.siblings)
        return [f"{root}/{name}" for root in roots for name in names if os.path.isdir(f"{root}/{name}")]

    def library(self, stem: str) -> str | None:
        """The path of a shared library, by the versioned name that wheels and toolkits both have."""
        for folder in self.folders("lib64", "lib", f"lib/{os.uname().machine}-linux-gnu"):
            for version in ("14", "13", "12"):
                if os.path.isfile(path := f"{folder}/{stem}.so.{version}"):
                    return path
        return None

    @property
    def includes(self) -> list[str]:
        folders = self.folders("include", "include/cccl")
        return list({os.path.realpath(folder): None for folder in folders})

    def has_header(self, name: str) -> bool:
        return any(os.path.exists(f"{folder}/{name}") for folder in self.folders("include", "include/cccl"))

    @property
    def version(self) -> tuple[int, int] | None:
        for folder in self.includes:
            try:
                with open(f"{folder}/cuda_runtime_api.h", "rb") as file:
                    found = re.search(rb"define\s+CUDART_VERSION\s+(\d+)", file.read(1 << 15))
            except OSError:
                continue
            if found:
                return int(found[1]) // 1000, int(found[1]) % 1000 // 10
        return None


def at(root: str, why: str, explicit: bool = False) -> Toolkit:
    nvcc = f"{root}/bin/nvcc"
    return Toolkit(os.path.realpath(root), why, explicit, (nvcc,) if os.access(nvcc, os.X_OK) else ())


def _around(command: list[str], why: str, explicit: bool, settings: Settings) -> Toolkit:
    program = settings.which(command[0])
    if not program:
        raise ToolchainError(f"{why} names {command[0]!r}, which is not a program that can be run.")
    real = os.path.realpath((len(command) > 1 and settings.which(command[-1])) or program)
    # nvcc looks for its parts beside the name by which it was called, so a link to it would not work.
    program = real if len(command) == 1 and os.path.basename(real) == "nvcc" else program
    return Toolkit(os.path.dirname(os.path.dirname(real)), why, explicit, (program, *command[1:]))


def search(settings: Settings, chosen: str = "") -> Iterator[Toolkit]:
    """A bad explicit setting is an error, not something to pass over."""
    if chosen:
        yield _around([chosen], "compiler=", True, settings)
    if text := settings.get("CUDACXX"):
        yield _around([text] if settings.which(text) else settings.words("CUDACXX"), "CUDACXX", True, settings)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if root := settings.get(name):
            toolkit = at(absolute(os.path.expanduser(root)), name, explicit=True)
            if not (toolkit.nvcc or toolkit.library("libnvrtc")):
                problem = "has neither bin/nvcc nor libnvrtc" if os.path.isdir(toolkit.root) else "does not exist"
                raise ToolchainError(f"{name} is {root}, which {problem}. Correct it, or unset it.")
            yield toolkit
    if on_path := settings.which("nvcc"):
        yield _around([on_path], "PATH", False, settings)
    for site in dict.fromkeys(os.path.abspath(path) for path in sys.path if os.path.isdir(f"{path or '.'}/nvidia")):
        for name in ("cu14", "cu13"):
            if os.path.isdir(f"{site}/nvidia/{name}"):
                yield at(f"{site}/nvidia/{name}", "pip wheels")
        if os.path.isdir(f"{site}/nvidia/cuda_nvrtc"):
            parts = tuple(f"{site}/nvidia/cuda_{part}" for part in ("runtime", "cccl", "nvcc"))
            yield Toolkit(f"{site}/nvidia/cuda_nvrtc", "pip wheels", siblings=parts)
    prefixes = [settings.get("CONDA_PREFIX"), *([sys.prefix] if os.path.isdir(f"{sys.prefix}/conda-meta") else [])]
    yield from (at(prefix, "conda") for prefix in prefixes if prefix)
    if os.path.isdir("/usr/local/cuda"):
        yield at("/usr/local/cuda", "the usual place")
