"""A running total of a cache folder's size, so that a build need not walk the whole cache.

Each write to the cache appends one record to the ledger. The total only decides when to prune: pruning measures the
real files, and resets the ledger.
"""

from __future__ import annotations

import contextlib
import os
import struct

from kilnjit._cache.folders import HINTS, STAGING
from kilnjit._system import scratch

FILE_NAME = "usage.bin"
RECORD = struct.Struct("qq")  # A record holds a number of bytes and a number of files.


def add(root: str, size: int, files: int) -> None:
    """Append a record. A missing ledger is left missing, so that the next build measures the cache from scratch."""
    with contextlib.suppress(OSError):
        descriptor = os.open(f"{root}/{HINTS}/{FILE_NAME}", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, RECORD.pack(size, files))
        finally:
            os.close(descriptor)


def restart(root: str, size: int, files: int) -> None:
    with contextlib.suppress(OSError):
        scratch.write_whole(f"{root}/{HINTS}/{FILE_NAME}", RECORD.pack(size, files), f"{root}/{STAGING}")
