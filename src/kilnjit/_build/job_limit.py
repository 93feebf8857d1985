"""Decides how many compilers may run at once, from MAX_JOBS, the cores and the free memory."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Iterator

from kilnjit import _toolchains
from kilnjit._cache.store import Store
from kilnjit._model.recipe import FROM_DEVICE_TEXT, Recipe
from kilnjit._system import parallel
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings

_DEFAULT_BYTES = 1 << 30
_CUTLASS_BYTES = 8 << 30  # Heavy CUTLASS variants reach 3 to 8 GB under nvcc.
_UNLIMITED_BYTES = 1 << 62
_SLOT_POLL_SECONDS = 0.05


class MachineSlots:
    """Implements the `Slots` protocol of `_toolchains/workspace.py`. A slot is a lock in the cache."""

    def __init__(self, recipe: Recipe, store: Store) -> None:
        self._recipe = recipe
        self._store = store

    @functools.cached_property
    def count(self) -> int:
        return for_parts(self._recipe, self._store.settings)

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        names = [f"slot-{digest_of([os.uname().nodename, index])}" for index in range(self.count)]
        end = time.monotonic() + self._store.settings.timeout
        while time.monotonic() < end:
            for name in names:
                with self._store.claim(name, self._recipe.label, wait=False) as is_claimed:
                    if is_claimed:
                        yield
                        return
            parallel.check_cancelled()
            time.sleep(_SLOT_POLL_SECONDS)
        yield  # The holders seem to be stuck.


def bytes_for(recipe: Recipe) -> int:
    """Estimate how much memory one compiler needs for this recipe."""
    if _uses_cutlass(recipe):
        return _CUTLASS_BYTES
    has_folders = any(flag.startswith(("-I", "-isystem")) for flag in (*recipe.preprocessor, *recipe.flags))
    has_libraries = has_folders or FROM_DEVICE_TEXT in recipe.modes
    return _toolchains.get(recipe.backend).memory_with_libraries() if has_libraries else _DEFAULT_BYTES


def for_parts(recipe: Recipe, settings: Settings) -> int:
    """Return how many of a recipe's sources to compile at once."""
    value = settings.get("MAX_JOBS")
    is_for_torch = recipe.framework or recipe.modes
    if is_for_torch and not (value.isdecimal() and int(value)):  # torch ignores a zero or non-numeric MAX_JOBS.
        settings = settings.without("MAX_JOBS")
    return max_compilers(settings, bytes_for(recipe))


def max_compilers(settings: Settings, bytes_each: int, asked: int | None = None) -> int:
    """Return how many compilers to run, which is at least one.

    Start from `asked`, else MAX_JOBS, else the number of cores. Then cap the result by MAX_JOBS and the free memory.
    """
    max_jobs = settings.number("MAX_JOBS")
    jobs = asked or max_jobs or usable_cores()
    if max_jobs:
        jobs = min(jobs, max_jobs)
    jobs = min(jobs, free_memory() // bytes_each)
    return max(1, jobs)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        in_version_1 = _numbers(folder, "cpu.cfs_quota_us") + _numbers(folder, "cpu.cfs_period_us")
        quota_and_period = _numbers(folder, "cpu.max") or in_version_1
        if len(quota_and_period) == 2:
            quota, period = quota_and_period
            cores = min(cores, math.ceil(quota / period))
    return cores


def free_memory() -> int:
    available_kib = _field("/proc/meminfo", "MemAvailable:")
    free = available_kib * 1024 if available_kib else _UNLIMITED_BYTES
    for folder in _cgroups("memory"):
        limits = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        used = _numbers(folder, "memory.current") or _numbers(folder, "memory.usage_in_bytes")
        if limits:
            # Cached file pages count as used, but Linux frees them on demand.
            reclaimable = _field(os.path.join(folder, "memory.stat"), "inactive_file")
            free = min(free, limits[0] - sum(used) + reclaimable)
    return free


def _uses_cutlass(recipe: Recipe) -> bool:
    if any("CUTLASS_" in flag for flag in recipe.preprocessor):
        return True
    return any(b"<cutlass/" in source.text or b'"cutlass/' in source.text for source in recipe.sources)


def _cgroups(controller: str) -> list[str]:
    """Return this process's cgroup folders (v1 or v2) and all their parents, since any of them may set a limit."""
    folders = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [part for part in path.split("/") if part]
            folders += [os.path.join("/sys/fs/cgroup", controllers, *parts[:end]) for end in range(len(parts) + 1)]
    return folders


def _numbers(folder: str, name: str) -> list[int]:
    """Return the numbers in a control file. The list is empty if the file is missing, or says `max` or -1."""
    words = _read(os.path.join(folder, name)).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _field(path: str, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
