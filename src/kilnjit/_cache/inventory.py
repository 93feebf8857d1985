"""Lists, verifies and prunes whole cache folders (*roots*), for the `kilnjit cache` commands."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from kilnjit._cache import entries, eviction, explain, ledger
from kilnjit._cache.folders import DUMPS, ENTRIES, HINTS, LOCKS, SOURCES, STAGING, last_used, list_folder
from kilnjit._cache.roots import Roots
from kilnjit._system import file_state, scratch, trust
from kilnjit._system.settings import Settings


@dataclass(frozen=True)
class Listed:
    """One cache entry in a listing. `info` is None if the entry is damaged or `foreign`."""

    path: str
    size: int
    used: float
    info: entries.EntryInfo | None
    problem: str = ""
    foreign: bool = False  # The entry has the format of another version of kilnjit.


def roots_in_use(settings: Settings) -> list[str]:
    """Return the roots to read. If the primary root is not writable, include the temporary roots used instead."""
    roots = Roots(settings)
    if roots.first is None or (os.path.exists(roots.first) and not os.access(roots.first, os.W_OK)):
        roots.read += [root for root in roots.fallbacks() if os.path.isdir(root) and not trust.why_not_private(root)]
    return roots.read


def listing(settings: Settings, verify: bool = False) -> Iterator[Listed]:
    for root in roots_in_use(settings):
        for folder in eviction.entry_folders(root):
            size, _ = eviction.measure(list_folder(folder, ".+"))
            used = last_used(folder)
            try:
                info = entries.read_manifest(folder)
                if verify:
                    for name in info.files:
                        entries.read_file(folder, info, name)
            except entries.OtherFormatError:
                yield Listed(folder, size, used, None, foreign=True)
            except (entries.DamagedError, OSError) as error:
                if os.path.exists(folder):
                    yield Listed(folder, size, used, None, str(error))
            else:
                yield Listed(folder, size, used, info)


def change_since(info: entries.EntryInfo) -> str | None:
    """Describe an input file that has changed, or return None. Each file is checked at its build-time path."""
    source_digests = {}
    for name, fact in info.facts.items():
        # `facts` holds the parts of the cache key. For a source, it maps "source _kj0/add.cu" to "<language> <digest>".
        if name.startswith("source "):
            path = name.removeprefix("source ")
            if path.partition("/")[0] in info.links:
                source_digests[path] = fact.split()[-1]
    state = {**source_digests, **info.inputs}
    changed, _ = file_state.first_change(state, info.links, b"")
    if not changed:
        return None
    return explain.describe_change(changed, state[changed], info.links)


def prune(settings: Settings, max_bytes: int, max_files: int) -> eviction.Pruned:
    """Prune only the writable root. If `max_files` is 0, also remove its empty folders and the record of its size."""
    leftovers = sum(map(scratch.sweep, settings.temp_folders))
    root = Roots(settings).first or next(iter(roots_in_use(settings)), None)
    if root is None or not os.path.isdir(f"{root}/{ENTRIES}"):
        return eviction.Pruned(0, 0, leftovers)
    pruned = eviction.prune(root, max_bytes, max_files)
    if not max_files:
        scratch.remove(f"{root}/{HINTS}/{ledger.FILE_NAME}")
        for name in (ENTRIES, HINTS, LOCKS, STAGING, DUMPS, SOURCES):
            with contextlib.suppress(OSError):  # A folder that is not empty stays.
                os.rmdir(f"{root}/{name}")
    return pruned._replace(leftovers=pruned.leftovers + leftovers)
