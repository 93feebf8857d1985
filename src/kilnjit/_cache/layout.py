"""The names of the folders and files in a cache root, and helpers for listing them."""

from __future__ import annotations

import os
import re

from kilnjit._system.hashing import digest_of

KEY_NAME = r"[0-9a-f]{8}-[0-9a-f]{32}"
LOCK_NAME = rf"{KEY_NAME}|(probe|batch|tuning)-[0-9a-f]{{32}}"


def stamps_prefix(folder: str) -> str:
    return f"stamps-{digest_of(folder.split('/')[-2:])}"


def list_folder(folder: str, pattern: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except OSError:
        return []


def last_used(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


ENTRIES, HINTS, LOCKS, STAGING = "entries", "notes", "locks", "staging"
DUMPS, SOURCES, CHOICES = "dumps", "sources", "choices"
HINT_NAME = r"(stamps-[0-9a-f]{32}|probe|fallback)-[0-9a-f]{32}"
