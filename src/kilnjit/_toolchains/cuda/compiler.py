"""Builds device code with NVRTC or nvcc, and the host code of .cu files with nvcc and the host's linker."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Sequence

from kilnjit._cpp import symbols, variables
from kilnjit._model.artifact import ALL_KERNELS_NOTE, Artifact, Report
from kilnjit._model.recipe import FROM_OBJECT, ON_DEMAND, VERBATIM, Recipe, with_real_paths
from kilnjit._system.elf import MAGIC, Elf
from kilnjit._toolchains.cuda import (
    kernel_route,
    linker,
    nvcc_command,
    resources,
    short_route,
    tensor_map_uses,
    toolkits,
    torch_variables,
    variable_uses,
    wheels,
)
from kilnjit._toolchains.cuda.nvrtc import compiler as nvrtc
from kilnjit._toolchains.cuda.nvrtc.attempt import DeviceCode
from kilnjit._toolchains.cuda.on_demand import first_use, interception
from kilnjit._toolchains.cuda.on_demand.host_object import CannotDefer, DeferredSource, SplitSource
from kilnjit._toolchains.cuda.short_route import CudaSource
from kilnjit._toolchains.cuda.tools import NVCC_VARIABLES, CudaCompiler, DeviceTools, Nvcc, Nvrtc
from kilnjit._toolchains.host import compiler as host
from kilnjit._toolchains.host import shareable
from kilnjit._toolchains.setbacks import Adjustments, FullBuildNeeded, Reason, Setback, giving_up_on_errors
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import ArgumentError, CompileError

# nvcc splits its options at commas and passes them through a shell, so these characters are unsafe in a path.
_UNSAFE_IN_PATH = r"[,'\"`$]"
# Matches the flags that both nvcc and a host compiler accept, such as -DX. The input has one word per line.
_FLAGS_SHARED_WITH_HOST = r"(?:^|\n)(-[DUI].+|-O\d|-std=.+|-(?:isystem|iquote|include)\n.+)"


def compile(
    recipe: Recipe, toolchain: Toolchain[CudaCompiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    try:
        return _compile(recipe, toolchain.tools, workspace, objects)
    except CompileError as error:
        if advice := wheels.advice(error.log, toolchain.tools.version[0]):
            error.args = (f"{error}\n{advice}",)
        raise


def _compile(recipe: Recipe, tools: CudaCompiler, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    if isinstance(tools, DeviceTools):
        return first_use.compile(recipe, tools, workspace)
    if recipe.is_device_link:
        assert isinstance(tools, Nvcc), "NVRTC cannot link"
        return linker.link_kernels(recipe, tools, workspace, objects)
    if recipe.kind in ("cubin", "ptx"):
        return _compile_device_code(recipe, tools, workspace)
    assert isinstance(tools, Nvcc), "NVRTC is chosen only for device code"
    if FROM_OBJECT in recipe.modes:
        return Output(interception.with_uses_redirected(workspace, tools, recipe.attachment), ".o", Report())
    if len(recipe.sources) > 1:
        return linker.link(recipe, tools, workspace, objects)
    needs_linking = recipe.kind in ("shared", "executable")
    if recipe.sources[0].lang == "cuda":
        result = _compile_with_glue(recipe, tools, workspace)
        report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log, result.ptx))
        if recipe.entries is not None:
            report = report._replace(variable_uses=variable_uses.of(result.ptx, recipe.sources[0]))
        compiled = Output(result.binary, ".o", report, result.ptx)
    else:
        object_recipe = recipe._replace(kind="object") if needs_linking else recipe
        compiled = _compile_host_source(object_recipe, tools, workspace)
        if ON_DEMAND in recipe.modes:
            compiled = _with_interception(object_recipe, tools, workspace, compiled)
        compiled = compiled._replace(report=compiled.report._replace(variable_uses=()))
    if not needs_linking:
        return compiled
    workspace.log = ""
    part = Artifact(compiled.binary, ".o", compiled.report, {}, {}, compiled.ptx)
    return linker.link(recipe, tools, workspace, [part])


def command(recipe: Recipe, toolchain: Toolchain[CudaCompiler], output: str) -> list[str]:
    """Return one nvcc command that builds all the sources."""
    nvcc = toolchain.tools
    assert isinstance(nvcc, Nvcc), "NVRTC has no command line"
    real = functools.partial(with_real_paths, links={**recipe.links, **toolchain.links})
    sources = [source.path for source in recipe.sources]
    for path in real([output, *sources]):
        if re.search(_UNSAFE_IN_PATH, path):
            raise ArgumentError(f"nvcc cannot take the path {path}. Use kilnjit.build, which symlinks it.")
    given = real(nvcc_command.given_flags(recipe, nvcc))
    line = [*nvcc.command, "-ccbin", nvcc.host.command[-1]]
    line += nvcc_command.flags(recipe, nvcc, given, real(recipe.host_flags))
    if any(source.lang == "cuda" and not source.name.endswith(".cu") for source in recipe.sources):
        line += ["-x", "cu"]
    line += [*_output_kind_flags(recipe, linking=True), *real(sources), "-o", output]
    if recipe.kind in ("shared", "executable"):
        libraries = [
            *real(linker.with_wheel_libraries(recipe.link_flags, nvcc, list(wheels.LIBRARIES))),
            *host.run_path_flags(recipe.run_paths),
            *real(linker.runtime_flags(nvcc)),
            *linker.installed_driver_flags(nvcc),
        ]
        line += ["-cudart=none", *nvcc_command.for_linker(libraries)]
    return line


def _output_kind_flags(recipe: Recipe, linking: bool = False) -> list[str]:
    lto = "lto" in recipe.features
    if recipe.is_device_code:
        return nvcc_command.device_binary_flags(recipe)
    if recipe.kind == "ptx":
        return ["-ptx"]
    if recipe.kind == "object" or not linking:
        return ["-dc" if lto else "-c"]
    flags = ["-shared"] if recipe.kind == "shared" else []
    return [*flags, "-dlto"] if lto else flags


def _compile_with_glue(recipe: Recipe, tools: Nvcc | Nvrtc, workspace: Workspace) -> DeviceCode:
    def attempt(head: str, bindings: str, recipe: Recipe = recipe) -> tuple[DeviceCode, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        if isinstance(tools, Nvrtc):
            result = nvrtc.compile(recipe, tools, workspace, head, bindings)
        else:
            workspace.write("unit.cu", os.fsencode(shareable.around(recipe, head) + bindings))
            result = workspace.retries.repeat(functools.partial(_run_nvcc, recipe, tools, workspace))
        return result, _first_elf(result.binary)

    # NVRTC cannot output preprocessed text.
    preprocess = functools.partial(_preprocess, recipe, tools, workspace) if isinstance(tools, Nvcc) else None
    as_cpp20 = None
    if host.is_before_cpp20([nvcc_command.standard_flag(recipe), *recipe.flags]):
        as_cpp20 = functools.partial(attempt, recipe=recipe._replace(flags=(*recipe.flags, "-std=c++20")))
    return workspace.retries.compile_with_glue(recipe, attempt, preprocess, as_cpp20)


def _first_elf(binary: bytes) -> Elf | None:
    """Return the ELF file itself, or the first one in a fatbin."""
    offset = binary.find(MAGIC)
    return Elf(binary, offset) if offset >= 0 else None


def _preprocess(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, head: str) -> bytes:
    """Preprocess `head` as device code for the first target, or as host code if the recipe builds host code."""
    prefix = nvcc_command.prefix(recipe._replace(target=recipe.target[:1]), nvcc, workspace)
    side = [] if recipe.is_device_code else ["-U__CUDA_ARCH__"]
    workspace.write("unit.cu", os.fsencode(head))
    return host.preprocessed(workspace, [*prefix, *side, "-E", "unit.cu"], NVCC_VARIABLES)


def _run_nvcc(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, adjustments: Adjustments) -> DeviceCode:
    prefix = nvcc_command.prefix(recipe, nvcc, workspace)
    if not recipe.is_device_code:
        prefix += nvcc_command.for_host(host.query_flags(recipe, nvcc.host))
    is_verbatim = VERBATIM in recipe.modes
    resource_report = [] if is_verbatim else ["-Xptxas=-v"]
    command = [*prefix, "--keep", *resource_report, *_output_kind_flags(recipe), "unit.cu", "-o", "output"]
    workspace.has_pruned_kernels = False
    if ON_DEMAND in recipe.modes and not adjustments.why_all_kernels:
        _compile_without_kernels(nvcc, workspace, command)
        return DeviceCode(workspace.read("output"), b"")
    if adjustments.why_all_kernels:
        workspace.log += f"{ALL_KERNELS_NOTE}{recipe.label}, since {adjustments.why_all_kernels}\n"
    if workspace.takes_short_route:
        if nvcc.why_no_short_route:
            raise FullBuildNeeded(nvcc.why_no_short_route)
        kind = SplitSource if is_verbatim else CudaSource
        short_route.compile_object(workspace, nvcc, command, "unit.cu", "output", kind)
    elif recipe.is_device_code and recipe.entries is not None and adjustments.prunes_kernels:
        try:
            kernel_route.compile(workspace, nvcc, command, "unit.cu")
        except FullBuildNeeded as problem:
            raise Setback(Reason.KERNELS_NOT_PRUNABLE, details=problem) from None
        workspace.has_pruned_kernels = True
    else:
        _run_whole(workspace, command)
    if ON_DEMAND in recipe.modes:
        return DeviceCode(interception.with_uses_redirected(workspace, nvcc, workspace.read("output")), b"")
    if is_verbatim:  # Nothing reads a package's PTX, which can be far larger than its object.
        return DeviceCode(workspace.read("output"), b"")
    ptx_files = sorted(name for name in os.listdir(workspace.path) if name.endswith(".ptx"))
    return DeviceCode(workspace.read("output"), b"\n".join(map(workspace.read, ptx_files)))


def _run_whole(workspace: Workspace, command: Sequence[str]) -> None:
    """Let nvcc run all its stages."""
    source = workspace.main_file("unit.cu")
    if source.endswith(".cu") and nvcc_command.is_plain(source):
        command = [source if word == "unit.cu" else word for word in command]
    else:
        source = "unit.cu"
    with workspace.turn():
        workspace.run([*command, *host.DEPFILE_FLAGS], NVCC_VARIABLES)
    workspace.check_against_depfile(source, escapes_dollars=False)


def _compile_without_kernels(nvcc: Nvcc, workspace: Workspace, command: Sequence[str]) -> None:
    """Write an object whose kernels are compiled at their first use. If even unpruned text fails, ask for them all."""
    if nvcc.why_no_short_route:
        raise Setback(Reason.KERNELS_NOT_DEFERRABLE, details=nvcc.why_no_short_route)
    try:
        with contextlib.nullcontext() if workspace.takes_short_route else giving_up_on_errors("it needs its kernels"):
            short_route.compile_object(workspace, nvcc, command, "unit.cu", "output", DeferredSource)
    except CannotDefer as problem:
        raise Setback(Reason.KERNELS_NOT_DEFERRABLE, details=problem) from None
    except FullBuildNeeded as problem:
        if workspace.takes_short_route:
            raise
        raise Setback(Reason.KERNELS_NOT_DEFERRABLE, details=problem) from None


def _with_interception(recipe: Recipe, nvcc: Nvcc, workspace: Workspace, compiled: Output) -> Output:
    """Let a C++ file pass the address of another file's on-demand kernel to the CUDA runtime."""
    is_lto = any(flag.startswith("-flto") for flag in (*recipe.flags, *recipe.cpp_flags))
    if is_lto and interception.may_be_needed(compiled.binary, is_lto):
        # The linker cannot redirect the calls in an object that holds no code.
        cpp_flags = (*recipe.cpp_flags, "-fno-lto") if recipe.cpp_flags else ()
        without_lto = recipe._replace(flags=(*recipe.flags, "-fno-lto"), cpp_flags=cpp_flags)
        compiled = _compile_host_source(without_lto, nvcc, workspace)
    return compiled._replace(binary=interception.with_uses_redirected(workspace, nvcc, compiled.binary))


def _compile_device_code(recipe: Recipe, tools: Nvcc | Nvrtc, workspace: Workspace) -> Output:
    if recipe.kind == "ptx" and len(recipe.target) > 1:
        raise ArgumentError("kind='ptx' needs one target. Give a single arch=.")
    result = _compile_with_glue(recipe, tools, workspace)
    report = host.report(workspace)._replace(kernels=resources.from_log(workspace.log))
    if recipe.kind == "ptx":
        return Output(result.ptx if isinstance(tools, Nvrtc) else result.binary, ".ptx", report)
    elf = _first_elf(result.binary)
    if not elf:
        raise CompileError(f"{recipe.label}: these flags give no machine code.", command=report.command, log=report.log)
    user_code = workspace.user_code()
    entries = tuple(tensor_map_uses.added_to(symbols.entries(elf, True), result.ptx))
    if isinstance(tools, Nvrtc):
        debug_recipe = recipe._replace(flags=(*recipe.flags, "-w", "-G"))
        compile_debug = functools.partial(nvrtc.compile, debug_recipe, tools, workspace)
        entries = tuple(workspace.retries.with_debug_names(entries, lambda *unit: compile_debug(*unit).binary))
    kernels = {symbol.name: report.kernels.get(symbol.name, {}) for symbol in symbols.kernels(elf)}
    report = report._replace(entries=entries, variables=variables.of(elf, user_code), kernels=kernels)
    if recipe.entries is not None:
        report = report._replace(variable_uses=variable_uses.of(result.ptx, recipe.sources[0]))
    suffix = ".cubin" if result.binary.startswith(MAGIC) else ".fatbin"
    return Output(result.binary, suffix, report, result.ptx)


def _compile_host_source(recipe: Recipe, nvcc: Nvcc, workspace: Workspace) -> Output:
    """Compile a .cpp file of a CUDA library, with CUDA's headers and the nvcc flags that a host compiler accepts."""
    if VERBATIM in recipe.modes:
        return host.compile_source(recipe, nvcc.cxx, workspace)
    if recipe.cpp_flags:
        flags = list(recipe.cpp_flags)
        host_flags: tuple[str, ...] = ()
    else:
        shared = re.findall(_FLAGS_SHARED_WITH_HOST, "\n".join(recipe.flags))
        flags = [word for flag in shared for word in flag.split("\n")]
        host_flags = recipe.host_flags
    folders = [linker.through_link(folder, nvcc) for folder in toolkits.at(nvcc.root, "").includes]
    if recipe.framework:
        preprocessor = torch_variables.with_system_folders(recipe.preprocessor, [*folders, *nvcc.extra_includes])
        recipe = recipe._replace(preprocessor=preprocessor)
    else:
        flags += [word for folder in folders for word in ("-isystem", folder)]
    flags += nvcc_command.wheel_include_flags(nvcc)
    features = tuple(name for name in recipe.features if name in ("lineinfo", "debug"))
    host_recipe = recipe._replace(flags=tuple(flags), host_flags=host_flags, features=features)
    return host.compile_source(host_recipe, nvcc.cxx, workspace)
