"""Defines the records that describe NVIDIA's installed compilers."""

from collections.abc import Callable, Set
from typing import NamedTuple

from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._toolchains.host import toolchain as host

# kilnjit turns these environment variables into flags, and unsets them for nvcc so that they are not applied twice.
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
TOOLKIT_LINK = f"{LINK_PREFIX}cuda"  # The name of the symlink to the toolkit, in the build folder.
WHEEL_LINK = f"{LINK_PREFIX}wheel"  # The symlink to a wheel has this name, plus an index into `Nvcc.wheel_roots`.


class Nvrtc(NamedTuple):
    library: str
    why: str  # Where it was found, such as "CUDA_HOME" or "pip wheels".
    version: list[int]
    targets: list[int]
    identity: str
    includes: list[str]
    # Returns nvcc's predefined macros. Set only for compiler="auto", and only if nvcc is available as a fallback.
    nvcc_macros: Callable[[], Set[str]] | None = None

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"


class Nvcc(NamedTuple):
    command: tuple[str, ...]
    why: str  # Where it was found, such as "CUDA_HOME" or "pip wheels".
    version: list[int]
    targets: list[int]
    identity: str
    root: str
    host: host.Compiler
    files: list[str]  # The programs and scripts that are hashed into `identity`.
    cxx: host.Compiler  # Compiles .cpp files and links. Same as `host`, except possibly for a torch extension.
    wheel_roots: tuple[str, ...] = ()  # Folders of pip wheels, for the headers and libraries that the toolkit lacks.
    # Include folders and link flags from torch's environment variables. See torch_variables.py.
    extra_includes: tuple[str, ...] = ()
    extra_link_flags: tuple[str, ...] = ()
    why_no_short_route: str = ""  # If set, why unused declarations must not be pruned from headers with this nvcc.

    def __str__(self) -> str:
        return f"nvcc {'.'.join(map(str, self.version))}"


class DeviceTools(NamedTuple):
    """The programs of a toolkit that compile preprocessed device code. They need no host compiler."""

    root: str
    version: list[int]


CudaCompiler = Nvrtc | Nvcc | DeviceTools
