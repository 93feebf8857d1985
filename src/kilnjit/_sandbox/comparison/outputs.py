"""Compares what a candidate has written with what the reference has."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator

from kilnjit import _core
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.comparison.buffers import CHUNK_BYTES, Buffer
from kilnjit._sandbox.comparison.messages import Request, Result, Style, Verdict

_GLANCE_BYTES = 1024
_LARGE_RTOL = 0.05  # Large inputs magnify rounding errors, as in a softmax, so only a gross error counts there.


def compare(name: str, view: View, expected: Buffer, actual: Buffer, fill: int, request: Request) -> Result | None:
    """Describe the first element that differs by more than the tolerances. `actual` has started with `fill`."""
    for index, start, size in _pieces(view, actual.chunks_unlike(expected)):
        wanted, got = _read(expected, start, size), _read(actual, start, size)
        addresses = ctypes.addressof(wanted), ctypes.addressof(got)
        if not _core.compare(*addresses, size, "uint8", 0, 0)[0]:
            continue
        # The last piece may be too short to show how large the elements typically are.
        sample_start = max(view.span[0], start + size - CHUNK_BYTES)
        sample = wanted if sample_start == start else _read(expected, sample_start, start + size - sample_start)
        rtol, atol = _tolerances(view.dtype, memoryview(sample).cast("B"), request)
        count, offset, right, wrong = _core.compare(*addresses, size, view.dtype, rtol, atol)
        if not count:
            continue
        position = view.index_at(start + offset - view.span[0])
        element = f"{name}{list(position)}" if position else name
        if not tolerances.is_floating(view.dtype):
            right, wrong = int(right), int(wrong)
        width = min(DTYPE_SIZES.get(view.dtype, 1), size - offset)
        before = _initial(actual, index, start + offset, width, fill)
        detail = f"{element} is {wrong}, not {right}"
        if ctypes.string_at(addresses[1] + offset, width) == before.raw:
            return Result(
                Verdict.UNWRITTEN, f"it leaves elements of {name!r} unwritten", f"{detail}, and was not written"
            )
        return Result(Verdict.DIFFERS, f"elements of {name!r} differ", detail)
    return None


def compare_results(dtype: str, expected: str | None, actual: str | None, request: Request) -> Result | None:
    if expected is None or actual is None or expected == actual:
        return None
    rtol, atol = _tolerances(dtype, memoryview(b""), request)
    if tolerances.is_floating(dtype) and tolerances.are_close(expected, actual, rtol, atol):
        return None
    return Result(Verdict.DIFFERS, "the result differs", f"the result is {actual}, not {expected}")


def is_telling(view: View, buffer: Buffer, fill: int) -> bool:
    """Say whether a run has made a number that a wrong candidate is unlikely to match. Zeros and NaNs are not such."""
    chunks = buffer.chunks_unlike(buffer.original) if buffer.original else buffer.touched_chunks()
    for index, start, size in _pieces(view, chunks):
        for length in (min(size, _GLANCE_BYTES), size):
            before, after = _initial(buffer, index, start, length, fill), _read(buffer, start, length)
            if _core.has_new_number(ctypes.addressof(before), ctypes.addressof(after), length, view.dtype):
                return True
    return False


def is_telling_result(result: str | None) -> bool:
    if result in (None, "False", "True"):
        return result == "True"
    try:
        return 0 < abs(complex(str(result))) < math.inf
    except ValueError:  # It is text.
        return True


def _tolerances(dtype: str, expected: memoryview, request: Request) -> tuple[float, float]:
    rtol, atol = tolerances.of_rounding(dtype, expected, request.rtol)
    if request.style == Style.LARGE and rtol < _LARGE_RTOL:
        rtol, atol = tolerances.of_rounding(dtype, expected, _LARGE_RTOL)
        return rtol, max(atol, request.atol or 0.0)
    return rtol, atol if request.atol is None else request.atol


def _pieces(view: View, chunks: Iterable[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each chunk that the view reaches into, with the offset in the region and the size of that part."""
    first, size = view.span
    for index in chunks:
        start, end = max(first, index * CHUNK_BYTES), min(first + size, (index + 1) * CHUNK_BYTES)
        if start < end:
            yield index, start, end - start


def _read(buffer: Buffer, start: int, size: int) -> ctypes.Array[ctypes.c_char]:
    device, memory, address, _ = buffer.span
    if memory == "host":
        return (ctypes.c_char * size).from_address(address + start)
    return transfer.read(Span(device, memory, address + start, size))


def _initial(buffer: Buffer, chunk: int, start: int, size: int, fill: int) -> ctypes.Array[ctypes.c_char]:
    if not buffer.source:
        return ctypes.create_string_buffer(bytes([fill]) * size, size)
    return (ctypes.c_char * size).from_address(buffer.source.address_of(chunk) + start % CHUNK_BYTES)
