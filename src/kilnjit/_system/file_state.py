"""Records the state of the files that a result depends on, and checks quickly that they have not changed.

A file's *state* is a digest of its content, or one of the constants below. The state of a set of files is a dict from
path to state. A *stamp* is a file's device, inode, size, mtime and ctime. A file with an unchanged stamp is not read
again. A path may start with a symlink's name, as in "_kj0/add.cu". `links` maps each such name to a real folder.
"""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from kilnjit import _core
from kilnjit._system.hashing import digest_of
from kilnjit._system.paths import resolve

ABSENT = "absent"
PRESENT = "present"  # The file exists, but its content is not recorded.
FOLDER = "folder"
TOOL = "tool:"  # Prefixes the digest of a program that a build ran, or of that program's configuration file.
LISTING = "listing:"  # Prefixes the digest of the names in a folder.
SAME_AS = "same:"  # Prefixes a second path. Both paths must lead to the same folder.
# Prefixes comparisons, separated by NULs. "<b/x.h" says that the file was modified in an earlier second than b/x.h.
TIME_ORDER = "time:"

STAMP = struct.Struct("QQqqq")
UNTRUSTED = b"\xff" * STAMP.size  # No file has this stamp, so it forces the file to be read again.
_NO_FILE = bytes(STAMP.size)  # The stamp of a path that does not exist.
_IDENTITY_SIZE = 16  # The device and the inode take this many bytes at the start of a stamp.
_MTIME_FIELD = 3
_CTIME_FIELD = 4

_SECOND_NS = 1_000_000_000
# Two changes within one tick of the filesystem's clock produce the same stamp. FAT has the longest tick.
CLOCK_RESOLUTION_NS = 2 * _SECOND_NS
# An ELF file above this size is identified by its build id. Hashing libnvrtc would take 0.1 s, and libtorch more.
_LARGE_FILE_BYTES = 8 << 20

T = TypeVar("T")


def is_content(state: str) -> bool:
    """Say whether a state is a digest with no prefix. Such a state records a file that the compiler itself read."""
    return state not in (ABSENT, PRESENT, FOLDER) and ":" not in state


def stamps(paths: Iterable[str], links: Mapping[str, str] | None = None) -> bytes:
    """Return the stamps of all the paths, packed into one bytes object. `split` separates them."""
    # There may be thousands of paths, so join them and expand each link with a single `replace`.
    joined = "\0" + "\0".join(paths)
    for link, folder in (links or {}).items():
        joined = joined.replace(f"\0{link}/", f"\0{folder}/")
    return _core.stamps(os.fsencode(joined[1:]))


def split(packed: bytes) -> list[bytes]:
    return [packed[start : start + STAMP.size] for start in range(0, len(packed), STAMP.size)]


def identities(paths: Iterable[str], links: Mapping[str, str]) -> list[bytes]:
    """Return the device and inode of each path, or empty bytes for a path that does not exist."""
    return [b"" if stamp == _NO_FILE else stamp[:_IDENTITY_SIZE] for stamp in split(stamps(paths, links))]


def changed_since(stamp: bytes, start_ns: int) -> bool:
    """Say whether the file may have changed after the time `start_ns`."""
    changed_ns: int = STAMP.unpack(stamp)[_CTIME_FIELD]
    if changed_ns % _SECOND_NS == 0:
        # The filesystem seems to round times down to seconds, so the change may have come later.
        changed_ns += CLOCK_RESOLUTION_NS
    return changed_ns > start_ns


def modified_second(stamp: bytes) -> int:
    modified_ns: int = STAMP.unpack(stamp)[_MTIME_FIELD]
    return modified_ns // _SECOND_NS


def time_order(stamp: bytes, other_stamps: Mapping[str, bytes]) -> str:
    """Return the TIME_ORDER state of the file with `stamp`, relative to the paths in `other_stamps`."""
    second = modified_second(stamp)
    items = []
    for other, other_stamp in other_stamps.items():
        other_second = modified_second(other_stamp)
        if second < other_second:
            items.append(f"<{other}")
        elif second > other_second:
            items.append(f">{other}")
        else:
            items.append(f"={other}")
    return _join_time_order(items)


def trusted(packed: bytes) -> bytes:
    """Return the stamps, with UNTRUSTED for each file so new that a further change might not alter its stamp."""
    return b"".join(UNTRUSTED if stamp != _NO_FILE and _is_recent(stamp) else stamp for stamp in split(packed))


def by_stamp(read: Callable[[str], T]) -> Callable[[str], T]:
    """Decorate a function of a path, so that its result is cached in memory until the file's stamp changes."""

    @functools.lru_cache(maxsize=1 << 15)
    def read_cached(path: str, stamp: bytes) -> T:
        return read(path)

    @functools.wraps(read)
    def wrapper(path: str) -> T:
        stamp = stamps([path])
        return read(path) if _is_recent(stamp) else read_cached(path, stamp)

    return wrapper


@by_stamp
def digest_file(path: str) -> str:
    """Return a file's digest: ABSENT if it is unreadable, FOLDER for a folder, and PRESENT for a special file."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return FOLDER if stat.S_ISDIR(status.st_mode) else PRESENT
        with open(path, "rb") as file:
            if status.st_size > _LARGE_FILE_BYTES:
                from kilnjit._system import elf

                if build_id := elf.build_id(file):
                    return f"{build_id}+{status.st_size}"
                file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return ABSENT


def listing_state(folder: str) -> str:
    try:
        return LISTING + digest_of(sorted(os.listdir(folder)))
    except OSError:
        return LISTING + ABSENT


def merge(states: Iterable[Mapping[str, str]]) -> tuple[dict[str, str], str | None]:
    """Merge the states of several sets of files. Also return a path on which they disagree, if there is one."""
    merged: dict[str, str] = {}
    conflict = None
    for state in states:
        for path, new in state.items():
            old = merged.setdefault(path, new)
            if old == new:
                continue
            if ABSENT in (old, new) or (is_content(old) and is_content(new)):
                conflict = path
            if old == PRESENT or is_content(new):  # Keep the more specific state.
                merged[path] = new
            elif old.startswith(TIME_ORDER) and new.startswith(TIME_ORDER):
                merged[path] = _join_time_order([*_split_time_order(old), *_split_time_order(new)])
    conflict = _absent_folder_with_files(merged) or conflict
    return dict(sorted(merged.items())), conflict


def first_change(state: Mapping[str, str], links: Mapping[str, str], seen: bytes) -> tuple[str | None, bytes]:
    """Return the first path that no longer matches `state`, if any, and the stamps to pass as `seen` next time.

    `seen` holds the stamps from the last check that found no change. Files that still have those stamps are not read.
    """
    current = stamps(state, links)
    if current == seen:
        return None, seen
    previous = seen if len(seen) == len(current) else UNTRUSTED * len(state)
    # Decide now which stamps are too recent to trust. After a slow check, they could wrongly look old enough.
    next_seen = trusted(current)
    for (path, expected), old_stamp, new_stamp in zip(state.items(), split(previous), split(current), strict=True):
        if old_stamp == new_stamp:
            continue
        matches = expected == ABSENT if new_stamp == _NO_FILE else _has_state(path, expected, links)
        if not matches:
            return path, seen
    return None, next_seen


def _is_recent(stamp: bytes) -> bool:
    """Say whether the file changed so recently that another change might leave its stamp the same."""
    changed_ns: int = STAMP.unpack(stamp)[_CTIME_FIELD]
    return changed_ns > time.time_ns() - CLOCK_RESOLUTION_NS


def _has_state(path: str, state: str, links: Mapping[str, str]) -> bool:
    if state.startswith(SAME_AS):
        identity, other_identity = identities([path, state.removeprefix(SAME_AS)], links)
        return identity == other_identity
    if state.startswith(TIME_ORDER):
        others = [item[1:] for item in _split_time_order(state)]
        stamp, *other_stamps = split(stamps([path, *others], links))
        stamps_by_path = dict(zip(others, other_stamps, strict=True))
        return time_order(stamp, stamps_by_path) == state
    real_path = resolve(path, links)
    if state.startswith(LISTING):
        return listing_state(real_path) == state
    if state == PRESENT and os.path.isfile(real_path):
        return True
    return digest_file(real_path) == state.removeprefix(TOOL)


def _join_time_order(items: Iterable[str]) -> str:
    return TIME_ORDER + "\0".join(sorted(set(items)))


def _split_time_order(state: str) -> list[str]:
    return state.removeprefix(TIME_ORDER).split("\0")


def _absent_folder_with_files(state: Mapping[str, str]) -> str | None:
    """Find a contradiction: return a folder that is recorded as absent, but contains a path recorded as existing."""
    absent = {path.removesuffix("/.") for path, value in state.items() if value == ABSENT}
    folders_with_files = {path.rpartition("/")[0] for path, value in state.items() if value != ABSENT}
    for folder in folders_with_files:
        while folder:
            if folder in absent:
                return folder
            folder = folder.rpartition("/")[0]
    return None
