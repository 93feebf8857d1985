"""Builds device code with NVRTC or nvcc, and the host code of .cu files with nvcc and the host's linker."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from kilnjit._backends.cuda import nvcc as nvcc_line
from kilnjit._backends.cuda import resources, toolkits
from kilnjit._backends.cuda.nvrtc import compiler as nvrtc
from kilnjit._backends.cuda.nvrtc.compiler import Result
from kilnjit._backends.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, CudaCompiler, Nvcc, Nvrtc
from kilnjit._backends.host import compiler as host
from kilnjit._backends.toolchain import PACKAGE_LINK, Toolchain
from kilnjit._backends.workspace import Output, Workspace
from kilnjit._bindings import repair, symbols
from kilnjit._recipe.artifact import Artifact, Report
from kilnjit._recipe.recipe import Recipe, with_real_paths
from kilnjit._system.elf import MAGIC, Elf
from kilnjit.errors import ArgumentError, CompileError, ToolchainError


def compile(
    recipe: Recipe, toolchain: Toolchain[CudaCompiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    tools = toolchain.tools
    if recipe.kind in ("cubin", "ptx"):
        return _device_code(recipe, tools, workspace)
    assert isinstance(tools, Nvcc), "NVRTC is chosen only for device code"
    if len(recipe.sources) > 1:
        return _link(recipe, tools, workspace, objects)
    is_linked = recipe.kind in ("shared", "executable")
    if recipe.sources[0].lang == "cuda":
        result = _bound(recipe, tools, workspace)
        report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log, result.ptx))
        own = Output(result.binary, ".o", report, result.ptx)
    else:
        own = _host_source(recipe._replace(kind="object") if is_linked else recipe, tools, workspace, objects)
    if not is_linked:
        return own
    workspace.log = ""
    return _link(recipe, tools, workspace, [Artifact(own.binary, ".o", own.report, {}, {}, own.ptx)])


def command(recipe: Recipe, toolchain: Toolchain[CudaCompiler], output: str) -> list[str]:
    """One nvcc command that builds all the sources."""
    nvcc = toolchain.tools
    assert isinstance(nvcc, Nvcc), "NVRTC has no command line"
    real = functools.partial(with_real_paths, links={**recipe.links, **toolchain.links})
    if odd := [
        path for path in real([output, *(source.path for source in recipe.sources)]) if re.search(r"[,'\"`$]", path)
    ]:
        raise ArgumentError(f"nvcc cannot take the path {odd[0]}. kilnjit.build can: it goes through a link.")
    given = real([f"-I{PACKAGE_LINK}/include", *recipe.preprocessor, *recipe.flags])
    line = [
        *nvcc.command,
        "-ccbin",
        nvcc.host.command[-1],
        *nvcc_line.flags(recipe, nvcc, given, real(recipe.host_flags)),
    ]
    if any(source.lang == "cuda" and not source.name.endswith(".cu") for source in recipe.sources):
        line += "-x", "cu"
    line += (*_mode(recipe, linking=True), *real(source.path for source in recipe.sources), "-o", output)
    if recipe.kind in ("shared", "executable"):
        libraries = [*real(recipe.link_flags), *host.run_path_flags(recipe.run_paths)]
        libraries += *real(_runtime_flags(nvcc)), *_installed_driver(nvcc)
        line += "-cudart=none", *nvcc_line.for_linker(libraries)
    return line


def _mode(recipe: Recipe, linking: bool = False) -> list[str]:
    if recipe.kind == "cubin":
        # The cubins in a fatbin are read as they lie.
        return ["-fatbin", "--no-compress"] if len(recipe.target) > 1 or "+" in recipe.target[0] else ["-cubin"]
    if recipe.kind == "ptx":
        return ["-ptx"]
    if recipe.kind == "object" or not linking:
        return ["-dc" if "lto" in recipe.features else "-c"]
    return ["-shared"] * (recipe.kind == "shared") + ["-dlto"] * ("lto" in recipe.features)


def _bound(recipe: Recipe, tools: CudaCompiler, workspace: Workspace) -> Result:
    def attempt(head: str, bindings: str) -> tuple[Result, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        if isinstance(tools, Nvrtc):
            result = nvrtc.compile(recipe, tools, workspace, head, bindings)
        else:
            result = _run_nvcc(recipe, tools, workspace, os.fsencode(head + bindings))
        start = result.binary.find(MAGIC)
        return result, Elf(result.binary, start) if start >= 0 else None

    path = workspace.spell(recipe.sources[0].path)
    return repair.compile_bound(recipe, path, attempt, workspace.user_code)


def _run_nvcc(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, unit: bytes) -> Result:
    start = nvcc_line.start(recipe, nvcc, workspace)
    flags = [*host.DEPFILE_FLAGS, "--keep", "-Xptxas=-v", *_mode(recipe)]
    workspace.run([*start, *flags, workspace.write("unit.cu", unit), "-o", "output"], NVCC_VARIABLES)
    workspace.check_against_depfile("unit.cu", escapes_dollars=False)
    ptx = sorted(name for name in os.listdir(workspace.path) if name.endswith(".ptx"))
    return Result(workspace.read("output"), b"\n".join(map(workspace.read, ptx)))


def _device_code(recipe: Recipe, tools: CudaCompiler, workspace: Workspace) -> Output:
    if recipe.kind == "ptx" and len(recipe.target) > 1:
        raise ArgumentError("kind='ptx' needs one target. Give a single arch=.")
    result = _bound(recipe, tools, workspace)
    report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log))
    if recipe.kind == "ptx":
        return Output(result.ptx if isinstance(tools, Nvrtc) else result.binary, ".ptx", report)
    start = result.binary.find(MAGIC)
    if start < 0:
        raise CompileError(f"{recipe.label}: these flags give no machine code.", command=report.command, log=report.log)
    elf = Elf(result.binary, start)
    texts = workspace.user_code()
    entries = symbols.entries(elf, True, texts, bool(recipe.entries))
    kernels = {symbol.name: report.kernels.get(symbol.name, {}) for symbol in symbols.kernels(elf)}
    report = report._replace(entries=entries, variables=symbols.variables(elf, texts), kernels=kernels)
    return Output(result.binary, ".fatbin" if start else ".cubin", report, result.ptx)


def _host_source(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, precompiled: Sequence[Artifact]) -> Output:
    """A .cpp file among .cu files gets CUDA's headers, and those of nvcc's flags that a host compiler knows."""
    headers = [word for folder in toolkits.at(nvcc.root, "").includes for word in ("-isystem", _linked(folder, nvcc))]
    shared = re.findall(r"(?:^|\n)(-[DUI].+|-O\d|-std=.+|-(?:isystem|iquote|include)\n.+)", "\n".join(recipe.flags))
    flags = (*(recipe.cpp_flags or (word for flag in shared for word in flag.split("\n"))), *headers)
    features = tuple(name for name in recipe.features if name in ("lineinfo", "debug"))
    plain = recipe._replace(flags=flags, host_flags=() if recipe.cpp_flags else recipe.host_flags, features=features)
    return host.compile_source(plain, nvcc.host, workspace, precompiled)


def _linked(path: str, nvcc: Nvcc) -> str:
    return TOOLKIT_LINK + path.removeprefix(nvcc.root) if path.startswith(nvcc.root + "/") else path


def _runtime_flags(nvcc: Nvcc) -> list[str]:
    """The shared runtime, which torch and CuPy use too. Wheels have it only under its versioned name."""
    runtime = toolkits.at(nvcc.root, "").library("libcudart")
    if not runtime:
        raise ToolchainError(f"the toolkit in {nvcc.root} has no libcudart. {toolkits.INSTALL}")
    folder, name = os.path.split(runtime)
    return [f"-L{_linked(folder, nvcc)}", "-Wl,--no-as-needed", f"-l:{name}", *host.run_path_flags([folder])]


def _installed_driver(nvcc: Nvcc) -> list[str]:
    """For a command that someone else runs: the driver's library, or the toolkit's stub of it, with no run path."""
    folders = [*toolkits.at(nvcc.root, "").folders("lib64/stubs", "lib/stubs"), "/usr/local/nvidia/lib64", "/usr/lib64"]
    for folder in (*folders, f"/usr/lib/{os.uname().machine}-linux-gnu"):
        for name in ("libcuda.so", "libcuda.so.1"):
            if os.path.exists(f"{folder}/{name}"):
                return [f"-L{folder}", "-lcuda" if name == "libcuda.so" else f"-l:{name}"]
    return []


def _driver_stub(objects: Sequence[Artifact], nvcc: Nvcc, workspace: Workspace) -> list[str]:
    """Code that calls the driver links against a stub made here, so that a machine with no driver can build it."""
    elves = [Elf(part.binary) for part in objects if part.binary.startswith(MAGIC)]
    defined = {symbol.name for elf in elves for symbol in elf.symbols if symbol.section}
    called = {symbol.name for elf in elves for symbol in elf.symbols if re.fullmatch(r"cu[A-Z]\w+", symbol.name)}
    if called - defined:
        stub = workspace.write(
            "driver.c", "".join(f"void {name}(void) {{}}\n" for name in sorted(called - defined)).encode()
        )
        workspace.run(
            [*nvcc.host.command, "-shared", "-fPIC", "-x", "c", stub, "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so"]
        )
    return ["./libcuda.so"] if called - defined else []


def _able_to_optimise(nvcc: Nvcc, workspace: Workspace) -> Nvcc:
    """nvlink wants nvvm/lib64/libnvvm.so, which the wheels have under another name. A toolkit of links supplies it."""
    found = [f"{folder}/libnvvm.so.4" for folder in toolkits.at(nvcc.root, "").folders("lib64", "lib")]
    if os.path.exists(f"{nvcc.root}/nvvm/lib64") or not (found := list(filter(os.path.exists, found))):
        return nvcc
    copy = f"{workspace.path}/toolkit"
    for folder in ("/bin", "/nvvm", ""):
        os.makedirs(copy + folder, exist_ok=True)
        for name in set(os.listdir(nvcc.root + folder)) - set(os.listdir(copy + folder)):
            os.symlink(f"{nvcc.root}{folder}/{name}", f"{copy}{folder}/{name}")
    os.mkdir(f"{copy}/nvvm/lib64")
    os.symlink(found[0], f"{copy}/nvvm/lib64/libnvvm.so")
    return nvcc._replace(command=("toolkit/bin/nvcc",))


def _link(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    extra = []
    if recipe.kind != "object":
        extra = [*_driver_stub(objects, nvcc, workspace), *_runtime_flags(nvcc)]
        lto = "lto" in recipe.features
        if lto or any(
            re.fullmatch(r"-rdc(=true)?|--relocatable-device-code(=true)?|-dc", flag) for flag in recipe.flags
        ):
            names = [workspace.write(f"part{index}.o", part.binary) for index, part in enumerate(objects)]
            linker = _able_to_optimise(nvcc, workspace) if lto else nvcc
            start = nvcc_line.start(recipe._replace(kind="object"), linker, workspace)
            workspace.run([*start, "-dlink", *["-dlto"] * lto, *names, "-o", "device.o"], NVCC_VARIABLES)
            extra = ["device.o", *extra, "-lcudadevrt"]
    # The host's linker gets none of nvcc's own flags.
    plain = recipe._replace(
        flags=(),
        features=(),
        link_flags=tuple(flag for flag in recipe.link_flags if flag not in ("-lcuda", "-lcudart")),
    )
    output = host.link(plain, nvcc.host, workspace, objects, extra)
    kernels = {name: used for part in objects for name, used in part.report.kernels.items()}
    report: Report = output.report._replace(kernels=kernels, command=objects[0].report.command)
    return output._replace(report=report, ptx=b"\n".join(part.ptx for part in objects if part.ptx))
