"""Compiles kernels with NVRTC, and reuses a precompiled header from one variant to the next."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._backends.cuda.nvrtc import clean_headers, differences, worker_pool
from kilnjit._backends.cuda.tools import TOOLKIT_LINK, Nvrtc
from kilnjit._backends.observation import Observation
from kilnjit._backends.toolchain import PACKAGE_LINK
from kilnjit._backends.workspace import Workspace
from kilnjit._bindings import diagnostics, glue
from kilnjit._recipe.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state, log, processes, scratch
from kilnjit._system.hashing import digest, digest_of
from kilnjit.errors import CompileError, InterruptedBuildError, OtherMeaningError

_STDLIB = f"{PACKAGE_LINK}/_backends/cuda/nvrtc/stdlib"
_PCH = "unit.pch"
# Flags of nvcc that mean nothing for device code, or that are always so in NVRTC.
_IGNORED = (
    r"-O\d|-g|--?(expt-)?(relaxed-constexpr|extended-lambda)|-Wno-deprecated-(gpu-targets|declarations)"
    r"|--?forward-unknown\S*|-m64|--?allow-unsupported-compiler|--?no-compress|--?res(ource)?-usage|-c|-cubin"
)
_IGNORED_WITH_VALUE = (
    r"-ccbin|--compiler-bindir|-t|--threads|-m|--machine|--optimize|-x|--x|--?cudart|--?cudadevrt|--?compress-mode"
    r"|-X(fatbin|linker|nvlink|archive)|--(fatbin|linker|nvlink|archive)-options"
)
_WITH_VALUE = r"-Xptxas|--ptxas-options|--?maxrregcount|--?diag-suppress|--?std|-include|-isystem"
# An error that mentions one of these may come from a source that counts on NVRTC's own int64_t.
_ABOUT_INTEGERS = r"int(64|ptr|max|_fast\d+|_least64)_t\b|\blong\b|<error-type>"


class Result(NamedTuple):
    binary: bytes
    ptx: bytes


class _Request(NamedTuple):
    flags: list[str]
    head: str  # The unit's includes, which a precompiled header can hold.
    bindings: str
    pch_key: str | None  # None if no precompiled header is to be used.


def _translated(flags: Sequence[str]) -> Iterator[str]:
    """nvcc's flags as NVRTC takes them: one word each. One that it does not know fails, and nvcc takes over."""
    rest = iter(flags)
    for flag in rest:
        name, _, value = flag.partition("=")
        if re.fullmatch(f"{_WITH_VALUE}|{_IGNORED_WITH_VALUE}", name):
            value = value or next(rest, "")
        if name in ("-Xptxas", "--ptxas-options"):
            yield from (f"--ptxas-options={part}" for part in value.split(",") if part not in ("-v", "--verbose"))
        elif name == "-isystem":
            yield f"-I{value}"
        elif not re.fullmatch(f"{_IGNORED}|{_IGNORED_WITH_VALUE}", name):
            yield f"{name}={value}" if re.fullmatch(_WITH_VALUE, name) else flag


def options(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace) -> list[str]:
    translated = [workspace.spell(flag) for flag in _translated([*recipe.preprocessor, *recipe.flags])]
    standard = [flag for flag in translated if re.match(r"--?std=", flag)] or [
        f"-std={recipe.std.replace('gnu', 'c') or 'c++17'}"
    ]
    # NVRTC has no -isystem. nvcc searches such folders after those of -I and CPATH.
    given = [*recipe.preprocessor, *recipe.flags]
    late = [workspace.spell(f"-I{folder}") for flag, folder in itertools.pairwise(given) if flag == "-isystem"]
    folders = [*workspace.settings.folders("CPATH"), *(flag[2:] for flag in late)]
    folders += workspace.settings.folders("CPLUS_INCLUDE_PATH")
    folders += (f"{TOOLKIT_LINK}{index}" for index in range(len(nvrtc.includes)))
    return [
        f"-arch=sm_{recipe.target[0]}",
        standard[-1],
        "-default-device",  # Headers that were written for nvcc have helpers with no __device__.
        "--device-int128",
        *["--no-cache"] * (nvrtc.version >= [12, 9]),  # It would start the driver, for the sake of the driver's cache.
        "--ptxas-options=-v",
        *["--use_fast_math"] * ("fast_math" in recipe.features),
        *["-lineinfo"] * recipe.has_line_info,
        f"-I{PACKAGE_LINK}/include",
        *(flag for flag in translated if flag not in standard and flag not in late),
        *(f"-I{folder}" for folder in (*folders, _STDLIB)),
    ]


def compile(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace, head: str, bindings: str) -> Result:
    (source,), flags = recipe.sources, options(recipe, nvrtc, workspace)
    # The prelude costs a third of a small kernel's time, and one with no includes does not need it.
    everything = source.text + os.fsencode(" ".join([bindings, *(flag for flag in flags if flag[:2] != "-I")]))
    has_includes = bool(re.search(rb"include|import|embed", everything)) or head.count("#include") > 2
    has_includes |= bool(re.search(rb"\bcuda[A-Z]|offsetof", everything))
    if has_includes and _has_runtime_headers(nvrtc):
        head = "#include <kilnjit_prelude.h>\n" + head
    head = "#include <kilnjit_marker.h>\n" + head
    if not has_includes and not re.search(rb"\b(tex|surf|CU|cuda)", everything):
        flags.append("--minimal")  # Skips the texture and runtime declarations, a sixth of a small kernel's time.
    is_variant = has_includes and any("<" in entry for entry in recipe.entries or ())

    def with_flags(flags: list[str]) -> Result:
        key = digest_of([head, flags, digest(source.text), workspace.links]) if is_variant else None
        return _compile_despite_crashes(_Request(flags, head, bindings, key), nvrtc, workspace)

    try:
        result, difference = with_flags([flags[0], f"-I{_STDLIB}/integers", *flags[1:]]), ""
    except CompileError as error:
        if not has_includes or not re.search(_ABOUT_INTEGERS, error.log):
            raise
        result, difference = with_flags(flags), "it compiles only with NVRTC's own int64_t, which is long long"
    workspace.expect_reads([f"{_STDLIB}/kilnjit_marker.h"])
    has_nvcc = workspace.has_fallback and nvrtc.nvcc_macros
    if has_nvcc and (difference := difference or differences.difference(workspace, flags, has_nvcc)):
        raise OtherMeaningError(f"{recipe.label}: {difference}.")
    return result


def _has_runtime_headers(nvrtc: Nvrtc) -> bool:
    return any(os.path.exists(f"{folder}/crt/host_defines.h") for folder in nvrtc.includes)


def _compile_despite_crashes(request: _Request, nvrtc: Nvrtc, workspace: Workspace) -> Result:
    """A crash may be the fault of a worker's earlier compiles, so only that of a new worker counts."""
    try:
        outcome = _compile_in_worker(request, nvrtc, workspace, fresh=False)
    except InterruptedBuildError:
        raise
    except CompileError:
        outcome = _compile_in_worker(request._replace(pch_key=None), nvrtc, workspace, fresh=True)
    if isinstance(outcome, CompileError):
        raise outcome
    return outcome


def _compile_in_worker(request: _Request, nvrtc: Nvrtc, workspace: Workspace, fresh: bool) -> Result | CompileError:
    """It raises the error of a worker that has crashed, and returns the error of a source that NVRTC has refused."""
    marked: set[str] = set()  # Headers that have turned out to need a copy; see mirror.py.
    while True:
        with worker_pool.borrow(nvrtc.library, workspace.settings, request.pch_key, fresh) as worker:
            # NVRTC 13.0 can crash on a header that was precompiled along with kernels, so it is made alone.
            if request.pch_key and not worker.precompiled:
                no_bindings = glue.bindings(workspace.recipe.sources[0], [])
                outcome = _run(worker, workspace, request._replace(bindings=no_bindings), marked)
                if not worker.precompiled:
                    worker.end()
                    if isinstance(outcome, CompileError) and "precompiled" not in outcome.log:
                        return outcome
                    request = request._replace(pch_key=None)
                    continue
            if outcome := _run(worker, workspace, request, marked):
                return outcome


def _run(
    worker: worker_pool.Worker, workspace: Workspace, request: _Request, marked: set[str]
) -> Result | CompileError | None:
    """None means that it should be tried again."""
    recipe, (source,) = workspace.recipe, workspace.recipe.sources
    for name in os.listdir(worker.folder):
        if name.startswith(LINK_PREFIX):
            scratch.remove(os.path.join(worker.folder, name))
    workspace.populate(worker.folder)
    if marked:
        clean_headers.without_marks(worker.folder, workspace.links, marked)

    kept = worker.precompiled
    if kept and kept.stamps != _stamps(kept.observation, workspace):  # A header has changed.
        worker.end()
        return None
    flags = list(request.flags)
    if request.pch_key:
        flags.append(f"--{'use' if kept else 'create'}-pch={_PCH}")

    unit = os.fsencode(request.head + request.bindings)
    command = ["nvrtc", *request.flags, source.path]
    workspace.commands[:] = [command]
    processes.announce(command, workspace.settings)
    if workspace.settings.keep is not None:
        workspace.write("unit.cu", unit)
    start = time.time_ns()
    text = clean_headers.readable(source.text).replace(b"\0", b" ")  # NVRTC takes a string that ends at the first NUL.
    # After a compile that used a precompiled header has failed, the next can crash. A batch, which is retried by
    # halves if it fails, runs in a fork of the worker. A single variant saves the fork, and risks the worker.
    forked = bool(kept) and len(recipe.entries or ()) > 1
    sources = {os.fsencode(workspace.spell(source.path)): text}
    reply = worker.compile(
        (forked, unit, sources, [*map(os.fsencode, flags)]), command, recipe.label, workspace.settings
    )
    if reply is None:
        return None
    seen = workspace.collect(worker.observer)
    if kept:
        workspace.observation().add(kept.observation)

    said = workspace.with_real_paths(reply["log"].rstrip(b"\0").decode(errors="replace"))
    said, announced = re.subn(r'(?m)^.*: (creating|using) precompiled header file ".*\n', "", said)
    if announced:
        log.debug(f"{'reused' if kept else 'made'} a precompiled header for {recipe.label}")
    # NVRTC would take all that follows a lone CR as part of a comment or a directive, and might not complain.
    if not kept and (
        headers := {path for path in workspace.user_code().headers if clean_headers.needs_copy(path)} - marked
    ):
        marked |= headers
        return None
    if reply["status"]:
        if kept and not forked:
            worker.end()
        if found := re.findall(r"^(.*)\(1\): error: unrecognized token\n *\ufeff", said, re.M):
            if set(found) - marked:
                marked.update(found)
                return None
            said = f"{min(found)}(1): error: NVRTC cannot read the byte order mark here. Use nvcc.\n{said}"
        return diagnostics.failure([*map(workspace.with_real_paths, command)], reply["status"], said, recipe.label)

    workspace.log = said
    if workspace.settings.keep is not None:
        workspace.write("unit.ptx", reply["ptx"].rstrip(b"\0"))
        workspace.write("unit.cubin", reply["cubin"])
    if request.pch_key and not kept and not marked and os.path.exists(os.path.join(worker.folder, _PCH)):
        seen.shorten_missing(workspace.links)
        stamps = _stamps(seen, workspace)
        if not any(file_state.changed_since(stamp, start) for stamp in file_state.split(stamps)):
            worker.precompiled = worker_pool.Precompiled(seen, stamps)
    return Result(reply["cubin"], reply["ptx"].rstrip(b"\0"))


def _stamps(seen: Observation, workspace: Workspace) -> bytes:
    """Those of the files that were read, and of the places where one was sought in vain."""
    return file_state.stamps(sorted(seen.read | seen.missing), workspace.links)
