"""Keeps a large file that a build has made, such as a precompiled header, as the attachment of a cache entry."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from kilnjit._build.observed_inputs import ObservedInputs
from kilnjit._cache import entries, eviction
from kilnjit._cache.layout import ENTRIES, last_used, list_folder
from kilnjit._cache.store import Store, make_key
from kilnjit._model.artifact import Artifact, Report
from kilnjit._model.recipe import Recipe
from kilnjit._system.settings import Settings
from kilnjit._toolchains.observation import Observation
from kilnjit._toolchains.toolchain import Toolchain

# Each edit of a source makes a new file. Only this many are kept for one name, so that they do not evict the binaries.
_MAX_PER_NAME = 3
_MAX_SHARE_OF_CACHE = 0.1


class LargeFileEntry:
    def __init__(self, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self._recipe = recipe
        self._toolchain = toolchain
        self._store = Store(settings)
        self._key = make_key(recipe, toolchain.identity, toolchain.links)

    def claim(self) -> contextlib.AbstractContextManager[object]:
        return self._store.claim(self._key.name, self._recipe.label)

    def restore(self, path: str) -> bytes | None:
        artifact = self._store.find(self._key)
        if not (artifact and artifact.path):
            return None
        folder = os.path.dirname(artifact.path)
        try:
            entries.copy_attachment(folder, path)
        except entries.DamagedError as damage:
            if os.path.isdir(folder):
                self._store.discard(folder, str(damage))
            return None
        except (entries.OtherFormatError, OSError):
            return None
        return artifact.binary

    def store(self, path: str, description: bytes, seen: Observation, start_ns: int) -> None:
        settings = self._store.settings
        if os.path.getsize(path) > _MAX_SHARE_OF_CACHE * settings.cache_bytes:
            return
        observed = ObservedInputs(seen, self._recipe, self._toolchain, settings)
        if observed.blind_spot or observed.changed_since(start_ns, {}) or observed.why_timed(settings):
            return
        folders = [
            folder for key in self._store.related_keys(self._key) for folder in list_folder(key, entries.FOLDER_NAME)
        ]
        self._remove(sorted(folders, key=last_used, reverse=True)[_MAX_PER_NAME - 1 :])
        inputs = dict(sorted(observed.state.items()))
        stamps = b"".join(observed.trusted_stamps[name] for name in inputs)
        artifact = Artifact(description, ".json", Report(), inputs, self._key.links)
        seconds = (time.time_ns() - start_ns) / 1e9
        self._store.publish(self._key, artifact, stamps, "later builds can start from it", seconds, attachment=path)

    def discard(self) -> None:
        self._remove(list(self._store.entry_folders(self._key)))

    def _remove(self, folders: list[str]) -> None:
        root = self._store.roots.written_without_fallback()
        for folder in folders:
            if root and folder.startswith(f"{root}/{ENTRIES}/"):
                eviction.remove_entry(root, folder)
