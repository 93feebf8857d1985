"""Copies host or device memory to and from files. It works in chunks, so large arrays need little host memory."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, TypeAlias

from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Blob
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit.errors import CaptureError

# A chunk of this size stays in the processor's cache between the copy, the checksum and the write.
CHUNK_BYTES = 4 << 20

HostBytes: TypeAlias = "ctypes.Array[ctypes.c_char]"


class Span(NamedTuple):
    """A range of memory on the host or on a device."""

    device: Device
    memory: str  # The kind of memory, such as "host" or "cuda".
    address: int
    size: int

    def part(self, start: int, size: int) -> Span:
        return Span(self.device, self.memory, self.address + start, size)

    def chunks(self) -> Iterator[Span]:
        return itertools.starmap(self.part, _chunk_ranges(self.size))

    def copy_in(self, host_address: int) -> None:
        self.device.copy_in(self.memory, self.address, host_address, self.size)

    def copy_out(self, host_address: int) -> None:
        self.device.copy_out(self.memory, host_address, self.address, self.size)

    def copy_from(self, address: int) -> None:
        """Copy from another address in the same kind of memory."""
        self.device.copy_within(self.memory, self.address, address, self.size)

    def take_from(self, address: int) -> None:
        """Do as `copy_from` does, but copy host memory at once. A GPU would only queue that copy."""
        copy = self.copy_in if self.memory == "host" else self.copy_from
        copy(address)

    def fill(self, byte: int) -> None:
        self.device.fill(self.memory, self.address, byte, self.size)

    def read(self) -> HostBytes:
        buffer = ctypes.create_string_buffer(self.size)
        if self.size:
            self.copy_out(ctypes.addressof(buffer))
        return buffer


def address_of(mapping: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def save(span: Span, folder: str, name: str) -> Blob:
    def fetch(start: int, buffer: _ChunkBuffer, size: int) -> None:
        span.part(start, size).copy_out(buffer.address)

    reader = _ChecksumReader(span.size)
    with open(f"{folder}/{name}", "wb") as file:
        for _, buffer, size in reader.chunks(fetch):
            file.write(buffer.bytes[:size])
    return Blob(name, span.size, reader.checksum)


def write(span: Span, file: BinaryIO) -> None:
    """Write memory to an open file, without a checksum."""
    if span.memory == "host":
        file.write((ctypes.c_char * span.size).from_address(span.address))
        return
    buffer = _ChunkBuffer(span.size)
    for chunk in span.chunks():
        chunk.copy_out(buffer.address)
        file.write(buffer.bytes[: chunk.size])


def load(span: Span, folder: str, blob: Blob) -> None:
    for start, address, size in _read_chunks(folder, blob):
        span.part(start, size).copy_in(address)


def copy(folder: str, blob: Blob, to_folder: str) -> None:
    """Copy a file to another folder, and verify its checksum on the way."""
    path = f"{to_folder}/{blob.file}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        for _, address, size in _read_chunks(folder, blob):
            file.write(ctypes.string_at(address, size))


def fill(span: Span, pattern: bytes) -> None:
    buffer = _ChunkBuffer(span.size)
    length = len(buffer.bytes)
    repeated = pattern * (length // len(pattern) + 1)
    buffer.bytes[:] = repeated[:length]
    for chunk in span.chunks():
        chunk.copy_in(buffer.address)


def compare(
    span: Span, folder: str, blob: Blob, dtype: str = "uint8", rtol: float = 0.0, atol: float = 0.0
) -> tolerances.Deviation | None:
    """Compare memory with a file of the expected values, element by element."""
    buffer = _ChunkBuffer(span.size)
    found = []
    for start, address, size in _read_chunks(folder, blob):
        span.part(start, size).copy_out(buffer.address)
        if deviation := tolerances.compare(address, buffer.address, size, dtype, rtol, atol):
            found.append(deviation._replace(offset=start + deviation.offset))
    return found[0]._replace(differing=sum(item.differing for item in found)) if found else None


class _ChunkBuffer:
    def __init__(self, transfer_size: int) -> None:
        size = min(transfer_size, CHUNK_BYTES) or 1  # mmap refuses a size of zero.
        self.bytes = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        self.address = address_of(self.bytes)


class _ChecksumReader:
    """Fetches data in chunks and computes the CRC-32. Two buffers alternate, so checksumming overlaps fetching."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.checksum = 0  # Set after the last chunk.

    def chunks(self, fetch: Callable[[int, _ChunkBuffer, int], None]) -> Iterator[tuple[int, _ChunkBuffer, int]]:
        """Yield (offset, buffer, size) for each chunk, after `fetch(offset, buffer, size)` has filled the buffer."""
        if 0 < self._size <= CHUNK_BYTES:  # Only one chunk, so a thread would gain nothing.
            buffer = _ChunkBuffer(self._size)
            fetch(0, buffer, self._size)
            self.checksum = zlib.crc32(buffer.bytes)
            yield 0, buffer, self._size
            return
        buffers = itertools.cycle([_ChunkBuffer(self._size), _ChunkBuffer(self._size)])
        with ThreadPoolExecutor(1) as executor:
            checksum_so_far = executor.submit(zlib.crc32, b"")
            for start, size in _chunk_ranges(self._size):
                buffer = next(buffers)
                fetch(start, buffer, size)
                checksum_so_far = executor.submit(zlib.crc32, buffer.bytes[:size], checksum_so_far.result())
                yield start, buffer, size
            self.checksum = checksum_so_far.result()


def _chunk_ranges(size: int) -> Iterator[tuple[int, int]]:
    for start in range(0, size, CHUNK_BYTES):
        yield start, min(CHUNK_BYTES, size - start)


def _read_chunks(folder: str, blob: Blob) -> Iterator[tuple[int, int, int]]:
    """Read a file, and yield (file offset, host address, size) for each chunk. Verify the checksum at the end."""
    reader = _ChecksumReader(blob.size)
    with open(f"{folder}/{blob.file}", "rb") as file:

        def fetch(start: int, buffer: _ChunkBuffer, size: int) -> None:
            if file.readinto(buffer.bytes[:size]) != size:
                raise CaptureError(f"{folder}/{blob.file} is cut short.")

        for start, buffer, size in reader.chunks(fetch):
            yield start, buffer.address, size
    capture_folder.verify_checksum(folder, blob, reader.checksum)
