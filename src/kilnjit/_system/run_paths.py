"""Rewrites the run paths (RPATH) of a shared library from another machine, so that it finds its dependencies here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence


def with_run_paths(binary: bytes, built_paths: Sequence[str], local_paths: Sequence[str]) -> bytes:
    """Return `binary` with each run path in `built_paths` replaced by the corresponding folder in `local_paths`."""
    for built_path, local_path in zip(built_paths, local_paths, strict=False):
        old = os.fsencode(built_path)
        new = os.fsencode(local_path)
        if old == new or not os.path.isdir(local_path):
            continue
        # Overwrite the old path in place. Pad the new path with slashes. If it does not fit, keep the old path.
        padded = min(new, _short_alias(local_path), key=len).ljust(len(old), b"/")
        found = re.search(re.escape(old) + rb"(?=[:\0])", binary)
        if found and len(padded) == len(old):
            binary = binary[: found.start()] + padded + binary[found.end() :]
    return binary


@functools.cache
def _short_alias(folder: str) -> bytes:
    """Return a short path to a folder. The path names an open descriptor, so it works only in this process."""
    return b"/proc/self/fd/%d" % os.open(folder, os.O_PATH)
