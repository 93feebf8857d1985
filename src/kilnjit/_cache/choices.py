"""Reads and writes tuning choices, which are stored as `<cache folder>/choices/<key>.json`.

A choice records which candidate won a tuning run. Measuring again is costly, so choices are never evicted or cleared.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from kilnjit._cache.folders import CHOICES, STAGING, list_folder
from kilnjit._cache.roots import Roots
from kilnjit._model.formats.choice import Choice, from_json, to_json
from kilnjit._system import log, scratch
from kilnjit._system.settings import Settings


def read(settings: Settings, key: str) -> Iterator[Choice]:
    for root in Roots(settings).read:
        with contextlib.suppress(OSError, ValueError), open(f"{root}/{CHOICES}/{key}.json", "rb") as file:
            yield from_json(json.load(file))


def keys(settings: Settings, prefix: str) -> set[str]:
    paths = [path for root in Roots(settings).read for path in list_folder(f"{root}/{CHOICES}", rf"{prefix}\w*\.json")]
    return {os.path.basename(path).removesuffix(".json") for path in paths}


def write(settings: Settings, choice: Choice) -> None:
    if root := Roots(settings).written():
        text = json.dumps(to_json(choice), indent=1).encode()
        try:
            os.makedirs(f"{root}/{CHOICES}", exist_ok=True)
            scratch.write_whole(f"{root}/{CHOICES}/{choice.key}.json", text, f"{root}/{STAGING}")
        except OSError as error:
            log.warn(f"the tuning choice for {choice.label} could not be stored in {root}: {error.strerror}.")
