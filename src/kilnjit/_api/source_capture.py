"""Defines `capture_sources`, which collects the sources that are built or found in the cache during a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kilnjit._model.options import Options
from kilnjit._model.sources import Origin, Sources

_open_collections: list[Collection] = []


class CollectedSource(str):
    """A source's text. `kilnjit.build` accepts it in place of a path, and reuses the source's original options."""

    name: str
    lang: str
    _origin: Origin
    _options: Options


class Collection:
    def __init__(self) -> None:
        self.sources: list[CollectedSource] = []


@contextlib.contextmanager
def capture_sources() -> Iterator[Collection]:
    """Collect in `.sources` each source that any thread builds or finds in the cache, without duplicates."""
    collection = Collection()
    _open_collections.append(collection)
    try:
        yield collection
    finally:
        _open_collections.remove(collection)


def note(sources: Sources, options: Options) -> None:
    """Add these sources to every active `capture_sources` block, skipping duplicates."""
    for collection in list(_open_collections):
        for origin, text in zip(sources.origins, sources.peek(), strict=True):
            source = CollectedSource(text.decode("utf-8-sig", errors="surrogateescape"))
            source.name = origin.path
            source.lang = origin.lang
            source._origin = origin
            source._options = options
            if not any(other == source and other._origin == origin for other in collection.sources):
                collection.sources.append(source)
