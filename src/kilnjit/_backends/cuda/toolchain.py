"""Chooses between NVRTC and nvcc, and identifies the one chosen."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence, Set
from typing import Any

from kilnjit._backends import toolchain
from kilnjit._backends.cuda import targets, toolkits
from kilnjit._backends.cuda.toolkits import INSTALL, Toolkit
from kilnjit._backends.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, CudaCompiler, Nvcc, Nvrtc
from kilnjit._backends.host import toolchain as host
from kilnjit._backends.toolchain import ProbeCache, Toolchain
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

# Earlier versions have no precompiled headers.
OLDEST_NVRTC = [12, 8]
# Host flags that nvcc also applies to device code, since the host compiler preprocesses it.
_REACH_THE_DEVICE = r"-[DUI]|-i(nclude|macros|system|quote|dirafter)|-f(un)?signed-char|-fshort-"


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[CudaCompiler]:
    why_not = _needs_nvcc(recipe)
    is_library = "libnvrtc" in os.path.basename(recipe.compiler)
    if recipe.compiler == "nvrtc" or is_library:
        # A library's host functions go to nvcc whichever compiler its kernels were given.
        if recipe.kind in ("cubin", "ptx"):
            if why_not:
                raise ToolchainError(f"NVRTC cannot build {why_not}. Use compiler='auto' or 'nvcc'.")
            return _nvrtc_toolchain(find_nvrtc(settings, cached_probe, recipe.compiler), recipe, settings)
        recipe = recipe._replace(compiler="nvcc")
    if recipe.compiler == "auto" and not why_not:
        has_nvcc = any(toolkit.nvcc for toolkit in toolkits.search(settings))
        try:
            nvrtc = find_nvrtc(settings, cached_probe)
            if has_nvcc:
                nvrtc = nvrtc._replace(nvcc_macros=functools.partial(_nvcc_macros, recipe, settings, cached_probe))
            return _nvrtc_toolchain(nvrtc, recipe, settings)._replace(fallback="nvcc")
        except ToolchainError as error:
            if not has_nvcc:
                raise error from None
    nvcc = find_nvcc(settings, cached_probe, recipe.compiler, _host_compiler_flag(recipe.flags))
    targets.check(recipe.target, nvcc.targets, nvcc.version, str(nvcc))
    identity = {"CUDA compiler": f"{nvcc} ({nvcc.identity})", **host.identity(nvcc.host, recipe, settings)}
    if recipe.entries is None and recipe.kind in ("shared", "executable"):  # Others load it, and need its run path.
        identity["toolkit folder"] = nvcc.root
    return Toolchain(
        str(nvcc), identity, {TOOLKIT_LINK: nvcc.root, **toolchain.PACKAGE_LINKS}, nvcc, [*nvcc.files, *nvcc.host.files]
    )


def _needs_nvcc(recipe: Recipe) -> str:
    if recipe.kind not in ("cubin", "ptx"):
        return "host code"
    if len(recipe.target) > 1 or "+" in recipe.target[0]:
        return "several targets in one binary"
    return "with these host flags" if any(re.match(_REACH_THE_DEVICE, flag) for flag in recipe.host_flags) else ""


def _host_compiler_flag(flags: Sequence[str]) -> str:
    found = re.findall(r"(?:^|\n)(?:-ccbin|--compiler-bindir)[=\n](.+)", "\n".join(flags))
    return str(found[-1]) if found else ""


def _nvrtc_toolchain(nvrtc: Nvrtc, recipe: Recipe, settings: Settings) -> Toolchain[CudaCompiler]:
    targets.check(recipe.target, nvrtc.targets, nvrtc.version, str(nvrtc))
    identity = {"CUDA compiler": f"{nvrtc} ({nvrtc.identity})", **host.shared_identity(settings)}
    if nvrtc.nvcc_macros:  # What compiler="nvrtc" has built may mean something else than `auto` allows.
        identity["compared with"] = "nvcc"
    links = {f"{TOOLKIT_LINK}{index}": folder for index, folder in enumerate(nvrtc.includes)}
    return Toolchain(
        str(nvrtc), identity | {"CUDA header folders": str(len(links))}, links | toolchain.PACKAGE_LINKS, nvrtc
    )


def find_nvrtc(settings: Settings, cached_probe: ProbeCache, choice: str = "auto") -> Nvrtc:
    if "/" in choice:
        if not os.path.isfile(choice):
            raise ToolchainError(f"compiler= names {choice}, which does not exist.")
        return _describe_nvrtc(
            choice, toolkits.at(os.path.dirname(os.path.dirname(choice)), "compiler="), settings, cached_probe
        )
    # The first toolkit with an nvcc fixes the version, so that both of auto's compilers are of one release.
    wanted, passed_over = None, ""
    for toolkit in toolkits.search(settings):
        if library := toolkit.library("libnvrtc"):
            nvrtc = _describe_nvrtc(library, toolkit, settings, cached_probe)
            if nvrtc.version < OLDEST_NVRTC:
                passed_over = f" {nvrtc}, from {toolkit.why}, is too old: kilnjit needs 12.8 or later."
            elif wanted is None or tuple(nvrtc.version) == wanted:
                return nvrtc
        if (toolkit.explicit or toolkit.nvcc) and choice == "auto":
            wanted = wanted or toolkit.version
    raise ToolchainError(f"no usable NVRTC was found.{passed_over} {INSTALL}")


def _describe_nvrtc(library: str, toolkit: Toolkit, settings: Settings, cached_probe: ProbeCache) -> Nvrtc:
    def probe() -> tuple[dict[str, Any], list[str]]:
        from kilnjit._backends.cuda.nvrtc import worker_pool

        answer, files = worker_pool.describe(library, settings)
        return answer | {"identity": digest_of([*map(file_state.digest_file, files)])[:16]}, files

    found = cached_probe(["nvrtc", library], probe)

    def complete(other: Toolkit) -> bool:
        return other.has_header("crt/host_defines.h") and other.has_header("cuda/std")

    if not complete(toolkit):  # torch's wheels bring NVRTC, but only some of the headers.
        others = (other for other in toolkits.search(settings) if complete(other))
        headers = next((other for other in others if other.version == tuple(found["version"])), toolkit)
        return Nvrtc(library, toolkit.why, includes=headers.includes, **found)
    return Nvrtc(library, toolkit.why, includes=toolkit.includes, **found)


def find_nvcc(settings: Settings, cached_probe: ProbeCache, choice: str = "auto", host_compiler: str = "") -> Nvcc:
    chosen = "" if choice in ("auto", "nvcc") else choice
    toolkit = next((toolkit for toolkit in toolkits.search(settings, chosen) if toolkit.nvcc), None)
    if toolkit is None:
        raise ToolchainError(f"nvcc was not found. {INSTALL}")
    why = "-ccbin" if host_compiler else "NVCC_CCBIN"
    program = host_compiler or settings.get("NVCC_CCBIN")
    compiler = host.find_compiler(
        settings, cached_probe, [f"{program}/g++" if os.path.isdir(program) else program][: bool(program)], why
    )
    scripts, environment = host.wrapper_facts(toolkit.nvcc, settings)
    found = cached_probe(
        ["nvcc", toolkit.nvcc, scripts, environment], lambda: _probe_nvcc(toolkit, scripts, compiler.command, settings)
    )
    return Nvcc(toolkit.nvcc, toolkit.why, host=compiler, **found)


def _probe_nvcc(
    toolkit: Toolkit, scripts: list[str], host_command: Sequence[str], settings: Settings
) -> tuple[dict[str, Any], list[str]]:
    from kilnjit._system import processes

    quiet = settings._replace(timeout=min(settings.timeout, 120), print_commands=False)
    unset = dict.fromkeys(NVCC_VARIABLES)
    # A dry run says where the real nvcc is, whatever stands in front of it. It needs some host compiler to ask.
    gcc = next(filter(None, map(settings.which, ("gcc", "g++", "clang++", "c++", *host_command[-1:]))))
    dry = processes.run([*toolkit.nvcc, "-dryrun", "-ccbin", gcc, "-E", "-x", "cu", os.devnull], quiet, env=unset)
    here = re.search(r"^#\$ _HERE_=(.*)", dry.errors, re.M)
    folder = os.path.realpath(here[1]) if here else f"{toolkit.root}/bin"
    real = f"{folder}/nvcc"
    asked = [real] if here else toolkit.nvcc[:1]
    version = re.search(r"release [\d.]+, V([\d.]+)", processes.run([*asked, "--version"], quiet, env=unset).output)
    known = re.findall(r"sm_(\d+)", processes.run([*asked, "--list-gpu-code"], quiet, env=unset).output)
    if not (version and known and os.path.exists(f"{folder}/ptxas")):
        raise ToolchainError(
            f"{toolkit.why} leads to {toolkit.nvcc[0]}, which does not answer as nvcc does: {dry.errors[-500:]}"
        )
    root = os.path.dirname(folder)
    parts = [f"{folder}/{name}" for name in ("nvcc", "nvcc.profile", "cudafe++", "ptxas", "fatbinary", "nvlink")]
    parts += f"{root}/nvvm/bin/cicc", f"{root}/nvvm/libdevice/libdevice.10.bc", *scripts
    parts += filter(None, map(settings.which, toolkit.nvcc))
    identity = digest_of([sorted({*map(file_state.digest_file, parts)}), host.wrapper_identity(toolkit.nvcc, settings)])
    answer = {"version": [*map(int, version[1].split("."))], "targets": [*map(int, known)], "root": root}
    return answer | {"identity": identity[:16], "files": parts}, [*parts, *host.watched_on_path(["nvcc"], settings)]


def _nvcc_macros(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Set[str]:
    """The macros that nvcc defines in a source that includes every header for which NVRTC has a stand-in."""
    try:
        nvcc = find_nvcc(settings, cached_probe, "nvcc", _host_compiler_flag(recipe.flags))
    except ToolchainError:  # An nvcc with no host compiler cannot build the source either.
        return set()

    def probe() -> tuple[list[str], list[str]]:
        from kilnjit._backends.cuda import nvcc as nvcc_line

        return nvcc_line.predefined_macros(recipe, nvcc, settings), []

    return set(cached_probe(["nvcc macros", nvcc.identity, nvcc.host.identity], probe))
