"""Supports user code that puts input files in torch's build folder, or that looks for the built binary there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kilnjit._system import log, scratch

# A command-line word that may end in a relative path, such as "-I.", "-Llib" or "helper.o".
_RELATIVE_PATH = r"(?P<flag>-[IL]|-isystem|-iquote|-include|@|-.*[=,]|)(?P<path>[^-/][^=,]*)"


def resolve_flag(folder: str | None, word: str) -> str:
    """Make a flag's relative path absolute if the path exists in `folder`, where torch would run the compiler."""
    match = folder and not word.startswith(("-D", "-U")) and re.fullmatch(_RELATIVE_PATH, word)
    if not match:
        return word
    path = f"{folder}/{match['path']}"
    # In "-x cuda" or "-arch=native", the value is not a path even if the folder has a file of that name.
    is_path = match["flag"] in ("-I", "-L") or "." in match["path"] or "/" in match["path"]
    return match["flag"] + path if is_path and os.path.exists(path) else word


@contextlib.contextmanager
def holding(folder: str | None, file_name: str, content: bytes) -> Iterator[str | None]:
    """Write a file in `folder`, and lock the folder during the block. Yield the file's path, or None if not written."""
    with contextlib.ExitStack() as cleanup:
        path = None
        try:
            if folder:
                os.makedirs(folder, exist_ok=True)
                _lock(folder, cleanup)
                _write_if_different(Path(folder, file_name), content)
                path = os.path.join(folder, file_name)
        except OSError as error:
            log.info(f"{folder}/{file_name} cannot be written: {error.strerror}.")
        yield path


def _lock(folder: str, cleanup: contextlib.ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    cleanup.callback(os.close, descriptor)
    with contextlib.suppress(OSError):  # Some network filesystems cannot lock a folder.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Unlock explicitly: if another thread forks meanwhile, the child's descriptor keeps the lock after our close.
        cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def _write_if_different(path: Path, content: bytes) -> None:
    if path.is_file() and path.read_bytes() == content:
        return
    # Delete ninja's log, or a later torch build would mistake our file for its own up-to-date output and load it.
    path.with_name(".ninja_log").unlink(missing_ok=True)
    scratch.write_whole(str(path), content, mode=0o777)
