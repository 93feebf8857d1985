"""Names the subfolders and files of a cache folder, and lists them."""

from __future__ import annotations

import os
import re

from kilnjit._system.hashing import digest_of

ENTRIES = "entries"
HINTS = "notes"  # Holds hints: small files that only speed up look-ups.
LOCKS = "locks"
STAGING = "staging"  # Files are written here, and then renamed into place.
DUMPS = "dumps"
SOURCES = "sources"
CHOICES = "choices"

# A key is named "<digest of build kind, entry points and file names>-<digest of everything that affects the build>".
KEY_NAME = r"[0-9a-f]{8}-[0-9a-f]{32}"
# A lock is named for its key, or else "probe-<digest>", "batch-<digest>", "slot-<digest>" or "tuning-<digest>".
LOCK_NAME = rf"{KEY_NAME}|(probe|batch|slot|tuning)-[0-9a-f]{{32}}"
# A hint is named "stamps-<digest of entry>-<digest of machine and folders>", or "<kind>-<digest>".
HINT_NAME = r"(stamps-[0-9a-f]{32}|probe|fallback|device-link)-[0-9a-f]{32}"


def stamps_prefix(entry_folder: str) -> str:
    """Return the name prefix of the hints with an entry's cached stat results. It is the same in all cache folders."""
    key_and_entry_names = entry_folder.split("/")[-2:]
    return f"stamps-{digest_of(key_and_entry_names)}"


def list_folder(folder: str, pattern: str) -> list[str]:
    """Return the paths in a folder whose names match the pattern. A folder that cannot be read counts as empty."""
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except OSError:
        return []


def last_used(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0
