"""Reads a *record*, the log of builds that KILNJIT_RECORD writes, and turns it back into recipes for this machine.

A record has one line of JSON for each recipe (a build's inputs) and tuning choice that a run used, but no array data.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from kilnjit._cache import side_files
from kilnjit._cache.folders import SOURCES
from kilnjit._model import languages, relocation, sources
from kilnjit._model.formats import choice as choice_format
from kilnjit._model.formats import validation
from kilnjit._model.formats.choice import Choice
from kilnjit._model.formats.record import (
    FORMAT,
    LINE_START,
    RecordedBuild,
    RecordedFolder,
    RecordedKernel,
    site_folders,
)
from kilnjit._model.recipe import FEATURES, KINDS, ON_DEMAND, TEXT_FOLDER, UNLINKED, Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError

MAX_BYTES = 1 << 30
_FILE_NAME = r"(?!\.\.?$)[^/\0]+"  # Matches one component of a path, other than "." and "..".


def read(path: str) -> tuple[list[RecordedBuild], list[RecordedKernel], list[Choice]]:
    """Return the builds, the on-demand kernels and the tuning choices in a record, each without duplicates."""
    items = []
    for number, line in _lines(path):
        try:
            data = json.loads(line)
        except (ValueError, RecursionError):
            if LINE_START.encode().startswith(line[: len(LINE_START)]):
                log.say(f"{path}:{number} is cut short, perhaps because its writer was killed. Skipping the line.")
                continue
            data = None
        try:
            items.append(_parse_line(data))
        except ValueError as error:
            raise LoadError(f"{path}:{number}: {error}.") from None
    distinct = dict.fromkeys(items)
    builds = [item for item in distinct if isinstance(item, RecordedBuild)]
    kernels = [item for item in distinct if isinstance(item, RecordedKernel)]
    choices = [item for item in distinct if isinstance(item, Choice)]
    return builds, kernels, choices


def recipe_of(build: RecordedBuild, record: str, settings: Settings) -> Recipe:
    """Return the recorded recipe, updated with this machine's folders and the current text of its source files.

    Raise an Error if a source file is missing.
    """
    recipe = build.recipe.to_recipe()
    roots = _find_roots(build, os.path.dirname(record))
    for source in recipe.sources:
        # A file's text is recorded only if the file was an inline source written to the cache. Recreate that file.
        if source.is_file and source.text:
            path = side_files.store(settings, SOURCES, source.name, digest(source.text), source.name, source.text)
            if path:
                root_index = list(recipe.links).index(os.path.dirname(source.path))
                roots[root_index] = os.path.dirname(path)
    new_by_old_root = dict(zip(recipe.roots, roots, strict=True))
    run_paths = tuple(new_by_old_root.get(folder, folder) for folder in recipe.run_paths)
    recipe = recipe._replace(roots=tuple(roots), run_paths=run_paths)
    current_sources = []
    for source in recipe.sources:
        if source.is_file:
            source = source._replace(text=sources.read_file(resolve(source.path, recipe.links)))
        current_sources.append(source)
    return relocation.with_local_torch(recipe._replace(sources=tuple(current_sources)))


def library_of(kernel: RecordedKernel, record: str) -> str:
    """Return where the kernel's binary is on this machine. An installed package comes first, as it does in a run."""
    place = kernel.place
    folders = [f"{site}/{place.in_site}" for site in site_folders() if place.in_site]
    folders += [f"{os.path.dirname(record)}/{place.from_record}", place.path, place.from_work]
    paths = [os.path.join(folder, kernel.library) for folder in folders]
    return next(filter(os.path.isfile, paths), os.path.join(place.path, kernel.library))


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the content of each line that is not blank."""
    try:
        if not os.path.isfile(path):
            raise LoadError(f"the record {path} is {'not a file' if os.path.exists(path) else 'missing'}.")
        if os.path.getsize(path) > MAX_BYTES:
            raise LoadError(f"the record {path} is past the limit of {MAX_BYTES >> 30} GiB.")
        with open(path, "rb") as file:
            # Keep bytes: `json.loads` then decodes each line alone, so a byte order mark or damage affects no other.
            for number, line in enumerate(map(bytes.strip, file.read().splitlines()), 1):
                if line:
                    yield number, line
    except OSError as error:
        raise LoadError(f"the record {path} cannot be read: {error.strerror}.") from None


def _parse_line(data: object) -> RecordedBuild | RecordedKernel | Choice:
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError("this line is not part of a record")
    if data["format"] != FORMAT:
        raise ValueError(f"it has record format {data['format']!r}, but this kilnjit reads {FORMAT}. Upgrade kilnjit")
    if "choice" in data:
        return choice_format.from_json(data["choice"])
    if "kernel" in data:
        return validation.load(RecordedKernel, data["kernel"])
    build = validation.load(RecordedBuild, data.get("item"))
    _validate(build)
    return build


def _validate(build: RecordedBuild) -> None:
    recipe = build.recipe.to_recipe()
    link_names = "|".join([TEXT_FOLDER, *recipe.links])
    for source in recipe.sources:
        if not re.fullmatch(f"({link_names})/{_FILE_NAME}", source.path):
            raise ValueError(f"the path {source.path!r} leads out of its folder")
    needs_target = recipe.backend != "host" and any(source.lang not in ("c", "c++") for source in recipe.sources)
    is_valid = (
        recipe.backend in languages.backends()
        and recipe.kind in KINDS
        and 0 <= recipe.entry_source < len(recipe.sources)
        and len(build.places) == len(recipe.roots)
        and all(source.lang in languages.LANGUAGES for source in recipe.sources)
        and set(recipe.features) <= {*FEATURES, UNLINKED}
        and set(recipe.modes) <= {ON_DEMAND}
        and (recipe.target or not needs_target)
    )
    if not is_valid:
        raise ValueError("its recipe is damaged")


def _find_roots(build: RecordedBuild, record_folder: str) -> list[str]:
    """Return where the recipe's folders are on this machine, assuming that they have all moved together.

    Try three locations in order: relative to the record file, the recorded absolute paths, and relative to the working
    folder. Use the first location that contains all the source files.
    """
    recipe = build.recipe.to_recipe()
    source_files = [source.path for source in recipe.sources if source.is_file and not source.text]
    with_record = [_find_folder(place, f"{record_folder}/{place.from_record}") for place in build.places]
    unmoved = [_find_folder(place, place.path) for place in build.places]
    in_working_folder = [_find_folder(place, place.from_work) for place in build.places]

    # The project has moved if the path relative to the record file differs from the recorded path. If all its sources
    # are inline, it counts as moved when a recorded folder is missing.
    has_moved = with_record[0] != unmoved[0] if source_files else not all(map(os.path.isdir, unmoved))
    candidates = [unmoved, in_working_folder]
    if has_moved:
        candidates.insert(0, with_record)
    for roots in candidates:
        links = recipe._replace(roots=tuple(roots)).links
        if all(os.path.isfile(resolve(path, links)) for path in source_files):
            return roots
    return unmoved


def _find_folder(place: RecordedFolder, first_guess: str) -> str:
    """Return the first folder that exists: `first_guess`, the recorded path, or the same path under site-packages."""
    candidates = [first_guess, place.path]
    if place.in_site:
        candidates += [f"{site}/{place.in_site}" for site in site_folders()]
    found = next(filter(os.path.isdir, candidates), place.path)
    return os.path.abspath(found)
