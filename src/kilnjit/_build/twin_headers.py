"""Makes a build depend on the times of its *twins*: separate headers with the same content, and with `#pragma once`.

g++ skips such a header if it has already read a twin that was modified in the same second.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from kilnjit._cpp import include_scan
from kilnjit._model import relocation
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

_ONCE = re.compile(rb"[Pp]ragma\W+once\b")  # Matches `_Pragma("once")` too.


def time_states(
    state: Mapping[str, str], stamps: Mapping[str, bytes], links: Mapping[str, str], recipe: Recipe, settings: Settings
) -> dict[str, str]:
    """Return more states for a build's inputs. They hold as long as the same twins have matching times."""
    found = {}
    for twins in _identical_files(state, links):
        has_user_file = any(relocation.is_user_file(path, recipe, settings.header_path) for path in twins)
        if not has_user_file or not _ONCE.search(include_scan.content(resolve(twins[0], links))):
            continue
        # In a sorted list, it is enough to compare each time with those of its two neighbours.
        twins.sort(key=lambda path: file_state.modified_second(stamps[path]))
        for index, path in enumerate(twins):
            neighbours = [*twins[max(index - 1, 0) : index], *twins[index + 1 : index + 2]]
            order = file_state.time_order(stamps[path], {other: stamps[other] for other in neighbours})
            found[_other_spelling(path)] = order
    return found


def _identical_files(state: Mapping[str, str], links: Mapping[str, str]) -> Iterator[list[str]]:
    """Yield each group of two or more files that have the same content. A file with several paths appears once."""
    by_content: dict[str, list[str]] = {}
    for path, file_digest in state.items():
        if file_state.is_content(file_digest):
            by_content.setdefault(file_digest, []).append(path)
    for paths in by_content.values():
        if len(paths) == 1:
            continue
        paths.sort()
        by_identity = dict(zip(file_state.identities(paths, links), paths, strict=True))
        if len(by_identity) > 1:
            yield list(by_identity.values())


def _other_spelling(path: str) -> str:
    """Return a second path to the file. A path has only one state, and the first path's state is the content."""
    folder, name = os.path.split(path)
    return os.path.join(folder, ".", ".", name)
