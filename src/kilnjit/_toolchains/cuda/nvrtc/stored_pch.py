"""Stores an NVRTC worker's precompiled header (PCH) in the cache, so that later processes can reuse the PCH.

A PCH contains pointers, so another process can use it only if address randomisation is off. If the process that made
the PCH had a different memory layout, NVRTC ignores the PCH and parses the headers as usual.
"""

from __future__ import annotations

import enum
import json
import os
import time
from typing import Any

from kilnjit._system import file_state
from kilnjit._toolchains.cuda.nvrtc.unused_variables import Assembler
from kilnjit._toolchains.cuda.nvrtc.worker_pool import Precompiled, Worker
from kilnjit._toolchains.observation import Observation
from kilnjit._toolchains.workspace import LargeFile, Workspace

FILE = "unit.pch"
_MIN_BYTES = 32 << 20  # A smaller PCH is about as quick to rebuild as to store.
_PATH_SETS = ("read", "tools", "listed", "found", "missing")


class Absence(enum.Enum):
    NOT_YET_MADE = enum.auto()
    TOO_SMALL = enum.auto()  # The cache entry holds only a marker instead of the PCH.


def entry_for(worker: Worker, workspace: Workspace) -> LargeFile | None:
    description = worker.describe([worker.library], workspace.recipe.label, workspace.settings)
    address = description and description["fixed_address"]
    if not address:
        return None
    return workspace.stages.large_file(workspace, f"{workspace.recipe.sources[0].name}.pch", [worker.pch_key, address])


def stamps(seen: Observation, workspace: Workspace) -> bytes:
    """Return the stamps (stat results) of the files that were read, and of the paths looked for but not found."""
    return file_state.stamps(sorted(seen.read | seen.missing), workspace.links)


def stamps_if_older(seen: Observation, workspace: Workspace, start_ns: int) -> bytes | None:
    """Return the stamps, or None if a file has changed since `start_ns`."""
    found = stamps(seen, workspace)
    return None if any(file_state.changed_since(stamp, start_ns) for stamp in file_state.split(found)) else found


def restore(entry: LargeFile, worker: Worker, workspace: Workspace) -> Precompiled | Absence:
    start_ns = time.time_ns()
    path = os.path.join(worker.folder, FILE)
    description = entry.restore(path)
    if description is None:
        return Absence.NOT_YET_MADE
    if os.path.getsize(path) < _MIN_BYTES:
        os.unlink(path)
        return Absence.TOO_SMALL
    paths, assembler = json.loads(description)
    fields: dict[str, Any] = {name: set(paths[name]) for name in _PATH_SETS}
    seen = Observation(**fields)
    if (found := stamps_if_older(seen, workspace, start_ns)) is None:
        os.unlink(path)
        return Absence.NOT_YET_MADE
    return Precompiled(seen, found, assembler and Assembler(assembler[0], tuple(assembler[1])), is_borrowed=True)


def store(entry: LargeFile, worker: Worker, precompiled: Precompiled, start_ns: int) -> None:
    path = os.path.join(worker.folder, FILE)
    if os.path.getsize(path) < _MIN_BYTES:
        path += ".marker"
        with open(path, "w") as marker:
            marker.write("too small to store\n")
    paths = {name: sorted(getattr(precompiled.observation, name)) for name in _PATH_SETS}
    entry.store(path, json.dumps([paths, precompiled.assembler]).encode(), precompiled.observation, start_ns)
