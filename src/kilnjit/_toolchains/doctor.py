"""The type of the checks that back ends add to `kilnjit doctor`."""

from collections.abc import Callable
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # Describes what was found, such as a compiler's version, or raises a kilnjit Error.
    required: bool  # If true, a failure is an error. Otherwise the item is only reported as missing.
