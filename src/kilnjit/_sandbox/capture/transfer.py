"""Moves memory to and from files in chunks, so that the host needs little memory however large the arrays are."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Blob
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit.errors import CaptureError

# A chunk of this size stays in the processor's cache between the copy, the checksum and the write.
CHUNK_BYTES = 4 << 20


class Span(NamedTuple):
    """A range of memory on the host or on a device."""

    device: Device
    memory: str
    address: int
    size: int


class Comparison(NamedTuple):
    """How memory differs from a file. All fields but `differing` describe the first element that differs."""

    differing: int = 0  # The number of elements that differ.
    offset: int = 0  # In bytes.
    expected: float = 0.0
    actual: float = 0.0


def save(span: Span, folder: str, name: str) -> Blob:
    """Write memory to a new file."""

    def fetch(start: int, buffer: _Buffer, size: int) -> None:
        span.device.copy_out(span.memory, buffer.address, span.address + start, size)

    reader = _ChecksumReader(span.size)
    with open(f"{folder}/{name}", "wb") as file:
        for _, buffer, size in reader.chunks(fetch):
            file.write(buffer.bytes[:size])
    return Blob(name, span.size, reader.checksum)


def write(span: Span, file: BinaryIO) -> None:
    """Add memory to an open file, with no checksum."""
    if span.memory == "host":
        file.write((ctypes.c_char * span.size).from_address(span.address))
        return
    buffer = _Buffer(span.size)
    for start, size in _chunk_ranges(span.size):
        span.device.copy_out(span.memory, buffer.address, span.address + start, size)
        file.write(buffer.bytes[:size])


def load(span: Span, folder: str, blob: Blob) -> None:
    """Copy a file into memory."""
    for start, address, size in _read_chunks(folder, blob):
        span.device.copy_in(span.memory, span.address + start, address, size)


def copy(folder: str, blob: Blob, to_folder: str) -> None:
    """Copy a file to another folder, and verify its checksum on the way."""
    path = f"{to_folder}/{blob.file}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        for _, address, size in _read_chunks(folder, blob):
            file.write(ctypes.string_at(address, size))


def fill(span: Span, pattern: bytes) -> None:
    """Fill memory with a repeated pattern."""
    buffer = _Buffer(span.size)
    length = len(buffer.bytes)
    repeated = pattern * (length // len(pattern) + 1)
    buffer.bytes[:] = repeated[:length]
    for start, size in _chunk_ranges(span.size):
        span.device.copy_in(span.memory, span.address + start, buffer.address, size)


def compare(span: Span, folder: str, blob: Blob, dtype: str, rtol: float, atol: float) -> Comparison:
    """Compare memory with a file of the expected values, element by element."""
    buffer = _Buffer(span.size)
    total = 0
    first = Comparison()
    for start, address, size in _read_chunks(folder, blob):
        span.device.copy_out(span.memory, buffer.address, span.address + start, size)
        count, offset, expected, actual = _core.compare(address, buffer.address, size, dtype, rtol, atol)
        if count and not total:
            first = Comparison(count, start + offset, expected, actual)
        total += count
    return first._replace(differing=total)


class _Buffer:
    """Host memory for one chunk of a transfer."""

    def __init__(self, transfer_size: int) -> None:
        size = min(transfer_size, CHUNK_BYTES) or 1  # mmap refuses a size of zero.
        self.bytes = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))


class _ChecksumReader:
    """Fetches data in chunks, and computes its CRC-32.

    It uses two buffers in turn, so that a thread can checksum one chunk while the next is fetched.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.checksum = 0  # This is set after the last chunk.

    def chunks(self, fetch: Callable[[int, _Buffer, int], None]) -> Iterator[tuple[int, _Buffer, int]]:
        """Yield each chunk's offset, buffer and size, once `fetch` has been called with them to fill the buffer."""
        if 0 < self._size <= CHUNK_BYTES:  # A thread would have no next chunk to overlap with.
            buffer = _Buffer(self._size)
            fetch(0, buffer, self._size)
            self.checksum = zlib.crc32(buffer.bytes)
            yield 0, buffer, self._size
            return
        buffers = itertools.cycle([_Buffer(self._size), _Buffer(self._size)])
        with ThreadPoolExecutor(1) as executor:
            checksum_so_far = executor.submit(zlib.crc32, b"")
            for start, size in _chunk_ranges(self._size):
                buffer = next(buffers)
                fetch(start, buffer, size)
                checksum_so_far = executor.submit(zlib.crc32, buffer.bytes[:size], checksum_so_far.result())
                yield start, buffer, size
            self.checksum = checksum_so_far.result()


def _chunk_ranges(size: int) -> Iterator[tuple[int, int]]:
    """Yield each chunk's offset and size."""
    for start in range(0, size, CHUNK_BYTES):
        yield start, min(CHUNK_BYTES, size - start)


def _read_chunks(folder: str, blob: Blob) -> Iterator[tuple[int, int, int]]:
    """Yield each chunk's offset in the file, its address in host memory, and its size. Then verify the checksum."""
    reader = _ChecksumReader(blob.size)
    with open(f"{folder}/{blob.file}", "rb") as file:

        def fetch(start: int, buffer: _Buffer, size: int) -> None:
            if file.readinto(buffer.bytes[:size]) != size:
                raise CaptureError(f"{folder}/{blob.file} is cut short.")

        for start, buffer, size in reader.chunks(fetch):
            yield start, buffer.address, size
    capture_folder.verify_checksum(folder, blob, reader.checksum)


def read(span: Span) -> ctypes.Array[ctypes.c_char]:
    buffer = ctypes.create_string_buffer(span.size)
    if span.size:
        span.device.copy_out(span.memory, ctypes.addressof(buffer), span.address, span.size)
    return buffer


def first_change(span: Span, poison: int) -> int | None:
    """Return the offset of the first byte that is not the poison."""
    pattern = bytes([poison]) * min(span.size, CHUNK_BYTES)
    for start in range(0, span.size, CHUNK_BYTES):
        data = read(span._replace(address=span.address + start, size=min(span.size - start, len(pattern)))).raw
        if not pattern.startswith(data):
            return start + len(data) - len(data.lstrip(pattern[:1]))
    return None
