"""Loads JSON data from users' files into named tuples, and checks each value against its field's annotation.

cattrs takes tens of milliseconds to import, so do not import this module on the path of a cache hit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import cattrs
from cattrs import cols

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]


def load(expected: type[T], data: object) -> T:
    """Convert `data` to the type `expected`, or raise a ValueError that names the first invalid field."""
    try:
        return _converter.structure(data, expected)
    except (cattrs.BaseValidationError, TypeError) as error:
        raise ValueError(cattrs.transform_error(error, path=expected.__name__.lower())[0]) from None


def _only_from(json_type: type, hook: _Hook = lambda data, _: data) -> _Hook:
    """Wrap a hook to accept only `json_type`. cattrs would otherwise turn None into "None", and a str into a tuple."""

    def checked(data: Any, expected: Any) -> Any:
        if type(data) is not json_type:
            raise TypeError("wrong type")
        return hook(data, expected)

    return checked


_converter = cattrs.Converter()
for _scalar in (str, int, bool):
    _converter.register_structure_hook(_scalar, _only_from(_scalar))
_converter.register_structure_hook_factory(
    lambda expected: ... in get_args(expected),
    lambda expected: _only_from(list, cols.homogenous_tuple_structure_factory(expected, _converter)),
)
_converter.register_structure_hook_factory(
    cols.is_namedtuple, lambda expected: _only_from(dict, cols.namedtuple_dict_structure_factory(expected, _converter))
)
