"""Turns what a build was observed to read into the file states that its cache entry depends on."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Mapping, Set
from typing import Any

from kilnjit._backends.observation import Observation
from kilnjit._backends.toolchain import Toolchain
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings


class ObservedInputs:
    """The state of all that one run of a back end was seen to depend on."""

    def __init__(self, observation: Observation, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self._recipe, self._links = recipe, {**recipe.links, **toolchain.links}
        self.blind_spot = observation.blind_spot
        sources = {source.path: source for source in recipe.sources if source.is_file and len(recipe.sources) == 1}
        tools = self._outside_the_key(observation.tools, toolchain)
        self._read = observation.read | {*recipe.files, *sources}
        found = self._outside_the_key(observation.found - self._read - tools - observation.listed, toolchain)
        self._read |= self._same_files(found, self._read)
        folders = {path for path in found if os.path.isdir(self._real(path))}
        self._found = found - folders - self._read
        observation.shorten_missing(self._links)
        self._missing = observation.missing
        self._by_content = sorted(self._read | tools | observation.listed)
        twins = self._twin_folders(folders, settings)

        paths = [*self._by_content, *self._found, *twins, *self._missing]
        packed = file_state.stamps(paths, self._links)
        self.stamps = dict(zip(paths, file_state.split(packed), strict=True))
        self.trusted_stamps = dict(zip(paths, file_state.split(file_state.trusted(packed)), strict=True))
        self.state = (
            dict.fromkeys(self._missing, file_state.ABSENT) | dict.fromkeys(self._found, file_state.PRESENT) | twins
        )
        self.state |= {path: file_state.listing_state(self._real(path)) for path in observation.listed}
        self.state |= {path: file_state.TOOL + file_state.digest_file(self._real(path)) for path in tools}
        self.state |= {path: file_state.digest_file(self._real(path)) for path in self._read}
        self._stamps_afterwards = file_state.split(file_state.stamps(self._by_content, self._links))

        if special := [path for path in self._read if self.state[path] == file_state.PRESENT]:
            self.blind_spot = f"{self._real(special[0])} is not a regular file"
        # The sources are in the key, so they need not be inputs too.
        edited = [path for path, source in sources.items() if self.state.pop(path) != digest(source.text)]
        self.edited_source = edited[0] if edited else None

    def changed_since(self, start: int, earlier: Mapping[str, bytes]) -> str | None:
        """A path that may not be as the compiler saw it. `earlier` has stamps that were taken before `start`."""
        for path in self._missing:
            if any(self.stamps[path]):
                return path
        for path in self._found:
            if not any(self.stamps[path]):
                return path
        for path, afterwards in zip(self._by_content, self._stamps_afterwards, strict=True):
            stamp = self.stamps[path]
            if stamp != afterwards or not any(stamp):
                return path
            if stamp != earlier.get(path) and file_state.changed_since(stamp, start):
                return path
        return _moved_since((path for path in self._read if path not in earlier), self._recipe, start)

    def _real(self, path: str) -> str:
        return resolve(path, self._links)

    def _same_files(self, paths: Set[str], others: Iterable[str]) -> set[str]:
        """Those of `paths` that are one of `others` by another name, as when `#pragma once` has skipped a header."""
        known = set(file_state.identities(others, self._links)) - {b""}
        identities = file_state.identities(paths, self._links)
        return {path for path, identity in zip(paths, identities, strict=True) if identity in known}

    def _outside_the_key(self, paths: Set[str], toolchain: Toolchain[Any]) -> set[str]:
        """The key has the toolchain's own programs by content, so that they can be in another place."""
        return set(paths) - self._same_files({path for path in paths if path[0] == "/"}, toolchain.files)

    def _twin_folders(self, folders: Set[str], settings: Settings) -> dict[str, str]:
        """A compiler searches only one of two folders that are the same, so it matters that they stay the same."""
        groups: dict[bytes, list[str]] = {}
        for folder, identity in zip(folders, file_state.identities(folders, self._links), strict=True):
            groups.setdefault(identity, []).append(folder)
        state: dict[str, str] = {}
        for group in map(sorted, groups.values()):
            is_user_file = any(
                folder.partition("/")[0] in self._recipe.links or folder in settings.header_path for folder in group
            )
            if is_user_file and len(group) > 1:
                state |= {folder: file_state.SAME_AS + group[index - 1] for index, folder in enumerate(group)}
        return state


def _moved_since(paths: Iterable[str], recipe: Recipe, start: int) -> str | None:
    """A link or folder on the way to the user's files that was swapped for another. Old files show no sign of it."""
    links, steps = recipe.links, set[str]()
    files = {real for path in paths if (real := resolve(path, links)) != path}
    for real in (*files, *map(os.path.realpath, {os.path.dirname(file) for file in files})):
        while real not in steps and len(real) > 1:
            steps.add(real)
            real = os.path.dirname(real)
    for step in steps:
        try:
            status = os.lstat(step)
        except OSError:
            continue
        # Renaming a folder sets its ctime alone; adding a file to it sets its mtime too.
        if status.st_ctime_ns > start and (stat.S_ISLNK(status.st_mode) or status.st_ctime_ns != status.st_mtime_ns):
            return step
    return None
