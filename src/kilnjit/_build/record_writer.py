"""Writes the *record*: the KILNJIT_RECORD file, which lists a run's builds and autotuning results for `prebuild`."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import threading
from collections.abc import Sequence

from kilnjit._cache.folders import SOURCES
from kilnjit._model.formats import choice as choice_format
from kilnjit._model.formats import json_data
from kilnjit._model.formats.choice import Choice
from kilnjit._model.formats.recipe import StoredRecipe
from kilnjit._model.formats.record import (
    FORMAT,
    LINE_START,
    RecordedBuild,
    RecordedFolder,
    RecordedKernel,
    site_folders,
)
from kilnjit._model.recipe import Recipe, Source
from kilnjit._system import log
from kilnjit._system.hashing import digest, digest_of
from kilnjit._system.paths import absolute, resolve, working_folder

# Matches the end of a line: `"id": "<digest>"}`. The id comes last, so that a truncated line has none.
_LINE_ID = re.compile(rb'"id": "([0-9a-f]{32})"\}\r?\n')
_HEAD_BYTES = 4096  # How much of a file to read to tell whether it is a record.

_writers: dict[str, _Writer] = {}
# A forked child needs new writers, because another thread of the parent may have held a writer's lock at the fork.
os.register_at_fork(after_in_child=_writers.clear)


def add_recipe(path: str, recipe: Recipe) -> None:
    writer = _writer(path)
    sources = tuple(_as_recorded(source, recipe) for source in recipe.sources)
    stored = StoredRecipe.of(recipe._replace(sources=sources))
    folders = tuple(_recorded_folder(root, writer.path) for root in recipe.roots)
    writer.add("item", json_data.of(RecordedBuild(stored, folders)))


def add_kernel(path: str, library: str, source: str, symbol: str, devices: Sequence[str]) -> None:
    writer = _writer(path)
    folder, name = os.path.split(absolute(library))
    kernel = RecordedKernel(name, _recorded_folder(folder, writer.path), source, symbol, tuple(devices))
    writer.add("kernel", json_data.of(kernel))


def add_choice(path: str, choice: Choice) -> None:
    _writer(path).add("choice", choice_format.to_json(choice))


class _Writer:
    """Appends lines to one record file, skipping any line that this or another process has already written."""

    def __init__(self, path: str) -> None:
        self.path = absolute(os.path.expanduser(path))
        self._known_ids: set[str] = set()
        self._bytes_scanned = 0
        self._lock = threading.Lock()

    def add(self, kind: str, content: object) -> None:
        line_id = digest_of(content)
        try:
            with self._lock:
                if line_id not in self._known_ids:
                    line = json.dumps({"format": FORMAT, kind: content, "id": line_id}).encode() + b"\n"
                    self._append(line_id, line)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            log.warn_once(self.path, f"the KILNJIT_RECORD file {self.path} cannot be written: {reason}.")

    def _append(self, line_id: str, line: bytes) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "a+b", buffering=0) as file:
            # Where locks do not work, a line may be written twice. A reader skips the second copy.
            with contextlib.suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_EX)
            if not _starts_like_record(os.pread(file.fileno(), _HEAD_BYTES, 0)):
                raise ValueError("it holds something else, not a list of builds")
            file.seek(self._bytes_scanned)
            unscanned = file.readall()
            self._known_ids.update(found.decode() for found in _LINE_ID.findall(unscanned + b"\n"))
            self._bytes_scanned += unscanned.rfind(b"\n") + 1
            if line_id in self._known_ids:
                return
            # A writer that was killed may have left its line unfinished.
            if unscanned and not unscanned.endswith(b"\n"):
                line = b"\n" + line
            # The line goes out in a single write, so that the lines of two processes never mix.
            if file.write(line) != len(line):
                raise ValueError("the disk is full")
            self._known_ids.add(line_id)


def _writer(path: str) -> _Writer:
    """Return the writer for this path. `setdefault` ensures that racing threads get the same writer."""
    return _writers.get(path) or _writers.setdefault(path, _Writer(path))


def _starts_like_record(head: bytes) -> bool:
    """Say whether `head`, the start of a file, looks like a record. An empty or truncated record counts too."""
    text = head.decode("utf-8-sig", errors="replace").lstrip()
    first_line = text.partition("\n")[0]
    return text.startswith(LINE_START) or LINE_START.startswith(first_line)


def _as_recorded(source: Source, recipe: Recipe) -> Source:
    """Drop the source's text if the source is a user file, since `prebuild` will read that file."""
    # A lineinfo or debug build writes an inline source to a file in the cache. Keep the text of such a source.
    folder = os.path.dirname(resolve(source.path, recipe.links))
    is_cached_copy = folder.endswith(f"/{SOURCES}/{source.name}-{digest(source.text)}")
    return source._replace(text=b"") if source.is_file and not is_cached_copy else source


def _recorded_folder(folder: str, record: str) -> RecordedFolder:
    sites = [site for site in site_folders() if f"{folder}/".startswith(f"{site}/")]
    return RecordedFolder(
        path=folder,
        from_record=os.path.relpath(folder, os.path.dirname(record)),
        from_work=os.path.relpath(folder, working_folder() or "/"),
        in_site=os.path.relpath(folder, sites[0]) if sites else None,
    )
