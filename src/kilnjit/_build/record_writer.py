"""Appends the recipes and tuning choices that a run uses to the record that KILNJIT_RECORD names."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import json
import os
import re
import threading

from kilnjit._cache.layout import SOURCES
from kilnjit._formats import choice as choice_format
from kilnjit._formats import json_codec
from kilnjit._formats.choice import Choice
from kilnjit._formats.recipe import StoredRecipe
from kilnjit._formats.record import FORMAT, LINE_START, RecordedBuild, RecordedFolder, site_folders
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest, digest_of
from kilnjit._system.paths import absolute, resolve, working_folder

_ID = re.compile(rb'"id": "([0-9a-f]{32})"\}\r?\n')  # It comes last, so that a cut line has none.


class _Writer:
    def __init__(self, path: str) -> None:
        self.path, self._known, self._seen = absolute(os.path.expanduser(path)), set[str](), 0
        self._lock = threading.Lock()

    def add(self, kind: str, content: object) -> None:
        name = digest_of(content)
        try:
            with self._lock:
                if name not in self._known:
                    self._append(name, json.dumps({"format": FORMAT, kind: content, "id": name}).encode() + b"\n")
        except (OSError, ValueError) as error:
            log.warn_once(self.path, f"{self.path} cannot be recorded to: {getattr(error, 'strerror', None) or error}.")

    def _append(self, name: str, line: bytes) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "a+b", buffering=0) as file:
            with contextlib.suppress(OSError):  # Without locks a line may come twice, which a reader passes over.
                fcntl.lockf(file, fcntl.LOCK_EX)
            head = os.pread(file.fileno(), 4096, 0).removeprefix(codecs.BOM_UTF8).lstrip()
            if not (head.startswith(LINE_START) or LINE_START.startswith(head.partition(b"\n")[0])):
                raise ValueError("it holds something else")
            file.seek(self._seen)
            news = file.readall()
            self._known.update(found.decode() for found in _ID.findall(news + b"\n"))
            self._seen += news.rfind(b"\n") + 1
            if name not in self._known:
                # One write, so that lines never mix. A writer that was killed may have left its line open.
                line = b"\n" * bool(news and not news.endswith(b"\n")) + line
                if file.write(line) != len(line):
                    raise ValueError("the disk is full")
                self._known.add(name)


_writers: dict[str, _Writer] = {}


def _writer(path: str) -> _Writer:
    return _writers.get(path) or _writers.setdefault(path, _Writer(path))


def _is_kept_text(path: str, text: bytes) -> bool:
    """Whether it is the cache's copy of an inline source, which line information needs."""
    return os.path.dirname(path).endswith(f"/{SOURCES}/{os.path.basename(path)}-{digest(text)}")


def add_recipe(path: str, recipe: Recipe) -> None:
    writer = _writer(path)

    def place(root: str) -> RecordedFolder:
        in_site = next(
            (os.path.relpath(root, site) for site in site_folders() if f"{root}/".startswith(f"{site}/")), None
        )
        return RecordedFolder(
            root,
            os.path.relpath(root, os.path.dirname(writer.path)),
            os.path.relpath(root, working_folder() or "/"),
            in_site,
        )

    lean = tuple(
        item._replace(text=b"")
        if item.is_file and not _is_kept_text(resolve(item.path, recipe.links), item.text)
        else item
        for item in recipe.sources
    )
    writer.add(
        "item",
        json_codec.dump(RecordedBuild(StoredRecipe.of(recipe._replace(sources=lean)), tuple(map(place, recipe.roots)))),
    )


def add_choice(path: str, choice: Choice) -> None:
    _writer(path).add("choice", choice_format.to_json(choice))
