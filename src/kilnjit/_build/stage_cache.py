"""Caches the intermediate files of a build's stages, so that later builds can skip those stages.

A stage is stored as an ordinary cache entry, with the usual invalidation and eviction. Stages are never uploaded to
the remote cache or put in a prebuilt bundle, since both need only finished binaries.
"""

from __future__ import annotations

import io
import os
import tarfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from kilnjit._build.observed_inputs import ObservedInputs
from kilnjit._cache import entries
from kilnjit._cache.folders import last_used, list_folder
from kilnjit._cache.store import Key, Store, make_key
from kilnjit._model.artifact import Artifact, Report
from kilnjit._model.recipe import STAGE, TEXT_FOLDER, Recipe, Source
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains.observation import Observation
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit._toolchains.workspace import Workspace

# These toolchain properties affect only linking or which stages run, so they are left out of a stage's cache key.
_ONLY_OF_WHOLE_BUILD = ("toolkit folder", "route")
# Each source edit adds a version of a LargeFileEntry. Keep only this many, so that they do not crowd out binaries.
_MAX_PER_NAME = 3
_MAX_SHARE_OF_CACHE = 0.1


class StageCache:
    """Caches the stages of one compile. `inputs` collects the input files of each stage that was used."""

    def __init__(self, toolchain: Toolchain[Any], settings: Settings) -> None:
        self.inputs: list[dict[str, str]] = []
        self._toolchain = toolchain
        self._settings = settings

    def large_file(self, workspace: Workspace, label: str, facts: object) -> LargeFileEntry:
        return LargeFileEntry(_recipe_of_stage(workspace, label, facts), self._toolchain, self._settings)

    def obtain(
        self, workspace: Workspace, label: str, facts: object, files: Sequence[str], make: Callable[[Workspace], object]
    ) -> None:
        recipe = _recipe_of_stage(workspace, label, [facts, files])
        identity = {name: fact for name, fact in self._toolchain.identity.items() if name not in _ONLY_OF_WHOLE_BUILD}
        key = make_key(recipe, identity, self._toolchain.links)
        store = Store(self._settings)
        artifact = store.find(key)
        if not artifact:
            with store.claim(key.name, label):
                artifact = store.find(key)
                if not artifact:
                    self._make(workspace, recipe, key, files, make)
                    return
        with tarfile.open(fileobj=io.BytesIO(artifact.binary), mode="r:") as archive:
            for name in files:
                member = archive.extractfile(name)
                assert member is not None
                workspace.write(name, member.read())
        workspace.log += artifact.report.log
        workspace.inherit([artifact])
        self.inputs.append(artifact.inputs)

    def _make(
        self, workspace: Workspace, recipe: Recipe, key: Key, files: Sequence[str], make: Callable[[Workspace], object]
    ) -> None:
        start = time.time_ns()
        branch = workspace.branch()
        make(branch)
        workspace.log += branch.log
        observed = ObservedInputs(branch.observation(), recipe, self._toolchain, self._settings)
        if observed.why_timed(self._settings, self.inputs) or not observed.is_reliable(start):
            # The stage is uncacheable. Pass its inputs to the whole build, which then reruns or is uncacheable too.
            workspace.observation().add(branch.observation())
            return
        inputs = dict(sorted(observed.state.items()))
        artifact = Artifact(_pack(workspace, files), ".tar", Report(log=branch.log), inputs, key.links)
        seconds = (time.time_ns() - start) / 1e9
        reason = f"{workspace.recipe.label} needed it"
        Store(self._settings).publish(key, artifact, observed.trusted_stamps(inputs), reason, seconds)
        workspace.inherit([artifact])
        self.inputs.append(inputs)


class LargeFileEntry:
    """Keeps a large file, such as a precompiled header, as the attachment of a cache entry."""

    def __init__(self, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self._recipe = recipe
        self._toolchain = toolchain
        self._store = Store(settings)
        self._key = make_key(recipe, toolchain.identity, toolchain.links)

    def claim(self) -> AbstractContextManager[object]:
        return self._store.claim(self._key.name, self._recipe.label)

    def restore(self, path: str) -> bytes | None:
        artifact = self._store.find(self._key)
        if artifact and artifact.path:
            folder = os.path.dirname(artifact.path)
            with self._store.reading(folder):
                entries.copy_attachment(folder, path)
                return artifact.binary
        return None

    def store(self, path: str, description: bytes, seen: Observation, start_ns: int) -> None:
        settings = self._store.settings
        if os.path.getsize(path) > _MAX_SHARE_OF_CACHE * settings.cache_bytes:
            return
        observed = ObservedInputs(seen, self._recipe, self._toolchain, settings)
        if not observed.is_reliable(start_ns) or observed.why_timed(settings):
            return
        keys = self._store.related_keys(self._key)
        folders = [folder for key in keys for folder in list_folder(key, entries.FOLDER_NAME)]
        for folder in sorted(folders, key=last_used, reverse=True)[_MAX_PER_NAME - 1 :]:
            self._store.remove(folder)
        artifact = Artifact(description, ".json", Report(), dict(sorted(observed.state.items())), self._key.links)
        stamps = observed.trusted_stamps(artifact.inputs)
        seconds = (time.time_ns() - start_ns) / 1e9
        self._store.publish(self._key, artifact, stamps, "later builds can start from it", seconds, attachment=path)

    def discard(self) -> None:
        for folder in self._store.entry_folders(self._key):
            self._store.remove(folder)


def _recipe_of_stage(workspace: Workspace, label: str, facts: object) -> Recipe:
    source = Source(f"{TEXT_FOLDER}/{label}", "", digest_of(facts).encode())
    return Recipe(workspace.recipe.backend, STAGE, (source,), roots=workspace.recipe.roots)


def _pack(workspace: Workspace, files: Sequence[str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in files:
            archive.add(workspace.real(name), name)
    return buffer.getvalue()
