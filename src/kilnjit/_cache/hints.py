"""Notes: small files that only save time. Any may be lost, and a damaged one reads as missing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from kilnjit._cache.layout import HINTS, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._system.hashing import digest


def _checksum(name: str, data: bytes) -> bytes:
    return digest(name.encode() + data).encode()


def read(roots: Roots, name: str) -> Iterator[bytes]:
    """The note as each root has it."""
    for root in roots.read:
        try:
            with open(f"{root}/{HINTS}/{name}", "rb") as file:
                checksum, data = file.read(32), file.read()
        except OSError:
            continue
        if checksum == _checksum(name, data):
            yield data


def write(roots: Roots, name: str, data: bytes) -> None:
    from kilnjit._cache import ledger
    from kilnjit._system import scratch

    if root := roots.quietly_written():
        new = not os.path.exists(path := f"{root}/{HINTS}/{name}")
        with contextlib.suppress(OSError):
            scratch.write_whole(path, _checksum(name, data) + data, f"{root}/{STAGING}")
            if new:
                ledger.add(root, len(data) + 32, 1)
