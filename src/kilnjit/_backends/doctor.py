"""The type of the checks that back ends add to `kilnjit doctor`."""

from collections.abc import Callable
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # It says what it found, or raises an Error.
    required: bool  # If so, a failure is an error. If not, the thing is only reported as missing.
