"""Saves the outputs of each run of a checked call, and compares the outputs of different runs."""

from __future__ import annotations

import bisect
import ctypes
import enum
import mmap
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

from kilnjit import _core
from kilnjit._model.formats.capture import ResultValue, View
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.check.arena import Arena
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs
from kilnjit._sandbox.margins import POISONS

_MAX_ELEMENTS_TO_MATCH = 1 << 21  # Larger arrays are not tested for being permutations of each other.


class Likeness(enum.IntEnum):
    EQUAL = 0
    WITHIN_ROUNDING = 1
    REORDERED = 2
    DIFFERENT = 3


def save(view: View, arena: Arena, file: BinaryIO) -> SavedArray:
    """Append one of the arena's arrays to a file."""
    span = arena.spans[view.region].part(*view.span)
    saved = SavedArray(view, file.name, file.tell(), was_poisoned=arena.is_output(view.region))
    if view.is_dense:
        transfer.write(span, file)
    else:
        elements, whole = ctypes.create_string_buffer(span.size), span.read()
        first = view.offset - view.span[0]
        addresses = ctypes.addressof(elements) + first, ctypes.addressof(whole) + first
        _core.copy_elements(*addresses, view.itemsize, view.shape, view.strides)
        file.write(elements)
    return saved


def is_alike(one: SavedArray, other: SavedArray) -> bool:
    return (one.view.dtype, one.view.shape) == (other.view.dtype, other.view.shape)


def describe(name: str, saved: SavedOutputs) -> str:
    if array := saved.arrays.get(name):
        return f"a {array.view.dtype} array of shape {list(array.view.shape)}"
    if value := saved.values.get(name):
        return value.text or f"a {value.type.text}"
    return "nothing"


def _chunks(first: SavedArray, second: SavedArray) -> Iterator[tuple[int, bytes, bytes]]:
    """Read two arrays of one layout in chunks. Yield (offset, first array's chunk, second array's chunk)."""
    _, size = first.view.span
    step = max(1, transfer.CHUNK_BYTES // first.view.itemsize) * first.view.itemsize
    one, other = mapped(first), mapped(second)
    for start in range(0, size, step):
        yield start, bytes(one[start : start + step]), bytes(other[start : start + step])


def unwritten(first: SavedArray, second: SavedArray) -> tuple[int, int]:
    """Return how many elements kept their filler (poison) bytes in both runs, and the offset of the first of them."""
    # Reversed, because the first run fills its outputs with POISONS[1], and the second with POISONS[0].
    elements = [bytes([poison]) * first.view.itemsize for poison in reversed(POISONS)]
    total = first_offset = 0
    for start, one, other in _chunks(first, second):
        count, offset = (0, 0) if one == other else _core.find_poisoned(one, other, elements[0], elements[1])
        if not total:
            first_offset = start + offset
        total += count
    return total, first_offset


def unchanged_tail(after: SavedArray, before: SavedArray) -> int:
    """Return how many trailing elements of a dense array the call left unchanged."""
    itemsize = after.view.itemsize
    count = 0
    for _, one, other in _chunks(after, before):
        count = count + len(one) // itemsize if one == other else _equal_tail(one, other, itemsize)
    return count


def _equal_tail(one: bytes, other: bytes, itemsize: int) -> int:
    starts = range(0, len(one), itemsize)
    return len(starts) - bisect.bisect_left(starts, True, key=lambda start: one[start:] == other[start:])


def differences(first: SavedOutputs, second: SavedOutputs) -> dict[str, Likeness]:
    """Return how similar each output is in two runs."""
    found = dict.fromkeys([*first.arrays, *second.arrays, *first.values, *second.values], Likeness.DIFFERENT)
    for name in first.arrays.keys() & second.arrays.keys():
        if is_alike(first.arrays[name], second.arrays[name]):
            found[name], _ = compare(first.arrays[name], second.arrays[name])
    for name in first.values.keys() & second.values.keys():
        found[name] = _compare_values(first.values[name], second.values[name])
    return found


def compare(first: SavedArray, second: SavedArray) -> tuple[Likeness, int]:
    """Return how similar an output is in two runs, and the offset of the first differing element."""
    likeness = Likeness.EQUAL
    for start, one, other in _chunks(first, second):
        if one == other:
            continue
        rtol, atol = tolerances.of_rounding(first.view.dtype, mapped(first))
        dtype = first.view.dtype if rtol else "uint8"
        if deviation := tolerances.compare(_address(one), _address(other), len(one), dtype, rtol, atol):
            is_reordered = _have_same_elements(first, second)
            return Likeness.REORDERED if is_reordered else Likeness.DIFFERENT, start + deviation.offset
        likeness = Likeness.WITHIN_ROUNDING
    return likeness, 0


def _compare_values(first: ResultValue, second: ResultValue) -> Likeness:
    if first.text == second.text:
        return Likeness.EQUAL
    rtol, atol = tolerances.of_rounding(first.type.dtype, memoryview(b""))
    is_close = first.type == second.type and tolerances.results_agree(first.type, first.text, second.text, rtol, atol)
    return Likeness.WITHIN_ROUNDING if is_close else Likeness.DIFFERENT


def _have_same_elements(*arrays: SavedArray) -> bool:
    """Say whether two outputs are permutations of each other, as when an atomic counter assigns the output indices."""
    view = arrays[0].view
    _, size = view.span
    if size // view.itemsize > _MAX_ELEMENTS_TO_MATCH:
        return False
    starts = range(0, size, view.itemsize)
    first, second = (
        Counter(data[at : at + view.itemsize] for at in starts) for data in map(bytes, map(mapped, arrays))
    )
    return first == second


def mapped(array: SavedArray) -> memoryview:
    """Return the bytes of an array's span. Writes to them do not reach the file."""
    _, size = array.view.span
    if not size:
        return memoryview(bytearray())
    with open(array.path, "rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return whole[array.start : array.start + size]


def _address(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
