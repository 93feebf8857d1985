"""The type of the checks that back ends add to `kilnjit doctor`."""

from collections.abc import Callable
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # Returns a description of the finding, or raises an Error.
    required: bool  # If true, a failure is an error. Otherwise the item is only reported as missing.
