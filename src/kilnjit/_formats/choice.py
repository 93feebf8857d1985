"""The schema of a tuning choice. Choices are stored in the cache, in records and in bundles."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._formats import json_codec

FORMAT = 1


class Choice(NamedTuple):
    key: str
    label: str
    winner: int
    headers: str  # A digest of the user's headers, as they were when it was tuned.
    trials: tuple[tuple[float | None, str], ...]  # Each candidate's seconds, or why it was dropped.
    files: tuple[tuple[str, str], ...] = ()  # The state of the headers of every candidate, and of the reference.


def to_json(choice: Choice) -> dict[str, object]:
    return {"format": FORMAT, **json_codec.dump(choice)}


def from_json(data: object) -> Choice:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("the choice is of another format")
    choice = json_codec.load(Choice, data)
    if not (choice.key.isascii() and choice.key.isalnum()):  # It becomes the name of a file.
        raise ValueError("the choice's key is damaged")
    if any("\0" in path for path, _ in choice.files):
        raise ValueError("a path of the choice is damaged")
    return choice
