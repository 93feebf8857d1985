"""Puts a binary where torch would have built it, because code that was written for torch looks for it there."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from kilnjit._system import log, scratch


@contextlib.contextmanager
def holding(folder: str | None, file_name: str, content: bytes) -> Iterator[str | None]:
    """Write the file, and keep other processes from replacing it during the block. Yield its path, or None."""
    if folder is None:
        yield None
        return
    path = os.path.join(folder, file_name)
    with contextlib.ExitStack() as stack:
        is_written = False
        try:
            os.makedirs(folder, exist_ok=True)
            stack.enter_context(_locked(folder))
            _write_if_different(Path(path), content)
            is_written = True
        except OSError as error:
            log.info(f"{path} cannot be written: {error.strerror}.")
        yield path if is_written else None


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        with contextlib.suppress(OSError):  # Some network filesystems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not release the lock if another thread had forked meanwhile.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _write_if_different(path: Path, content: bytes) -> None:
    if path.is_file() and path.read_bytes() == content:
        return
    # With its log, ninja would take the new file for its own output, and torch would later load it without a build.
    path.with_name(".ninja_log").unlink(missing_ok=True)
    scratch.write_whole(str(path), content, mode=0o777)
