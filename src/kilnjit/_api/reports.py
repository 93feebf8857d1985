"""A binary's resources, PTX and SASS, and the checks on them. All work on a hit as on a miss."""

from __future__ import annotations

import shlex

from kilnjit import _backends
from kilnjit._api.binary import Binary
from kilnjit._build.obtain import obtain
from kilnjit._cache import side_files
from kilnjit._cache.layout import DUMPS
from kilnjit._cache.store import Store
from kilnjit._recipe.artifact import EntryPoint
from kilnjit._system import log
from kilnjit._system.hashing import digest
from kilnjit.errors import CompileError


def _figures(binary: Binary, entry: EntryPoint | None) -> list[dict[str, int]]:
    """Of the entry if it is a kernel, and otherwise of every kernel. One that ptxas did not report on has none."""
    kernels = binary.artifact.report.kernels
    return [kernels[entry.symbol]] if entry and entry.symbol in kernels else list(kernels.values())


def resources(binary: Binary, entry: EntryPoint | None) -> dict[str, int] | None:
    """None if there is no kernel, or if its figures are not known."""
    chosen = _figures(binary, entry)
    return {name: max(used[name] for used in chosen) for name in chosen[0]} if chosen and all(chosen) else None


def ptx(binary: Binary) -> str | None:
    if not _backends.get(binary.recipe.backend).has_ptx:
        return None
    text = Store(binary.settings).read_ptx(binary.artifact)
    if text is None:  # It came from a bundle, or its entry has been evicted or damaged since.
        text = Store(binary.settings).read_ptx(obtain(binary.recipe, binary.settings, use_bundles=False))
    return (text or b"").decode(errors="replace")


def sass(binary: Binary, entry: EntryPoint | None = None) -> str | None:
    """Of the entry alone, if it is a kernel."""
    kernel = entry.symbol if entry and entry.symbol in binary.artifact.report.kernels else None
    return _backends.get(binary.recipe.backend).disassemble(binary.artifact, kernel, binary.settings)


def apply(binary: Binary, entry: EntryPoint | None) -> None:
    """Print, dump and refuse as the options ask."""
    options, report = binary.options, binary.artifact.report
    if not binary.shown:
        binary.shown = True
        if options.print_commands and binary.artifact.cached:  # A build has printed its own.
            log.say(f"{binary.recipe.label} was built by: {shlex.join(report.command)}")
        if options.print_log:
            log.say(f"{binary.recipe.label}\n{report.log.rstrip()}")
        for kind in options.dumps:
            _dump(binary, kind)
    if (options.forbid_spills or options.forbid_local_memory) and not all(_figures(binary, entry)):
        raise CompileError(
            f"{binary.recipe.label} cannot be checked for spills or local memory, since ptxas has not reported them "
            "in a form that kilnjit knows. Its output is in this error's .log.",
            command=report.command,
            log=report.log,
        )
    used = resources(binary, entry) or {}
    stores, loads, local = (used.get(name, 0) for name in ("spill_store_bytes", "spill_load_bytes", "local_bytes"))
    if options.forbid_spills and (stores or loads):
        fault = f"spills registers ({stores} bytes stored, {loads} loaded), which forbid_spills refuses"
    elif options.forbid_local_memory and local:
        fault = f"uses {local} bytes of local memory a thread, which forbid_local_memory refuses"
    else:
        return
    who = entry.signature if entry else f"a kernel of {binary.recipe.label}"
    raise CompileError(
        f"{who}\n  {fault}. It has {used['registers']} registers.",
        command=report.command,
        log=report.log,
    )


def _dump(binary: Binary, kind: str) -> None:
    if text := ptx(binary) if kind == "ptx" else sass(binary):
        label, identity = binary.recipe.sources[0].name, digest(binary.artifact.binary)
        if path := side_files.store(binary.settings, DUMPS, label, identity, f"kernel.{kind}", text.encode()):
            log.say(f"the {kind.upper()} of {binary.recipe.label} is in {path}")
