"""Reads and writes hints: small cache files that only save time. A damaged hint is treated as missing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from kilnjit._cache.folders import HINTS, STAGING
from kilnjit._cache.roots import Roots
from kilnjit._system.hashing import digest

_CHECKSUM_SIZE = 32


def read(roots: Roots, name: str) -> Iterator[bytes]:
    """Yield the hint's content from each cache folder that has an intact copy."""
    for root in roots.read:
        try:
            with open(f"{root}/{HINTS}/{name}", "rb") as file:
                checksum = file.read(_CHECKSUM_SIZE)
                data = file.read()
        except OSError:
            continue
        if checksum == _checksum(name, data):
            yield data


def write(roots: Roots, name: str, data: bytes) -> None:
    from kilnjit._cache import ledger
    from kilnjit._system import scratch

    root = roots.written_without_fallback()
    if not root:
        return
    path = f"{root}/{HINTS}/{name}"
    is_new = not os.path.exists(path)
    with contextlib.suppress(OSError):
        scratch.write_whole(path, _checksum(name, data) + data, f"{root}/{STAGING}")
        if is_new:
            ledger.add(root, _CHECKSUM_SIZE + len(data), 1)


def _checksum(name: str, data: bytes) -> bytes:
    return digest(name.encode() + data).encode()
