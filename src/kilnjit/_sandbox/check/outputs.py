"""Saves the outputs of each run of a checked call, and compares the outputs of different runs."""

from __future__ import annotations

import bisect
import ctypes
import enum
import mmap
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import _core
from kilnjit._model.formats.capture import StoredType, View
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check.runs import FinishedRun
from kilnjit._sandbox.margins import POISONS

_MAX_ELEMENTS_TO_MATCH = 1 << 21  # Larger arrays are not tested for being permutations of each other.


class Likeness(enum.IntEnum):
    EQUAL = 0
    WITHIN_ROUNDING = 1
    REORDERED = 2
    DIFFERENT = 3


class SavedOutputs(NamedTuple):
    """The outputs of one run. Each file holds one array in its memory layout, with zeros between strided elements."""

    paths: dict[View, str]
    returned: str | None


def save(run: FinishedRun, views: list[View], spool: Spool) -> SavedOutputs:
    paths = {}
    for view in views:
        span = run.memory.of_view(view)
        with spool.new_file() as (name, file):
            paths[view] = f"{spool.folder}/{name}"
            if view.is_dense:
                transfer.write(span, file)
            else:
                elements, whole = ctypes.create_string_buffer(span.size), span.read()
                first = view.offset - view.span[0]
                addresses = ctypes.addressof(elements) + first, ctypes.addressof(whole) + first
                _core.copy_elements(*addresses, view.itemsize, view.shape, view.strides)
                file.write(elements)
    return SavedOutputs(paths, run.ending.returned)


def _chunks(view: View, first_path: str, second_path: str, second_start: int = 0) -> Iterator[tuple[int, bytes, bytes]]:
    """Read a view's bytes from two files in chunks. Yield (offset, first file's chunk, second file's chunk)."""
    _, size = view.span
    step = max(1, transfer.CHUNK_BYTES // view.itemsize) * view.itemsize
    with open(first_path, "rb") as first, open(second_path, "rb") as second:
        second.seek(second_start)
        for start in range(0, size, step):
            chunk = first.read(step)
            yield start, chunk, second.read(len(chunk))


def unwritten(view: View, first: SavedOutputs, second: SavedOutputs) -> tuple[int, int]:
    """Return how many elements kept their filler (poison) bytes in both runs, and the offset of the first of them."""
    # Reversed, because the first run fills its outputs with POISONS[1], and the second with POISONS[0].
    elements = [bytes([poison]) * view.itemsize for poison in reversed(POISONS)]
    total = first_offset = 0
    for start, one, other in _chunks(view, first.paths[view], second.paths[view]):
        count, offset = (0, 0) if one == other else _core.find_poisoned(one, other, elements[0], elements[1])
        if not total:
            first_offset = start + offset
        total += count
    return total, first_offset


def unchanged_tail(view: View, saved: SavedOutputs, input_path: str) -> int:
    """Return how many trailing elements of a dense array the call left unchanged."""
    count = 0
    for _, after, before in _chunks(view, saved.paths[view], input_path, view.span[0]):
        length = len(after) // view.itemsize
        count = count + length if after == before else _equal_tail(after, before, view.itemsize)
    return count


def _equal_tail(one: bytes, other: bytes, itemsize: int) -> int:
    starts = range(0, len(one), itemsize)
    return len(starts) - bisect.bisect_left(starts, True, key=lambda start: one[start:] == other[start:])


def compare(view: View, first: SavedOutputs, second: SavedOutputs) -> tuple[Likeness, int]:
    """Return how similar an output is in two runs, and the offset of the first differing element."""
    likeness = Likeness.EQUAL
    for start, one, other in _chunks(view, first.paths[view], second.paths[view]):
        if one == other:
            continue
        rtol, atol = tolerances.of_rounding(view.dtype, _mapped(first.paths[view]))
        dtype = view.dtype if rtol else "uint8"
        if deviation := tolerances.compare(_address(one), _address(other), len(one), dtype, rtol, atol):
            is_reordered = _have_same_elements(view, first.paths[view], second.paths[view])
            return Likeness.REORDERED if is_reordered else Likeness.DIFFERENT, start + deviation.offset
        likeness = Likeness.WITHIN_ROUNDING
    return likeness, 0


def compare_results(type: StoredType, first: SavedOutputs, second: SavedOutputs) -> Likeness:
    if first.returned == second.returned:
        return Likeness.EQUAL
    rtol, atol = tolerances.of_rounding(type.dtype, memoryview(b""))
    is_close = tolerances.results_agree(type, first.returned, second.returned, rtol, atol)
    return Likeness.WITHIN_ROUNDING if is_close else Likeness.DIFFERENT


def _have_same_elements(view: View, *paths: str) -> bool:
    """Say whether two outputs are permutations of each other, as when an atomic counter assigns the output indices."""
    _, size = view.span
    if size // view.itemsize > _MAX_ELEMENTS_TO_MATCH:
        return False
    starts = range(0, size, view.itemsize)
    first, second = (
        Counter(data[at : at + view.itemsize] for at in starts) for data in map(bytes, map(_mapped, paths))
    )
    return first == second


def _mapped(path: str) -> memoryview:
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _address(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
