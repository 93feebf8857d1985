"""Compiles kernels with NVRTC, and reuses a precompiled header from one variant to the next."""

from __future__ import annotations

import codecs
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit import inputs, log, processes, scratch
from kilnjit.backends import diagnostics, glue, includes
from kilnjit.backends.cuda import mirror, workers
from kilnjit.backends.cuda.toolchain import TOOLKIT_LINK, Nvrtc
from kilnjit.backends.host.toolchain import PACKAGE_LINK
from kilnjit.backends.workspace import Workspace
from kilnjit.errors import CompileError, InterruptedBuildError
from kilnjit.recipe import LINK_PREFIX, Recipe, digest, digest_of

_STDLIB = f"{PACKAGE_LINK}/backends/cuda/stdlib"
_BIND = f"{PACKAGE_LINK}/include/kilnjit/detail/bind.h"
_TRACE, _PCH = "trace.json", "unit.pch"
# Flags of nvcc that mean nothing for device code, or that are always so in NVRTC.
_IGNORED = r"-O\d|-g|--?(expt-)?(relaxed-constexpr|extended-lambda)|-Wno-deprecated-gpu-targets|--?forward-unknown\S*"
_IGNORED_WITH_VALUE = r"-ccbin|--compiler-bindir|-t|--threads"
_WITH_VALUE = r"-Xptxas|--ptxas-options|--?maxrregcount|--?diag-suppress|--?std|-include|-isystem"
_HEADER_EVENT = re.compile(r'"detail":("(?:\\.|[^"\\])*")\},(?:"\w+":\d+,)*"name":"Processing Header File"')


class Result(NamedTuple):
    binary: bytes
    ptx: bytes
    read: set[str]
    probed: set[str]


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
    given = [workspace.spell(flag) for flag in _translated([*recipe.preprocessor, *recipe.flags])]
    standard = [flag for flag in given if re.match(r"--?std=", flag)] or [
        f"-std={recipe.std.replace('gnu', 'c') or 'c++17'}"
    ]
    system = [folder for name in ("CPATH", "CPLUS_INCLUDE_PATH") for folder in workspace.settings.folders(name)]
    system += (f"{TOOLKIT_LINK}{index}" for index in range(len(nvrtc.includes)))
    return [
        f"-arch=sm_{recipe.target[0]}",
        standard[-1],
        "-default-device",  # Headers that were written for nvcc have helpers with no __device__.
        "--device-int128",
        *["--no-cache"] * (nvrtc.version >= [12, 9]),  # It would start the driver, for the sake of the driver's cache.
        "--ptxas-options=-v",
        *["--use_fast_math"] * ("fast_math" in recipe.features),
        *["-lineinfo"] * recipe.pinned,
        f"-I{PACKAGE_LINK}/include",
        *(flag for flag in given if flag not in standard),
        *(f"-I{folder}" for folder in (*system, _STDLIB)),
    ]


def compile(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace, head: str, bindings: str) -> Result:
    (source,), flags = recipe.sources, options(recipe, nvrtc, workspace)
    # The trace and the prelude cost a third of a small kernel's time, and one with no includes needs neither.
    everything = source.text + os.fsencode(" ".join([bindings, *(flag for flag in flags if flag[:2] != "-I")]))
    has_includes = bool(re.search(rb"include|import|embed", everything)) or head.count("#include") > 2
    has_includes |= bool(re.search(rb"\bcuda[A-Z]|offsetof", everything))
    if has_includes and _has_runtime_headers(nvrtc):
        head = "#include <kilnjit_prelude.h>\n" + head
    if not has_includes and not re.search(rb"\b(tex|surf|CU|cuda)", everything):
        flags.append("--minimal")  # Skips the texture and runtime declarations, a sixth of a small kernel's time.
    variant = has_includes and any("<" in entry for entry in recipe.entries or ())
    key = digest_of([head, flags, digest(source.text), workspace.anchors]) if variant else None
    end = glue.bindings(source, [])
    marked: set[str] = set()  # Headers that have turned out to start with a byte order mark.
    while True:
        try:
            with workers.borrow(nvrtc.library, workspace.settings, key) as worker:
                # NVRTC 13.0 can crash on a header that was precompiled along with kernels, so it is made alone.
                if key and not worker.precompiled:
                    _run(worker, workspace, flags, os.fsencode(head + end), has_includes, key, marked)
                    if not worker.precompiled:
                        worker.end()
                        key = None
                        continue
                outcome = _run(worker, workspace, flags, os.fsencode(head + bindings), has_includes, key, marked)
        except CompileError as crash:
            if not key or isinstance(crash, InterruptedBuildError):
                raise
            key = None
            continue
        if isinstance(outcome, Exception):  # Raised out here, since the worker is still good.
            raise outcome
        if outcome:
            return outcome


def _has_runtime_headers(nvrtc: Nvrtc) -> bool:
    return any(os.path.exists(f"{folder}/crt/host_defines.h") for folder in nvrtc.includes)


def _run(
    worker: workers.Worker,
    workspace: Workspace,
    flags: list[str],
    unit: bytes,
    traced: bool,
    key: str | None,
    marked: set[str],
) -> Result | Exception | None:
    """None means that it should be tried again."""
    recipe, (source,) = workspace.recipe, workspace.recipe.sources
    for name in os.listdir(worker.folder):
        if name.startswith(LINK_PREFIX) or name == _TRACE:
            scratch.remove(os.path.join(worker.folder, name))
    workspace.furnish(worker.folder)
    if marked:
        mirror.without_marks(worker.folder, workspace.anchors, marked)

    kept = worker.precompiled
    if kept and kept.stamps != _stamps(kept.read, kept.probed, workspace):  # A header has changed.
        worker.end()
        return None
    extra = [f"--fdevice-time-trace={_TRACE.removesuffix('.json')}"] * traced
    if key:
        extra.append(f"--{'use' if kept else 'create'}-pch={_PCH}")

    command = ["nvrtc", *flags, source.path]
    workspace.commands.append(command)
    processes.announce(command, workspace.settings)
    if workspace.settings.keep is not None:
        workspace.write("unit.cu", unit)
    start = time.time_ns()
    # NVRTC does not skip a byte order mark, and takes a string that ends at the first NUL.
    text = source.text.removeprefix(codecs.BOM_UTF8).replace(b"\0", b" ")
    # After a compile that used a precompiled header has failed, the next can crash. A batch, which is retried by
    # halves if it fails, runs in a fork of the worker. A single variant saves the fork, and risks the worker.
    forked = bool(kept) and len(recipe.entries or ()) > 1
    request = (
        forked,
        unit,
        {os.fsencode(workspace.spell(source.path)): text},
        [os.fsencode(flag) for flag in (*flags, *extra)],
    )
    reply = worker.ask(request, command, recipe.label, workspace.settings)
    if reply is None:
        return None
    said = workspace.with_real_paths(reply["log"].rstrip(b"\0").decode(errors="replace"))
    said, announced = re.subn(r'(?m)^.*: (creating|using) precompiled header file ".*\n', "", said)
    if announced:
        log.debug(f"{'reused' if kept else 'made'} a precompiled header for {recipe.label}")
    if reply["status"]:
        if kept and not forked:
            worker.end()
        found = set(re.findall(r"^(.*)\(1\): error: unrecognized token\n *\ufeff", said, re.M))
        if found - marked:
            marked |= found
            return None
        if found:
            said = f"{min(found)}(1): error: NVRTC cannot read the byte order mark here. Use nvcc.\n{said}"
        return diagnostics.failure([*map(workspace.with_real_paths, command)], reply["status"], said, recipe.label)

    if kept:  # Nothing follows the precompiled part but bindings, which include nothing.
        read, probed = kept.read, kept.probed
    elif traced:
        search = includes.SearchPath([], [flag[2:] for flag in flags if flag.startswith("-I")])
        read, probed = includes.dependencies(workspace, _headers_read(worker), search, unit, flags)
    else:
        read, probed = {_BIND}, set()
    workspace.log = said
    if workspace.settings.keep is not None:
        workspace.write("unit.ptx", reply["ptx"].rstrip(b"\0"))
        workspace.write("unit.cubin", reply["cubin"])
    if key and not kept and not marked and os.path.exists(os.path.join(worker.folder, _PCH)):
        stamps = _stamps(read, probed, workspace)
        if not any(inputs.changed_since(stamp, start) for stamp in inputs.split(stamps)):
            worker.precompiled = workers.Precompiled(read, probed, stamps)
    return Result(reply["cubin"], reply["ptx"].rstrip(b"\0"), read, probed)


def _stamps(read: set[str], probed: set[str], workspace: Workspace) -> bytes:
    return inputs.stamps(sorted(read | probed), workspace.anchors)


def _headers_read(worker: workers.Worker) -> list[str]:
    """NVRTC has no -MD, but its time trace has an event for each header that it opens."""
    with open(os.path.join(worker.folder, _TRACE), encoding="utf-8", errors="surrogateescape") as file:
        trace = file.read()
    names = _HEADER_EVENT.findall(trace)  # Parsing all of a large trace would take a tenth of the compile.
    if len(names) == trace.count('"Processing Header File"'):
        return [json.loads(name) for name in names]
    events = json.loads(trace)["traceEvents"]
    return [event["args"]["detail"] for event in events if event.get("name") == "Processing Header File"]
