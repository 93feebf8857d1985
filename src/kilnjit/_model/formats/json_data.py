"""JSON helpers that import quickly. They write all stored files, and read those that are needed at start-up.

Other files are read through the slower validation.py.
"""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def of(value: Any) -> Any:
    """Return `value` with every named tuple replaced by a dict, because `json` would drop the field names."""
    if hasattr(value, "_asdict"):
        return {name: of(item) for name, item in value._asdict().items()}
    return [of(item) for item in value] if isinstance(value, tuple | list) else value


def field(data: Any, name: str, expected: type[T], default: T | None = None) -> T:
    """Return a JSON object's field. Raise ValueError if its type is wrong, or it is missing and has no default."""
    value = data.get(name, default) if type(data) is dict else None
    if type(value) is not expected:
        raise ValueError(f"its field {name!r} is missing or has the wrong type")
    return value


def items(data: Any, name: str, expected: type[T]) -> tuple[T, ...]:
    """Return the items of an optional list field. Raise ValueError if an item's type is wrong."""
    values = tuple(field(data, name, list, []))
    if any(type(value) is not expected for value in values):
        raise ValueError(f"an item of its field {name!r} has the wrong type")
    return values
