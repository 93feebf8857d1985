"""Explains why a build is needed, by naming the header, flag or compiler that has changed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from kilnjit._cache import entries, fact_changes
from kilnjit._cache.folders import last_used, list_folder
from kilnjit._cache.store import Key, Store
from kilnjit._model.recipe import LINK_PREFIX, TEXT_FOLDER
from kilnjit._system import file_state
from kilnjit._system.paths import resolve

# Enough for all the option sets of one source. Without a limit, thousands of generated sources might be compared.
_MAX_RELATED_KEYS = 64


def why_built(store: Store, key: Key) -> str:
    """Say why the cache cannot serve this key, by comparing it with the entries that are most like it."""
    if damage := store.damage(key):
        return f"its cache entry was damaged: {damage}"
    for folder, info in _readable(store.entry_folders(key)):
        if changed := store.first_change(folder, info.inputs, key.links):
            return describe_change(changed, info.inputs[changed], key.links)

    # A source's fact is named like "source _kj0/add.cu".
    source_links = re.findall(rf"source ({LINK_PREFIX}\d+)/", "\n".join(key.facts))
    related_keys = sorted(store.related_keys(key)[:_MAX_RELATED_KEYS], key=last_used, reverse=True)
    related_entries = (folder for path in related_keys for folder in list_folder(path, entries.FOLDER_NAME))
    for _, info in _readable(related_entries):
        # A file of the same name in another folder is not an earlier version of this one.
        if any(info.links.get(link) != key.links[link] for link in source_links):
            continue
        if found := differences(info.facts, key.facts, {**info.links, **key.links}):
            return found
    return "it is not in the cache"


def describe_change(path: str, old_state: str, links: Mapping[str, str]) -> str:
    real = resolve(path, links).removesuffix("/.")
    if old_state == file_state.ABSENT:
        return f"{real} appeared"
    if old_state.startswith(file_state.LISTING):
        return f"the names in {real} changed"
    if old_state.startswith(file_state.SAME_AS):
        return f"{real} is no longer the same folder as {resolve(old_state.removeprefix(file_state.SAME_AS), links)}"
    return f"{real} changed" if os.path.exists(real) else f"{real} is gone"


def differences(old: Mapping[str, str], new: Mapping[str, str], links: Mapping[str, str]) -> str:
    """Describe how the facts of two keys differ, as in "the flags changed: now -O3 is given instead of -O2"."""
    return _with_real_paths("; ".join(fact_changes.describe(old, new)), links)


def _readable(folders: Iterable[str]) -> Iterable[tuple[str, entries.EntryInfo]]:
    for folder in folders:
        with contextlib.suppress(entries.DamagedError, entries.OtherFormatError, OSError):
            yield folder, entries.read_manifest(folder)


def _with_real_paths(text: str, links: Mapping[str, str]) -> str:
    text = text.replace(f"{TEXT_FOLDER}/", "")
    return re.sub(rf"{LINK_PREFIX}\d+", lambda link: links.get(link[0], link[0]), text)
