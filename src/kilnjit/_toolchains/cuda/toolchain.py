"""Chooses between NVRTC and nvcc, and computes the chosen compiler's identity for the cache key."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Sequence, Set
from typing import Any

from kilnjit._model import queries
from kilnjit._model.formats import device_text
from kilnjit._model.recipe import FROM_DEVICE_TEXT, VERBATIM, Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains import toolchain
from kilnjit._toolchains.cuda import targets, toolkits, torch_variables, wheels
from kilnjit._toolchains.cuda.toolkits import INSTALL_ADVICE, Toolkit
from kilnjit._toolchains.cuda.tools import (
    NVCC_VARIABLES,
    TOOLKIT_LINK,
    WHEEL_LINK,
    CudaCompiler,
    DeviceTools,
    Nvcc,
    Nvrtc,
)
from kilnjit._toolchains.host import toolchain as host
from kilnjit._toolchains.host import wrappers
from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
from kilnjit.errors import ToolchainError

# Earlier versions do not support precompiled headers.
_OLDEST_NVRTC = [12, 8]
# These host flags affect device code too, because nvcc uses the host compiler to preprocess device code.
_HOST_FLAGS_FOR_DEVICE = r"-[DUI]|-i(nclude|macros|system|quote|dirafter)|-f(un)?signed-char|-fshort-"
# Captures the value of `-ccbin=g++` or `-ccbin g++`. The input has one word per line.
_CCBIN_VALUE = r"(?:^|\n)(?:-ccbin|--compiler-bindir)[=\n](.+)"
# Increase this when nvrtc/differences.py gets a new check, so that cached builds are checked again.
_CHECK_VERSION = 2


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[CudaCompiler]:
    if FROM_DEVICE_TEXT in recipe.modes:
        return _device_toolchain(recipe, settings, cached_probe)
    if VERBATIM in recipe.modes:
        return _nvcc_toolchain(find_nvcc(settings, cached_probe, recipe.compiler), recipe, settings)
    beyond_nvrtc = _what_nvrtc_cannot_build(recipe)
    asks_for_nvrtc = recipe.compiler == "nvrtc" or "libnvrtc" in os.path.basename(recipe.compiler)
    if asks_for_nvrtc:
        if recipe.kind in ("cubin", "ptx") and not _is_in_device_link(recipe):
            if beyond_nvrtc:
                raise ToolchainError(f"NVRTC cannot build {beyond_nvrtc}. Use compiler='auto' or 'nvcc'.")
            return _nvrtc_toolchain(find_nvrtc(settings, cached_probe, recipe.compiler), recipe, settings)
        # Host functions and device-code linking need nvcc, even if the user chose NVRTC for the library's kernels.
        recipe = recipe._replace(compiler="nvcc")
    if recipe.compiler == "auto" and not beyond_nvrtc:
        nvcc_command = next((toolkit.nvcc for toolkit in toolkits.search(settings) if toolkit.nvcc), ())
        if not nvcc_command:
            return _auto_toolchain(recipe, settings, cached_probe, has_nvcc=False)
        if not _adds_flags(nvcc_command, recipe, settings):
            with contextlib.suppress(ToolchainError):
                return _auto_toolchain(recipe, settings, cached_probe, has_nvcc=True)
    if recipe.framework:
        return _torch_toolchain(recipe, settings, cached_probe)
    nvcc = find_nvcc(settings, cached_probe, recipe.compiler, _ccbin_value(recipe.flags))
    return _nvcc_toolchain(nvcc, recipe, settings)


def _device_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[CudaCompiler]:
    """Return the release of the toolkit whose headers are in the recipe's device text. No other may compile them."""
    release = device_text.read_summary(recipe.sources[0].text).version[:2]
    original = recipe.compiler if settings.which(recipe.compiler) else ""
    others = []
    for toolkit in toolkits.search(settings, original):
        if not toolkit.nvcc:
            continue
        found = _identify_nvcc(toolkit, (), settings, cached_probe)
        name = f"nvcc {'.'.join(map(str, found['version']))}"
        if found["version"][:2] == release:
            identity = {"CUDA compiler": f"{name} ({found['identity']})", **host.shared_identity(Settings({}))}
            tools = DeviceTools(found["root"], found["version"])
            return Toolchain(
                name, identity, {TOOLKIT_LINK: tools.root, **toolchain.PACKAGE_LINKS}, tools, found["files"]
            )
        others.append(name)
    wanted = ".".join(map(str, release))
    has = f"only {', '.join(dict.fromkeys(others))} was found" if others else "no nvcc was found"
    raise ToolchainError(
        f"its package was built with CUDA {wanted}, so it needs that release's nvcc, but {has}. "
        f"Set CUDA_HOME to that toolkit, or give the kernels in a bundle."
    )


def _torch_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[CudaCompiler]:
    """Return the compilers and the folders that torch.utils.cpp_extension would use."""
    named = toolkits.of_variable(torch_variables.NVCC_VARIABLE, settings)
    toolkit = named or _first_with_nvcc(settings, recipe.compiler)
    cxx = host.find_for_torch(settings, cached_probe)
    ccbin = _ccbin_value(recipe.flags)
    if ccbin or not settings.get("CC"):
        compiler = _find_host_compiler(settings, cached_probe, ccbin)
    else:
        compiler = host.find_compiler(settings, cached_probe, _in_folder(host.command_in("CC", settings), "gcc"), "CC")
    nvcc = _describe_nvcc(toolkit, compiler, settings, cached_probe)._replace(cxx=cxx)
    found = _nvcc_toolchain(nvcc, recipe, settings)
    if cxx.identity != compiler.identity:
        found = found._replace(identity=found.identity | {"C++ compiler": f"{cxx} ({cxx.identity})"})
    return torch_variables.applied_to(found, settings)


def _auto_toolchain(
    recipe: Recipe, settings: Settings, cached_probe: ProbeCache, has_nvcc: bool
) -> Toolchain[CudaCompiler]:
    """Return NVRTC, with nvcc as the fallback for sources that NVRTC would compile differently."""
    nvrtc = find_nvrtc(settings, cached_probe)
    if has_nvcc:
        nvrtc = nvrtc._replace(nvcc_macros=functools.partial(_nvcc_macros, recipe, settings, cached_probe))
    found = _nvrtc_toolchain(nvrtc, recipe, settings)
    # compiler="nvrtc" skips the check for differences from nvcc, so `auto` must use separate cache entries.
    check = f"version {_CHECK_VERSION}" if has_nvcc else f"version {_CHECK_VERSION} without nvcc"
    return found._replace(identity=found.identity | {"check against nvcc": check}, fallback="nvcc")


def _adds_flags(nvcc_command: Sequence[str], recipe: Recipe, settings: Settings) -> bool:
    """Say whether a variable or a wrapper script adds flags that affect device code. NVRTC would not get them."""
    if settings.nvcc_stage_variables or wrappers.read(nvcc_command, settings).code_flags():
        return True
    chosen = _ccbin_value(recipe.flags) or settings.get("NVCC_CCBIN")
    host_command = [chosen] if chosen else host.command_in("CXX", settings) or ["g++"]
    host_flags = wrappers.read(host_command, settings).code_flags()
    return any(re.match(_HOST_FLAGS_FOR_DEVICE, flag) for flag in host_flags)


def find_nvrtc(settings: Settings, cached_probe: ProbeCache, choice: str = "auto") -> Nvrtc:
    """Find NVRTC. `choice` is the value of `compiler=`, which may be the path of the library."""
    if "/" in choice:
        if not os.path.isfile(choice):
            raise ToolchainError(f"compiler= names {choice}, which does not exist.")
        toolkit = toolkits.at(os.path.dirname(os.path.dirname(choice)), "compiler=")
        return _describe_nvrtc(choice, toolkit, settings, cached_probe)
    wanted_version = None
    too_old = ""
    for toolkit in toolkits.search(settings):
        if library := toolkit.library("libnvrtc"):
            nvrtc = _describe_nvrtc(library, toolkit, settings, cached_probe)
            if nvrtc.version < _OLDEST_NVRTC:
                too_old = f" {nvrtc}, from {toolkit.why}, is too old: kilnjit needs 12.8 or later."
            elif wanted_version is None or tuple(nvrtc.version) == wanted_version:
                return nvrtc
        # Under `auto`, NVRTC and nvcc must be from the same release. Take the version from the first toolkit that the
        # user named or that contains nvcc.
        if choice == "auto" and wanted_version is None and (toolkit.explicit or toolkit.nvcc):
            wanted_version = toolkit.version
    raise ToolchainError(f"no usable NVRTC was found.{too_old} {INSTALL_ADVICE}")


def find_nvcc(settings: Settings, cached_probe: ProbeCache, choice: str = "auto", host_compiler: str = "") -> Nvcc:
    """Find nvcc and its host compiler. `choice` is the value of `compiler=`. `host_compiler` is -ccbin's value."""
    toolkit = _first_with_nvcc(settings, choice)
    return _describe_nvcc(toolkit, _find_host_compiler(settings, cached_probe, host_compiler), settings, cached_probe)


def _first_with_nvcc(settings: Settings, choice: str) -> Toolkit:
    chosen = "" if choice in ("auto", "nvcc") else choice
    toolkit = next((toolkit for toolkit in toolkits.search(settings, chosen) if toolkit.nvcc), None)
    if toolkit is None:
        raise ToolchainError(f"nvcc was not found. {INSTALL_ADVICE}")
    return toolkit


def _find_host_compiler(settings: Settings, cached_probe: ProbeCache, ccbin: str) -> host.Compiler:
    why = "-ccbin" if ccbin else "NVCC_CCBIN"
    program = ccbin or settings.get("NVCC_CCBIN")
    return host.find_compiler(settings, cached_probe, _in_folder([program], "g++") if program else [], why)


def _in_folder(command: list[str], name: str) -> list[str]:
    """Return `command`, or FOLDER/name if `command` is just a folder. nvcc accepts a folder as its host compiler."""
    return [f"{command[0]}/{name}"] if os.path.isdir(command[0]) else command


def _describe_nvcc(toolkit: Toolkit, compiler: host.Compiler, settings: Settings, cached_probe: ProbeCache) -> Nvcc:
    found = _identify_nvcc(toolkit, compiler.command, settings, cached_probe)
    return Nvcc(toolkit.nvcc, toolkit.why, host=compiler, cxx=compiler, **found)


def _identify_nvcc(
    toolkit: Toolkit, host_command: Sequence[str], settings: Settings, cached_probe: ProbeCache
) -> dict[str, Any]:
    wrapped = wrappers.read(toolkit.nvcc, settings)
    probe = functools.partial(_probe_nvcc, toolkit, wrapped, host_command, settings)
    return dict(cached_probe(["nvcc", wrapped.question(settings)], probe))


def _what_nvrtc_cannot_build(recipe: Recipe) -> str:
    """Return the end of the sentence "NVRTC cannot build ...", or "" if NVRTC can build the recipe."""
    if recipe.kind not in ("cubin", "ptx"):
        return "host code"
    if _is_in_device_link(recipe):
        return "a device link"
    if targets.needs_fatbin(recipe.target):
        return "several targets in one binary"
    if any(re.match(_HOST_FLAGS_FOR_DEVICE, flag) for flag in recipe.host_flags):
        return "with these host flags"
    return ""


def _is_in_device_link(recipe: Recipe) -> bool:
    """Say whether the recipe links device code, or compiles an input to such a link. Both need the same toolchain."""
    return recipe.is_relocatable and recipe.entries is not None and not queries.of(recipe)


def _ccbin_value(flags: Sequence[str]) -> str:
    found = re.findall(_CCBIN_VALUE, "\n".join(flags))
    return str(found[-1]) if found else ""


def _nvcc_toolchain(nvcc: Nvcc, recipe: Recipe, settings: Settings) -> Toolchain[CudaCompiler]:
    targets.check(recipe, nvcc.targets, nvcc.version, str(nvcc))
    identity = {"CUDA compiler": f"{nvcc} ({nvcc.identity})", **host.identity(nvcc.host, recipe, settings)}
    identity |= settings.nvcc_stage_variables
    # Such a binary is loaded outside kilnjit, and its rpath is the toolkit's folder. So add that folder to the key.
    if recipe.entries is None and recipe.kind in ("shared", "executable"):
        identity["toolkit folder"] = nvcc.root
    links = {TOOLKIT_LINK: nvcc.root, **toolchain.PACKAGE_LINKS}
    roots = [root for root in wheels.roots(nvcc.version[0]) if os.path.realpath(root) != nvcc.root]
    nvcc = nvcc._replace(wheel_roots=tuple(roots))
    links |= {f"{WHEEL_LINK}{index}": root for index, root in enumerate(roots)}
    identity["NVIDIA's wheels"] = " ".join(map(os.path.basename, roots))
    files = list(dict.fromkeys([*nvcc.files, *nvcc.host.files, *nvcc.cxx.files]))
    return Toolchain(str(nvcc), identity, links, nvcc, files)


def _nvrtc_toolchain(nvrtc: Nvrtc, recipe: Recipe, settings: Settings) -> Toolchain[CudaCompiler]:
    targets.check(recipe, nvrtc.targets, nvrtc.version, str(nvrtc))
    identity = {"CUDA compiler": f"{nvrtc} ({nvrtc.identity})", **host.shared_identity(settings)}
    links = {f"{TOOLKIT_LINK}{index}": folder for index, folder in enumerate(nvrtc.includes)}
    identity["CUDA header folders"] = str(len(links))
    return Toolchain(str(nvrtc), identity, links | toolchain.PACKAGE_LINKS, nvrtc)


def _describe_nvrtc(library: str, toolkit: Toolkit, settings: Settings, cached_probe: ProbeCache) -> Nvrtc:
    def probe() -> tuple[dict[str, Any], list[str]]:
        from kilnjit._toolchains.cuda.nvrtc import worker_pool

        answer, files = worker_pool.describe(library, settings)
        identity = digest_of([file_state.digest_file(path) for path in files])
        return answer | {"identity": identity[:16]}, files

    found = cached_probe(["nvrtc", library], probe)
    includes = _toolkit_for_headers(toolkit, found["version"], settings).includes
    return Nvrtc(library, toolkit.why, includes=includes, **found)


def _toolkit_for_headers(toolkit: Toolkit, version: list[int], settings: Settings) -> Toolkit:
    """Return `toolkit` if its headers are complete. Otherwise prefer a complete toolkit of the same version.

    The wheels that torch installs include NVRTC, but only some of the headers.
    """
    same_version = (other for other in toolkits.search(settings) if other.version == tuple(version))
    for candidate in itertools.chain([toolkit], same_version):
        if candidate.has_header("crt/host_defines.h") and candidate.has_header("cuda/std"):
            return candidate
    return toolkit


def _probe_nvcc(
    toolkit: Toolkit, wrapped: wrappers.Wrappers, host_command: Sequence[str], settings: Settings
) -> tuple[dict[str, Any], list[str]]:
    """Run nvcc to identify it. Return fields for Nvcc, and the files that those fields depend on."""
    from kilnjit._system import processes

    quiet = host.for_probe(settings)

    def run(*command: str) -> processes.Finished:
        return processes.run(list(command), quiet, env=dict.fromkeys(NVCC_VARIABLES))

    # A dry run prints the real nvcc's folder, even behind a wrapper. It needs a host compiler, but any will do.
    candidates = ("gcc", "g++", "clang++", "c++", *host_command[-1:])
    host_compiler = next((path for path in map(settings.which, candidates) if path), "gcc")
    dry_run = run(*toolkit.nvcc, "-dryrun", "-ccbin", host_compiler, "-E", "-x", "cu", os.devnull)
    if here := re.search(r"^#\$ _HERE_=(.*)", dry_run.errors, re.M):
        folder = os.path.realpath(here[1])
        program = f"{folder}/nvcc"
    else:
        folder = f"{toolkit.root}/bin"
        program = toolkit.nvcc[0]
    version = re.search(r"release [\d.]+, V([\d.]+)", run(program, "--version").output)
    supported = re.findall(r"sm_(\d+)", run(program, "--list-gpu-code").output)
    if not (version and supported and os.path.exists(f"{folder}/ptxas")):
        raise ToolchainError(
            f"{toolkit.why} leads to {toolkit.nvcc[0]}, which does not answer as nvcc does: {dry_run.errors[-500:]}"
        )

    root = os.path.dirname(folder)
    files = [f"{folder}/{name}" for name in ("nvcc", "nvcc.profile", "cudafe++", "ptxas", "fatbinary", "nvlink")]
    files += [f"{root}/nvvm/bin/cicc", f"{root}/nvvm/libdevice/libdevice.10.bc", *wrapped.scripts]
    files += [path for path in map(settings.which, toolkit.nvcc) if path]
    contents = sorted({file_state.digest_file(path) for path in files})
    identity = digest_of([contents, wrapped.identity()])
    answer = {
        "version": [int(part) for part in version[1].split(".")],
        "targets": [int(number) for number in supported],
        "root": root,
        "identity": identity[:16],
        "files": files,
    }
    return answer, [*files, *host.watched_on_path(["nvcc"], settings)]


def _nvcc_macros(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Set[str]:
    """Return the macros that nvcc defines after including each standard header that nvrtc/stdlib provides."""
    try:
        nvcc = find_nvcc(settings, cached_probe, "nvcc", _ccbin_value(recipe.flags))
    except ToolchainError:  # nvcc cannot run without a host compiler.
        return set()

    def probe() -> tuple[list[str], list[str]]:
        from kilnjit._toolchains.cuda import nvcc_command

        return nvcc_command.predefined_macros(recipe, nvcc, settings), []

    return set(cached_probe(["nvcc macros", nvcc.identity, nvcc.host.identity], probe))
