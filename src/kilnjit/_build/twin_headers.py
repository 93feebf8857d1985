"""Makes a build depend on the modification times of its *twins*: headers that have the same content.

Under `#pragma once`, g++ skips a header if it has already read a twin that was modified in the same second. A macro can
hide that pragma, so all twins count, whatever they contain.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping

from kilnjit._system import file_state
from kilnjit._toolchains.workspace import BINARY_SUFFIX


def time_states(
    state: Mapping[str, str], stamps: Mapping[str, bytes], toolchain_links: Mapping[str, str]
) -> dict[str, str]:
    """Return states to add to a build's inputs. They stop holding if the order of the twins' times changes."""
    found = {}
    for twins in _groups_of_twins(state):
        # The CUDA toolkit and torch have twins of their own. pip gives them other times at each install, so counting
        # those times would keep machines from sharing a cache.
        if all(path.partition("/")[0] in toolchain_links for path in twins):
            continue
        # Once the twins are sorted by time, comparing each with its neighbours shows any change in their order.
        twins.sort(key=lambda path: file_state.modified_second(stamps[path]))
        neighbours: dict[str, dict[str, bytes]] = {path: {} for path in twins}
        for earlier, later in itertools.pairwise(twins):
            neighbours[earlier][later] = stamps[later]
            neighbours[later][earlier] = stamps[earlier]
        for path in twins:
            found[_other_spelling(path)] = file_state.time_order(stamps[path], neighbours[path])
    return found


def _groups_of_twins(state: Mapping[str, str]) -> list[list[str]]:
    """Group the headers by content. Two paths to one file count as twins, since a link may later become a copy."""
    by_content: dict[str, list[str]] = {}
    for path, path_state in state.items():
        if file_state.is_content(path_state):
            by_content.setdefault(path_state, []).append(path)
    groups = [sorted(paths) for paths in by_content.values() if len(paths) > 1]
    return [paths for paths in groups if not all(re.search(BINARY_SUFFIX, path) for path in paths)]


def _other_spelling(path: str) -> str:
    """Spell `a/x.h` as `a/././x.h`. Each path can have only one state, and that of `a/x.h` is its content."""
    folder, name = os.path.split(path)
    return os.path.join(folder, ".", ".", name)
