"""Defines Phantom, a placeholder array that needs no memory. It describes an array for a call in a subprocess."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Self

from kilnjit._call.exporters import ArrayDescription, device_type_of
from kilnjit._model.dtypes import DTYPE_SIZES, contiguous_strides
from kilnjit._sandbox.capture.arguments import Array

# Fake addresses, handed out in a cycle. Linux maps nothing this high unless a program explicitly asks.
_ADDRESSES = range(1 << 52, 1 << 53, 1 << 40)
_addresses = itertools.cycle(_ADDRESSES)


def new_address() -> int:
    """Return a new fake address, far enough from its neighbours that arrays cannot overlap."""
    return next(_addresses) + _ADDRESSES.step // 2


def new_array(shape: tuple[int, ...], dtype: str, itemsize: int, memory: str, device: int) -> Array:
    return Array(new_address(), dtype, itemsize, shape, contiguous_strides(shape, itemsize), memory, device, None)


def has_memory(address: int) -> bool:
    return not _ADDRESSES.start <= address < _ADDRESSES.stop


class Phantom:
    """A placeholder array. If `owner` is a real array, the phantom uses the owner's address instead of a fake one."""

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
        """Do nothing. `kilnjit.op` makes a strided array contiguous by item assignment, but a phantom has no data."""

    # The part of the array API that _call/outputs.py uses. The outputs that it allocates are thus phantoms too.
    def __array_namespace__(self) -> Self:
        return self

    def __getattr__(self, dtype: str) -> str:
        if dtype not in DTYPE_SIZES:
            raise AttributeError(dtype)
        return dtype

    def empty(self, shape: Sequence[int], dtype: str, device: int) -> Phantom:
        itemsize = DTYPE_SIZES.get(dtype, self.array.itemsize)
        return Phantom(new_array(tuple(shape), dtype, itemsize, self.array.memory, device))
