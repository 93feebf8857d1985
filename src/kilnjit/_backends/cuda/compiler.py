"""Builds device code with NVRTC or nvcc, and the host code of .cu files with nvcc and the host's linker."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from kilnjit._backends.cuda import nvcc_command, resources, short_route, targets, toolkits
from kilnjit._backends.cuda.nvrtc import compiler as nvrtc
from kilnjit._backends.cuda.nvrtc.compiler import Result
from kilnjit._backends.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, CudaCompiler, Nvcc, Nvrtc
from kilnjit._backends.host import compiler as host
from kilnjit._backends.toolchain import PACKAGE_LINK, Toolchain
from kilnjit._backends.workspace import Output, Workspace
from kilnjit._bindings import repair, symbols
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe, with_real_paths
from kilnjit._system.elf import MAGIC, Elf
from kilnjit.errors import ArgumentError, CompileError, ToolchainError

# nvcc splits its options at commas and hands them to a shell, so it cannot take a path with one of these.
_UNSAFE_IN_PATH = r"[,'\"`$]"
# This finds the flags that a host compiler shares with nvcc, such as -DX or `-isystem dir`, in a list of one per line.
_FLAGS_SHARED_WITH_HOST = r"(?:^|\n)(-[DUI].+|-O\d|-std=.+|-(?:isystem|iquote|include)\n.+)"
_RELOCATABLE_FLAG = r"-rdc(=true)?|--relocatable-device-code(=true)?|-dc"
_DRIVER_FUNCTION = r"cu[A-Z]\w+"  # An example is cuLaunchKernel.


def compile(
    recipe: Recipe, toolchain: Toolchain[CudaCompiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    tools = toolchain.tools
    if recipe.kind in ("cubin", "ptx"):
        return _compile_device_code(recipe, tools, workspace)
    assert isinstance(tools, Nvcc), "NVRTC is chosen only for device code"
    if len(recipe.sources) > 1:
        return _link(recipe, tools, workspace, objects)
    needs_linking = recipe.kind in ("shared", "executable")
    if recipe.sources[0].lang == "cuda":
        result = _compile_with_glue(recipe, tools, workspace)
        report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log, result.ptx))
        compiled = Output(result.binary, ".o", report, result.ptx)
    else:
        object_recipe = recipe._replace(kind="object") if needs_linking else recipe
        compiled = _compile_host_source(object_recipe, tools, workspace)
    if not needs_linking:
        return compiled
    workspace.log = ""
    return _link(recipe, tools, workspace, [Artifact(compiled.binary, ".o", compiled.report, {}, {}, compiled.ptx)])


def command(recipe: Recipe, toolchain: Toolchain[CudaCompiler], output: str) -> list[str]:
    """Return one nvcc command that builds all the sources."""
    nvcc = toolchain.tools
    assert isinstance(nvcc, Nvcc), "NVRTC has no command line"
    real = functools.partial(with_real_paths, links={**recipe.links, **toolchain.links})
    sources = [source.path for source in recipe.sources]
    for path in real([output, *sources]):
        if re.search(_UNSAFE_IN_PATH, path):
            raise ArgumentError(f"nvcc cannot take the path {path}. kilnjit.build can: it goes through a link.")
    given = real([f"-I{PACKAGE_LINK}/include", *recipe.preprocessor, *recipe.flags])
    line = [*nvcc.command, "-ccbin", nvcc.host.command[-1]]
    line += nvcc_command.flags(recipe, nvcc, given, real(recipe.host_flags))
    if any(source.lang == "cuda" and not source.name.endswith(".cu") for source in recipe.sources):
        line += ["-x", "cu"]
    line += [*_output_kind_flags(recipe, linking=True), *real(sources), "-o", output]
    if recipe.kind in ("shared", "executable"):
        libraries = [
            *real(recipe.link_flags),
            *host.run_path_flags(recipe.run_paths),
            *real(_runtime_flags(nvcc)),
            *_installed_driver_flags(nvcc),
        ]
        line += ["-cudart=none", *nvcc_command.for_linker(libraries)]
    return line


def _output_kind_flags(recipe: Recipe, linking: bool = False) -> list[str]:
    lto = "lto" in recipe.features
    if recipe.kind == "cubin":
        if targets.needs_fatbin(recipe.target):
            return ["-fatbin", "--no-compress"]  # kilnjit reads the cubins in a fatbin in place.
        return ["-cubin"]
    if recipe.kind == "ptx":
        return ["-ptx"]
    if recipe.kind == "object" or not linking:
        return ["-dc" if lto else "-c"]
    flags = []
    if recipe.kind == "shared":
        flags.append("-shared")
    if lto:
        flags.append("-dlto")
    return flags


def _compile_with_glue(recipe: Recipe, tools: CudaCompiler, workspace: Workspace) -> Result:
    def attempt(head: str, bindings: str) -> tuple[Result, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        if isinstance(tools, Nvrtc):
            result = nvrtc.compile(recipe, tools, workspace, head, bindings)
        else:
            result = _run_nvcc(recipe, tools, workspace, os.fsencode(head + bindings))
        elf_offset = result.binary.find(MAGIC)
        elf = Elf(result.binary, elf_offset) if elf_offset >= 0 else None
        return result, elf

    path = workspace.spell(recipe.sources[0].path)
    return repair.compile_bound(recipe, path, attempt, workspace.user_code)


def _run_nvcc(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, unit: bytes) -> Result:
    prefix = nvcc_command.prefix(recipe, nvcc, workspace)
    command = [*prefix, "--keep", "-Xptxas=-v", *_output_kind_flags(recipe), "unit.cu", "-o", "output"]
    workspace.write("unit.cu", unit)
    if workspace.takes_short_route:
        short_route.compile_object(workspace, nvcc, command, "unit.cu", "output")
    else:
        workspace.run([*command, *host.DEPFILE_FLAGS], NVCC_VARIABLES)
        workspace.check_against_depfile("unit.cu", escapes_dollars=False)
    ptx_files = sorted(name for name in os.listdir(workspace.path) if name.endswith(".ptx"))
    return Result(workspace.read("output"), b"\n".join(map(workspace.read, ptx_files)))


def _compile_device_code(recipe: Recipe, tools: CudaCompiler, workspace: Workspace) -> Output:
    if recipe.kind == "ptx" and len(recipe.target) > 1:
        raise ArgumentError("kind='ptx' needs one target. Give a single arch=.")
    result = _compile_with_glue(recipe, tools, workspace)
    report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log))
    if recipe.kind == "ptx":
        return Output(result.ptx if isinstance(tools, Nvrtc) else result.binary, ".ptx", report)
    elf_offset = result.binary.find(MAGIC)
    if elf_offset < 0:
        raise CompileError(f"{recipe.label}: these flags give no machine code.", command=report.command, log=report.log)
    elf = Elf(result.binary, elf_offset)
    user_code = workspace.user_code()
    entries = symbols.entries(elf, True, user_code, bool(recipe.entries))
    kernels = {symbol.name: report.kernels.get(symbol.name, {}) for symbol in symbols.kernels(elf)}
    report = report._replace(entries=entries, variables=symbols.variables(elf, user_code), kernels=kernels)
    suffix = ".cubin" if elf_offset == 0 else ".fatbin"
    return Output(result.binary, suffix, report, result.ptx)


def _compile_host_source(recipe: Recipe, nvcc: Nvcc, workspace: Workspace) -> Output:
    """Compile a .cpp file among .cu files. It gets CUDA's headers, and the nvcc flags that a host compiler knows."""
    if recipe.cpp_flags:
        flags = list(recipe.cpp_flags)
        host_flags: tuple[str, ...] = ()
    else:
        shared = re.findall(_FLAGS_SHARED_WITH_HOST, "\n".join(recipe.flags))
        flags = [word for flag in shared for word in flag.split("\n")]
        host_flags = recipe.host_flags
    for folder in toolkits.at(nvcc.root, "").includes:
        flags += ["-isystem", _through_toolkit_link(folder, nvcc)]
    features = tuple(name for name in recipe.features if name in ("lineinfo", "debug"))
    host_recipe = recipe._replace(flags=tuple(flags), host_flags=host_flags, features=features)
    return host.compile_source(host_recipe, nvcc.host, workspace)


def _through_toolkit_link(path: str, nvcc: Nvcc) -> str:
    if path.startswith(nvcc.root + "/"):
        return TOOLKIT_LINK + path.removeprefix(nvcc.root)
    return path


def _link(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    extra = []
    if recipe.kind != "object":
        extra = [*_make_driver_stub(objects, nvcc, workspace), *_runtime_flags(nvcc)]
        is_relocatable = any(re.fullmatch(_RELOCATABLE_FLAG, flag) for flag in recipe.flags)
        if is_relocatable or "lto" in recipe.features:
            device_object = _link_device_code(recipe, nvcc, workspace, objects)
            extra = [device_object, *extra, "-lcudadevrt"]
    # The host's linker gets none of nvcc's own flags.
    link_flags = tuple(flag for flag in recipe.link_flags if flag not in ("-lcuda", "-lcudart"))
    host_recipe = recipe._replace(flags=(), features=(), link_flags=link_flags)
    output = host.link(host_recipe, nvcc.host, workspace, objects, extra)
    kernels = {name: used for part in objects for name, used in part.report.kernels.items()}
    report = output.report._replace(kernels=kernels, command=objects[0].report.command)
    return output._replace(report=report, ptx=b"\n".join(part.ptx for part in objects if part.ptx))


def _link_device_code(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, objects: Sequence[Artifact]) -> str:
    """Link the objects' device code into one more object, and return that file's name."""
    names = [workspace.write(f"part{index}.o", part.binary) for index, part in enumerate(objects)]
    flags = ["-dlink"]
    if "lto" in recipe.features:
        nvcc = _with_libnvvm(nvcc, workspace)
        flags.append("-dlto")
    prefix = nvcc_command.prefix(recipe._replace(kind="object"), nvcc, workspace)
    workspace.run([*prefix, *flags, *names, "-o", "device.o"], NVCC_VARIABLES)
    return "device.o"


def _with_libnvvm(nvcc: Nvcc, workspace: Workspace) -> Nvcc:
    """Return an nvcc whose toolkit has nvvm/lib64/libnvvm.so, which nvlink needs for link-time optimisation.

    The wheels have that library under another name, so for them this builds a toolkit out of symbolic links.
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


def _runtime_flags(nvcc: Nvcc) -> list[str]:
    """Return the flags that link the shared CUDA runtime, which torch and CuPy use too.

    The flags give its versioned file name, because wheels have no other.
    """
    runtime = toolkits.at(nvcc.root, "").library("libcudart")
    if not runtime:
        raise ToolchainError(f"the toolkit in {nvcc.root} has no libcudart. {toolkits.INSTALL_ADVICE}")
    folder, name = os.path.split(runtime)
    search_flag = f"-L{_through_toolkit_link(folder, nvcc)}"
    return [search_flag, "-Wl,--no-as-needed", f"-l:{name}", *host.run_path_flags([folder])]


def _installed_driver_flags(nvcc: Nvcc) -> list[str]:
    """Return the flags that link the driver's library, or the toolkit's stub of it, with no run path.

    They are for a command that someone else runs, which has no stub from `_make_driver_stub`.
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
    """Build a stub of the driver functions that the objects call, so that a machine with no driver can link them.

    Return the arguments for the linker, which are none if the objects do not call the driver.
    """
    # Reading all the symbols of a torch extension is slow, so objects that have no such name anywhere are passed over.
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
    workspace.run([*nvcc.host.command, *flags])
    return ["./libcuda.so"]
