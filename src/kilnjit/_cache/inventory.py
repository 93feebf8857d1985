"""Looks over whole roots, for the `kilnjit cache` commands."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from kilnjit._cache import entries, eviction, explain, ledger
from kilnjit._cache.layout import DUMPS, ENTRIES, HINTS, LOCKS, SOURCES, STAGING, last_used, list_folder
from kilnjit._cache.roots import Roots, why_untrusted
from kilnjit._system import file_state, scratch
from kilnjit._system.settings import Settings


@dataclass(frozen=True)
class Listed:
    path: str
    size: int
    used: float
    manifest: entries.Manifest | None
    problem: str = ""
    foreign: bool = False  # Of another format.


def roots_in_use(settings: Settings) -> list[str]:
    """The roots that are read, with the fallback if the first cannot be written."""
    roots = Roots(settings)
    if roots.first is None or (os.path.exists(roots.first) and not os.access(roots.first, os.W_OK)):
        roots.read += [root for root in roots.fallbacks() if os.path.isdir(root) and not why_untrusted(root)]
    return roots.read


def listing(settings: Settings, verify: bool = False) -> Iterator[Listed]:
    for root in roots_in_use(settings):
        for folder in eviction.entry_folders(root):
            size, used = eviction.measure(list_folder(folder, ".+"))[0], last_used(folder)
            try:
                manifest = entries.read_manifest(folder)
                for name in manifest.files if verify else ():
                    entries.read_file(folder, manifest, name)
            except entries.OtherFormatError:
                yield Listed(folder, size, used, None, foreign=True)
            except (entries.DamagedError, OSError) as error:
                if os.path.exists(folder):
                    yield Listed(folder, size, used, None, str(error))
            else:
                yield Listed(folder, size, used, manifest)


def change_since(manifest: entries.Manifest) -> str | None:
    """What has changed since an entry was built, in the place where it was built."""
    sources = {
        name.removeprefix("source "): fact.split()[-1]
        for name, fact in manifest.facts.items()
        if name.startswith("source ") and name.removeprefix("source ").partition("/")[0] in manifest.links
    }
    state = {**sources, **manifest.inputs}
    changed, _ = file_state.first_change(state, manifest.links, b"")
    return changed and explain.describe_change(changed, state[changed], manifest.links)


def prune(settings: Settings, max_bytes: int, max_files: int) -> eviction.Pruned:
    """Only the written root is ever changed."""
    leftovers = sum(map(scratch.sweep, settings.temp_folders))
    root = Roots(settings).first or next(iter(roots_in_use(settings)), None)
    if root is None or not os.path.isdir(f"{root}/{ENTRIES}"):
        return eviction.Pruned(0, 0, leftovers)
    pruned = eviction.prune(root, max_bytes, max_files)
    if not max_files:
        scratch.remove(f"{root}/{HINTS}/{ledger.LEDGER}")
        for name in (ENTRIES, HINTS, LOCKS, STAGING, DUMPS, SOURCES):
            _remove_if_empty(f"{root}/{name}")
    return pruned._replace(leftovers=pruned.leftovers + leftovers)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
