"""The state of the files that a result depends on, and the quick way to see that it still holds.

A state maps each path to a digest of its content, or to one of the constants below. A *stamp* is a file's device,
inode, size, mtime and ctime: while it stays the same, the file need not be read again.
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

ABSENT, PRESENT, FOLDER = "absent", "present", "folder"
TOOL = "tool:"  # Comes before the digest of a program that ran, or of a file that configures one.
LISTING = "listing:"  # Comes before the digest of the names in a folder.
SAME_AS = "same:"  # Comes before the path of a folder that this one is another name for.

STAMP = struct.Struct("QQqqq")
_NO_FILE = bytes(STAMP.size)
UNTRUSTED = b"\xff" * STAMP.size
# A second change within the clock's resolution would leave a stamp as it is. FAT's is the coarsest.
CLOCK_RESOLUTION_NS = 2_000_000_000
# Above this size, an ELF file is known by its build id. Hashing libnvrtc would take 0.1 s, and libtorch more.
_LARGE = 8 << 20

T = TypeVar("T")


def is_content(digest: str) -> bool:
    """Whether this is the state of a file that the compiler itself read."""
    return digest not in (ABSENT, PRESENT, FOLDER) and ":" not in digest


def stamps(paths: Iterable[str], links: Mapping[str, str] | None = None) -> bytes:
    joined = "\0" + "\0".join(paths)
    for link, folder in (links or {}).items():
        joined = joined.replace(f"\0{link}/", f"\0{folder}/")
    return _core.stamps(os.fsencode(joined[1:]))


def identities(paths: Iterable[str], links: Mapping[str, str]) -> list[bytes]:
    """The device and inode of each path. They are empty for one that is absent."""
    return [stamp[:16] if stamp != _NO_FILE else b"" for stamp in split(stamps(paths, links))]


def _is_recent(stamp: bytes) -> bool:
    return bool(STAMP.unpack(stamp)[4] > time.time_ns() - CLOCK_RESOLUTION_NS)


def changed_since(stamp: bytes, start: int) -> bool:
    changed = STAMP.unpack(stamp)[4]
    whole_seconds = changed % 1_000_000_000 == 0
    return bool(changed + (CLOCK_RESOLUTION_NS if whole_seconds else 0) > start)


def split(packed: bytes) -> list[bytes]:
    return [packed[start : start + STAMP.size] for start in range(0, len(packed), STAMP.size)]


def trusted(packed: bytes) -> bytes:
    """The stamps to remember. Those of files that have only just changed will match nothing."""
    return b"".join(UNTRUSTED if stamp != _NO_FILE and _is_recent(stamp) else stamp for stamp in split(packed))


def by_stamp(read: Callable[[str], T]) -> Callable[[str], T]:
    """Remember what a function of a file answers, in this process, for as long as the file's stamp holds."""
    remembered = functools.lru_cache(maxsize=1 << 15)(lambda path, stamp: read(path))

    @functools.wraps(read)
    def answer(path: str) -> T:
        stamp = stamps([path])
        return read(path) if _is_recent(stamp) else remembered(path, stamp)

    return answer


@by_stamp
def digest_file(path: str) -> str:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return FOLDER if stat.S_ISDIR(status.st_mode) else PRESENT
        with open(path, "rb") as file:
            if status.st_size > _LARGE:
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


def _holds(path: str, state: str, links: Mapping[str, str]) -> bool:
    real = resolve(path, links)
    if state.startswith(SAME_AS):
        own, others = identities([path, state.removeprefix(SAME_AS)], links)
        return own == others
    if state.startswith(LISTING):
        return listing_state(real) == state
    return (state == PRESENT and os.path.isfile(real)) or digest_file(real) == state.removeprefix(TOOL)


def merge(states: Iterable[Mapping[str, str]]) -> tuple[dict[str, str], str | None]:
    """Several states as one, and a path on which they disagree, if there is one."""
    merged: dict[str, str] = {}
    conflict = None
    for state in states:
        for path, new in state.items():
            old = merged.setdefault(path, new)
            if old == new:
                continue
            if ABSENT in (old, new) or (is_content(old) and is_content(new)):
                conflict = path
            if old == PRESENT or is_content(new):
                merged[path] = new
    absent = {path.removesuffix("/.") for path, state in merged.items() if state == ABSENT}
    for folder in {path.rpartition("/")[0] for path, state in merged.items() if state != ABSENT}:
        while folder and folder not in absent:
            folder = folder.rpartition("/")[0]
        conflict = folder or conflict
    return dict(sorted(merged.items())), conflict


def first_change(state: Mapping[str, str], links: Mapping[str, str], seen: bytes) -> tuple[str | None, bytes]:
    """The first path that is no longer as `state` says, and the stamps to give as `seen` next time."""
    now = stamps(state, links)
    if now == seen:
        return None, seen
    before = split(seen if len(seen) == len(now) else UNTRUSTED * len(state))
    remember = trusted(now)  # Judged before reading: a file may stop being recent while the others are read.
    for (path, digest), old, new in zip(state.items(), before, split(now), strict=True):
        if old != new and not (digest == ABSENT if new == _NO_FILE else _holds(path, digest, links)):
            return path, seen
    return None, remember
