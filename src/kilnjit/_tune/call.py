"""Defines what a front end gives to the tuner: the candidates, the rules, and a call to try them on."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kilnjit._api.callables import Function, Kernel
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.capture.snapshot import StagedCall
from kilnjit.errors import ArgumentError, Error, suggestion

DEFAULT_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str  # This identifies it in a stored choice.
    label: str
    values: Mapping[str, Any]  # These are as the user gave them.


class Rules(NamedTuple):
    # Without a reference of the user's, the first candidate that runs is the reference.
    reference: Candidate | Callable[..., Any] | None = None
    as_given: tuple[str, ...] = ()  # The elements of these inputs are never made up.
    rtol: float | None = None
    atol: float | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    repeat: int = 0  # The number of timed calls. With 0, each candidate is timed for a while.
    is_plain_call: bool = False

    @property
    def function(self) -> Callable[..., Any] | None:
        """Return the reference if it is a Python function."""
        return self.reference if callable(self.reference) else None


def parse_as_given(given: object, inputs: Sequence[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or []
    if not isinstance(names, list | tuple | set):
        raise ArgumentError(f"as_given= needs the names of inputs, but got {given!r}.")
    for name in names:
        if name not in inputs:
            raise ArgumentError(f"as_given= names {name!r}, which is not an input.{suggestion(str(name), inputs)}")
    return tuple(sorted(names))


class Captured(NamedTuple):
    """A candidate's call on a capture's data."""

    folder: str
    manifest: Manifest
    binary: bytes


class Call(abc.ABC):
    # These are equal for calls of one kind, and of one wide kind. See native/core/call_kind.h.
    kind: object
    wide_kind: object
    has_least_sizes = False  # It is made up, with the least sizes of its wide kind that 3, 5 and 7 do not divide.
    has_reals = False  # One of its arguments is a real number.
    has_data = True  # A call that JAX traces, or that tuning has made up, has only the shapes of its arrays.
    is_runnable = True
    label = "this call"
    fixed_in_place: Collection[str] = ()  # The candidates were chosen for the alignment of these arrays.
    output_names: Sequence[str] = ()  # A reference in Python must return these.

    def __init__(self, candidates: list[Candidate], device: Device) -> None:
        self.candidates = candidates  # They are in their declared order, after any reference.
        self.device = device
        self.refusals: dict[Candidate, Error] = {}
        self.agreed: list[Candidate] = []  # These have agreed with the reference on this very call.

    def can_be_run(self) -> bool:
        """A graph's capture must not be disturbed."""
        device = self.device.with_current_stream()
        return self.is_runnable and not device.within(device.is_recording_a_graph)

    @abc.abstractmethod
    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        """Return the code that a candidate runs for this call, without building it."""

    @abc.abstractmethod
    def check(self, candidate: Candidate) -> None:
        """Build a candidate, and raise an error unless it takes this call."""

    @abc.abstractmethod
    def stage(self, candidate: Candidate) -> StagedCall | Captured: ...

    @abc.abstractmethod
    def extremes(self) -> tuple[Call, Call]:
        """Return two made-up calls of this wide kind: with its least sizes and its greatest, and with other reals."""

    def other_kinds(self) -> Iterator[tuple[Call, bool]]:
        """Yield a made-up call of each kind that a program may meet next, and whether that kind is a likely one."""
        return iter(())

    @abc.abstractmethod
    def with_arguments(self, replace: Callable[[Any], Any]) -> Call:
        """Return the call with each of its arguments replaced."""

    @abc.abstractmethod
    def run_function(self, function: Callable[..., Any]) -> Any:
        """Call a reference in Python with this call's arguments."""

    @abc.abstractmethod
    def with_random_floats(self, made: dict[int, Any]) -> Call:
        """Return the call with real arrays of random floats. `made` is as for `python_reference.random_like`."""

    def given_array(self, name: str) -> object:
        """Return the caller's own array, if the function may be passed a copy of it."""
        return None
