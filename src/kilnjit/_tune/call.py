"""Defines what a front end gives to the tuner: the candidates, the rules, and a call to try them on."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kilnjit._api.callables import Function, Kernel
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit.errors import ArgumentError, Error, suggestion

DEFAULT_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str  # Identifies it in a stored choice.
    label: str
    values: Mapping[str, Any]  # As the user gave them.


class TuningRules(NamedTuple):
    # If the user gives none, the first candidate that runs is the reference.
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


class TunableCall(abc.ABC):
    """A real call, or one that tuning has made up from a real one to cover more sizes and values."""

    # Calls of one kind have equal values here. A wide kind also ignores whether 3, 5 and 7 divide the sizes.
    kind: object
    wide_kind: object
    has_least_sizes = False  # Its sizes are the least of its wide kind that 3, 5 and 7 do not divide.
    has_reals = False  # One of its arguments is a real number.
    has_data = True  # False if only its arrays' shapes are known, because JAX traces it or it is made up.
    is_runnable = True
    may_drop_strides = False  # A strided input may be replaced by a contiguous one.
    label = "this call"
    fixed_in_place: Collection[str] = ()  # These arrays must keep their alignment, which a condition depends on.
    output_names: Sequence[str] = ()  # A Python reference must return these.

    def __init__(self, candidates: list[Candidate], device: Device) -> None:
        self.candidates = candidates  # In their declared order, after the user's reference.
        self.device = device
        self.refusals: dict[Candidate, Error] = {}
        self.agreed: list[Candidate] = []  # Those that matched the reference on this call's own data.

    def can_be_run(self) -> bool:
        """Nothing can be run while a CUDA graph is being captured."""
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
    def extremes(self) -> tuple[TunableCall, TunableCall]:
        """Make up the calls with the least and the greatest sizes of this wide kind. Their real numbers change too."""

    def other_kinds(self) -> Iterator[tuple[TunableCall, bool]]:
        """Yield a made-up call of each kind that a program may meet next, and whether that kind is a likely one."""
        return iter(())

    @abc.abstractmethod
    def with_arguments(self, replace: Callable[[Any], Any]) -> TunableCall:
        """Return the call with each of its arguments replaced."""

    @abc.abstractmethod
    def run_function(self, function: Callable[..., Any]) -> Any:
        """Call a Python reference with this call's arguments."""

    @abc.abstractmethod
    def given_array(self, name: str) -> object:
        """Return the array that the caller passed under a name, or None. The function itself may get a copy."""
