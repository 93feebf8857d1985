"""Checks that a struct passed as a dict or tuple sets exactly one member of each union in the struct."""

from __future__ import annotations

import bisect
from collections.abc import Set
from typing import Any

from kilnjit._model.layout import Layout
from kilnjit.errors import UnfitError


class _Storage:
    """A set of one struct's fields that do not overlap, sorted by position."""

    def __init__(self) -> None:
        self._fields: list[Layout] = []
        self._stops: list[int] = []

    def overlapping(self, field: Layout) -> Layout | None:
        index = bisect.bisect_right(self._stops, field.bits.start)
        return self._fields[index] if index < len(self._fields) and self._fields[index].overlaps(field) else None

    def add(self, field: Layout) -> None:
        index = bisect.bisect_right(self._stops, field.bits.stop)
        self._fields.insert(index, field)
        self._stops.insert(index, field.bits.stop)


class UnionConverter:
    """Checks a dict of fields, or a tuple after making it a dict. As in C, a tuple sets each union's first member."""

    def __init__(self, struct: Layout, shared: Set[str | None]) -> None:
        self._names = {field.name for field in struct.members}
        self._shared = [field for field in struct.members if field.name in shared]
        self._in_order = []
        storage = _Storage()
        for field in struct.members:
            if field.name not in shared:
                self._in_order.append(field.name)
            elif not storage.overlapping(field):
                self._in_order.append(field.name)
                storage.add(field)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            if len(value) > len(self._in_order):
                raise UnfitError(f"takes {len(self._in_order)} items, but got {len(value)}.")
            value = value._asdict() if hasattr(value, "_asdict") else dict(zip(self._in_order, value, strict=False))
        if isinstance(value, dict):
            self._check(value)
        return value

    def _check(self, given: dict[Any, Any]) -> None:
        storage = _Storage()
        for field in self._shared:
            if field.name not in given:
                continue
            if other := storage.overlapping(field):
                raise UnfitError(f"got both {other.name!r} and {field.name!r}, which share storage.")
            storage.add(field)
        if not self._names.issuperset(given):  # Let the C++ core report the unknown field name.
            return
        for field in self._shared:
            if not storage.overlapping(field):
                raise UnfitError(f"needs {field.name!r}, or another member of its union.")
