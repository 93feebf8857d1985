"""Tuning choices: `<root>/choices/<key>.json`. They cost device time, so they are never evicted or cleared."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import log, scratch, shapes
from kilnjit.cache.roots import CHOICES, STAGING, Roots
from kilnjit.settings import Settings

FORMAT = 1


class Choice(NamedTuple):
    key: str
    label: str
    winner: int
    headers: str  # A digest of the user's headers, as they were when it was tuned.
    trials: tuple[tuple[float | None, str], ...]  # Each candidate's seconds, or why it was dropped.
    files: tuple[tuple[str, str], ...] = ()  # The state of the headers of every candidate, and of the reference.


def to_json(choice: Choice) -> dict[str, object]:
    return {"format": FORMAT, **shapes.dump(choice)}


def from_json(data: object) -> Choice:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("the choice is of another format")
    choice = shapes.load(Choice, data)
    if not (choice.key.isascii() and choice.key.isalnum()):  # It becomes the name of a file.
        raise ValueError("the choice's key is damaged")
    if any("\0" in path for path, _ in choice.files):
        raise ValueError("a path of the choice is damaged")
    return choice


def read(settings: Settings, key: str) -> Iterator[Choice]:
    for root in Roots(settings).read:
        with contextlib.suppress(OSError, ValueError), open(f"{root}/{CHOICES}/{key}.json", "rb") as file:
            yield from_json(json.load(file))


def write(settings: Settings, choice: Choice) -> None:
    if root := Roots(settings).written():
        text = json.dumps(to_json(choice), indent=1).encode()
        try:
            os.makedirs(f"{root}/{CHOICES}", exist_ok=True)
            scratch.write_whole(f"{root}/{CHOICES}/{choice.key}.json", text, f"{root}/{STAGING}")
        except OSError as error:
            log.warn(f"the tuning choice for {choice.label} could not be stored in {root}: {error.strerror}.")
