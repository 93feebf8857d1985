"""Reads from a cubin the thread block cluster shape that a kernel was declared with."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._system import elf

_MAX_PORTABLE_BLOCKS = 8
# A kernel's .nv.info section is a list of records. Each starts with three fields: its format, the attribute that it
# describes, and a 16-bit value. If the format is _FORMAT_WITH_DATA, the value is the number of bytes that follow.
_RECORD_HEADER = struct.Struct("<BBH")
_FORMAT_WITH_DATA = 4
_CTA_PER_CLUSTER = 0x3D  # This attribute's data is the cluster's shape.
_BLOCKS_ARE_CLUSTERS = 0x5B  # A kernel has this attribute if it is declared with __block_size__.
_SHAPE = struct.Struct("<3I")


class Cluster(NamedTuple):
    shape: tuple[int, ...] = (1, 1, 1)
    # The driver normally counts a grid in blocks. For a kernel declared with __block_size__, it counts in clusters.
    grid_counts_clusters: bool = False

    @property
    def is_portable(self) -> bool:
        return math.prod(self.shape) <= _MAX_PORTABLE_BLOCKS

    @property
    def grid_unit(self) -> tuple[int, ...]:
        """Return how many blocks the driver launches, along each axis, for each unit of the grid."""
        return self.shape if self.grid_counts_clusters else (1, 1, 1)


def required(image: bytes, symbol: str, capability: int | None = None) -> Cluster:
    """Return the cluster that a kernel asks for.

    If `image` is a fatbin with several cubins, read the cubin with the highest compute capability up to `capability`.
    """
    usable = [cubin for cubin in elf.embedded(image) if capability is None or cubin.cuda_capability <= capability]
    if not usable:
        return Cluster()
    newest = max(usable, key=lambda cubin: cubin.cuda_capability)
    attributes: dict[int, bytes] = {}
    for section in newest.sections:
        if section.name == f".nv.info.{symbol}":
            attributes = dict(_attributes(newest.content(section)))
    packed_shape = attributes.get(_CTA_PER_CLUSTER, b"")
    if len(packed_shape) != _SHAPE.size:
        return Cluster()
    return Cluster(_SHAPE.unpack(packed_shape), grid_counts_clusters=_BLOCKS_ARE_CLUSTERS in attributes)


def _attributes(records: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the attribute and the data of each record in a .nv.info section."""
    offset = 0
    while offset + _RECORD_HEADER.size <= len(records):
        record_format, attribute, size = _RECORD_HEADER.unpack_from(records, offset)
        offset += _RECORD_HEADER.size
        data_size = size if record_format == _FORMAT_WITH_DATA else 0
        yield attribute, records[offset : offset + data_size]
        offset += data_size
