"""Lists the headers that may be pruned of unused code: those of torch, pybind11, Python, CUDA and standard C and C++.

The list is limited to what tests can cover. Any other header is kept whole, even in the same folder, because
unreferenced code can have effects, such as registering a class. native/pruner/libraries.h describes the pattern syntax.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._model.recipe import ON_DEMAND
from kilnjit._model.torch_install import CONDA_LINK, PYTHON_LINK, TORCH_LINK
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import preprocessor_flags
from kilnjit._toolchains.workspace import Workspace

FILE = "libraries.patterns"
OVERLAYS = "overlays"  # A workspace folder with empty stand-ins for headers. See layers.continuing.

_TORCH = "ATen/ c10/ caffe2/ torch/ THC/ pybind11/ fmt/".split()  # torch bundles pybind11 and fmt.
_PYTHON = "* cpython/ internal/".split()
_CUDA = """
    cccl/ cooperative_groups/ crt/ cub/ cuda/ nv/ nvtx3/ thrust/ cuda* cublas* cudnn* cufft* curand* cusolver* cusparse*
    builtin_types.h channel_descriptor.h common_functions.h cooperative_groups.h cuComplex.h device_* driver_*
    host_config.h host_defines.h library_types.h math_constants.h math_functions.h mma.h nvfunctional nvrtc.h sm_*
    surface_* texture_* vector_*
""".split()
# A folder that contains any of these files is treated as a CUDA include folder.
_SIGNS_OF_CUDA = ("cuda_runtime.h", "cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand.h", "cudnn.h")
_CUTLASS = ("cutlass/", "cute/")
_C = """
    arpa/ asm/ asm-generic/ bits/ gnu/ linux/ net/ netinet/ rpc/ sys/ alloca.h assert.h byteswap.h complex.h ctype.h
    dirent.h dlfcn.h elf.h endian.h errno.h execinfo.h fcntl.h features.h features-time64.h fenv.h getopt.h inttypes.h
    langinfo.h libgen.h libintl.h limits.h link.h locale.h malloc.h math.h memory.h netdb.h nl_types.h poll.h pthread.h
    pwd.h sched.h semaphore.h setjmp.h signal.h spawn.h stdc-predef.h stdint.h stdio.h stdlib.h string.h strings.h
    syscall.h termios.h tgmath.h time.h uchar.h ucontext.h unistd.h utime.h wchar.h wctype.h
""".split()
_COMPILERS_OWN_FOLDER = r".*/include(/[^/]+)?/c\+\+/.*|.*/lib(64)?/gcc(-cross)?/[^/]+/[^/]+/include(-fixed|/.*)?"
_FOLDER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")


def write_patterns(workspace: Workspace, compiler: Compiler, flags: Sequence[str]) -> None:
    """Write the path patterns of the prunable headers to FILE. `flags` are g++'s flags for the source."""
    patterns = [*of_framework(), f"{OVERLAYS}/", *_of_compiler(workspace, compiler, flags)]
    for folder in dict.fromkeys([*preprocessor_flags.searched_folders(flags), *workspace.settings.header_path]):
        if any(os.path.exists(workspace.real(f"{folder}/{name}")) for name in _SIGNS_OF_CUDA):
            patterns += [f"{os.path.normpath(folder)}/{name}" for name in _CUDA]
        # Without its kernels, a source needs little of CUTLASS. With them, pruning CUTLASS saves little of the time.
        if ON_DEMAND in workspace.recipe.modes and os.path.exists(workspace.real(f"{folder}/cutlass/cutlass.h")):
            patterns += [f"{os.path.normpath(folder)}/{name}" for name in _CUTLASS]
    workspace.write(FILE, os.fsencode("\n".join(patterns)))


def of_framework() -> list[str]:
    patterns = [f"{folder}/{name}" for folder in (f"{TORCH_LINK}/include", CONDA_LINK) for name in _TORCH]
    return patterns + [f"{PYTHON_LINK}/{name}" for name in _PYTHON]


def _of_compiler(workspace: Workspace, compiler: Compiler, flags: Sequence[str]) -> list[str]:
    """Return the patterns for the C and C++ standard libraries in the compiler's default include folders."""
    sysroot = [flag for flag in flags if flag.startswith("--sysroot=")]
    command = [*compiler.command, *sysroot, "-E", "-v", "-x", "c++", os.devnull]
    listing = workspace.run_apart(command, dict.fromkeys(_FOLDER_VARIABLES, "")).errors
    patterns = []
    for folder in map(os.path.normpath, re.findall(r"(?m)^ (/\S*)$", listing)):
        if re.fullmatch(_COMPILERS_OWN_FOLDER, folder):
            patterns.append(f"{folder}/")
        elif os.path.exists(f"{folder}/stdio.h") or os.path.exists(f"{folder}/sys/types.h"):
            patterns += [f"{folder}/{name}" for name in _C]
        if os.path.exists(f"{folder}/cuda_runtime.h"):  # Debian puts the toolkit's headers among the system's.
            patterns += [f"{folder}/{name}" for name in _CUDA]
    return patterns
