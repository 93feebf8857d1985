"""A running total of a root's size, so that a build need not walk the whole cache.

Each addition appends one record. The total only decides when to prune: a prune measures the real files, and
restarts the ledger.
"""

from __future__ import annotations

import contextlib
import os
import struct

from kilnjit._cache.layout import HINTS, STAGING
from kilnjit._system import scratch

LEDGER = "usage.bin"
RECORD = struct.Struct("qq")  # Bytes, files.


def add(root: str, size: int, files: int) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(f"{root}/{HINTS}/{LEDGER}", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, RECORD.pack(size, files))
        finally:
            os.close(descriptor)


def restart(root: str, size: int, files: int) -> None:
    with contextlib.suppress(OSError):
        scratch.write_whole(f"{root}/{HINTS}/{LEDGER}", RECORD.pack(size, files), f"{root}/{STAGING}")
