"""Runs a back end, and makes sure that the files it read did not change under it.

1. Note the time, and wait until the clock that stamps files has passed it.
2. Compile. Only now is it known which files were read.
3. Stamp them, digest them, and stamp them again.
4. A file last changed before step 1 is as the compiler read it. If another is not, compile again: this time the
   stamps from before and after the compile can be compared, whatever the filesystem's clock says.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Sequence

from kilnjit import backends, inputs, log
from kilnjit.artifact import Artifact
from kilnjit.backends import Output, Toolchain
from kilnjit.backends.workspace import Workspace
from kilnjit.errors import SourceChangedError
from kilnjit.recipe import Recipe, digest, resolve
from kilnjit.settings import Settings

ATTEMPTS = 3
_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE


def build(
    recipe: Recipe, toolchain: Toolchain, settings: Settings, objects: Sequence[Artifact]
) -> tuple[Artifact, bytes | None]:
    """The artifact, and its inputs' stamps. Those are None if it is not fit to be stored."""
    anchors = {**recipe.anchors, **toolchain.anchors}
    inherited = {path: state for part in objects for path, state in part.inputs.items()}
    sources = {source.path: source for source in recipe.sources if source.is_file and len(recipe.sources) == 1}
    earlier: dict[str, bytes] = {}
    for _ in range(ATTEMPTS):
        start = time.time_ns()
        with Workspace(recipe, toolchain, settings) as workspace:
            while recipe.roots and 0 <= start - time.clock_gettime_ns(_FILE_CLOCK) < 20_000_000:
                time.sleep(0.0002)
            output = backends.compile(recipe, toolchain, workspace, objects)

        paths = list(dict.fromkeys([*sorted(output.read), *recipe.files, *sources, *output.probed]))
        before = inputs.stamps(paths, anchors)
        remember = dict(zip(paths, inputs.split(inputs.trusted(before)), strict=True))
        state = _state(paths, output, recipe, anchors)
        stamps = dict(zip(paths, inputs.split(inputs.stamps(paths, anchors)), strict=True))
        for path, source in sources.items():
            if state.pop(path) != digest(source.text):  # The key has the sources.
                raise SourceChangedError(resolve(path, anchors))
        doubtful = [
            resolve(path, anchors)
            for path, stamp in stamps.items()
            if stamp != earlier.get(path)
            and (inputs.changed_since(stamp, start) if any(stamp) else path in output.read)
        ]
        doubtful += _moved_since((path for path in output.read if path not in earlier), recipe, start)
        doubtful += [resolve(path, anchors) for path, found in state.items() if inherited.get(path, found) != found]

        whole = dict(sorted({**inherited, **state}.items()))
        artifact = Artifact(output.binary, output.suffix, output.report, whole, anchors, output.ptx)
        if not doubtful and before == b"".join(stamps.values()):
            return artifact, b"".join(remember[path] if path in state else inputs.UNTRUSTED for path in whole)
        log.info(f"{', '.join(doubtful[:3]) or 'a file'} changed while {recipe.label} was building")
        earlier = stamps
    log.warn(f"{', '.join(doubtful[:3]) or 'a file'} keeps changing, so this build of {recipe.label} is not cached.")
    return artifact, None


def _state(paths: Sequence[str], output: Output, recipe: Recipe, anchors: dict[str, str]) -> dict[str, str]:
    only_probed = set(output.probed).difference(output.read, recipe.files, (source.path for source in recipe.sources))

    def state_of(path: str) -> str:
        real = resolve(path, anchors)
        if path not in only_probed:
            return inputs.digest_file(real)
        if not os.access(real, os.F_OK):
            return inputs.ABSENT
        return inputs.PRESENT if os.path.isfile(real) else inputs.digest_file(real)

    return {path: state_of(path) for path in paths}


def _moved_since(paths: Iterable[str], recipe: Recipe, start: int) -> list[str]:
    """Links and folders on the way to the user's files that were swapped for others. Old files show no sign of it."""
    anchors, steps = recipe.anchors, set[str]()
    files = {real for path in paths if (real := resolve(path, anchors)) != path}
    for real in (*files, *map(os.path.realpath, {os.path.dirname(file) for file in files})):
        while real not in steps and len(real) > 1:
            steps.add(real)
            real = os.path.dirname(real)
    moved = []
    for step in steps:
        try:
            status = os.lstat(step)
        except OSError:
            continue
        # Renaming a folder sets its ctime alone; adding a file to it sets its mtime too.
        if status.st_ctime_ns > start and (stat.S_ISLNK(status.st_mode) or status.st_ctime_ns != status.st_mtime_ns):
            moved.append(step)
    return moved
