"""Private folders that name their owner, so that those of killed processes can be swept up."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence

from kilnjit._system.hashing import digest

_NAME = r"kilnjit-build-([0-9a-f]{8})-(\d+)-[0-9a-f]{8}"
# Whether a process on another machine or in another container is alive cannot be asked.
ABANDONED_SECONDS = 24 * 3600

_swept: set[str] = set()


def _machine() -> str:
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return digest(f"{os.uname().nodename} {namespace}".encode())[:8]


def name() -> str:
    return f"kilnjit-build-{_machine()}-{os.getpid()}-{os.urandom(4).hex()}"


def create(parents: Sequence[str], mode: int = 0o700) -> str:
    """A new folder in the first parent that allows it."""
    for parent in parents:
        path = os.path.join(parent, name())
        try:
            os.mkdir(path, mode)
        except OSError:
            if parent == parents[-1]:
                raise
            continue
        if parent not in _swept:
            _swept.add(parent)
            sweep(parent)
        break
    return path


@contextlib.contextmanager
def drafting(path: str, folder: str = "") -> Iterator[str]:
    """Yields a name in `folder`, or beside `path`. What is made under it takes the place of `path` in one step."""
    draft = os.path.join(folder or os.path.dirname(path), name())
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def write_whole(path: str, data: bytes, folder: str = "", mode: int = 0o666) -> None:
    """A reader sees the old file or the new one, never a part."""
    with (
        drafting(path, folder) as draft,
        open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
    ):
        file.write(data)


def remove(path: str) -> None:
    """Delete a file or tree as far as the filesystem allows: NFS refuses while a file is open elsewhere."""
    try:
        os.unlink(path)
    except (IsADirectoryError, PermissionError):
        with contextlib.suppress(OSError):
            if not os.path.islink(path):
                for child in os.listdir(path):
                    remove(os.path.join(path, child))
                os.rmdir(path)
    except OSError:
        pass


def sweep(parent: str) -> int:
    """Delete what dead processes left in `parent`, and say how many there were."""
    swept, machine = 0, _machine()
    with contextlib.suppress(OSError):
        for child in os.listdir(parent):
            path = os.path.join(parent, child)
            with contextlib.suppress(OSError):
                if match := re.fullmatch(_NAME, child):
                    status = os.lstat(path)
                    old = time.time() - status.st_mtime > ABANDONED_SECONDS
                    if status.st_uid == os.geteuid() and (not is_alive(int(match[2])) if match[1] == machine else old):
                        remove(path)
                        swept += 1
    return swept


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
