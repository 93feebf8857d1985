"""Holds the user's own text in a build, as opposed to the system's and the toolchain's headers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class UserCode(NamedTuple):
    """A build's sources, and the headers that it read in the user's folders.

    Two instances that compare equal have the same content, so an instance can be the key of a cached function.
    """

    sources: tuple[bytes, ...] = ()
    headers: tuple[str, ...] = ()
    state: object = None  # Changes whenever a header may have changed.

    def read(self) -> Iterator[bytes]:
        yield from self.sources
        for path in self.headers:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield file.read()
