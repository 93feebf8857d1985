"""Makes temporary folders and files, and replaces files atomically.

Each temporary name identifies the machine and process that made it, so a killed process's files can be deleted later.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence

from kilnjit._system.hashing import digest

# Matches what `name` returns, such as "kilnjit-build-1a2b3c4d-4711-9f8e7d6c".
_NAME_PATTERN = r"kilnjit-build-(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}"
# We cannot tell whether a process on another machine or in another container is alive. So its files count as abandoned
# once they are this old.
ABANDONED_SECONDS = 24 * 3600

_swept_parents: set[str] = set()


def name() -> str:
    return f"kilnjit-build-{_machine_id()}-{os.getpid()}-{os.urandom(4).hex()}"


def create(parents: Sequence[str], mode: int = 0o700) -> str:
    """Create a folder in the first writable folder of `parents`, and return the new folder's path."""
    for parent in parents:
        path = os.path.join(parent, name())
        try:
            os.mkdir(path, mode)
        except OSError:
            if parent == parents[-1]:
                raise
            continue
        if parent not in _swept_parents:
            _swept_parents.add(parent)
            sweep(parent)
        break
    return path


@contextlib.contextmanager
def temporary_folder(parents: Sequence[str]) -> Iterator[str]:
    """Yield a private folder, and then delete it. If the process is killed, a later `sweep` deletes it."""
    path = create(parents)
    try:
        yield path
    finally:
        remove(path)


@contextlib.contextmanager
def drafting(path: str, folder: str = "") -> Iterator[str]:
    """Yield a temporary path for the caller to create, and then rename it to `path` atomically.

    The temporary path is in `folder`, or else beside `path`. It is deleted if the block raises.
    """
    draft = os.path.join(folder or os.path.dirname(path), name())
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def write_whole(path: str, data: bytes, folder: str = "", mode: int = 0o666) -> None:
    """Write a file atomically, so that a reader sees either the old content or all of the new."""
    with drafting(path, folder) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(data)


def remove(path: str) -> None:
    """Delete a file or tree. Errors are ignored, because NFS refuses to delete a folder that has an open file."""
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
    """Delete the temporary files and folders that dead processes left in `parent`, and return their number."""
    count = 0
    this_machine = _machine_id()
    with contextlib.suppress(OSError):
        for child in os.listdir(parent):
            path = os.path.join(parent, child)
            with contextlib.suppress(OSError):
                if _is_abandoned(path, this_machine):
                    remove(path)
                    count += 1
    return count


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _is_abandoned(path: str, this_machine: str) -> bool:
    owner = re.fullmatch(_NAME_PATTERN, os.path.basename(path))
    if not owner:
        return False
    status = os.lstat(path)
    if status.st_uid != os.geteuid():
        return False
    if owner["machine"] == this_machine:
        return not is_alive(int(owner["pid"]))
    return time.time() - status.st_mtime > ABANDONED_SECONDS


def _machine_id() -> str:
    """Identify this host and its PID namespace, within which process ids are unique."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return digest(f"{os.uname().nodename} {namespace}".encode())[:8]
