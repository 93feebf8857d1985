"""Links the device code of several files, and links host code with the CUDA runtime and NVIDIA's libraries."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._cpp import demangling, symbols, variables
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import MAGIC, Elf
from kilnjit._toolchains.cuda import nvcc_command, toolkits, variable_uses, wheels
from kilnjit._toolchains.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, WHEEL_LINK, Nvcc
from kilnjit._toolchains.host import compiler as host
from kilnjit._toolchains.setbacks import Adjustments, Reason, Setback
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import CompileError, ToolchainError

_DRIVER_FUNCTION = r"cu[A-Z]\w+"  # For example, cuLaunchKernel.
# Link flags that may supply device code: -Ldir, -lname (but not -l:file), an archive or an object file.
_DEVICE_LINK_FLAG = r"-L.*|-l[^:].*|[^-].*\.[ao]"


def through_link(path: str, nvcc: Nvcc) -> str:
    """If a path is in the toolkit or a pip wheel, return it by way of the build folder's symlink to that package."""
    wheel_links = {f"{WHEEL_LINK}{index}": root for index, root in enumerate(nvcc.wheel_roots)}
    for link_name, root in {TOOLKIT_LINK: nvcc.root, **wheel_links}.items():
        if path.startswith(root + "/"):
            return link_name + path.removeprefix(root)
    return path


def link(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    extra = []
    if recipe.kind != "object":
        extra = [*_make_driver_stub(objects, nvcc, workspace), *runtime_flags(nvcc), *nvcc.extra_link_flags]
        if recipe.is_relocatable or "lto" in recipe.features:
            extra = [_link_device_code(recipe, nvcc, workspace, objects), *extra, "-lcudadevrt"]
    own_flags = [flag for flag in recipe.link_flags if flag not in ("-lcuda", "-lcudart")]

    def attempt(adjustments: Adjustments) -> Output:
        """Link. If a library is missing, ask to retry with it from a pip wheel. Each retry may reveal one more."""
        link_flags = with_wheel_libraries(own_flags, nvcc, adjustments.wheel_libraries)
        host_recipe = recipe._replace(flags=(), features=(), link_flags=tuple(link_flags))  # Drop nvcc's own flags.
        try:
            return host.link(host_recipe, nvcc.cxx, workspace, objects, extra)
        except CompileError as error:
            missing = wheels.missing_libraries(error.log)
            if with_wheel_libraries(link_flags, nvcc, missing) != link_flags:
                raise Setback(Reason.LIBRARIES_IN_WHEELS, details=missing) from None
            raise

    output = workspace.retries.repeat(attempt)
    kernels = {name: used for part in objects for name, used in part.report.kernels.items()}
    report = output.report._replace(
        kernels=kernels, command=objects[0].report.command, variable_uses=variable_uses.joined(objects)
    )
    return output._replace(report=report, ptx=b"\n".join(part.ptx for part in objects if part.ptx))


def with_wheel_libraries(link_flags: Sequence[str], nvcc: Nvcc, libraries: Sequence[str]) -> list[str]:
    """Replace the -l flag of each of `libraries` with flags that name a versioned file, such as libcublas.so.13."""
    folders = [*toolkits.at(nvcc.root, "").library_folders, *(f"{root}/lib" for root in nvcc.wheel_roots)]
    result = []
    for flag in link_flags:
        name = flag.removeprefix("-l")
        path = wheels.versioned_file(name, folders) if flag.startswith("-l") and name in libraries else None
        result += _flags_for_file(path, nvcc) if path else [flag]
    return result


def link_kernels(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, parts: Sequence[Artifact]) -> Output:
    """Link relocatable cubins or fatbins into one loadable binary."""
    names = workspace.write_parts(parts)
    _run_device_link(recipe, nvcc, workspace, [*nvcc_command.device_binary_flags(recipe), *names], "linked")
    binary = workspace.read("linked")
    elf = Elf(binary, binary.find(MAGIC))
    resources = {name: used for part in parts for name, used in part.report.kernels.items()}
    report = parts[0].report._replace(
        entries=tuple(entry for part in parts for entry in part.report.entries),
        variables=variables.of(elf, workspace.user_code()),
        kernels={symbol.name: resources.get(symbol.name, {}) for symbol in symbols.kernels(elf)},
        variable_uses=variable_uses.joined(parts),
        log="".join(part.report.log for part in parts) + workspace.log,
        routes=tuple(route for part in parts for route in part.report.routes),
    )
    return Output(binary, parts[0].suffix, report, b"\n".join(part.ptx for part in parts if part.ptx))


def _run_device_link(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, arguments: Sequence[str], output: str) -> None:
    prefix = nvcc_command.prefix(recipe, nvcc, workspace)
    libraries = []
    for index, flag in enumerate(recipe.link_flags):
        if not re.fullmatch(_DEVICE_LINK_FLAG, flag):
            continue
        if flag.startswith("-"):
            libraries += [flag] if nvcc_command.is_plain(flag) else []
        else:  # nvcc passes file names through a shell, so use a symbolic link with a safe name.
            libraries.append(f"input{index}{flag[-2:]}")
            os.symlink(workspace.real(flag), workspace.real(libraries[-1]))
    toolkit_folders = [f"-L{through_link(folder, nvcc)}" for folder in toolkits.at(nvcc.root, "").library_folders]
    try:
        workspace.run([*prefix, "-dlink", *arguments, *libraries, *toolkit_folders, "-o", output], NVCC_VARIABLES)
    except CompileError as error:
        if undefined := re.search(r"Undefined reference to '(\w+)'", error.log):
            error.args = (
                f"the device code of {recipe.label} uses {demangling.readable(undefined[1])}, which nothing defines. "
                f"Add its source file, or its static library with {recipe.option_for_libraries}.",
            )
        raise


def _link_device_code(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, objects: Sequence[Artifact]) -> str:
    """Link the objects' device code into one more object, and return that file's name."""
    names = workspace.write_parts(objects)
    flags = []
    if "lto" in recipe.features:
        nvcc = _with_libnvvm(nvcc, workspace)
        flags.append("-dlto")
    _run_device_link(recipe._replace(kind="object"), nvcc, workspace, [*flags, *names], "device.o")
    return "device.o"


def _with_libnvvm(nvcc: Nvcc, workspace: Workspace) -> Nvcc:
    """Return an nvcc whose toolkit contains nvvm/lib64/libnvvm.so, which nvlink needs for link-time optimisation.

    NVIDIA's wheels install libnvvm under another path. In that case, build a stand-in toolkit from symbolic links.
    """
    candidates = [f"{folder}/libnvvm.so.4" for folder in toolkits.at(nvcc.root, "").folders("lib64", "lib")]
    libnvvm = next(filter(os.path.exists, candidates), None)
    if libnvvm is None or os.path.exists(f"{nvcc.root}/nvvm/lib64"):
        return nvcc
    copy = f"{workspace.path}/toolkit"
    for folder in ("/bin", "/nvvm", ""):
        os.makedirs(copy + folder, exist_ok=True)
        for name in set(os.listdir(nvcc.root + folder)) - set(os.listdir(copy + folder)):
            os.symlink(f"{nvcc.root}{folder}/{name}", f"{copy}{folder}/{name}")
    os.mkdir(f"{copy}/nvvm/lib64")
    os.symlink(libnvvm, f"{copy}/nvvm/lib64/libnvvm.so")
    return nvcc._replace(command=("toolkit/bin/nvcc",))


def runtime_flags(nvcc: Nvcc) -> list[str]:
    """Return the flags that link the shared CUDA runtime, which torch and CuPy use too.

    The flags name the versioned file, such as libcudart.so.13, because wheels contain no plain libcudart.so.
    """
    runtime = toolkits.at(nvcc.root, "").library("libcudart")
    if not runtime:
        raise ToolchainError(f"the toolkit in {nvcc.root} has no libcudart. {toolkits.INSTALL_ADVICE}")
    return _flags_for_file(runtime, nvcc)


def _flags_for_file(library: str, nvcc: Nvcc) -> list[str]:
    folder, name = os.path.split(library)
    search_flag = f"-L{through_link(folder, nvcc)}"
    return [search_flag, "-Wl,--no-as-needed", f"-l:{name}", *host.run_path_flags([folder])]


def installed_driver_flags(nvcc: Nvcc) -> list[str]:
    """Return the flags that link the installed libcuda or the toolkit's stub, without a run path.

    Only for command lines that are run outside kilnjit. kilnjit's own builds use `_make_driver_stub`.
    """
    folders = toolkits.at(nvcc.root, "").folders("lib64/stubs", "lib/stubs")
    folders += ["/usr/local/nvidia/lib64", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu"]
    for folder in folders:
        if os.path.exists(f"{folder}/libcuda.so"):
            return [f"-L{folder}", "-lcuda"]
        if os.path.exists(f"{folder}/libcuda.so.1"):
            return [f"-L{folder}", "-l:libcuda.so.1"]
    return []


def _make_driver_stub(objects: Sequence[Artifact], nvcc: Nvcc, workspace: Workspace) -> list[str]:
    """Build a stub libcuda with the driver functions that the objects call, so that linking needs no driver.

    Return the linker arguments for the stub, or an empty list if the objects do not call the driver.
    """
    # Parsing a torch extension's symbols is slow, so first search the raw bytes for a driver function's name.
    with_names = [part.binary for part in objects if re.search(_DRIVER_FUNCTION.encode() + b"\0", part.binary)]
    elves = [Elf(binary) for binary in with_names if binary.startswith(MAGIC)]
    all_symbols = [symbol for elf in elves for symbol in elf.symbols]
    defined = {symbol.name for symbol in all_symbols if symbol.section}
    needed = {symbol.name for symbol in all_symbols if re.fullmatch(_DRIVER_FUNCTION, symbol.name)} - defined
    if not needed:
        return []
    code = "".join(f"void {name}(void) {{}}\n" for name in sorted(needed))
    stub = workspace.write("driver.c", code.encode())
    flags = ["-shared", "-fPIC", "-x", "c", stub, "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so"]
    workspace.run([*nvcc.cxx.command, *flags])
    return ["./libcuda.so"]
