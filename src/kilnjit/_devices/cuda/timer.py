"""Times calls with the GPU's clock, by recording a CUDA event before and after each call.

If the GPU were idle at the start event, the time would include the host's launch overhead. So the host gets a *head
start*: filler work keeps the GPU busy until a whole batch of calls has been queued.

Events on one stream do not cover work on other streams. So a call that uses other streams is timed with context-wide
events, which are less precise.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p

from kilnjit import _core
from kilnjit._devices.cuda import driver
from kilnjit.errors import LaunchError

_CACHE_MULTIPLE = 4  # Writing this multiple of the L2 cache's size evicts the whole cache.
_BATCH_SIZE = 32
_MIN_EVICTION_SECONDS = 1e-5
_FIRST_HOST_SECONDS = 2e-4  # Initial guess of the host time to queue one call, used until it is measured.
_MAX_HEAD_START_SECONDS = 0.02
_TRIAL_COUNT = 3
# A call is assumed to use other streams if its context-wide time exceeds its single-stream time by these margins.
_NOISE_SECONDS = 3e-6
_NOISE_FRACTION = 0.03

Work = Callable[[], object]


class EventTimer:
    def __init__(self, device: int, stream: int, allocate: Callable[[int], int]) -> None:
        self._stream = c_void_p(stream)
        self._buffer_size = _CACHE_MULTIPLE * driver.device_attribute(device, driver.L2_CACHE_SIZE)
        self._buffer = allocate(self._buffer_size)
        self._has_other_streams: dict[Work, bool] = {}
        self._host_seconds = _FIRST_HOST_SECONDS
        self._eviction_seconds = _MIN_EVICTION_SECONDS
        shortest = min(self._time_batch(self._evict_cache, 2, None, is_cold=False))
        self._eviction_seconds = max(shortest, _MIN_EVICTION_SECONDS)

    def time_calls(self, call: Work, count: int, prepare: Work | None, is_cold: bool) -> list[float]:
        if call not in self._has_other_streams:
            self._has_other_streams[call] = not self._is_launch(call) and self._uses_other_streams(call, prepare)
        samples: list[float] = []
        while len(samples) < count:
            size = min(_BATCH_SIZE, count - len(samples))
            samples += self._time_batch(call, size, prepare, is_cold, self._has_other_streams[call])
        return samples

    def _is_launch(self, call: Work) -> bool:
        bound = call._describe() if isinstance(call, _core.Step) and call._fill_copies() else None
        return bool(bound and bound["launch"] and bound["stream"] == (self._stream.value or 0))

    def _uses_other_streams(self, call: Work, prepare: Work | None) -> bool:
        # Run the context-wide batch first, which measures `_host_seconds` for this call. The single-stream batch then
        # gets a long enough head start, even if the call makes the host wait for another stream.
        in_context = min(self._time_batch(call, _TRIAL_COUNT, prepare, is_cold=True, all_streams=True))
        on_stream = min(self._time_batch(call, _TRIAL_COUNT, prepare, is_cold=True))
        return in_context - self._context_overhead > on_stream * (1 + _NOISE_FRACTION) + _NOISE_SECONDS

    @functools.cached_property
    def _context_overhead(self) -> float:
        on_stream = min(self._time_batch(lambda: None, _TRIAL_COUNT, None, is_cold=True))
        return max(self._time_batch(lambda: None, _TRIAL_COUNT, None, is_cold=True, all_streams=True)) - on_stream

    def _evict_cache(self) -> None:
        driver.call("cuMemsetD32Async", c_uint64(self._buffer), 0, c_size_t(self._buffer_size // 4), self._stream)

    def _time_batch(
        self, call: Work, count: int, prepare: Work | None, is_cold: bool, all_streams: bool = False
    ) -> list[float]:
        head_start = min(1.5 * count * self._host_seconds, _MAX_HEAD_START_SECONDS)
        with _events(2 * count) as events:
            pairs = list(zip(events[::2], events[1::2], strict=True))
            for _ in range(math.ceil(head_start / self._eviction_seconds)):
                self._evict_cache()
            if not is_cold:
                call()  # The filler work evicted the call's data, so warm the cache again.
            queuing_start = time.perf_counter()
            for start, end in pairs:
                if prepare:
                    prepare()
                if is_cold:
                    self._evict_cache()
                driver.call("cuEventRecord", start, self._stream)
                if all_streams:
                    _hold_other_streams(start)
                call()
                if all_streams:
                    _join_other_streams(end, self._stream)
                driver.call("cuEventRecord", end, self._stream)
            self._host_seconds = (time.perf_counter() - queuing_start) / count
            driver.call("cuCtxSynchronize")
            return [_seconds_between(start, end) for start, end in pairs]


def _hold_other_streams(event: c_void_p) -> None:
    """Make later work on every stream wait for `event`. Before CUDA 12.5, synchronize on the host instead."""
    if driver.has_function("cuCtxWaitEvent"):
        driver.call("cuCtxWaitEvent", driver.current_context(), event)
    else:
        driver.call("cuCtxSynchronize")


def _join_other_streams(event: c_void_p, stream: c_void_p) -> None:
    """Make `stream` wait for the pending work of all other streams. `event` is overwritten."""
    if driver.has_function("cuCtxRecordEvent"):
        driver.call("cuCtxRecordEvent", driver.current_context(), event)
        driver.call("cuStreamWaitEvent", stream, event, 0)
    else:
        driver.call("cuCtxSynchronize")


@contextlib.contextmanager
def _events(count: int) -> Iterator[list[c_void_p]]:
    events = [c_void_p() for _ in range(count)]
    for event in events:
        driver.call("cuEventCreate", byref(event), 0)
    try:
        yield events
    finally:
        with contextlib.suppress(LaunchError):  # A fault destroys the context, and its events with it.
            for event in events:
                driver.call("cuEventDestroy_v2", event)


def _seconds_between(start: c_void_p, end: c_void_p) -> float:
    milliseconds = c_float()
    driver.call("cuEventElapsedTime", byref(milliseconds), start, end)
    return milliseconds.value / 1000
