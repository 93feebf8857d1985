"""Moves memory to and from files in chunks, so that the host needs little memory however large the arrays are."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kilnjit import _core
from kilnjit._backends.device import Device
from kilnjit._capture import folder as capture_folder
from kilnjit._formats.capture import Blob
from kilnjit.errors import CaptureError

CHUNK = 4 << 20  # It stays in the processor's cache between the copy, the checksum and the write.


class Span(NamedTuple):
    device: Device
    memory: str
    address: int
    size: int


class _Buffer:
    def __init__(self, size: int) -> None:
        self.bytes = memoryview(mmap.mmap(-1, min(size, CHUNK) or 1, mmap.MAP_PRIVATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))


def _chunks(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(CHUNK, size - start)) for start in range(0, size, CHUNK))


class _Summed:
    """Two buffers in turn, so that a thread can sum one chunk while the next is fetched."""

    def __init__(self, size: int) -> None:
        self._size, self.checksum = size, 0

    def chunks(self, fetch: Callable[[int, _Buffer, int], None]) -> Iterator[tuple[int, _Buffer, int]]:
        buffers = itertools.cycle([_Buffer(self._size), _Buffer(self._size)])
        with ThreadPoolExecutor(1) as helper:
            summing = helper.submit(int)
            for (start, size), buffer in zip(_chunks(self._size), buffers, strict=False):
                fetch(start, buffer, size)
                summing = helper.submit(zlib.crc32, buffer.bytes[:size], summing.result())
                yield start, buffer, size
            self.checksum = summing.result()


def save(span: Span, folder: str, name: str) -> Blob:
    def fetch(start: int, buffer: _Buffer, size: int) -> None:
        span.device.copy_out(span.memory, buffer.address, span.address + start, size)

    summed = _Summed(span.size)
    with open(f"{folder}/{name}", "wb") as file:
        for _, buffer, size in summed.chunks(fetch):
            file.write(buffer.bytes[:size])
    return Blob(name, span.size, summed.checksum)


def _read(folder: str, blob: Blob) -> Iterator[tuple[int, int, int]]:
    """Each chunk's place in the file, its address in memory, and its size."""

    def fetch(start: int, buffer: _Buffer, size: int) -> None:
        if file.readinto(buffer.bytes[:size]) != size:
            raise CaptureError(f"{folder}/{blob.file} is cut short.")

    summed = _Summed(blob.size)
    with open(f"{folder}/{blob.file}", "rb") as file:
        for start, buffer, size in summed.chunks(fetch):
            yield start, buffer.address, size
    capture_folder.check_sum(folder, blob, summed.checksum)


def load(span: Span, folder: str, blob: Blob) -> None:
    for start, address, size in _read(folder, blob):
        span.device.copy_in(span.memory, span.address + start, address, size)


def copy(folder: str, blob: Blob, to: str) -> None:
    os.makedirs(os.path.dirname(f"{to}/{blob.file}"), exist_ok=True)
    with open(f"{to}/{blob.file}", "wb") as file:
        file.writelines(ctypes.string_at(address, size) for _, address, size in _read(folder, blob))


def fill(span: Span, pattern: bytes) -> None:
    buffer = _Buffer(span.size)
    buffer.bytes[:] = (pattern * (len(buffer.bytes) // len(pattern) + 1))[: len(buffer.bytes)]
    for start, size in _chunks(span.size):
        span.device.copy_in(span.memory, span.address + start, buffer.address, size)


def differs(span: Span, folder: str, blob: Blob | None) -> bool:
    return bool(blob and compare(span, folder, blob, "uint8", 0, 0)[0])


def compare(span: Span, folder: str, blob: Blob, dtype: str, rtol: float, atol: float) -> tuple[int, int, float, float]:
    """How many elements differ from the file's; and the first one's offset, expected value and actual value."""
    buffer, total, first = _Buffer(span.size), 0, (0, 0.0, 0.0)
    for start, address, size in _read(folder, blob):
        span.device.copy_out(span.memory, buffer.address, span.address + start, size)
        count, offset, expected, actual = _core.compare(address, buffer.address, size, dtype, rtol, atol)
        if count and not total:
            first = start + offset, expected, actual
        total += count
    return total, *first
