"""Detects overruns. The margins around an array hold a known byte (poison), so any change there is a stray write."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._devices.blocks import Block
from kilnjit._model.formats.capture import Region
from kilnjit._sandbox.capture.transfer import Span

# Repeated 0xFF reads as NaN, or as -1 in an integer. Repeated 0x7B reads as a huge number of either type.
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
    """Return an address that roughly centres the region in the block, `region.remainder` past a multiple of `unit`."""
    spare = block.end - block.start - region.size
    return block.start + spare // 2 // unit * unit + region.remainder


def around(array: Span, block: Block, poison_after: int, poison_before: int) -> list[Margin]:
    """Return the two parts of the block outside the array: the margin after the array, then the margin before."""
    end = array.address + array.size
    after = array._replace(address=end, size=block.end - end)
    before = array._replace(address=block.start, size=array.address - block.start)
    return [Margin(after, poison_after), Margin(before, poison_before)]
