"""A record: one line of JSON for each recipe that a run used, and for each tuning choice. It holds no array data."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kilnjit import languages, log, parcels, shapes, sources
from kilnjit.cache import choices, extras
from kilnjit.cache.choices import Choice
from kilnjit.cache.roots import SOURCES
from kilnjit.errors import LoadError
from kilnjit.recipe import FEATURES, KINDS, TEXT_FOLDER, Recipe, digest, digest_of, resolve
from kilnjit.settings import Settings, absolute, working_folder

FORMAT = 1
MAX_BYTES = 1 << 30
_START = b'{"format": '
_ID = re.compile(rb'"id": "([0-9a-f]{32})"\}\r?\n')  # It comes last, so that a cut line has none.
_BOM = b"\xef\xbb\xbf"


class Place(NamedTuple):
    """The ways to find a folder again, on this machine or another."""

    path: str
    from_record: str
    from_work: str = ""  # From the run's working folder.
    in_site: str | None = None  # Below a folder of sys.path that holds installed packages.


class Item(NamedTuple):
    recipe: Recipe  # Only sources with no lasting file have their text. The others are read when it is built.
    places: tuple[Place, ...]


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
            head = os.pread(file.fileno(), 4096, 0).removeprefix(_BOM).lstrip()
            if not (head.startswith(_START) or _START.startswith(head.partition(b"\n")[0])):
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
os.register_at_fork(after_in_child=_writers.clear)


def _writer(path: str) -> _Writer:
    return _writers.get(path) or _writers.setdefault(path, _Writer(path))


def _sites() -> list[str]:
    return [os.path.abspath(path) for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]


def _is_kept_text(path: str, text: bytes) -> bool:
    """Whether it is the cache's copy of an inline source, which line information needs."""
    return os.path.dirname(path).endswith(f"/{SOURCES}/{os.path.basename(path)}-{digest(text)}")


def add_recipe(path: str, recipe: Recipe) -> None:
    writer = _writer(path)

    def place(root: str) -> Place:
        in_site = next((os.path.relpath(root, site) for site in _sites() if f"{root}/".startswith(f"{site}/")), None)
        return Place(
            root,
            os.path.relpath(root, os.path.dirname(writer.path)),
            os.path.relpath(root, working_folder() or "/"),
            in_site,
        )

    lean = tuple(
        item._replace(text=b"")
        if item.is_file and not _is_kept_text(resolve(item.path, recipe.anchors), item.text)
        else item
        for item in recipe.sources
    )
    writer.add("item", shapes.dump(Item(recipe._replace(sources=lean), tuple(map(place, recipe.roots)))))


def add_choice(path: str, choice: Choice) -> None:
    _writer(path).add("choice", choices.to_json(choice))


def read(path: str) -> tuple[list[Item], list[Choice]]:
    found: dict[Item | Choice, None] = {}
    for number, line in _lines(path):
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            if line.startswith(_START) or _START.startswith(line):
                log.say(f"{path}:{number} is cut short, as by a kill, and is passed over.")
                continue
            data = None
        try:
            if not isinstance(data, dict) or "format" not in data:
                raise ValueError("this is no line of a record")
            if data["format"] != FORMAT:
                raise ValueError(
                    f"it has record format {data['format']!r}, but this kilnjit reads {FORMAT}. Upgrade it"
                )
            if "choice" in data:
                found[choices.from_json(data["choice"])] = None
            else:
                found[_checked(shapes.load(Item, data.get("item")))] = None
        except ValueError as error:
            raise LoadError(f"{path}:{number}: {error}.") from None
    return [item for item in found if isinstance(item, Item)], [item for item in found if isinstance(item, Choice)]


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    try:
        if not os.path.isfile(path):
            raise LoadError(f"the record {path} is {'not a file' if os.path.exists(path) else 'missing'}.")
        if os.path.getsize(path) > MAX_BYTES:
            raise LoadError(f"the record {path} is past the limit of {MAX_BYTES >> 30} GiB.")
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                line = text.encode(errors="surrogateescape").removeprefix(_BOM).strip()
                if line.startswith(sources.UTF16_MARKS):
                    raise LoadError(f"the record {path} is saved as UTF-16. Save it as UTF-8.")
                if line:
                    yield number, line
    except OSError as error:
        raise LoadError(f"the record {path} cannot be read: {error.strerror}.") from None


def _checked(item: Item) -> Item:
    recipe = item.recipe
    links = "|".join([TEXT_FOLDER, *recipe.anchors])
    if strange := [
        source.path for source in recipe.sources if not re.fullmatch(rf"({links})/(?!\.\.?$)[^/\0]+", source.path)
    ]:
        raise ValueError(f"the path {strange[0]!r} leads out of its folder")
    known = (
        recipe.backend in languages.backends(),
        recipe.kind in KINDS,
        0 <= recipe.home < len(recipe.sources) and len(item.places) == len(recipe.roots),
        all(source.lang in languages.LANGUAGES for source in recipe.sources),
        set(recipe.features) <= set(FEATURES),
        recipe.target or recipe.backend == "host" or all(source.lang in ("c", "c++") for source in recipe.sources),
    )
    if not all(known):
        raise ValueError("its recipe is damaged")
    return item


def recipe_of(item: Item, record: str, settings: Settings) -> Recipe:
    """With its folders found here and now, and its files as they are. Raises an Error if one is missing."""
    recipe, roots = item.recipe, _roots(item, os.path.dirname(record))
    for source in (source for source in recipe.sources if source.is_file and source.text):
        if path := extras.keep(settings, SOURCES, source.name, digest(source.text), source.name, source.text):
            roots[list(recipe.anchors).index(os.path.dirname(source.path))] = os.path.dirname(path)
    moved = dict(zip(recipe.roots, roots, strict=True))
    recipe = recipe._replace(roots=tuple(roots), run_paths=tuple(moved.get(path, path) for path in recipe.run_paths))
    texts = (
        source._replace(text=sources.read_file(resolve(source.path, recipe.anchors))) if source.is_file else source
        for source in recipe.sources
    )
    return parcels.localised(recipe._replace(sources=tuple(texts)))


def _roots(item: Item, beside: str) -> list[str]:
    """The project has moved with the record, or stayed, or is the working folder. All its folders move together."""

    def moved(path_of: Callable[[Place], str]) -> list[str]:
        def first_found(place: Place) -> str:
            installed = (f"{site}/{place.in_site}" for site in _sites() if place.in_site)
            return os.path.abspath(next(filter(os.path.isdir, (path_of(place), place.path, *installed)), place.path))

        return [*map(first_found, item.places)]

    def has_sources(roots: list[str]) -> bool:
        anchors = item.recipe._replace(roots=tuple(roots)).anchors
        return all(os.path.isfile(resolve(path, anchors)) for path in files)

    files = [source.path for source in item.recipe.sources if source.is_file and not source.text]
    with_record, stayed = moved(lambda place: f"{beside}/{place.from_record}"), moved(lambda place: place.path)
    # Only a source's file shows that the project has moved. Without one, folders that are still there have not.
    has_moved = with_record[0] != stayed[0] if files else not all(map(os.path.isdir, stayed))
    options = [*[with_record] * has_moved, stayed, moved(lambda place: place.from_work)]
    return next(filter(has_sources, options), stayed)
