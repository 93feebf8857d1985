"""How much a root holds, and the eviction that keeps it within its limits.

Walking a large cache at each build would be slow, so each addition appends its size to a ledger. The ledger only
decides when to look: a prune measures the real thing, and starts the ledger again.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._cache import entries, layout, locks
from kilnjit._cache.layout import (
    DUMPS,
    ENTRIES,
    HINTS,
    KEY_NAME,
    LOCK_NAME,
    LOCKS,
    SOURCES,
    STAGING,
    last_used,
    list_folder,
    stamps_prefix,
)
from kilnjit._cache.ledger import LEDGER, RECORD, restart
from kilnjit._system import scratch
from kilnjit._system.settings import Settings

HEADROOM = 0.9  # An automatic prune goes this far below the limits, so that the next is not at once.
_MAX_LEDGER_BYTES = 4096


class Item(NamedTuple):
    """What is evicted as one: an entry with its notes, or a note or an extra by itself."""

    used: float
    folder: str | None
    notes: list[str]
    size: int
    files: int


class Pruned(NamedTuple):
    entries: int
    size: int
    leftovers: int


def entry_folders(root: str) -> Iterator[str]:
    for family in list_folder(f"{root}/{ENTRIES}", r"[\w.+-]+"):
        for key in list_folder(family, KEY_NAME) if not os.path.islink(family) else ():
            yield from list_folder(key, entries.NAME)


def measure(paths: list[str]) -> tuple[int, int]:
    sizes = []
    for path in paths:
        with contextlib.suppress(OSError):
            sizes.append(os.lstat(path).st_size)
    return sum(sizes), len(sizes)


def items(root: str) -> list[Item]:
    by_prefix: dict[str, list[str]] = {}
    for note in list_folder(f"{root}/{HINTS}", layout.HINT_NAME):
        name = os.path.basename(note)
        by_prefix.setdefault(name.rpartition("-")[0] if name.startswith("stamps") else name, []).append(note)
    found = []
    for folder in entry_folders(root):
        own = by_prefix.pop(stamps_prefix(folder), [])
        found.append(Item(last_used(folder), folder, own, *measure([*list_folder(folder, ".+"), *own])))
    for kind in (DUMPS, SOURCES):
        for extra in list_folder(f"{root}/{kind}", r".+-[0-9a-f]{32}"):
            found.append(Item(last_used(extra), None, [extra], *measure(list_folder(extra, ".+"))))
    for prefix, paths in by_prefix.items():
        # Stamps of no entry here serve another root's. The other notes are few, and needed for every hit.
        used = max(map(last_used, paths)) if prefix.startswith("stamps") else float("inf")
        found.append(Item(used, None, paths, *measure(paths)))
    return found


def enforce(root: str, settings: Settings, spare: str) -> None:
    """Prune if the ledger is over a limit, or cannot be read."""
    max_bytes, max_files = settings.cache_bytes, settings.cache_files
    try:
        with open(f"{root}/{HINTS}/{LEDGER}", "rb") as file:
            ledger = file.read()
        size, files = map(sum, zip(*RECORD.iter_unpack(ledger), strict=True))
    except (OSError, ValueError, struct.error):
        prune(root, max_bytes, max_files, spare=spare)
        return
    if not (0 <= size <= max_bytes and 0 <= files < max_files):
        prune(root, int(max_bytes * HEADROOM), int(max_files * HEADROOM), spare=spare)
    elif len(ledger) > _MAX_LEDGER_BYTES:
        restart(root, size, files)


def prune(root: str, max_bytes: int, max_files: int, spare: str | None = None) -> Pruned:
    """Evict the least recently used until both limits hold, and sweep up after killed builds."""
    leftovers = scratch.sweep(f"{root}/{STAGING}") + _sweep_locks(root)
    found = sorted(items(root), key=lambda item: item.used)
    start = size = sum(item.size for item in found)
    files, evicted = sum(item.files for item in found), 0
    for item in found:
        if size <= max_bytes and files < max_files:  # The ledger is a file too.
            break
        if item.folder is None and spare and item.used == float("inf"):
            continue
        if item.folder and (
            item.folder == spare or _is_other_format(item.folder) or not remove_entry(root, item.folder)
        ):
            continue
        for note in item.notes:
            scratch.remove(note)
        size, files, evicted = size - item.size, files - item.files, evicted + bool(item.folder)
    restart(root, size, files)
    return Pruned(evicted, start - size, leftovers)


def _is_other_format(folder: str) -> bool:
    with contextlib.suppress(entries.DamagedError, OSError):
        try:
            entries.read_manifest(folder)
        except entries.OtherFormatError:
            return True
    return False


def remove_entry(root: str, folder: str) -> bool:
    """An entry is renamed away first, so that a reader sees all of it or none."""
    grave = f"{root}/{STAGING}/{scratch.name()}"
    try:
        os.makedirs(os.path.dirname(grave), exist_ok=True)
        os.rename(folder, grave)
    except OSError:
        return False
    scratch.remove(grave)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(folder))
        os.rmdir(os.path.dirname(os.path.dirname(folder)))
    return True


def _sweep_locks(root: str) -> int:
    """A killed builder leaves its lock file. A live one touches it every second."""
    stale = [
        path
        for path in list_folder(f"{root}/{LOCKS}", LOCK_NAME)
        if time.time() - last_used(path) > scratch.ABANDONED_SECONDS or _names_dead_process(path)
    ]
    for path in stale:
        scratch.remove(path)
    return len(stale)


def _names_dead_process(path: str) -> bool:
    if locks.is_held_here(path):  # Closing the file would release this process's lock.
        return False
    try:
        with open(path, errors="replace") as file:
            holder = re.match(r"process (\d+) on (.*)", file.read(512))
    except OSError:
        return False
    return bool(holder and holder[2] == os.uname().nodename and not scratch.is_alive(int(holder[1])))
