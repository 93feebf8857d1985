"""Defines the Phantom, an array that can be bound to a call for the sandbox without having any memory."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Self

from kilnjit._call.exporters import ArrayDescription, device_type_of
from kilnjit._model.dtypes import DTYPE_SIZES, contiguous_strides
from kilnjit._sandbox.capture.arguments import Array

# Phantoms cycle through these addresses. Linux maps nothing this high, unless a program asks for that address.
_ADDRESSES = range(1 << 52, 1 << 53, 1 << 40)
_addresses = itertools.cycle(_ADDRESSES)


def new_address() -> int:
    """Return an address with room for an array on either side."""
    return next(_addresses) + _ADDRESSES.step // 2


def new_array(shape: tuple[int, ...], dtype: str, itemsize: int, memory: str, device: int) -> Array:
    return Array(new_address(), dtype, itemsize, shape, contiguous_strides(shape, itemsize), memory, device, None)


def has_memory(address: int) -> bool:
    return not _ADDRESSES.start <= address < _ADDRESSES.stop


class Phantom:
    """If it has an `owner`, it has that real array's address. An operator makes its outputs as phantoms too."""

    def __init__(self, array: Array, owner: object = None) -> None:
        self.array = array
        self.dtype = array.dtype
        self.device = array.device
        self.owner = owner
        layout = struct.pack(f"{2 * len(array.shape)}q", *array.shape, *array.strides)
        device_type = device_type_of(array.memory)
        self.kilnjit_description = ArrayDescription(
            array.address, array.dtype, array.itemsize, layout, device_type, array.device
        )

    def __setitem__(self, index: object, value: object) -> None:
        """An operator fills its contiguous copies in this way. A phantom has nothing to fill."""

    # The remaining methods are the part of the array API that _call/outputs.py uses to make an output.
    def __array_namespace__(self) -> Self:
        return self

    def __getattr__(self, dtype: str) -> str:
        if dtype not in DTYPE_SIZES:
            raise AttributeError(dtype)
        return dtype

    def empty(self, shape: Sequence[int], dtype: str, device: int) -> Phantom:
        itemsize = DTYPE_SIZES.get(dtype, self.array.itemsize)
        return Phantom(new_array(tuple(shape), dtype, itemsize, self.array.memory, device))
