"""Exports the one name of `folders.py` that the record's writer and reader import from here."""

from kilnjit._cache.folders import SOURCES

__all__ = ["SOURCES"]
