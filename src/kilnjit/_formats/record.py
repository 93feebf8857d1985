"""The schema of a record: one line of JSON for each recipe that a run used, and for each tuning choice."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from kilnjit._formats.recipe import StoredRecipe

FORMAT = 1
LINE_START = b'{"format": '


class RecordedFolder(NamedTuple):
    """The ways to find a folder again, on this machine or another."""

    path: str
    from_record: str
    from_work: str = ""  # From the run's working folder.
    in_site: str | None = None  # Below a folder of sys.path that holds installed packages.


class RecordedBuild(NamedTuple):
    recipe: StoredRecipe  # Only sources with no lasting file have their text. The others are read when it is built.
    places: tuple[RecordedFolder, ...]


def site_folders() -> list[str]:
    return [os.path.abspath(path) for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
