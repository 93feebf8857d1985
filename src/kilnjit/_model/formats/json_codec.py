"""Converts named tuples to and from JSON data.

The data that is loaded comes from users' files, so each value is checked against the annotation of its field.
"""

from __future__ import annotations

import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)
_prepared: set[object] = set()


def dump(value: Any) -> Any:
    """Convert a value to JSON data.

    A named tuple becomes an object with its fields' names, so that a format can gain fields. Bytes become text from
    which `load` recovers the same bytes.
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: dump(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [dump(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value


def load(expected: type[T], data: object, where: str = "") -> T:
    """Convert JSON data to the type `expected`, or raise a ValueError that names the field that does not fit.

    `where` is the name of the data as a whole in that message.
    """
    return typing.cast(T, _load(expected, data, where or expected.__name__.lower()))


def prepare(expected: Any) -> None:
    """Read a type's annotations now, so that the forks of this process need not each do it in their first `load`."""
    is_named_tuple = hasattr(expected, "_fields")
    for inner in _field_types(expected).values() if is_named_tuple else typing.get_args(expected):
        if (expected, inner) not in _prepared:
            _prepared.add((expected, inner))
            prepare(inner)


def _load(expected: Any, data: Any, where: str) -> Any:
    origin = typing.get_origin(expected)
    type_arguments = typing.get_args(expected)
    if origin in (types.UnionType, typing.Union):
        # Every union in a schema has the form `X | None`.
        return None if data is None else _load(type_arguments[0], data, where)
    if origin is tuple and isinstance(data, list):
        return _load_tuple(type_arguments, data, where)
    if origin is dict and isinstance(data, dict):
        _, value_type = type_arguments
        return {name: _load(value_type, item, f"{where}.{name}") for name, item in data.items()}
    if hasattr(expected, "_fields") and isinstance(data, dict):
        return _load_named_tuple(expected, data, where)
    if expected is bytes and isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if expected is Any or type(data) is expected or (expected is float and type(data) is int):
        return data
    raise ValueError(f"{where} has the wrong type")


def _load_tuple(item_types: tuple[Any, ...], data: list[Any], where: str) -> tuple[Any, ...]:
    if item_types[-1] is ...:  # The annotation is `tuple[X, ...]`, which allows any length.
        item_types = (item_types[0],) * len(data)
    if len(item_types) != len(data):
        raise ValueError(f"{where} has the wrong type")
    return tuple(_load(item_types[index], item, f"{where}[{index}]") for index, item in enumerate(data))


def _load_named_tuple(expected: Any, data: dict[str, Any], where: str) -> Any:
    for name in expected._fields:
        if name not in data and name not in expected._field_defaults:
            raise ValueError(f"{where} has no {name}")
    fields = {}
    for name, field_type in _field_types(expected).items():
        if name in data:
            fields[name] = _load(field_type, data[name], f"{where}.{name}")
    return expected(**fields)
