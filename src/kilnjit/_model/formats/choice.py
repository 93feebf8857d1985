"""The schema of a stored tuning choice: the result of each candidate (a configuration tried), and the winner."""

from __future__ import annotations

from typing import Any, NamedTuple

from kilnjit._model.formats import json_data
from kilnjit._model.formats.json_data import field, items

FORMAT = 1
_OLD_PROBLEM = "an earlier version of kilnjit found a fault in it"


class StoredCandidate(NamedTuple):
    """Data about one candidate. Its time and its problem are in `Choice.trials` instead."""

    text: str
    disagrees_with: str = ""  # If this candidate was dropped for wrong results, the candidate it was compared with.
    is_faulty: bool = False  # This candidate's problem, given in `Choice.trials`, is probably a bug in the candidate.
    # Ids of the comparisons with the reference implementation that this candidate passed and failed, respectively. An
    # id is a digest of the call's *kind* (its group of similar calls), and of the two compared functions' names.
    right_for: tuple[str, ...] = ()
    wrong_for: tuple[str, ...] = ()


class Choice(NamedTuple):
    key: str
    label: str
    winner: int
    headers: str  # A digest of `files`.
    # (seconds, problem) for each candidate. `seconds` is None if the candidate was dropped.
    trials: tuple[tuple[float | None, str], ...]
    # The path and version (a state from _system/file_state.py) of each header used by a candidate or the reference.
    files: tuple[tuple[str, str], ...] = ()
    candidates: tuple[StoredCandidate, ...] = ()  # One for each trial.
    device: str = ""
    sizes: tuple[int, ...] = ()  # The values of the sizes that a `kj.op` is tuned for, as listed in its `key=`.
    has_kinds: bool = False  # False in old files, whose candidates were compared on just one, unrecorded kind of call.


def to_json(choice: Choice) -> dict[str, object]:
    return {"format": FORMAT, **json_data.of(choice)}


def from_json(data: object) -> Choice:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("the tuning choice has an unsupported format version")
    choice = Choice(
        key=field(data, "key", str),
        label=field(data, "label", str),
        winner=field(data, "winner", int),
        headers=field(data, "headers", str),
        trials=_pairs(field(data, "trials", list), (float, int, type(None))),
        files=_pairs(field(data, "files", list, []), (str,)),
        candidates=tuple(map(_candidate_from_json, items(data, "candidates", dict))),
        device=field(data, "device", str, ""),
        sizes=items(data, "sizes", int),
        has_kinds=field(data, "has_kinds", bool, False),
    )
    if not (choice.key.isascii() and choice.key.isalnum()):  # The key becomes the name of a file.
        raise ValueError("the choice's key is damaged")
    if any("\0" in path for path, _ in choice.files):
        raise ValueError("a path of the choice is damaged")
    if not choice.has_kinds:
        choice = _migrated(choice)
    if len(choice.candidates) != len(choice.trials):
        raise ValueError("the choice's candidates are damaged")
    return choice


def _candidate_from_json(data: object) -> StoredCandidate:
    return StoredCandidate(
        text=field(data, "text", str),
        disagrees_with=field(data, "disagrees_with", str, ""),
        is_faulty=field(data, "is_faulty", bool, False),
        right_for=items(data, "right_for", str),
        wrong_for=items(data, "wrong_for", str),
    )


def _pairs(pairs: list[Any], first_types: tuple[type, ...]) -> tuple[tuple[Any, str], ...]:
    for pair in pairs:
        if type(pair) is not list or len(pair) != 2 or type(pair[0]) not in first_types or type(pair[1]) is not str:
            raise ValueError("the choice's trials or files are damaged")
    return tuple(map(tuple, pairs))


def _migrated(choice: Choice) -> Choice:
    """Upgrade an old choice: name unnamed candidates by position, and replace problem texts that may leak user data."""
    by_position = tuple(StoredCandidate(str(position)) for position in range(len(choice.trials)))
    trials = tuple((seconds, problem and _OLD_PROBLEM) for seconds, problem in choice.trials)
    return choice._replace(candidates=choice.candidates or by_position, trials=trials)
