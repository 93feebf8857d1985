"""Names the cause of a build: this header, this flag, this compiler."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from kilnjit._cache import entries
from kilnjit._cache.layout import last_used, list_folder
from kilnjit._cache.store import Key, Store
from kilnjit._recipe.recipe import LINK_PREFIX, TEXT_FOLDER
from kilnjit._system import file_state
from kilnjit._system.paths import resolve

_MAX_RELATIVES = 64  # Enough for one source's option sets. Thousands of generated sources may share a name.


def why_built(store: Store, key: Key) -> str:
    if damage := store.damage(key):
        return f"its cache entry was damaged: {damage}"
    for folder, manifest in _manifests(store.entry_folders(key)):
        if changed := store.first_change(folder, manifest.inputs, key.links):
            return describe_change(changed, manifest.inputs[changed], key.links)
    folders = re.findall(rf"source ({LINK_PREFIX}\d+)/", "\n".join(key.facts))
    newest = sorted(store.related_keys(key)[:_MAX_RELATIVES], key=last_used, reverse=True)
    for _, manifest in _manifests(folder for path in newest for folder in list_folder(path, entries.NAME)):
        # A file of the same name in another folder is not an earlier version of this one.
        if any(manifest.links.get(link) != key.links[link] for link in folders):
            continue
        if found := differences(manifest.facts, key.facts, {**manifest.links, **key.links}):
            return found
    return "it is not in the cache"


def describe_change(path: str, was: str, links: Mapping[str, str]) -> str:
    real = resolve(path, links)
    verb = "appeared" if was == file_state.ABSENT else "changed" if os.path.exists(real) else "is gone"
    return f"{real} {verb}"


def _manifests(folders: Iterable[str]) -> Iterable[tuple[str, entries.Manifest]]:
    for folder in folders:
        with contextlib.suppress(entries.DamagedError, entries.OtherFormatError, OSError):
            yield folder, entries.read_manifest(folder)


def differences(old: Mapping[str, str], new: Mapping[str, str], links: Mapping[str, str]) -> str:
    found = []
    for name in {**new, **old}:
        before, after = old.get(name, ""), new.get(name, "")
        if before == after or (name.startswith("source ") and not after):
            continue
        if name.startswith("source "):
            found.append(f"{name} changed")
            continue
        added = [word for word in after.splitlines() if word not in before.splitlines()]
        removed = [word for word in before.splitlines() if word not in after.splitlines()]
        parts = [f"{verb} {' '.join(words)}" for verb, words in (("now", added), ("no longer", removed)) if words]
        found.append(f"{name} changed: {', '.join(parts) or 'another order'}")
    return _with_real_paths("; ".join(found), links)


def _with_real_paths(text: str, links: Mapping[str, str]) -> str:
    return re.sub(rf"{LINK_PREFIX}\d+", lambda link: links.get(link[0], link[0]), text.replace(f"{TEXT_FOLDER}/", ""))
