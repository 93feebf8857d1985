"""Files that are kept for people and their tools: dumps, and the text of inline sources.

They lie beside the entries, since an entry never changes and may be read-only.
"""

from __future__ import annotations

import contextlib
import os

from kilnjit import _core
from kilnjit._cache import ledger
from kilnjit._cache.layout import DUMPS, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._system import log, scratch
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings


def file_with_content(settings: Settings, label: str, name: str, data: bytes) -> str:
    """The path of a file with this content: in the cache, or else in memory for as long as this process lives."""
    if Roots(settings).quietly_written() and (path := store(settings, DUMPS, label, digest(data), name, data)):
        os.chmod(path, os.stat(path).st_mode | 0o100 * name.endswith(".out"))
        return path
    with open(descriptor := _core.memory_file("kilnjit"), "wb", closefd=False) as file:
        file.write(data)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def store(settings: Settings, kind: str, label: str, identity: str, name: str, data: bytes) -> str | None:
    """The path of a file with this content, or None if it cannot be written."""
    if not (root := Roots(settings).written()):
        return None
    path = f"{root}/{kind}/{label}-{identity}/{name}"
    with contextlib.suppress(OSError), open(path, "rb") as existing:
        if existing.read() == data:
            os.utime(os.path.dirname(path))
            return path
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        scratch.write_whole(path, data, f"{root}/{STAGING}")
    except OSError as error:
        log.warn(f"{path} could not be written: {error.strerror}.")
        return None
    ledger.add(root, len(data), 1)
    return path
