"""Defines the tuner's inputs: the candidate implementations, the tuning options, and the call to tune."""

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
    name: str  # Identifies the candidate in the tuning results that are saved to disk.
    label: str
    values: Mapping[str, Any]  # The candidate's settings, as the user gave them.


class TuningRules(NamedTuple):
    # What computes the correct outputs. If None, the first candidate that runs is the reference.
    reference: Candidate | Callable[..., Any] | None = None
    as_given: tuple[str, ...] = ()  # Names of the inputs that must never be replaced with random data.
    rtol: float | None = None
    atol: float | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    repeat: int = 0  # The number of timed calls. 0 means timing each candidate for a fixed duration.
    is_plain_call: bool = False

    @property
    def function(self) -> Callable[..., Any] | None:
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
    """A candidate's call on the data of a capture (a call that was saved to disk)."""

    folder: str
    manifest: Manifest
    binary: bytes


class TunableCall(abc.ABC):
    """A real call, or a synthetic call that tuning derives from a real call to cover more sizes and values."""

    # Hashable keys that group similar calls. `wide_kind` is coarser: it ignores whether 3, 5 and 7 divide the sizes.
    kind: object
    wide_kind: object
    has_least_sizes = False  # The sizes are the smallest in the wide kind that are not divisible by 3, 5 or 7.
    has_reals = False  # At least one argument is a floating-point scalar.
    has_data = True  # False if only the arrays' shapes are known, as in a synthetic call or under JAX tracing.
    is_runnable = True
    may_drop_strides = False  # A strided input may be replaced by a contiguous one.
    label = "this call"
    fixed_in_place: Collection[str] = ()  # Arrays that must keep their alignment, since `kj.op`'s `where=` tests it.
    output_names: Sequence[str] = ()  # The outputs that a Python reference must return.

    def __init__(self, candidates: list[Candidate], device: Device) -> None:
        self.candidates = candidates  # The user's reference first, then the rest in declared order.
        self.device = device
        self.refusals: dict[Candidate, Error] = {}
        self.agreed: list[Candidate] = []  # Candidates that matched the reference on this call's own data.

    def can_be_run(self) -> bool:
        """Say whether the call can be measured now. It cannot while a CUDA graph is being captured."""
        device = self.device.with_current_stream()
        return self.is_runnable and not device.within(device.is_recording_a_graph)

    @abc.abstractmethod
    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        """Return the code that a candidate runs for this call, without building it."""

    @abc.abstractmethod
    def check(self, candidate: Candidate) -> None:
        """Build a candidate, and raise an error if the candidate does not accept this call."""

    @abc.abstractmethod
    def stage(self, candidate: Candidate) -> StagedCall | Captured: ...

    @abc.abstractmethod
    def extremes(self) -> tuple[TunableCall, TunableCall]:
        """Return two synthetic calls, with this wide kind's smallest and largest sizes. Both change float scalars."""

    def other_kinds(self) -> Iterator[tuple[TunableCall, bool]]:
        """Yield (synthetic call, is_likely) for each kind of call that the program may make next."""
        return iter(())

    @abc.abstractmethod
    def with_arguments(self, replace: Callable[[Any], Any]) -> TunableCall:
        """Return a copy of the call, with `replace` applied to each argument."""

    @abc.abstractmethod
    def run_function(self, function: Callable[..., Any]) -> Any:
        """Call a Python reference with this call's arguments."""

    @abc.abstractmethod
    def given_array(self, name: str) -> object:
        """Return the caller's original array with this name, or None. The C++ function may receive a copy instead."""
