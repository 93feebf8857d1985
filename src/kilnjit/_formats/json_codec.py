"""Named tuples to and from JSON. What is read comes from outside, so each value is checked against its annotation."""

from __future__ import annotations

import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def dump(value: Any) -> Any:
    """By field name, so that a format can gain fields. Bytes become text that gives the same bytes back."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: dump(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [dump(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def load(kind: type[T], data: object, where: str = "") -> T:
    """Raises ValueError, which names the field."""
    return typing.cast(T, _load(kind, data, where or kind.__name__.lower()))


_fields = functools.cache(typing.get_type_hints)


def _load(kind: Any, data: Any, where: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _load(parts[0], data, where)
    if origin is tuple and isinstance(data, list) and (parts[-1] is ... or len(parts) == len(data)):
        kinds = parts[:1] * len(data) if parts[-1] is ... else parts
        return tuple(
            _load(part, item, f"{where}[{at}]") for at, (part, item) in enumerate(zip(kinds, data, strict=True))
        )
    if origin is dict and isinstance(data, dict):
        return {name: _load(parts[1], item, f"{where}.{name}") for name, item in data.items()}
    if hasattr(kind, "_fields") and isinstance(data, dict):
        if missing := [name for name in kind._fields if name not in data and name not in kind._field_defaults]:
            raise ValueError(f"{where} has no {missing[0]}")
        return kind(
            **{name: _load(part, data[name], f"{where}.{name}") for name, part in _fields(kind).items() if name in data}
        )
    if kind is bytes and isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if kind is Any or type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{where} has the wrong type")
