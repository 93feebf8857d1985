"""Measures a cache folder (a *root*), and evicts the least recently used items to enforce the size limits.

Walking a large cache after each build would be slow, so a running total (`ledger.py`) decides when to prune.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._cache import entries, folders, ledger, locks
from kilnjit._cache.folders import last_used, list_folder, stamps_prefix
from kilnjit._system import scratch
from kilnjit._system.settings import Settings

# An automatic prune shrinks the cache to this fraction of its limits, so that the next build need not prune again.
PRUNE_TO = 0.9
_MAX_LEDGER_BYTES = 4096
_ALWAYS_IN_USE = float("inf")  # An item with this time of last use is evicted after all others.
_SOURCE_FOLDER_NAME = r"[\w.+-]+"  # Matches a source's file name, such as "add.cu".
_SIDE_FOLDER_NAME = r".+-[0-9a-f]{32}"  # Matches "<label>-<digest>".


class Item(NamedTuple):
    """Files that are evicted together.

    An item is an entry with its hints (small files that speed up look-ups), hints alone, or a dump or source folder.
    """

    used: float
    entry_folder: str | None
    other_paths: list[str]
    size: int
    files: int


class Pruned(NamedTuple):
    entries: int
    size: int
    leftovers: int


def entry_folders(root: str) -> Iterator[str]:
    for source_folder in list_folder(f"{root}/{folders.ENTRIES}", _SOURCE_FOLDER_NAME):
        if os.path.islink(source_folder):
            continue
        for key in list_folder(source_folder, folders.KEY_NAME):
            yield from list_folder(key, entries.FOLDER_NAME)


def measure(paths: list[str]) -> tuple[int, int]:
    sizes = []
    for path in paths:
        with contextlib.suppress(OSError):
            sizes.append(os.lstat(path).st_size)
    return sum(sizes), len(sizes)


def enforce_limits(root: str, settings: Settings, spare: str) -> None:
    """Prune if the ledger's total exceeds a limit or is unreadable. `spare` is the folder of an entry to keep."""
    max_bytes = settings.cache_bytes
    max_files = settings.cache_files
    try:
        with open(f"{root}/{folders.HINTS}/{ledger.FILE_NAME}", "rb") as file:
            records = file.read()
        sizes, file_counts = zip(*ledger.RECORD.iter_unpack(records), strict=True)
    except (OSError, ValueError, struct.error):
        prune(root, max_bytes, max_files, spare=spare)
        return
    size = sum(sizes)
    files = sum(file_counts)
    if not (0 <= size <= max_bytes and 0 <= files < max_files):
        prune(root, int(max_bytes * PRUNE_TO), int(max_files * PRUNE_TO), spare=spare)
    elif len(records) > _MAX_LEDGER_BYTES:
        ledger.restart(root, size, files)


def prune(root: str, max_bytes: int, max_files: int, spare: str | None = None) -> Pruned:
    """Evict the least recently used items until both limits hold, and remove what killed builds have left.

    A build passes its new entry as `spare`. The prune then keeps that entry, and the hints that cache hits depend on.
    """
    leftovers = scratch.sweep(f"{root}/{folders.STAGING}") + _sweep_locks(root)
    items = sorted(_list_items(root), key=lambda item: item.used)
    initial_size = sum(item.size for item in items)
    size = initial_size
    files = sum(item.files for item in items)
    evicted = 0
    for item in items:
        if size <= max_bytes and files < max_files:  # `<` leaves room for the ledger file.
            break
        if folder := item.entry_folder:
            if folder == spare or _is_other_format(folder):
                continue
            if not remove_entry(root, folder):
                continue
            evicted += 1
        elif spare and item.used == _ALWAYS_IN_USE:
            continue
        for path in item.other_paths:
            scratch.remove(path)
        size -= item.size
        files -= item.files
    ledger.restart(root, size, files)
    return Pruned(evicted, initial_size - size, leftovers)


def remove_entry(root: str, folder: str) -> bool:
    """Remove an entry, and return whether that worked. Rename it first, so that no reader sees a partial entry."""
    renamed = f"{root}/{folders.STAGING}/{scratch.name()}"
    try:
        os.makedirs(os.path.dirname(renamed), exist_ok=True)
        os.rename(folder, renamed)
    except OSError:
        return False
    scratch.remove(renamed)
    key_folder = os.path.dirname(folder)
    source_folder = os.path.dirname(key_folder)
    with contextlib.suppress(OSError):  # These folders stay if they hold other entries.
        os.rmdir(key_folder)
        os.rmdir(source_folder)
    return True


def _list_items(root: str) -> list[Item]:
    hint_groups = _group_hints(root)
    items = []
    for folder in entry_folders(root):
        hints = hint_groups.pop(stamps_prefix(folder), [])
        size, files = measure([*list_folder(folder, ".+"), *hints])
        items.append(Item(last_used(folder), folder, hints, size, files))
    for kind in (folders.DUMPS, folders.SOURCES):
        for folder in list_folder(f"{root}/{kind}", _SIDE_FOLDER_NAME):
            size, files = measure(list_folder(folder, ".+"))
            items.append(Item(last_used(folder), None, [folder], size, files))
    for name, hints in hint_groups.items():
        # The remaining "stamps" hints belong to entries in other roots, and are evicted by age. Other hints are few,
        # and every cache hit needs them, so evict them last.
        used = max(map(last_used, hints)) if name.startswith("stamps") else _ALWAYS_IN_USE
        size, files = measure(hints)
        items.append(Item(used, None, hints, size, files))
    return items


def _group_hints(root: str) -> dict[str, list[str]]:
    """Group the "stamps" hints (cached stat results of input files) by entry. Any other hint is its own group."""
    groups: dict[str, list[str]] = {}
    for path in list_folder(f"{root}/{folders.HINTS}", folders.HINT_NAME):
        name = os.path.basename(path)
        if name.startswith("stamps"):
            name = name.rpartition("-")[0]
        groups.setdefault(name, []).append(path)
    return groups


def _is_other_format(folder: str) -> bool:
    try:
        entries.read_manifest(folder)
    except entries.OtherFormatError:
        return True
    except (entries.DamagedError, OSError):
        pass
    return False


def _sweep_locks(root: str) -> int:
    """Remove the lock files of killed builds, and return the count. A running build updates its lock every second."""
    stale = [
        path
        for path in list_folder(f"{root}/{folders.LOCKS}", folders.LOCK_NAME)
        if time.time() - last_used(path) > scratch.ABANDONED_SECONDS or _names_dead_process(path)
    ]
    for path in stale:
        scratch.remove(path)
    return len(stale)


def _names_dead_process(path: str) -> bool:
    if locks.is_held_here(path):  # Do not open it: closing any descriptor would release our POSIX lock.
        return False
    try:
        with open(path, errors="replace") as file:
            holder = re.match(r"process (?P<pid>\d+) on (?P<host>.*)", file.read(locks.MAX_FILE_BYTES))
    except OSError:
        return False
    if not holder or holder["host"] != os.uname().nodename:
        return False
    return not scratch.is_alive(int(holder["pid"]))
