"""Notes: small files that only save time. Any may be lost, and a damaged one reads as missing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from kilnjit.cache.roots import NOTES, STAGING, Roots
from kilnjit.recipe import digest

NAME = r"(stamps-[0-9a-f]{32}|probe|fallback)-[0-9a-f]{32}"


def _checksum(name: str, data: bytes) -> bytes:
    return digest(name.encode() + data).encode()


def read(roots: Roots, name: str) -> Iterator[bytes]:
    """The note as each root has it."""
    for root in roots.read:
        try:
            with open(f"{root}/{NOTES}/{name}", "rb") as file:
                checksum, data = file.read(32), file.read()
        except OSError:
            continue
        if checksum == _checksum(name, data):
            yield data


def write(roots: Roots, name: str, data: bytes) -> None:
    from kilnjit import scratch
    from kilnjit.cache import usage

    if root := roots.quietly_written():
        new = not os.path.exists(path := f"{root}/{NOTES}/{name}")
        with contextlib.suppress(OSError):
            scratch.write_whole(path, _checksum(name, data) + data, f"{root}/{STAGING}")
            if new:
                usage.add(root, len(data) + 32, 1)
