"""Names the cause of a build: this header, this flag, this compiler."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from kilnjit import inputs
from kilnjit.cache import entries
from kilnjit.cache.store import Key, Store, last_used, list_folder
from kilnjit.recipe import LINK_PREFIX, TEXT_FOLDER, resolve

_MAX_RELATIVES = 64  # Enough for one source's option sets. Thousands of generated sources may share a name.


def why_built(store: Store, key: Key) -> str:
    if store.damage:
        return f"its cache entry was damaged: {store.damage}"
    for folder, manifest in _manifests(store.states(key)):
        if changed := store.first_change(folder, manifest.inputs, key.anchors):
            return describe_change(changed, manifest.inputs[changed], key.anchors)
    folders = re.findall(rf"source ({LINK_PREFIX}\d+)/", "\n".join(key.facts))
    newest = sorted(store.relatives(key)[:_MAX_RELATIVES], key=last_used, reverse=True)
    for _, manifest in _manifests(folder for path in newest for folder in list_folder(path, entries.NAME)):
        # A file of the same name in another folder is not an earlier version of this one.
        if any(manifest.anchors.get(link) != key.anchors[link] for link in folders):
            continue
        if found := differences(manifest.facts, key.facts, {**manifest.anchors, **key.anchors}):
            return found
    return "it is not in the cache"


def describe_change(path: str, was: str, anchors: Mapping[str, str]) -> str:
    real = resolve(path, anchors)
    verb = "appeared" if was == inputs.ABSENT else "changed" if os.path.exists(real) else "is gone"
    return f"{real} {verb}"


def _manifests(folders: Iterable[str]) -> Iterable[tuple[str, entries.Manifest]]:
    for folder in folders:
        with contextlib.suppress(entries.DamagedError, entries.OtherFormatError, OSError):
            yield folder, entries.read_manifest(folder)


def differences(old: Mapping[str, str], new: Mapping[str, str], anchors: Mapping[str, str]) -> str:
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
    return _with_real_paths("; ".join(found), anchors)


def _with_real_paths(text: str, anchors: Mapping[str, str]) -> str:
    return re.sub(rf"{LINK_PREFIX}\d+", lambda link: anchors.get(link[0], link[0]), text.replace(f"{TEXT_FOLDER}/", ""))
