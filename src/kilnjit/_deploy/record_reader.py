"""A record: one line of JSON for each recipe that a run used, and for each tuning choice. It holds no array data."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator

from kilnjit._build.record_writer import _writers
from kilnjit._cache import side_files
from kilnjit._cache.layout import SOURCES
from kilnjit._formats import choice as choice_format
from kilnjit._formats import json_codec
from kilnjit._formats.choice import Choice
from kilnjit._formats.record import FORMAT, LINE_START, RecordedBuild, RecordedFolder, site_folders
from kilnjit._recipe import languages, relocation, sources
from kilnjit._recipe.recipe import FEATURES, KINDS, TEXT_FOLDER, Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError

MAX_BYTES = 1 << 30


os.register_at_fork(after_in_child=_writers.clear)


def read(path: str) -> tuple[list[RecordedBuild], list[Choice]]:
    found: dict[RecordedBuild | Choice, None] = {}
    for number, line in _lines(path):
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            if line.startswith(LINE_START) or LINE_START.startswith(line):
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
                found[choice_format.from_json(data["choice"])] = None
            else:
                found[_checked(json_codec.load(RecordedBuild, data.get("item")))] = None
        except ValueError as error:
            raise LoadError(f"{path}:{number}: {error}.") from None
    return [item for item in found if isinstance(item, RecordedBuild)], [
        item for item in found if isinstance(item, Choice)
    ]


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    try:
        if not os.path.isfile(path):
            raise LoadError(f"the record {path} is {'not a file' if os.path.exists(path) else 'missing'}.")
        if os.path.getsize(path) > MAX_BYTES:
            raise LoadError(f"the record {path} is past the limit of {MAX_BYTES >> 30} GiB.")
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                line = text.encode(errors="surrogateescape").removeprefix(codecs.BOM_UTF8).strip()
                if line.startswith(sources.UTF16_MARKS):
                    raise LoadError(f"the record {path} is saved as UTF-16. Save it as UTF-8.")
                if line:
                    yield number, line
    except OSError as error:
        raise LoadError(f"the record {path} cannot be read: {error.strerror}.") from None


def _checked(item: RecordedBuild) -> RecordedBuild:
    recipe = item.recipe.to_recipe()
    link_names = "|".join([TEXT_FOLDER, *recipe.links])
    if strange := [
        source.path for source in recipe.sources if not re.fullmatch(rf"({link_names})/(?!\.\.?$)[^/\0]+", source.path)
    ]:
        raise ValueError(f"the path {strange[0]!r} leads out of its folder")
    known = (
        recipe.backend in languages.backends(),
        recipe.kind in KINDS,
        0 <= recipe.entry_source < len(recipe.sources) and len(item.places) == len(recipe.roots),
        all(source.lang in languages.LANGUAGES for source in recipe.sources),
        set(recipe.features) <= set(FEATURES),
        recipe.target or recipe.backend == "host" or all(source.lang in ("c", "c++") for source in recipe.sources),
    )
    if not all(known):
        raise ValueError("its recipe is damaged")
    return item


def recipe_of(item: RecordedBuild, record: str, settings: Settings) -> Recipe:
    """With its folders found here and now, and its files as they are. Raises an Error if one is missing."""
    recipe, roots = item.recipe.to_recipe(), _roots(item, os.path.dirname(record))
    for source in (source for source in recipe.sources if source.is_file and source.text):
        if path := side_files.store(settings, SOURCES, source.name, digest(source.text), source.name, source.text):
            roots[list(recipe.links).index(os.path.dirname(source.path))] = os.path.dirname(path)
    moved = dict(zip(recipe.roots, roots, strict=True))
    recipe = recipe._replace(roots=tuple(roots), run_paths=tuple(moved.get(path, path) for path in recipe.run_paths))
    texts = (
        source._replace(text=sources.read_file(resolve(source.path, recipe.links))) if source.is_file else source
        for source in recipe.sources
    )
    return relocation.with_local_torch(recipe._replace(sources=tuple(texts)))


def _roots(item: RecordedBuild, beside: str) -> list[str]:
    """The project has moved with the record, or stayed, or is the working folder. All its folders move together."""

    def moved(path_of: Callable[[RecordedFolder], str]) -> list[str]:
        def first_found(place: RecordedFolder) -> str:
            installed = (f"{site}/{place.in_site}" for site in site_folders() if place.in_site)
            return os.path.abspath(next(filter(os.path.isdir, (path_of(place), place.path, *installed)), place.path))

        return [*map(first_found, item.places)]

    def has_sources(roots: list[str]) -> bool:
        links = recipe._replace(roots=tuple(roots)).links
        return all(os.path.isfile(resolve(path, links)) for path in files)

    recipe = item.recipe.to_recipe()
    files = [source.path for source in recipe.sources if source.is_file and not source.text]
    with_record, stayed = moved(lambda place: f"{beside}/{place.from_record}"), moved(lambda place: place.path)
    # Only a source's file shows that the project has moved. Without one, folders that are still there have not.
    has_moved = with_record[0] != stayed[0] if files else not all(map(os.path.isdir, stayed))
    options = [*[with_record] * has_moved, stayed, moved(lambda place: place.from_work)]
    return next(filter(has_sources, options), stayed)
