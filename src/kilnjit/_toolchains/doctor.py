"""The type of the checks that back ends add to `kilnjit doctor`."""

from collections.abc import Callable
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # Returns a description of what it found, or raises an Error.
    required: bool  # A required check that fails is an error. Any other is only reported as missing.
