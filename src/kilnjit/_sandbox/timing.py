"""Decides how many times to run a call for timing, and how long to wait before treating the call as hung."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

from kilnjit._devices.device import Device

_MIN_COUNT = 3
_FIRST_COUNT = 4
_MAX_COUNT = 1000
LEAST_TIMED_CALLS = 1 + _FIRST_COUNT  # `sample` may make up to this many calls regardless of its time budget.
_PATIENCE_SECONDS = 3.0
_PATIENCE_FACTOR = 50
_TIMER_STEP_SECONDS = 1e-6
MAX_LIMIT_SECONDS = 1_000_000  # setitimer refuses much larger numbers.


def patience(timeout: float, usual_seconds: float) -> float:
    """Return the seconds after which a call counts as hanging, if a similar call took `usual_seconds`."""
    return min(timeout, _PATIENCE_SECONDS + _PATIENCE_FACTOR * usual_seconds)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Have SIGALRM end this process if the block takes longer."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, MAX_LIMIT_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextlib.contextmanager
def time_limit_paused() -> Iterator[None]:
    """Do not count the block's time against the `time_limit` that it lies within."""
    seconds_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, max(seconds_left, _TIMER_STEP_SECONDS))  # 0 would turn the limit off.


def sample(
    device: Device, call: Callable[[], object], seconds: float, prepare: Callable[[], object] | None, is_cold: bool
) -> list[float]:
    """Time `call` repeatedly for about `seconds`, and return each duration. `seconds` includes the `prepare` calls."""
    start = time.perf_counter()
    device.time_calls(call, 1, prepare, is_cold)  # The first call warms the device up, and is not counted.
    count = _MIN_COUNT if time.perf_counter() - start > seconds else _FIRST_COUNT
    samples: list[float] = []
    start = time.perf_counter()
    while count > 0:
        samples += device.time_calls(call, count, prepare, is_cold)
        elapsed = time.perf_counter() - start
        affordable = int((seconds - elapsed) * len(samples) / elapsed)
        count = min(affordable, _MAX_COUNT - len(samples))
    return samples
