"""The schema of a tuning choice. Choices are stored in the cache, in records and in bundles."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._model.formats import json_codec

FORMAT = 1
_OLD_PROBLEM = "an earlier version of kilnjit found a fault in it"


class StoredCandidate(NamedTuple):
    """What a choice knows of one candidate, beside its trial."""

    text: str
    disagrees_with: str = ""  # It was dropped because its outputs differed from this candidate's.
    is_faulty: bool = False  # Its trial's problem is probably a bug.
    # Each of these is a digest of a kind of call, and of the code of this candidate and of its reference.
    right_for: tuple[str, ...] = ()
    wrong_for: tuple[str, ...] = ()


class Choice(NamedTuple):
    key: str
    label: str
    winner: int
    headers: str  # This is a digest of `files`.
    # Each candidate has a pair here: its time in seconds, or None if it was dropped, and what is wrong with it.
    trials: tuple[tuple[float | None, str], ...]
    # These pairs give the path and state of each header that a candidate or the reference depends on.
    files: tuple[tuple[str, str], ...] = ()
    candidates: tuple[StoredCandidate, ...] = ()  # There is one for each trial.
    device: str = ""
    sizes: tuple[int, ...] = ()  # These are the values of an operator's `key`.
    has_kinds: bool = False  # Releases up to 29ccfa1 compared on one call, and did not note its kind.


def to_json(choice: Choice) -> dict[str, object]:
    return {"format": FORMAT, **json_codec.dump(choice)}


def from_json(data: object) -> Choice:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("the choice is of another format")
    choice = json_codec.load(Choice, data)
    if not (choice.key.isascii() and choice.key.isalnum()):  # The key becomes the name of a file.
        raise ValueError("the choice's key is damaged")
    if any("\0" in path for path, _ in choice.files):
        raise ValueError("a path of the choice is damaged")
    if not choice.has_kinds:
        choice = _migrated(choice)
    if len(choice.candidates) != len(choice.trials):
        raise ValueError("the choice's candidates are damaged")
    return choice


def _migrated(choice: Choice) -> Choice:
    """Name the candidates of a plain call by their positions, and drop the messages that may quote an array."""
    by_position = tuple(StoredCandidate(str(position)) for position in range(len(choice.trials)))
    trials = tuple((seconds, problem and _OLD_PROBLEM) for seconds, problem in choice.trials)
    return choice._replace(candidates=choice.candidates or by_position, trials=trials)
