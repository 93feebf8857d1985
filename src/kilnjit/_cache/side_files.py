"""Stores files for people and debugging tools to read: PTX and SASS dumps, and the text of inline sources.

These files are kept outside the cache entries, since an entry never changes and may be read-only.
"""

from __future__ import annotations

import contextlib
import os
import stat

from kilnjit import _core
from kilnjit._cache import ledger
from kilnjit._cache.folders import DUMPS, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._system import log, scratch
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings


def file_with_content(settings: Settings, label: str, name: str, data: bytes) -> str:
    """Return the path of a file that holds `data`. If the cache is not writable, use an in-memory file."""
    is_writable = Roots(settings).written_without_fallback()
    if is_writable and (path := store(settings, DUMPS, label, digest(data), name, data)):
        if name.endswith(".out"):
            os.chmod(path, os.stat(path).st_mode | stat.S_IXUSR)
        return path
    descriptor = _core.memory_file("kilnjit")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def store(settings: Settings, kind: str, label: str, identity: str, name: str, data: bytes) -> str | None:
    """Write `<kind>/<label>-<identity>/<name>` in the cache folder. Return the full path, or None on failure."""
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
