"""Implements `kilnjit install`: runs `pip install` so that kilnjit does the packages' compiles."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from collections.abc import Sequence

from kilnjit._build import job_limit
from kilnjit._packages import launcher, stand_ins
from kilnjit._system import log, processes, scratch, settings
from kilnjit._system.settings import Settings

_BYTES_WITHOUT_KERNELS = 1 << 30
_DOWNLOAD_CACHES = ("http", "http-v2")


def install(arguments: Sequence[str]) -> int:
    """Return pip's exit status."""
    current = settings.read()
    current = current._replace(env={**current.env, "KILNJIT_KERNELS": current.get("KILNJIT_KERNELS") or "on-demand"})
    with scratch.temporary_folder(current.temp_folders) as folder:
        notes = f"{folder}/notes"
        variables = {**current.env, **stand_ins.variables(current), launcher.NOTES_VARIABLE: notes}
        # Without ninja, torch compiles one file at a time. kilnjit's own ninja is here, even if PATH lacks this folder.
        variables["PATH"] = ":".join([*current.search_path, sysconfig.get_path("scripts")])
        if current.defers_kernels:
            variables["PIP_CACHE_DIR"] = _cache_without_wheels(f"{folder}/pip", current)
            # Packages choose few jobs, to leave memory for their kernels.
            jobs = str(job_limit.max_compilers(current, _BYTES_WITHOUT_KERNELS))
            variables = {"MAX_JOBS": jobs, "CMAKE_BUILD_PARALLEL_LEVEL": jobs, **variables}
        with open(notes, "w+", errors="surrogateescape") as file:
            status = processes.run_in_foreground([sys.executable, "-m", "pip", "install", *arguments], variables)
            lines = file.read().splitlines()
    outputs = [line for line in lines if line.startswith(launcher.OUTPUT_NOTE)]
    for line in outputs:
        # A project may keep its build folder. An old date makes the next build replace the file.
        with contextlib.suppress(OSError):
            os.utime(line.removeprefix(launcher.OUTPUT_NOTE), (0, 0))
    if status == 0 and current.defers_kernels:
        _report([line for line in lines if not line.startswith(launcher.OUTPUT_NOTE)])
    return status


def _cache_without_wheels(folder: str, current: Settings) -> str:
    """Make a cache for pip that shares only downloads with its usual one.

    pip would otherwise keep the wheel, and a later `pip install` would take it although it needs kilnjit.
    """
    base = current.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = os.path.abspath(current.get("PIP_CACHE_DIR") or f"{base}/pip")
    os.mkdir(folder)
    for name in _DOWNLOAD_CACHES:
        if os.path.isdir(f"{usual}/{name}"):
            os.symlink(f"{usual}/{name}", f"{folder}/{name}")
    return folder


def _report(lines: Sequence[str]) -> None:
    for line in dict.fromkeys(lines):
        if line != launcher.DEFERRED_NOTE:
            log.say(line)
    if count := lines.count(launcher.DEFERRED_NOTE):
        sources = "1 source" if count == 1 else f"{count} sources"
        log.say(f"the kernels of {sources} will be compiled when they are first used")
    elif not lines:
        log.say("no kernels were left for later: nothing was built from CUDA source, or the build ran nvcc by itself")
