"""How many compilers this process may run at once."""

from __future__ import annotations

import math
import os

from kilnjit import _backends
from kilnjit._recipe.recipe import Recipe
from kilnjit._system.settings import Settings


def bytes_for(recipe: Recipe) -> int:
    """What one compiler is taken to need. Heavy CUTLASS variants reach 3 to 8 GB under nvcc."""
    if any("CUTLASS_" in flag for flag in recipe.preprocessor) or any(
        b"<cutlass/" in s.text or b'"cutlass/' in s.text for s in recipe.sources
    ):
        return 8 << 30
    has_libraries = any(flag.startswith(("-I", "-isystem")) for flag in (*recipe.preprocessor, *recipe.flags))
    return _backends.get(recipe.backend).memory_with_libraries() if has_libraries else 1 << 30


def limit(settings: Settings, bytes_each: int, asked: int | None = None) -> int:
    """At least one, and otherwise within MAX_JOBS, the cores (unless a number was given) and the free memory."""
    ceiling = settings.number("MAX_JOBS")
    wanted = min(asked or ceiling or usable_cores(), ceiling or math.inf)
    return int(max(1, min(wanted, free_memory() // bytes_each)))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        in_version_1 = _numbers(folder, "cpu.cfs_quota_us") + _numbers(folder, "cpu.cfs_period_us")
        quota = _numbers(folder, "cpu.max") or in_version_1
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory() -> int:
    free = _field("/proc/meminfo", "MemAvailable:") * 1024 or 1 << 62
    for folder in _cgroups("memory"):
        limits = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        used = _numbers(folder, "memory.current") or _numbers(folder, "memory.usage_in_bytes")
        if limits:  # Cached file pages count as used, but give way.
            free = min(free, limits[0] - sum(used) + _field(os.path.join(folder, "memory.stat"), "inactive_file"))
    return free


def _cgroups(controller: str) -> list[str]:
    """This process's cgroup folders, of version 1 or 2, and those above: each may have a limit."""
    folders = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [part for part in path.split("/") if part]
            folders += [os.path.join("/sys/fs/cgroup", controllers, *parts[:end]) for end in range(len(parts) + 1)]
    return folders


def _numbers(folder: str, name: str) -> list[int]:
    """A control file's numbers. None if it is missing or says `max` or -1."""
    words = _read(os.path.join(folder, name)).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _field(path: str, name: str) -> int:
    return next((int(line.split()[1]) for line in _read(path).splitlines() if line.split()[:1] == [name]), 0)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
