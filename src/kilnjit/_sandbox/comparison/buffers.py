"""Holds the regions of a call between poisoned margins, so that a large one costs only as much as the call touches."""

from __future__ import annotations

import collections
import ctypes
import functools
import mmap
import os
from collections.abc import Iterable

from kilnjit import _core, _devices
from kilnjit._devices import blocks
from kilnjit._devices.device import Device
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.formats.capture import Region
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.comparison.messages import Content, Style

# Random elements repeat with this period. It is a prime number of pages, so an index that wraps gets other elements.
CHUNK_BYTES = 251 * mmap.PAGESIZE
_MARGIN_BYTES = mmap.PAGESIZE
_MAPPED_BYTES = 16 << 20  # On the host, a larger region is a private mapping of a file.
_POOL_BYTES = 256 << 20
_PATTERN_CHUNKS = 4  # A mapping of random elements is made of pieces of this many chunks.
_PAGE_ENTRY_BYTES = 8  # In /proc/self/pagemap, the top two bits of an entry say that its page is present or swapped.
_IS_TOUCHED = bytes(top_byte >= 0x40 for top_byte in range(256))

# The signed range is lopsided, since a sum that cancels to nearly nothing would be all rounding error.
RANGES = {Style.SIGNED: (-1.25, 2.25), Style.POSITIVE: (0.05, 0.95), Style.LARGE: (-600.0, 1100.0)}
_LARGE_SHORT_RANGE = (-9.0, 17.0)  # Products of larger floats of 16 bits would overflow.


class Source:
    """The bytes with which a region starts, in the host's memory."""

    def __init__(self, region: Region, content: Content, folder: str, style: str) -> None:
        self.is_file = bool(content.file)
        self.offset = content.offset
        self.path = os.path.join(folder, content.file)
        if content.file:
            with open(self.path, "rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            self._memory = _random_elements(min(1 << region.size.bit_length(), CHUNK_BYTES), content, style)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def address_of(self, chunk: int) -> int:
        return self._address + (self.offset + chunk * CHUNK_BYTES if self.is_file else 0)

    def map_over(self, address: int, size: int) -> bool:
        """Let the kernel supply the pages when they are touched. Return False if they do not line up."""
        lead = address % mmap.PAGESIZE
        if self.is_file:
            if self.offset == lead:
                with open(self.path, "rb") as file:
                    blocks.map_file(address - lead, lead + size, file.fileno())
            return self.offset == lead
        with open(_core.memory_file("pattern"), "wb", buffering=0) as file:
            pattern = self._memory[CHUNK_BYTES - lead :] + self._memory[: CHUNK_BYTES - lead]
            piece = sum(file.write(pattern) for _ in range(_PATTERN_CHUNKS))
            for start in range(0, lead + size, piece):
                blocks.map_file(address - lead + start, min(piece, lead + size - start), file.fileno())
        return True


class Pool:
    """Keeps a device's smaller allocations from one request to the next, since making them takes longer than a run."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._owner = _devices.get(device.platform).open_device(device.index)  # Nothing releases this one's memory.
        self._kept: dict[tuple[str, int], list[int]] = collections.defaultdict(list)
        self._kept_bytes = 0
        self._used: collections.Counter[tuple[str, int]] = collections.Counter()

    def allocate(self, memory: str, size: int) -> int:
        rounded = 1 << (size - 1).bit_length()
        kept = self._kept[memory, rounded]
        if self._used[memory, rounded] == len(kept):
            if self.device.is_host or self._kept_bytes + rounded > _POOL_BYTES:
                return self.device.allocate(memory, size)
            kept.append(self._owner.allocate(memory, rounded))
            self._kept_bytes += rounded
        self._used[memory, rounded] += 1
        return kept[self._used[memory, rounded] - 1]

    def reclaim(self) -> None:
        self._used.clear()


class Buffer:
    def __init__(self, pool: Pool, region: Region, source: Source | None, may_map: bool) -> None:
        """With no source, `reset` fills the buffer with one byte."""
        self._device = device = pool.device
        self.source = source
        allocation = pool.allocate(region.memory, region.remainder + region.size + 3 * _MARGIN_BYTES)
        self.span = Span(device, region.memory, allocation + _MARGIN_BYTES + region.remainder, region.size)
        self.original: Buffer | None = None  # On a device, a buffer that is written is reset from this one.
        is_large = may_map and device.is_host and region.size > _MAPPED_BYTES and _has_page_map()
        self._is_mapped = bool(is_large and source and source.map_over(self.span.address, region.size))

    def chunk(self, index: int) -> Span:
        start = index * CHUNK_BYTES
        return self.span._replace(address=self.span.address + start, size=min(CHUNK_BYTES, self.span.size - start))

    def touched_chunks(self) -> list[int]:
        """Return the chunks that may no longer hold the source's bytes."""
        chunks = range(-(-self.span.size // CHUNK_BYTES))
        if not self._is_mapped:
            return list(chunks)
        pages = CHUNK_BYTES // mmap.PAGESIZE
        flags = _page_flags(self.span.address, len(chunks) * pages + 1).translate(_IS_TOUCHED)
        return [index for index in chunks if flags.find(1, index * pages, (index + 1) * pages + 1) >= 0]

    def chunks_unlike(self, other: Buffer) -> Iterable[int]:
        """Return the chunks in which two buffers with the same source may differ."""
        found = self._device.differing_chunks(
            self.span.memory, self.span.address, other.span.address, self.span.size, CHUNK_BYTES
        )
        return sorted({*self.touched_chunks(), *other.touched_chunks()}) if found is None else found

    def reset(self, fill: int, chunks: Iterable[int] | None = None) -> None:
        _, memory, address, size = self.span
        if self.original:
            self._device.copy_within(memory, address, self.original.span.address, size)
        elif not self.source:
            self._device.fill(memory, address, fill, size)
        elif self.source.is_file or memory == "host":
            for index in self.touched_chunks() if chunks is None else chunks:
                chunk = self.chunk(index)
                self._device.copy_in(memory, chunk.address, self.source.address_of(index), chunk.size)
        elif size:  # The device copies within itself much more quickly, and each copy doubles what it has.
            done = self.chunk(0).size
            self._device.copy_in(memory, address, self.source.address_of(0), done)
            while done < size:
                self._device.copy_within(memory, address + done, address, min(done, size - done))
                done *= 2

    def poison_margins(self, poison: int) -> None:
        for margin in self._margins():
            self._device.fill(margin.memory, margin.address, poison, margin.size)

    def is_overrun(self, poison: int) -> bool:
        return any(transfer.first_change(margin, poison) is not None for margin in self._margins())

    def _margins(self) -> list[Span]:
        starts = (self.span.address - _MARGIN_BYTES, self.span.address + self.span.size)
        return [self.span._replace(address=start, size=_MARGIN_BYTES) for start in starts]


@functools.lru_cache(maxsize=64)
def _random_elements(size: int, content: Content, style: str) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    dtype = content.random_dtype
    if "float" not in dtype and "complex" not in dtype:
        _core.fill_with_integers(
            address, size, DTYPE_SIZES[dtype], 2 if dtype == "bool" else content.limit, content.seed
        )
        return memory
    is_short = DTYPE_SIZES[dtype] <= 2 or dtype == "complex32"
    low, high = _LARGE_SHORT_RANGE if style == Style.LARGE and is_short else RANGES[Style(style)]
    _core.fill_with_reals(address, size, dtype, low, high, content.seed)
    return memory


def _page_flags(address: int, count: int) -> bytes:
    """Return the top byte of the entries of `count` pages."""
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = os.pread(file.fileno(), count * _PAGE_ENTRY_BYTES, address // mmap.PAGESIZE * _PAGE_ENTRY_BYTES)
    return entries[_PAGE_ENTRY_BYTES - 1 :: _PAGE_ENTRY_BYTES]


def _has_page_map() -> bool:
    """Some containers hide the page map, or give one that says nothing."""
    touched = ctypes.c_int(1)
    try:
        return any(_page_flags(ctypes.addressof(touched), 1).translate(_IS_TOUCHED))
    except OSError:
        return False
