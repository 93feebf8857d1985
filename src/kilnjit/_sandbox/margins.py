"""Detects overruns: an array lies between margins of poison, and a changed byte there shows a stray write."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._devices.blocks import Block
from kilnjit._model.formats.capture import Region
from kilnjit._sandbox.capture.transfer import Span

# As a float, the first poison is a NaN and the second is huge. As an integer, they are -1 and huge.
POISONS = (0xFF, 0x7B)


class Margin(NamedTuple):
    span: Span
    poison: int

    def fill(self) -> None:
        self.span.fill(self.poison)

    def first_write(self) -> int | None:
        """Return the address of the first byte that has changed since `fill`."""
        poison = bytes([self.poison])
        for chunk in self.span.chunks():
            data = chunk.read().raw
            if data != poison * chunk.size:
                return chunk.address + chunk.size - len(data.lstrip(poison))
        return None


def centre(region: Region, block: Block, unit: int) -> int:
    """Return an address for a region near the middle of a block. It is its remainder past a multiple of `unit`."""
    spare = block.end - block.start - region.size
    return block.start + spare // 2 // unit * unit + region.remainder


def around(array: Span, block: Block, poison_after: int, poison_before: int) -> list[Margin]:
    """Return the rest of a block as two margins: the one after the array, and the one before it."""
    end = array.address + array.size
    after = array._replace(address=end, size=block.end - end)
    before = array._replace(address=block.start, size=array.address - block.start)
    return [Margin(after, poison_after), Margin(before, poison_before)]
