"""Turns the log of a compiler's file accesses into the list of inputs that a cache entry depends on.

A path's *state* is its content digest, or a marker such as ABSENT. Its *stamp* is its device, inode, size and times.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Mapping, Set
from typing import Any

from kilnjit._build import clock_macros, twin_headers
from kilnjit._model import relocation
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, threads
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.observation import Observation
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit._toolchains.workspace import BINARY_SUFFIX

# Parallel builds read mostly the same headers. Digests are memoised, so with this lock each file is hashed only once.
_digesting = threads.Lock()


class ObservedInputs:
    """The state and the stamp of every path that one compile accessed.

    If some accesses may have been missed, `blind_spot` says why. If a source file no longer matches the text in the
    recipe, `edited_source` is its path.
    """

    def __init__(self, observation: Observation, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self._recipe = recipe
        self._links = {**recipe.links, **toolchain.links}
        self.blind_spot = observation.blind_spot
        sources = {}
        if len(recipe.sources) == 1:  # Several sources would have been compiled earlier, leaving only the link.
            sources = {source.path: source for source in recipe.sources if source.is_file}

        # Classify each path by what the build depends on: the path's content, its existence, or its absence.
        tools = self._without_toolchain_files(observation.tools, toolchain)
        self._read = observation.read | {*recipe.files, *sources}
        only_found = observation.found - self._read - tools - observation.listed
        only_found = self._without_toolchain_files(only_found, toolchain)
        # `#pragma once` skips a header that was already read under another path. Track the skipped path's content too.
        self._read |= self._same_files(only_found, self._read)
        folders = {path for path in only_found if os.path.isdir(self._real(path))}
        self._present = only_found - folders - self._read
        observation.shorten_missing(self._links)
        self._missing = observation.missing
        self._by_content = sorted(self._read | tools | observation.listed)
        aliases = self._folder_aliases(folders, settings)

        # Stamp the files, digest them, and stamp them again. The two stamps differ if a file changed meanwhile.
        paths = [*self._by_content, *self._present, *aliases, *self._missing]
        packed = file_state.stamps(paths, self._links)
        self.stamps = dict(zip(paths, file_state.split(packed), strict=True))
        self._trusted_stamps = dict(zip(paths, file_state.split(file_state.trusted(packed)), strict=True))
        self.state = dict.fromkeys(self._missing, file_state.ABSENT)
        self.state |= dict.fromkeys(self._present, file_state.PRESENT)
        self.state |= aliases
        self.state |= {path: file_state.listing_state(self._real(path)) for path in observation.listed}
        self.state |= {path: file_state.TOOL + file_state.digest_file(self._real(path)) for path in tools}
        with _digesting.held():
            self.state |= {path: file_state.digest_file(self._real(path)) for path in self._read}
        self._stamps_afterwards = file_state.split(file_state.stamps(self._by_content, self._links))

        if special_files := [path for path in self._read if self.state[path] == file_state.PRESENT]:
            self.blind_spot = f"{self._real(special_files[0])} is not a regular file"
        self.edited_source: str | None = None
        for path, source in sources.items():
            # The cache key already covers the source text, so drop the source from the inputs.
            source_state = self.state.pop(path)
            if source_state != digest(source.text):
                self.edited_source = path
        self.state |= twin_headers.time_states(self.state, self.stamps, toolchain.links)

    def trusted_stamps(self, paths: Iterable[str]) -> bytes:
        """Return the stamps to cache. A very new file gets UNTRUSTED, since another edit might not alter its stamp."""
        return b"".join(self._trusted_stamps.get(path, file_state.UNTRUSTED) for path in paths)

    def is_reliable(self, start: int) -> bool:
        """Say whether `state` is complete, and no input has changed since the compile began at `start`."""
        return not (self.blind_spot or self.changed_since(start, {}))

    def why_timed(self, settings: Settings, earlier_stages: Iterable[Mapping[str, str]] = ()) -> str:
        """Return a message if this compile or `earlier_stages` of the build use __DATE__ or the like, else ""."""
        header_path = settings.header_path
        states = {path: state for inputs in (self.state, *earlier_stages) for path, state in inputs.items()}
        headers = {
            self._real(path): state
            for path, state in states.items()
            if file_state.is_content(state)
            and relocation.is_user_file(path, self._recipe, header_path)
            and not re.search(BINARY_SUFFIX, path)
        }
        return clock_macros.why_uncacheable(self._recipe, headers, settings)

    def changed_since(self, start: int, earlier_stamps: Mapping[str, bytes]) -> str | None:
        """Return a path that may have changed since `start`, or None. `earlier_stamps` were taken before `start`."""
        # The stamp of a path that does not exist is all zeros.
        for path in self._missing:
            if any(self.stamps[path]):
                return path
        for path in self._present:
            if not any(self.stamps[path]):
                return path
        for path, stamp_afterwards in zip(self._by_content, self._stamps_afterwards, strict=True):
            stamp = self.stamps[path]
            if stamp != stamp_afterwards or not any(stamp):
                return path
            if stamp != earlier_stamps.get(path) and file_state.changed_since(stamp, start):
                return path
        without_earlier_stamp = (path for path in self._read if path not in earlier_stamps)
        return _moved_since(without_earlier_stamp, self._recipe, start)

    def _real(self, path: str) -> str:
        return resolve(path, self._links)

    def _same_files(self, paths: Set[str], others: Iterable[str]) -> set[str]:
        """Return the members of `paths` that are the same file as one of `others`, whatever their names."""
        known = set(file_state.identities(others, self._links)) - {b""}
        identities = file_state.identities(paths, self._links)
        return {path for path, identity in zip(paths, identities, strict=True) if identity in known}

    def _without_toolchain_files(self, paths: Set[str], toolchain: Toolchain[Any]) -> set[str]:
        """Drop the toolchain's programs. The cache key covers their content, and their location must not matter."""
        absolute_paths = {path for path in paths if path[0] == "/"}
        return set(paths) - self._same_files(absolute_paths, toolchain.files)

    def _folder_aliases(self, folders: Set[str], settings: Settings) -> dict[str, str]:
        """Return states that record which folder paths are aliases of the same user folder.

        A compiler removes duplicates from its search path, so the result may change if two paths stop being aliases.
        """
        groups: dict[bytes, list[str]] = {}
        for folder, identity in zip(folders, file_state.identities(folders, self._links), strict=True):
            groups.setdefault(identity, []).append(folder)
        state: dict[str, str] = {}
        for group in map(sorted, groups.values()):
            has_user_folder = any(
                folder.partition("/")[0] in self._recipe.links or folder in settings.header_path for folder in group
            )
            if has_user_folder and len(group) > 1:
                # Link the aliases in a ring: each refers to the previous one, and the first refers to the last.
                state |= {folder: file_state.SAME_AS + group[index - 1] for index, folder in enumerate(group)}
        return state


def _moved_since(paths: Iterable[str], recipe: Recipe, start: int) -> str | None:
    """Return a parent folder or symbolic link of the user's files that was replaced after `start`, or None.

    The files' own timestamps cannot reveal a replaced folder, because the new folder may contain old files.
    """
    links = recipe.links
    user_files = {real for path in paths if (real := resolve(path, links)) != path}
    real_folders = map(os.path.realpath, {os.path.dirname(file) for file in user_files})
    on_the_way: set[str] = set()
    for path in (*user_files, *real_folders):
        while path not in on_the_way and len(path) > 1:
            on_the_way.add(path)
            path = os.path.dirname(path)
    for path in on_the_way:
        try:
            status = os.lstat(path)
        except OSError:
            continue
        # Renaming a folder sets only its ctime, whereas adding a file to it sets its mtime too.
        was_renamed = status.st_ctime_ns != status.st_mtime_ns
        if status.st_ctime_ns > start and (stat.S_ISLNK(status.st_mode) or was_renamed):
            return path
    return None
