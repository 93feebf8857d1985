"""A running total of a root's size, so that a build need not walk the whole cache.

Each addition appends one record. The total only decides when to prune: a prune measures the real files, and
restarts the ledger.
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
    """Append a record. If there is no ledger, none is created, so that the next build measures the root."""
    with contextlib.suppress(OSError):
        descriptor = os.open(f"{root}/{HINTS}/{FILE_NAME}", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, RECORD.pack(size, files))
        finally:
            os.close(descriptor)


def restart(root: str, size: int, files: int) -> None:
    """Replace the ledger with one record of these totals."""
    with contextlib.suppress(OSError):
        scratch.write_whole(f"{root}/{HINTS}/{FILE_NAME}", RECORD.pack(size, files), f"{root}/{STAGING}")
