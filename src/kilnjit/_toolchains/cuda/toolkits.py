"""Finds the CUDA toolkits, in order of preference, without running any program."""

import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system.paths import absolute
from kilnjit._system.settings import Settings
from kilnjit._toolchains.host.toolchain import command_in, program_named
from kilnjit.errors import ToolchainError

INSTALL_ADVICE = "Install NVIDIA's compilers with pip install 'kilnjit[cuda13]', or set CUDA_HOME to a toolkit."


class Toolkit(NamedTuple):
    root: str
    why: str  # Where it was found, such as "CUDA_HOME" or "pip wheels".
    explicit: bool = False  # True if the user chose this toolkit with an option or an environment variable.
    nvcc: tuple[str, ...] = ()  # The command that runs nvcc, or empty if the toolkit has no nvcc.
    siblings: tuple[str, ...] = ()  # More folders like `root`. CUDA 12's wheels put each component in its own folder.

    def folders(self, *names: str) -> list[str]:
        machine = os.uname().machine
        if machine == "aarch64":
            machine = "sbsa"
        roots = (f"{self.root}/targets/{machine}-linux", self.root, *self.siblings)
        return [f"{root}/{name}" for root in roots for name in names if os.path.isdir(f"{root}/{name}")]

    @property
    def library_folders(self) -> list[str]:
        return self.folders("lib64", "lib", f"lib/{os.uname().machine}-linux-gnu")

    def library(self, stem: str) -> str | None:
        """Find a library by its versioned name, such as libcudart.so.13, since wheels lack the unversioned name."""
        for folder in self.library_folders:
            for version in ("14", "13", "12"):
                path = f"{folder}/{stem}.so.{version}"
                if os.path.isfile(path):
                    return path
        return None

    @property
    def includes(self) -> list[str]:
        folders = self.folders("include", "include/cccl")
        return list(dict.fromkeys(map(os.path.realpath, folders)))

    def has_header(self, name: str) -> bool:
        return any(os.path.exists(f"{folder}/{name}") for folder in self.folders("include", "include/cccl"))

    @property
    def version(self) -> tuple[int, int] | None:
        for folder in self.includes:
            try:
                with open(f"{folder}/cuda_runtime_api.h", "rb") as file:
                    found = re.search(rb"define\s+CUDART_VERSION\s+(\d+)", file.read(32 * 1024))
            except OSError:
                continue
            if found:
                number = int(found[1])  # CUDA 12.8 is 12080.
                return number // 1000, number % 1000 // 10
        return None


def at(root: str, why: str, explicit: bool = False) -> Toolkit:
    nvcc = f"{root}/bin/nvcc"
    command = (nvcc,) if os.access(nvcc, os.X_OK) else ()
    return Toolkit(os.path.realpath(root), why, explicit, command)


def search(settings: Settings, chosen: str = "") -> Iterator[Toolkit]:
    """Yield the toolkits, best first. An invalid user setting raises ToolchainError instead of being skipped."""
    if chosen:
        yield _of_command([chosen], "compiler=", settings, explicit=True)
    if toolkit := of_variable("CUDACXX", settings):
        yield toolkit
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if root := settings.get(name):
            toolkit = at(absolute(os.path.expanduser(root)), name, explicit=True)
            if not (toolkit.nvcc or toolkit.library("libnvrtc")):
                problem = "has neither bin/nvcc nor libnvrtc" if os.path.isdir(toolkit.root) else "does not exist"
                raise ToolchainError(f"{name} is {root}, which {problem}. Correct it, or unset it.")
            yield toolkit
    if on_path := settings.which("nvcc"):
        yield _of_command([on_path], "PATH", settings, explicit=False)
    yield from _in_wheels()
    if conda_prefix := settings.get("CONDA_PREFIX"):
        yield at(conda_prefix, "conda")
    if os.path.isdir(f"{sys.prefix}/conda-meta"):
        yield at(sys.prefix, "conda")
    if os.path.isdir("/usr/local/cuda"):
        yield at("/usr/local/cuda", "the default install folder")


def of_variable(name: str, settings: Settings) -> Toolkit | None:
    """Return the toolkit of the nvcc command in the environment variable `name`, or None if `name` is unset."""
    command = command_in(name, settings)
    return _of_command(command, name, settings, explicit=True) if command else None


def sites_with_wheels() -> list[str]:
    sites = [os.path.abspath(path) for path in sys.path if os.path.isdir(f"{path or '.'}/nvidia")]
    return list(dict.fromkeys(sites))


def _in_wheels() -> Iterator[Toolkit]:
    for site in sites_with_wheels():
        for name in ("cu14", "cu13"):
            if os.path.isdir(f"{site}/nvidia/{name}"):
                yield at(f"{site}/nvidia/{name}", "pip wheels")
        if os.path.isdir(f"{site}/nvidia/cuda_nvrtc"):
            parts = tuple(f"{site}/nvidia/cuda_{part}" for part in ("runtime", "cccl", "nvcc"))
            yield Toolkit(f"{site}/nvidia/cuda_nvrtc", "pip wheels", siblings=parts)


def _of_command(command: list[str], why: str, settings: Settings, explicit: bool) -> Toolkit:
    """Describe the toolkit that an nvcc command belongs to. The command may have a wrapper, as in `ccache nvcc`."""
    name, *arguments = command
    program = program_named(name, why, settings)
    wrapped = settings.which(arguments[-1]) if arguments else None
    real_nvcc = os.path.realpath(wrapped or program)
    # nvcc looks for its tools next to the path that it was called by, so resolve a symbolic link first.
    if not arguments and os.path.basename(real_nvcc) == "nvcc":
        program = real_nvcc
    root = os.path.dirname(os.path.dirname(real_nvcc))
    return Toolkit(root, why, explicit, (program, *arguments))
