"""Defines the records that describe an installed NVRTC and an installed nvcc."""

from collections.abc import Callable, Set
from typing import NamedTuple

from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._toolchains.host import toolchain as host

# kilnjit turns these variables into flags, so nvcc must not see the variables too.
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
TOOLKIT_LINK = f"{LINK_PREFIX}cuda"
WHEEL_LINK = f"{LINK_PREFIX}wheel"  # A number follows, which is an index into `Nvcc.wheel_roots`.


class Nvrtc(NamedTuple):
    library: str
    why: str  # Where it was found, such as "CUDA_HOME" or "pip wheels".
    version: list[int]
    targets: list[int]
    identity: str
    includes: list[str]
    # Lists nvcc's predefined macros. It is set only under `auto`, and only if there is an nvcc to fall back to.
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
    files: list[str]  # `identity` is made from these programs and scripts.
    cxx: host.Compiler  # It compiles .cpp files, and links. Only for torch can it differ from `host`.
    wheel_roots: tuple[str, ...] = ()  # These wheels supply the headers and libraries that the toolkit lacks.
    # These flags give the folders that torch's variables name. See torch_variables.py.
    extra_includes: tuple[str, ...] = ()
    extra_link_flags: tuple[str, ...] = ()
    why_no_short_route: str = ""

    def __str__(self) -> str:
        return f"nvcc {'.'.join(map(str, self.version))}"


CudaCompiler = Nvrtc | Nvcc
