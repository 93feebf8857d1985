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
        draft, path = os.path.join(root, STAGING, scratch.name()), os.path.join(root, NOTES, name)
        try:
            with open(draft, "xb") as file:
                file.write(_checksum(name, data) + data)
            new = not os.path.exists(path)
            os.replace(draft, path)
            if new:
                usage.add(root, len(data) + 32, 1)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
