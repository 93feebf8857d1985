"""Redirects an object's calls of the CUDA runtime to the functions in runtime/, and adds those to the object.

Another build system may link the object, so the object has to be complete by itself.
"""

from __future__ import annotations

import re

from kilnjit._system.elf import Elf
from kilnjit._toolchains.cuda import linker, toolkits
from kilnjit._toolchains.cuda.tools import Nvcc
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import Workspace

FOLDER = f"{PACKAGE_LINK}/_toolchains/cuda/on_demand/runtime"
_SOURCE = f"{FOLDER}/runtime.cpp"
_FLAGS = "-std=c++17 -O2 -w -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections".split()
_PREFIX = "__wrap_"  # The linker's --wrap=NAME sends calls of NAME to the function with this prefix.
# These patterns choose the functions to redirect.
REGISTRATION = r"__cuda(Unr|R)egister\w+"
USES = rf"(?!{REGISTRATION})\w+"  # For an object that has its own kernels' code, but may use another's kernels.
EVERYTHING = r"\w+"
# Matches every function that runtime.cpp wraps, and some others. That spares most C++ files a compile of runtime.cpp.
_MAY_TAKE_ADDRESS = r"cuda\w*(Launch|Func|Kernel|Occupancy|Node|Symbol)\w*"


def may_be_needed(binary: bytes, is_lto: bool) -> bool:
    """Say whether an object may call a wrapped function. An object for link-time optimisation has no ELF symbols."""
    if is_lto:
        return bool(re.search(_MAY_TAKE_ADDRESS.encode(), binary))
    return any(re.search(_MAY_TAKE_ADDRESS, name) for name in _undefined_in(binary))


def with_uses_redirected(workspace: Workspace, nvcc: Nvcc, binary: bytes) -> bytes:
    """Return an object that can pass another source's on-demand kernels and variables to the CUDA runtime."""
    if not may_be_needed(binary, is_lto=False):
        return binary
    name = workspace.write("intercepted.o", binary)
    compile_runtime(workspace, nvcc)
    redirect(workspace, nvcc, name, USES)
    return workspace.read(name)


def compile_runtime(workspace: Workspace, nvcc: Nvcc) -> None:
    folders = [linker.through_link(folder, nvcc) for folder in toolkits.at(nvcc.root, "").includes]
    includes = [word for folder in folders for word in ("-isystem", folder)]
    # One of g++'s unique symbols would keep the library from being unloaded.
    no_unique = ["-fno-gnu-unique"] if nvcc.host.brand == "gcc" else []
    command = [*nvcc.host.command, *_FLAGS, *no_unique, *includes, "-c", _SOURCE, "-o", "runtime.o"]
    workspace.run_cached("runtime", command, [], ["runtime.o"])


def redirect(workspace: Workspace, nvcc: Nvcc, name: str, functions: str) -> None:
    """Rewrite the object file `name`. Call `compile_runtime` first."""
    defined = {symbol.name for symbol in Elf(workspace.read("runtime.o")).symbols if symbol.section}
    original = workspace.read(name)
    wrapped = [function for function in _undefined_in(original) if _PREFIX + function in defined]
    wrapped = [function for function in wrapped if re.fullmatch(functions, function)]
    if not wrapped:
        return
    combine = [*nvcc.host.command, "-r", "-nostdlib"]
    wraps = [f"-Wl,--wrap={function}" for function in wrapped]
    workspace.run([*combine, *wraps, workspace.write("unwrapped.o", original), "-o", "wrapped.o"])
    # Take only the needed wrappers. Others may call a function that an older libcudart lacks.
    roots = [f"-Wl,--undefined={_PREFIX}{function}" for function in wrapped]
    workspace.run([*combine, "-Wl,--gc-sections", *roots, "runtime.o", "-o", "wrappers.o"])
    workspace.run([*combine, "wrapped.o", "wrappers.o", "-o", name])


def _undefined_in(binary: bytes) -> list[str]:
    return [symbol.name for symbol in Elf(binary).symbols if not symbol.section]
