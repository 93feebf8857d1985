"""For the tuner: compares the outputs of a candidate implementation with those of the reference implementation."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator

from kilnjit import _core
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.formats.capture import StoredType, View
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture.transfer import HostBytes
from kilnjit._sandbox.comparison.buffers import CHUNK_BYTES, RegionBuffer
from kilnjit._sandbox.comparison.messages import ComparisonRequest, RunResult, Style, Verdict

_FIRST_LOOK_BYTES = 1024
_LARGE_RTOL = 0.05  # For tests with large input values, which magnify rounding errors (as in a softmax).


def compare(
    name: str, view: View, expected: RegionBuffer, actual: RegionBuffer, fill: int, request: ComparisonRequest
) -> RunResult | None:
    """Describe the first element that differs beyond the tolerances. `actual` was prefilled with the byte `fill`."""
    for index, start, size in _pieces(view, actual.chunks_unlike(expected)):
        wanted, got = _read(expected, start, size), _read(actual, start, size)
        addresses = ctypes.addressof(wanted), ctypes.addressof(got)
        if not tolerances.compare(*addresses, size):  # Identical bytes: no need to compute tolerances.
            continue
        # The tolerances depend on the typical absolute value. A short piece is a poor sample, so add earlier elements.
        sample_start = max(view.span[0], start + size - CHUNK_BYTES)
        sample = wanted if sample_start == start else _read(expected, sample_start, start + size - sample_start)
        rtol, atol = _tolerances(view.dtype, memoryview(sample).cast("B"), request)
        deviation = tolerances.compare(*addresses, size, view.dtype, rtol, atol)
        if not deviation:
            continue
        _, offset, right, wrong = deviation
        position = view.index_at(start + offset - view.span[0])
        element = f"{name}{list(position)}" if position else name
        width = min(DTYPE_SIZES.get(view.dtype, 1), size - offset)
        before = _initial(actual, index, start + offset, width, fill)
        detail = f"{element} is {wrong}, not {right}"
        if ctypes.string_at(addresses[1] + offset, width) == before.raw:
            return RunResult(
                Verdict.UNWRITTEN, f"it leaves elements of {name!r} unwritten", f"{detail}, and was not written"
            )
        return RunResult(Verdict.DIFFERS, f"elements of {name!r} differ", detail)
    return None


def compare_results(
    type: StoredType, expected: str | None, actual: str | None, request: ComparisonRequest
) -> RunResult | None:
    if expected == actual:
        return None
    if tolerances.results_agree(type, expected, actual, *_tolerances(type.dtype, memoryview(b""), request)):
        return None
    return RunResult(Verdict.DIFFERS, "the result differs", f"the result is {actual}, not {expected}")


def is_changed(buffer: RegionBuffer) -> bool:
    for index in buffer.chunks_to_compare():
        start, size = index * CHUNK_BYTES, buffer.chunk(index).size
        before, after = _initial(buffer, index, start, size, 0), _read(buffer, start, size)
        if tolerances.compare(ctypes.addressof(before), ctypes.addressof(after), size):
            return True
    return False


def is_conclusive(view: View, buffer: RegionBuffer, fill: int) -> bool:
    """Say whether a run wrote a finite, non-zero number. A wrong candidate is unlikely to match such output."""
    for index, start, size in _pieces(view, buffer.chunks_to_compare()):
        for length in (min(size, _FIRST_LOOK_BYTES), size):
            before, after = _initial(buffer, index, start, length, fill), _read(buffer, start, length)
            if _core.has_new_number(ctypes.addressof(before), ctypes.addressof(after), length, view.dtype):
                return True
    return False


def is_conclusive_result(result: str | None) -> bool:
    if result in (None, "False", "True"):
        return result == "True"
    try:
        return 0 < abs(complex(str(result))) < math.inf
    except ValueError:  # The result is a string.
        return True


def _tolerances(dtype: str, expected: memoryview, request: ComparisonRequest) -> tuple[float, float]:
    rtol, atol = tolerances.of_rounding(dtype, expected, request.rtol)
    if request.style == Style.LARGE and rtol < _LARGE_RTOL:
        rtol, atol = tolerances.of_rounding(dtype, expected, _LARGE_RTOL)
        return rtol, max(atol, request.atol or 0.0)
    return rtol, atol if request.atol is None else request.atol


def _pieces(view: View, chunks: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """Yield (chunk index, offset, size) for the part of each chunk that overlaps the view."""
    first, size = view.span
    for index in chunks:
        start, end = max(first, index * CHUNK_BYTES), min(first + size, (index + 1) * CHUNK_BYTES)
        if start < end:
            yield index, start, end - start


def _read(buffer: RegionBuffer, start: int, size: int) -> HostBytes:
    part = buffer.span.part(start, size)
    return (ctypes.c_char * size).from_address(part.address) if part.memory == "host" else part.read()


def _initial(buffer: RegionBuffer, chunk: int, start: int, size: int, fill: int) -> HostBytes:
    if not buffer.source:
        return ctypes.create_string_buffer(bytes([fill]) * size, size)
    return (ctypes.c_char * size).from_address(buffer.source.address_of(chunk) + start % CHUNK_BYTES)
