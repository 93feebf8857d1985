"""Reports a binary's resource usage, PTX and SASS, and enforces options such as `forbid_spills`, even on cache hits."""

from __future__ import annotations

import re
import shlex

from kilnjit import _toolchains
from kilnjit._api.binary import Binary
from kilnjit._build.obtain import obtain
from kilnjit._cache import side_files
from kilnjit._cache.folders import DUMPS
from kilnjit._cache.store import Store
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest
from kilnjit.errors import CompileError

# Matches a flag that turns warnings on, such as "-Wall" or "-Xptxas=--warn-on-spills", but not "-Wl,-z".
_WARNING_FLAG = r"(^|[=,])(-W(?!no-|[alp],)\w|-+warn-|-pedantic)"
_RESOURCE_LINE = r"(?m)^(ptxas info|ptxas +\. | +\d+ bytes stack frame).*\n"


def _asks_for_warnings(recipe: Recipe) -> bool:
    return any(re.search(_WARNING_FLAG, flag) for flag in (*recipe.flags, *recipe.host_flags, *recipe.cpp_flags))


def _kernel_resources(binary: Binary, entry: EntryPoint | None) -> list[dict[str, int]]:
    """Return the resource usage of `entry` if it is a kernel, or else of every kernel in the binary.

    A kernel that ptxas did not report on has an empty dict.
    """
    kernels = binary.artifact.report.kernels
    if entry and entry.symbol in kernels:
        return [kernels[entry.symbol]]
    return list(kernels.values())


def resources(binary: Binary, entry: EntryPoint | None) -> dict[str, int] | None:
    """Return each resource's maximum over the kernels, or None if there is no kernel or ptxas's report omits one."""
    per_kernel = _kernel_resources(binary, entry)
    if not per_kernel or not all(per_kernel):
        return None
    return {name: max(used[name] for used in per_kernel) for name in per_kernel[0]}


def ptx(binary: Binary) -> str | None:
    if not _toolchains.get(binary.recipe.backend).has_ptx:
        return None
    text = Store(binary.settings).read_ptx(binary.artifact)
    if text is None:  # Prebuilt bundles omit the PTX text, and a cache entry may have been evicted or damaged.
        text = Store(binary.settings).read_ptx(obtain(binary.recipe, binary.settings, use_bundles=False))
    return (text or b"").decode(errors="replace")


def sass(binary: Binary, entry: EntryPoint | None = None) -> str | None:
    kernel = entry.symbol if entry and entry.symbol in binary.artifact.report.kernels else None
    return _toolchains.get(binary.recipe.backend).disassemble(binary.artifact, kernel, binary.settings)


def apply(binary: Binary, entry: EntryPoint | None) -> None:
    """Print logs and write dumps as the options request. Raise CompileError for forbidden spills or local memory."""
    options = binary.options
    report = binary.artifact.report
    if not binary.reports_shown:
        if options.print_log:
            for line in report.describe_routes():
                log.say(line)
        binary.reports_shown = True
        if options.print_commands and binary.artifact.cached:  # A new build has already printed its command.
            log.say(f"{binary.recipe.label} was built by: {shlex.join(report.command)}")
        if options.print_log:
            log.say(f"{binary.recipe.label}\n{report.log.rstrip()}")
        elif "warning" in report.log and _asks_for_warnings(binary.recipe):
            log.say(f"{binary.recipe.label}\n{re.sub(_RESOURCE_LINE, '', report.log).rstrip()}")
        for kind in options.dumps:
            _dump(binary, kind)
    if (options.forbid_spills or options.forbid_local_memory) and not all(_kernel_resources(binary, entry)):
        raise CompileError(
            f"{binary.recipe.label} cannot be checked for spills or local memory, since ptxas has not reported them "
            "in a form that kilnjit can parse. The output of ptxas is in this error's `log` attribute.",
            command=report.command,
            log=report.log,
        )
    used = resources(binary, entry) or {}
    stores = used.get("spill_store_bytes", 0)
    loads = used.get("spill_load_bytes", 0)
    local = used.get("local_bytes", 0)
    if options.forbid_spills and (stores or loads):
        fault = f"spills registers ({stores} bytes stored, {loads} loaded), which forbid_spills refuses"
    elif options.forbid_local_memory and local:
        fault = f"uses {local} bytes of local memory per thread, which forbid_local_memory refuses"
    else:
        return
    subject = entry.signature if entry else f"a kernel of {binary.recipe.label}"
    message = f"{subject}\n  {fault}. It uses {used['registers']} registers."
    raise CompileError(message, command=report.command, log=report.log)


def _dump(binary: Binary, kind: str) -> None:
    text = ptx(binary) if kind == "ptx" else sass(binary)
    if not text:
        return
    label = binary.recipe.sources[0].name
    identity = digest(binary.artifact.binary)
    if path := side_files.store(binary.settings, DUMPS, label, identity, f"kernel.{kind}", text.encode()):
        log.say(f"the {kind.upper()} of {binary.recipe.label} is in {path}")
