"""The user's own text in a build, as opposed to the system's and the toolchain's headers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class UserCode(NamedTuple):
    """A build's sources, and the headers that it read in the user's folders. Equal ones have equal content."""

    sources: tuple[bytes, ...] = ()
    headers: tuple[str, ...] = ()
    state: object = None

    def read(self) -> Iterator[bytes]:
        yield from self.sources
        for path in self.headers:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield file.read()
