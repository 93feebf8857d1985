"""Helps to write stored formats, and to read those that a warm start needs. `validation.py` reads the others."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def of(value: Any) -> Any:
    """Return the value with each named tuple in it replaced by a dict. `json` alone would drop the fields' names."""
    if hasattr(value, "_asdict"):
        return {name: of(item) for name, item in value._asdict().items()}
    return [of(item) for item in value] if isinstance(value, tuple | list) else value


def field(data: Any, name: str, expected: type[T], default: T | None = None) -> T:
    """Return a field of a JSON object. Raise ValueError if it has another type, or is missing and has no default."""
    value = data.get(name, default) if type(data) is dict else None
    if type(value) is not expected:
        raise ValueError(f"its field {name!r} is missing or has the wrong type")
    return value


def items(data: Any, name: str, expected: type[T]) -> tuple[T, ...]:
    """Return the items of an optional field that is a list. Raise ValueError if one has another type."""
    values = tuple(field(data, name, list, []))
    if any(type(value) is not expected for value in values):
        raise ValueError(f"an item of its field {name!r} has the wrong type")
    return values
