"""Points a shared library that was built elsewhere at this machine's copies of the libraries that it links."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence


def with_run_paths(binary: bytes, built_paths: Sequence[str], local_paths: Sequence[str]) -> bytes:
    """Return a shared library with each run path that it was built with replaced by the matching local folder."""
    for built_path, local_path in zip(built_paths, local_paths, strict=False):
        old = os.fsencode(built_path)
        new = os.fsencode(local_path)
        if old == new or not os.path.isdir(local_path):
            continue
        # The path is overwritten in place. A shorter one is padded with slashes, and a longer one is not written.
        padded = min(new, _short_alias(local_path), key=len).ljust(len(old), b"/")
        found = re.search(re.escape(old) + rb"(?=[:\0])", binary)
        if found and len(padded) == len(old):
            binary = binary[: found.start()] + padded + binary[found.end() :]
    return binary


@functools.cache
def _short_alias(folder: str) -> bytes:
    """Return a short path to a folder. It works only in this process, through a descriptor that stays open."""
    return b"/proc/self/fd/%d" % os.open(folder, os.O_PATH)
