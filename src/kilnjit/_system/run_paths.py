"""Points a shared library that was built elsewhere at this machine's copies of the libraries that it links."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence


def with_run_paths(binary: bytes, built: Sequence[str], wanted: Sequence[str]) -> bytes:
    """A library from another place, made to look for what it links in the folders that have it here."""
    for old, new in zip(map(os.fsencode, built), wanted, strict=False):
        if old != os.fsencode(new) and os.path.isdir(new):
            # The text must keep its length.
            short = min(os.fsencode(new), _short_name(new), key=len)
            if len(short) <= len(old):
                binary = re.sub(re.escape(old) + rb"(?=[:\0])", lambda _: short.ljust(len(old), b"/"), binary, count=1)  # noqa: B023
    return binary


@functools.cache
def _short_name(folder: str) -> bytes:
    return b"/proc/self/fd/%d" % os.open(folder, os.O_PATH)
