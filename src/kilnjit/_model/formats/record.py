"""The schema of a *record*: a file with one JSON line per build, kernel or tuning choice that a run used."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from kilnjit._model.formats.recipe import StoredRecipe

FORMAT = 1
LINE_START = '{"format": '


class RecordedFolder(NamedTuple):
    """Several ways to locate one folder, so that the folder can be found again on this machine or another."""

    path: str  # The absolute path at the time of recording.
    from_record: str  # The path relative to the record's own folder.
    from_work: str = ""  # The path relative to the run's working folder.
    in_site: str | None = None  # The path relative to one of `site_folders()`, if the folder is below one.


class RecordedBuild(NamedTuple):
    # Only inline sources have their text stored. Source files are read from disk when the recipe is built.
    recipe: StoredRecipe
    places: tuple[RecordedFolder, ...]  # One for each of the user's folders in `recipe.roots`.


class RecordedKernel(NamedTuple):
    """A kernel or a variable that a binary had left for its first use. Its text is read from the binary."""

    library: str  # The binary's file name.
    place: RecordedFolder
    source: str  # The source's file name.
    symbol: str
    devices: tuple[str, ...]


def site_folders() -> list[str]:
    """Return the folders of sys.path that hold installed packages."""
    return [os.path.abspath(path) for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
