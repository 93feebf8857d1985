"""Implements `bench()`, which times calls that take no arguments."""

from __future__ import annotations

import functools
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, overload

from kilnjit import _core, _devices
from kilnjit._devices.device import Device
from kilnjit._sandbox import timing
from kilnjit._sandbox.replay.replay import check_numbers
from kilnjit._system import progress
from kilnjit.errors import ArgumentError

_Timed = Callable[[], object]

_ROUNDS = 7  # The callables take turns for this many rounds, so that changes in clock speed affect them all equally.
_PROBE_SECONDS = 0.005
_LEAST_DEVICE_SECONDS = 5e-7  # Even an empty kernel adds more than this to the time between two GPU events.
_LEAST_SAMPLE_SECONDS = 1e-4  # Shorter calls on the host are timed in groups.
_WAIT_COUNT = 5
_WAIT_FACTOR = 20  # A timed group of calls ends by waiting for JAX. It must last this many times the cost of that wait.


@dataclass(frozen=True)
class Timing:
    """The times of one callable, in seconds. `clock` is "device" or "host"."""

    samples: tuple[float, ...]
    clock: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Return the distance between the lower and the upper quartile."""
        lower, _, upper = statistics.quantiles(self.samples, n=4)
        return upper - lower

    def __repr__(self) -> str:
        return f"<kilnjit.Timing {_time_text(self.median)}, spread {_time_text(self.spread)}, on the {self.clock}>"


class Timings(dict[Any, Timing]):
    """The Timing of each callable, by name. Prints as a table, fastest first."""

    def __repr__(self) -> str:
        rows = [f"{'median':>10}  {'spread':>10}  {'':>8}  {'clock':<6}  name"]
        ranked = sorted(self.items(), key=lambda item: item[1].median)
        for name, found in ranked:
            ratio = found.median / (ranked[0][1].median or 1.0)
            times = f"{_time_text(found.median):>10}  {_time_text(found.spread):>10}"
            rows.append(f"{times}  {ratio:>6.2f} x  {found.clock:<6}  {name}")
        return "\n".join(rows)


@overload
def bench(call: _Timed, /, *, cold: bool = ..., seconds: float = ..., device: int | str | None = ...) -> Timing: ...
@overload
def bench(
    calls: Mapping[Any, _Timed], /, *, cold: bool = ..., seconds: float = ..., device: int | str | None = ...
) -> Timings: ...
def bench(
    calls: _Timed | Mapping[Any, _Timed], /, *, cold: bool = True, seconds: float = 0.2, device: int | str | None = None
) -> Timing | Timings:
    """Time a callable that takes no arguments, or each callable in a dict, for about `seconds` each.

    A call that queues GPU work is timed on the GPU, after flushing the L2 cache if `cold` is true. Any other call is
    timed on the host. To force the choice of clock, set `device` to a GPU's index or to "cpu".
    """
    contenders = dict(calls) if isinstance(calls, Mapping) else {None: calls}
    _check_arguments(contenders, seconds, device)
    for call in contenders.values():
        _wait_for(call())  # Warm-up. The first call may compile or tune, and it initialises the call's device.
    chosen = _choose_device(device)
    if chosen.within(chosen.is_recording_a_graph):
        raise ArgumentError("bench cannot run while a CUDA graph is being captured.")

    def measure() -> Timings:
        try:
            return _measure(contenders, chosen, cold, seconds, must_use_device=device is not None)
        finally:
            chosen.release()

    timings = chosen.within(measure)
    return timings if isinstance(calls, Mapping) else timings[None]


def _check_arguments(contenders: Mapping[Any, _Timed], seconds: float, device: object) -> None:
    if isinstance(device, str) and device != "cpu":
        raise ArgumentError(f'device needs "cpu" or the index of a GPU, but got {device!r}.')
    check_numbers(seconds=seconds, device=None if device == "cpu" else device)
    if not contenders:
        raise ArgumentError("bench needs at least one callable.")
    for call in contenders.values():
        if not callable(call) or isinstance(call, _core.Callable | _core.Operator):
            raise ArgumentError(
                f"bench needs a callable that takes no arguments, such as lambda: f(x) or f.bind(x), but got {call!r}."
            )


def _choose_device(given: int | str | None) -> Device:
    if not isinstance(given, str):
        for platform in _devices.every():
            if device := platform.current_device(given):
                return device
    return Device()


def _measure(
    contenders: Mapping[Any, _Timed], device: Device, cold: bool, seconds: float, must_use_device: bool
) -> Timings:
    clocks = {
        name: device.clock if must_use_device or _queues_work(call, device) else "host"
        for name, call in contenders.items()
    }
    samples: dict[object, list[float]] = {name: [] for name in contenders}
    with progress.showing("timing", _ROUNDS * len(contenders)) as advance:
        for name, call in _turns(list(contenders.items())):
            if clocks[name] == "host":
                samples[name] += _sample_on_host(call, device, seconds / _ROUNDS)
            else:
                samples[name] += timing.sample(device, call, seconds / _ROUNDS, None, cold)
            advance()
    return Timings({name: Timing(tuple(samples[name]), clocks[name]) for name in contenders})


def _turns(contenders: list[tuple[Any, _Timed]]) -> Iterator[tuple[Any, _Timed]]:
    """Yield the callables in a new order each round, since a heavy call heats the GPU and slows the next call."""
    generator = random.Random(0)
    for _ in range(_ROUNDS):
        yield from generator.sample(contenders, len(contenders))


def _queues_work(call: _Timed, device: Device) -> bool:
    """Say whether a call takes time on the device's stream, by comparing it with a call that does nothing."""
    if device.clock == "host":
        return False
    busy = min(timing.sample(device, call, _PROBE_SECONDS, None, False))
    idle = min(timing.sample(device, lambda: None, _PROBE_SECONDS, None, False))
    return busy > idle + _LEAST_DEVICE_SECONDS


def _sample_on_host(call: _Timed, device: Device, seconds: float) -> list[float]:
    """Time the call on the host, in groups. Each group's time includes waiting for its work on all streams."""
    count = 1

    def group() -> None:
        for _ in range(count - 1):
            call()
        _wait_for(call())
        device.finish()

    host = Device()
    waiting = min(host.time_calls(lambda: _wait_for(None), _WAIT_COUNT, None, False))
    while host.time_calls(group, 1, None, False)[0] < max(_LEAST_SAMPLE_SECONDS, _WAIT_FACTOR * waiting):
        count *= 4
    return [max(sample - waiting, 0.0) / count for sample in timing.sample(host, group, seconds, None, False)]


def _wait_for(result: object) -> None:
    """Wait for all pending JAX work. JAX computes asynchronously, and `result` may omit some of the call's arrays."""
    if not (jax := sys.modules.get("jax")) or not sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        return
    jax.block_until_ready(result)
    # Each device runs programs in order, so queue a trivial program on each device and wait for that.
    function, arrays = _last_in_line()
    jax.block_until_ready([function(array) for array in arrays])


@functools.cache
def _last_in_line() -> tuple[Callable[[Any], Any], list[Any]]:
    jax = sys.modules["jax"]
    devices = dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])
    return jax.jit(lambda array: array + 1), [jax.device_put(0, device) for device in devices]


def _time_text(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3f} {unit}"
    return f"{seconds * 1e6:.2f} us"
