"""Runs a back end, records the state of the files that it read, and makes sure that none changed under it.

1. Note the time, and wait until the clock that stamps files has passed it.
2. Compile. Only now is it known which files were read.
3. Stamp them, digest them, and stamp them again.
4. A file last changed before step 1 is as the compiler read it. If another is not, compile again: this time the
   stamps from before and after the compile can be compared, whatever the filesystem's clock says.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence, Set

from kilnjit import backends, inputs, log
from kilnjit.artifact import Artifact
from kilnjit.backends import Toolchain
from kilnjit.backends.observation import Observation
from kilnjit.backends.workspace import Workspace
from kilnjit.errors import CompileError, SourceChangedError
from kilnjit.recipe import Recipe, digest, resolve
from kilnjit.settings import Settings
from kilnjit.sources import UTF16_MARKS

ATTEMPTS = 3
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE


def build(
    recipe: Recipe, toolchain: Toolchain, settings: Settings, objects: Sequence[Artifact]
) -> tuple[Artifact, bytes]:
    """The artifact, and its inputs' stamps. A CompileError is given the state of the inputs, too."""
    anchors = {**recipe.anchors, **toolchain.anchors}
    inherited, _ = inputs.merge(part.inputs for part in objects)
    earlier: dict[str, bytes] = {}
    for _ in range(ATTEMPTS):
        start = time.time_ns()
        with Workspace(recipe, toolchain, settings) as workspace:
            while recipe.roots and 0 <= start - time.clock_gettime_ns(_FILE_CLOCK) < 20_000_000:
                time.sleep(0.0002)
            try:
                output = backends.compile(recipe, toolchain, workspace, objects)
            except CompileError as error:
                _name_utf16_header(error, workspace)
                failed = _Inputs(workspace.observation(), recipe, toolchain, settings)
                if not (failed.blind_spot or failed.changed_since(start, {})):
                    error._inputs = failed.state
                raise
            found = _Inputs(workspace.observation(), recipe, toolchain, settings)

        if found.edited_source:
            raise SourceChangedError(resolve(found.edited_source, anchors))
        state, conflict = inputs.merge([inherited, found.state])
        stamps = b"".join(found.trusted_stamps.get(path, inputs.UNTRUSTED) for path in state)
        artifact = Artifact(output.binary, output.suffix, output.report, state, anchors, output.ptx)
        changed = conflict or found.changed_since(start, earlier)
        if not changed:
            break
        log.info(f"{resolve(changed, anchors)} changed while {recipe.label} was building")
        earlier = found.stamps
    if doubt := f"{resolve(changed, anchors)} keeps changing" if changed else found.blind_spot:
        log.warn_once(doubt, f"{doubt}, so this build of {recipe.label} is not cached.")
    inherited_doubt = next((part.doubt for part in objects if part.doubt), "")
    return artifact._replace(doubt=doubt or inherited_doubt), stamps


def _name_utf16_header(error: CompileError, workspace: Workspace) -> None:
    """A compiler says only that such a file has stray characters."""
    for path in workspace.own_texts().headers:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if os.path.basename(path) in error.log and file.read(2) in UTF16_MARKS:
                error.args = (f"{path} is saved as UTF-16, which compilers cannot read. Save it as UTF-8.",)


class _Inputs:
    """The state of all that one run of a back end was seen to depend on."""

    def __init__(self, observation: Observation, recipe: Recipe, toolchain: Toolchain, settings: Settings) -> None:
        self._recipe, self._anchors = recipe, {**recipe.anchors, **toolchain.anchors}
        self.blind_spot = observation.blind_spot
        sources = {source.path: source for source in recipe.sources if source.is_file and len(recipe.sources) == 1}
        tools = self._outside_the_key(observation.tools, toolchain)
        self._read = observation.read | {*recipe.files, *sources}
        found = self._outside_the_key(observation.found - self._read - tools - observation.listed, toolchain)
        self._read |= self._same_files(found, self._read)
        folders = {path for path in found if os.path.isdir(self._real(path))}
        self._found = found - folders - self._read
        observation.shorten_missing(self._anchors)
        self._missing = observation.missing
        self._by_content = sorted(self._read | tools | observation.listed)
        twins = self._twin_folders(folders, settings)

        paths = [*self._by_content, *self._found, *twins, *self._missing]
        packed = inputs.stamps(paths, self._anchors)
        self.stamps = dict(zip(paths, inputs.split(packed), strict=True))
        self.trusted_stamps = dict(zip(paths, inputs.split(inputs.trusted(packed)), strict=True))
        self.state = dict.fromkeys(self._missing, inputs.ABSENT) | dict.fromkeys(self._found, inputs.PRESENT) | twins
        self.state |= {path: inputs.listing_state(self._real(path)) for path in observation.listed}
        self.state |= {path: inputs.TOOL + inputs.digest_file(self._real(path)) for path in tools}
        self.state |= {path: inputs.digest_file(self._real(path)) for path in self._read}
        self._stamps_afterwards = inputs.split(inputs.stamps(self._by_content, self._anchors))

        if special := [path for path in self._read if self.state[path] == inputs.PRESENT]:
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
            if stamp != earlier.get(path) and inputs.changed_since(stamp, start):
                return path
        return _moved_since((path for path in self._read if path not in earlier), self._recipe, start)

    def _real(self, path: str) -> str:
        return resolve(path, self._anchors)

    def _same_files(self, paths: Set[str], others: Iterable[str]) -> set[str]:
        """Those of `paths` that are one of `others` by another name, as when `#pragma once` has skipped a header."""
        known = set(inputs.identities(others, self._anchors)) - {b""}
        identities = inputs.identities(paths, self._anchors)
        return {path for path, identity in zip(paths, identities, strict=True) if identity in known}

    def _outside_the_key(self, paths: Set[str], toolchain: Toolchain) -> set[str]:
        """The key has the toolchain's own programs by content, so that they can be in another place."""
        return set(paths) - self._same_files({path for path in paths if path[0] == "/"}, toolchain.files)

    def _twin_folders(self, folders: Set[str], settings: Settings) -> dict[str, str]:
        """A compiler searches only one of two folders that are the same, so it matters that they stay the same."""
        groups: dict[bytes, list[str]] = {}
        for folder, identity in zip(folders, inputs.identities(folders, self._anchors), strict=True):
            groups.setdefault(identity, []).append(folder)
        state: dict[str, str] = {}
        for group in map(sorted, groups.values()):
            is_users = any(
                folder.partition("/")[0] in self._recipe.anchors or folder in settings.header_path for folder in group
            )
            if is_users and len(group) > 1:
                state |= {folder: inputs.SAME_AS + group[index - 1] for index, folder in enumerate(group)}
        return state


def _moved_since(paths: Iterable[str], recipe: Recipe, start: int) -> str | None:
    """A link or folder on the way to the user's files that was swapped for another. Old files show no sign of it."""
    anchors, steps = recipe.anchors, set[str]()
    files = {real for path in paths if (real := resolve(path, anchors)) != path}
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
