"""Gives access to the user's own code in a build, excluding system and toolchain headers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class UserCode(NamedTuple):
    """A build's sources, and the headers that the compiler read from the user's folders.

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
