"""The cluster that a kernel's own source asks for, read from its cubin."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system import elf

PORTABLE_SIZE = 8
# A record of a kernel's .nv.info section has a format, an attribute and 16 bits, which may be the size of more data.
_RECORD = struct.Struct("<BBH")
_FORMAT_WITH_DATA = 4
_CTA_PER_CLUSTER, _BLOCKS_ARE_CLUSTERS = 0x3D, 0x5B


class Cluster(NamedTuple):
    shape: tuple[int, ...] = (1, 1, 1)
    grid_counts_clusters: bool = False  # So the driver launches a kernel that has __block_size__.

    @property
    def is_portable(self) -> bool:
        return math.prod(self.shape) <= PORTABLE_SIZE

    @property
    def grid_unit(self) -> tuple[int, ...]:
        """How many blocks the driver launches for each one in the grid that it is given."""
        return self.shape if self.grid_counts_clusters else (1, 1, 1)


def required(image: bytes, symbol: str, capability: int | None = None) -> Cluster:
    """Of the cubins in a fatbin, the newest counts that a device of this capability is not too old for."""
    usable = [cubin for cubin in _cubins(image) if capability is None or cubin.cuda_capability <= capability]
    attributes: dict[int, bytes] = {}
    if usable:
        cubin = max(usable, key=lambda cubin: cubin.cuda_capability)
        for section in cubin.sections:
            if section.name == f".nv.info.{symbol}":
                attributes = dict(_attributes(cubin.content(section)))
    if len(attributes.get(_CTA_PER_CLUSTER, b"")) != 12:
        return Cluster()
    return Cluster(struct.unpack("<3I", attributes[_CTA_PER_CLUSTER]), _BLOCKS_ARE_CLUSTERS in attributes)


def _cubins(image: bytes) -> Iterator[elf.Elf]:
    start = image.find(elf.MAGIC)
    while start >= 0:
        if cubin := elf.read_elf(image, start):
            yield cubin
        start = image.find(elf.MAGIC, start + 1)


def _attributes(records: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _RECORD.size <= len(records):
        format, attribute, size = _RECORD.unpack_from(records, at)
        start = at + _RECORD.size
        at = start + (size if format == _FORMAT_WITH_DATA else 0)
        yield attribute, records[start:at]
