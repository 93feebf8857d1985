"""Buffers for a call's memory regions. Each region lies between margins of a known byte (poison), to reveal overruns.

A large host region is a private file mapping, so only the pages that a call touches are loaded, reset and compared.
/proc/self/pagemap tells which pages were touched.
"""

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
from kilnjit._sandbox import margins
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.comparison.messages import Content, Style
from kilnjit._sandbox.margins import Margin

# Random data repeats with this period. The page count is prime, so an index that wraps around reads different values.
CHUNK_BYTES = 251 * mmap.PAGESIZE
_SPARE_BYTES = 3 * mmap.PAGESIZE  # Enough for a page of margin before a region, and at least a page after it.
_MAPPED_BYTES = 16 << 20  # Host regions above this size are file mappings.
_POOL_BYTES = 256 << 20
_PATTERN_CHUNKS = 4  # Random data is one file of this many chunks, mapped repeatedly.
_PAGE_ENTRY_BYTES = 8  # The top two bits of a pagemap entry mean that the page is present or swapped.
_IS_TOUCHED = bytes(top_byte >= 0x40 for top_byte in range(256))

# Ranges of random floats. The signed range is off-centre, since a sum that cancels to 0 would be all rounding error.
RANGES = {Style.SIGNED: (-1.25, 2.25), Style.POSITIVE: (0.05, 0.95), Style.LARGE: (-600.0, 1100.0)}
_LARGE_SHORT_RANGE = (-9.0, 17.0)  # For 16-bit floats, where products of larger values would overflow.


class InitialBytes:
    """A region's contents before each run, from a file or random, kept in host memory."""

    def __init__(self, region: Region, content: Content, folder: str, style: str) -> None:
        self.is_file = bool(content.file)
        self.offset = content.offset
        self.path = os.path.join(folder, content.file)
        if content.file:
            with open(self.path, "rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            self._memory = _random_elements(min(1 << region.size.bit_length(), CHUNK_BYTES), content, style)
        self._address = transfer.address_of(self._memory)

    def address_of(self, chunk: int) -> int:
        return self._address + (self.offset + chunk * CHUNK_BYTES if self.is_file else 0)

    def map_over(self, address: int, size: int) -> bool:
        """Map the contents at `address`. Return False if that is impossible: the offsets within a page differ."""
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


class AllocationPool:
    """Keeps small device allocations for reuse by the next request, since allocating takes longer than a run."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._owner = _devices.get(device.platform).open_device(device.index)  # `device` frees memory per request.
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


class RegionBuffer:
    def __init__(self, pool: AllocationPool, region: Region, source: InitialBytes | None, may_map: bool) -> None:
        """`source` holds the initial contents. If it is None, `reset` fills the buffer with one repeated byte."""
        self._device = device = pool.device
        self.source = source
        size = region.remainder + region.size + _SPARE_BYTES
        self._block = blocks.Block(pool.allocate(region.memory, size), size)
        self.span = Span(device, region.memory, margins.centre(region, self._block, mmap.PAGESIZE), region.size)
        self.original: RegionBuffer | None = None  # On a device: a pristine copy, from which `reset` restores.
        is_large = may_map and device.is_host and region.size > _MAPPED_BYTES and _has_page_map()
        self._is_mapped = bool(is_large and source and source.map_over(self.span.address, region.size))

    def chunk(self, index: int) -> Span:
        start = index * CHUNK_BYTES
        return self.span.part(start, min(CHUNK_BYTES, self.span.size - start))

    def touched_chunks(self) -> list[int]:
        """Return the indices of the chunks that may have been modified."""
        chunks = range(-(-self.span.size // CHUNK_BYTES))
        if not self._is_mapped:
            return list(chunks)
        pages = CHUNK_BYTES // mmap.PAGESIZE
        flags = _page_flags(self.span.address, len(chunks) * pages + 1).translate(_IS_TOUCHED)
        return [index for index in chunks if flags.find(1, index * pages, (index + 1) * pages + 1) >= 0]

    def chunks_unlike(self, other: RegionBuffer) -> Iterable[int]:
        """Return the chunks in which two buffers with the same initial contents may differ."""
        found = self._device.differing_chunks(
            self.span.memory, self.span.address, other.span.address, self.span.size, CHUNK_BYTES
        )
        return sorted({*self.touched_chunks(), *other.touched_chunks()}) if found is None else found

    def chunks_to_compare(self) -> Iterable[int]:
        """Return the chunks that may differ from their initial bytes."""
        return self.chunks_unlike(self.original) if self.original else self.touched_chunks()

    def reset(self, fill: int, chunks: Iterable[int] | None = None) -> None:
        span = self.span
        if self.original:
            span.copy_from(self.original.span.address)
        elif not self.source:
            span.fill(fill)
        elif self.source.is_file or span.memory == "host":
            for index in self.touched_chunks() if chunks is None else chunks:
                self.chunk(index).copy_in(self.source.address_of(index))
        elif span.size:  # Upload one chunk, and then keep doubling it on the device, which is much quicker.
            self.chunk(0).copy_in(self.source.address_of(0))
            done = CHUNK_BYTES
            while done < span.size:
                span.part(done, min(done, span.size - done)).copy_from(span.address)
                done *= 2

    def margins(self, poison: int) -> list[Margin]:
        return margins.around(self.span, self._block, poison, poison)


@functools.lru_cache(maxsize=64)
def _random_elements(size: int, content: Content, style: str) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    address = transfer.address_of(memory)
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
    """Return the top byte of the pagemap entry for each of `count` pages, starting at `address`."""
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = os.pread(file.fileno(), count * _PAGE_ENTRY_BYTES, address // mmap.PAGESIZE * _PAGE_ENTRY_BYTES)
    return entries[_PAGE_ENTRY_BYTES - 1 :: _PAGE_ENTRY_BYTES]


def _has_page_map() -> bool:
    """Say whether /proc/self/pagemap works. Some containers hide the file, or fill it with zeros."""
    touched = ctypes.c_int(1)
    try:
        return any(_page_flags(ctypes.addressof(touched), 1).translate(_IS_TOUCHED))
    except OSError:
        return False
