"""Packs the sizes and scalar arguments of one call into bytes, which become an XLA attribute or the last operand.

XLA hands the bytes to native/core/xla_values.h at run time, so kilnjit need not store each call's values.
Counts, sizes and offsets are 64-bit words. The layout is:

1. The total size of the pointees. A pointee is the data that an argument points to, such as a string.
2. For each buffer, its rank and its shape.
3. For a kernel, its grid, block and cluster, and then smem, cooperative and pdl. A cluster of zeros means no cluster.
4. For each argument, its index and its packed bytes. Then its pointee's offset, size and bytes, or just -1 if none.
"""

from __future__ import annotations

import array
import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit import _core
from kilnjit._model.signature import ADDRESS_SIZE, Signature

_NO_POINTEE = -1
_POINTEE_ALIGNMENT = 128  # Scratch::kAlign in native/core/scratch.h.
_ADDRESS_KINDS = ("pointer", "span", "encoded")


class Values(NamedTuple):
    data: bytes
    # For each argument and struct field, what the FFI handler must take from its registered call rather than `data`:
    # None for a default or null, the hex address of memory that the registered call keeps alive, or "" for nothing.
    kept: list[str | None]


def pack_values(bound: _core._BoundCall, shapes: Iterable[Sequence[int]]) -> Values:
    signature = bound["signature"]
    parts = [_words(len(shape), *shape) for shape in shapes]
    if launch := bound["launch"]:
        extents = (*launch["grid"], *launch["block"], *(launch["cluster"] or (0, 0, 0)))
        parts.append(_words(*extents, launch["smem"], launch["cooperative"], launch["pdl"]))
    kept: list[str | None] = []
    storage_size = 0
    for index, (value, packed) in enumerate(bound["arguments"]):
        if value is None:
            kept.append(None)
        elif index >= len(signature.types):  # A pointer field of a struct. Its bytes are packed with the struct.
            kept.append(packed.hex())
        elif (pointee := _pointee(signature, index, value, packed)) is not None:
            kept.append("")
            without_address = bytes(ADDRESS_SIZE) + packed[ADDRESS_SIZE:]
            parts += [_words(index), without_address, _words(storage_size, len(pointee)), pointee]
            storage_size += len(pointee) + -len(pointee) % _POINTEE_ALIGNMENT
        else:
            kept.append(packed.hex() if signature.types[index].kind in _ADDRESS_KINDS else "")
            parts += [_words(index), packed, _words(_NO_POINTEE)]
    return Values(_words(storage_size) + b"".join(parts), kept)


def _words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _pointee(signature: Signature, index: int, value: object, packed: bytes) -> bytes | None:
    """Return a copy of the bytes that an argument points to. Return None if C++ must get the original address."""
    kind = signature.types[index].kind
    if kind not in _ADDRESS_KINDS:
        return None
    if isinstance(value, str | bytes):
        return (value.encode() if isinstance(value, str) else value) + b"\0"
    if kind == "span" and isinstance(value, array.array):
        return bytes(value)
    struct_size = dict(signature.struct_sizes).get(index)
    if kind == "pointer" and struct_size is not None and isinstance(value, dict | tuple | list):
        return ctypes.string_at(int.from_bytes(packed, "little"), struct_size)
    return None
