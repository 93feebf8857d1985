"""Keeps the files that single stages of a build make, so that other builds can start from them.

A stage's entry is an ordinary cache entry, so it goes stale and is evicted like any other. It is never sent to the
remote tier or put in a bundle, because those need only finished binaries.
"""

from __future__ import annotations

import io
import tarfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from kilnjit._build.large_files import LargeFileEntry
from kilnjit._build.observed_inputs import ObservedInputs
from kilnjit._cache.store import Key, Store, make_key
from kilnjit._model.artifact import Artifact, Report
from kilnjit._model.recipe import STAGE, TEXT_FOLDER, Recipe, Source
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit._toolchains.workspace import Workspace

# These facts of a toolchain say how a build is linked, or which stages it has. No stage depends on them.
_ONLY_OF_WHOLE_BUILD = ("toolkit folder", "route")


class StageCache:
    """The stages of one compile. `inputs` has the state of the files that each of those stages depends on."""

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
                    self._make(workspace, recipe, key, store, files, make)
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
        self,
        workspace: Workspace,
        recipe: Recipe,
        key: Key,
        store: Store,
        files: Sequence[str],
        make: Callable[[Workspace], object],
    ) -> None:
        start = time.time_ns()
        branch = workspace.branch()
        make(branch)
        workspace.log += branch.log
        observed = ObservedInputs(branch.observation(), recipe, self._toolchain, self._settings)
        is_timed = observed.why_timed(self._settings, self.inputs)
        if is_timed or observed.blind_spot or observed.changed_since(start, {}):
            # The stage is not stored. The whole build takes on its inputs, and deals with the problem as its own.
            workspace.observation().add(branch.observation())
            return
        inputs = dict(sorted(observed.state.items()))
        artifact = Artifact(_pack(workspace, files), ".tar", Report(log=branch.log), inputs, key.links)
        stamps = b"".join(observed.trusted_stamps[path] for path in inputs)
        seconds = (time.time_ns() - start) / 1e9
        store.publish(key, artifact, stamps, f"{workspace.recipe.label} needed it", seconds)
        workspace.inherit([artifact])
        self.inputs.append(inputs)


def _recipe_of_stage(workspace: Workspace, label: str, facts: object) -> Recipe:
    source = Source(f"{TEXT_FOLDER}/{label}", "", digest_of(facts).encode())
    return Recipe(workspace.recipe.backend, STAGE, (source,), roots=workspace.recipe.roots)


def _pack(workspace: Workspace, files: Sequence[str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in files:
            archive.add(workspace.real(name), name)
    return buffer.getvalue()
