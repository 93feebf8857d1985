"""Places a call's arrays next to guard pages, fills nearby memory with poison bytes, and detects stray writes.

A *view* is one array. A *region* is the memory of one array, or of several arrays that overlap.
"""

from __future__ import annotations

import ctypes
import enum
import sys
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import _core
from kilnjit._devices.blocks import Block
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import ALIGNMENT, Manifest, View
from kilnjit._sandbox import margins, tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON
from kilnjit._sandbox.capture.transfer import HostBytes, Span
from kilnjit._sandbox.check.messages import Placement
from kilnjit._sandbox.manifests import has_tensor_map, views_in
from kilnjit._sandbox.margins import POISONS, Margin
from kilnjit._sandbox.restored_call import Memory

# Repeated, this byte reads as a hugely negative float, which changes a min(). The POISONS (NaN, a huge number) may not.
_NEGATIVE_POISON = 0xFB


class Part(enum.Enum):
    """Memory whose content a correct call never depends on."""

    AFTER = enum.auto()
    BEFORE = enum.auto()
    GAPS = enum.auto()  # Between the elements of a strided array.
    OUTPUT = enum.auto()  # What an output holds before the call.
    SHARED_MEMORY = enum.auto()  # GPU shared memory. It has no region, so 0 is used as its region index.


class Setting(NamedTuple):
    """How memory is set up for one run."""

    placement: Placement
    poison: int = POISONS[0]
    changed: tuple[Part, int] | None = None  # A (part, region index) that gets a different poison byte.
    changes_to_negative: bool = False
    protects_below: int = sys.maxsize  # A const region's pages are write-protected if its index is below this.

    def poison_for(self, part: Part, region: int) -> int:
        """Return the poison byte. Outputs get a different byte, so poison copied into an output counts as a write."""
        poison = _other_poison(self.poison) if part is Part.OUTPUT else self.poison
        if self.changed != (part, region):
            return poison
        return _NEGATIVE_POISON if self.changes_to_negative else _other_poison(poison)


def _other_poison(poison: int) -> int:
    return POISONS[1] if poison == POISONS[0] else POISONS[0]


class Arena:
    def __init__(self, manifest: Manifest, folder: str, device: Device, variable_addresses: dict[int, int]) -> None:
        self._manifest = manifest
        self._folder = folder
        self._device = device
        self._variable_addresses = variable_addresses
        self._protected: list[int] = []
        self._images: dict[int, HostBytes] = {}  # For each region that `is_mixed`, its bytes before the run.
        self.blocks: dict[int, Block] = {
            index: device.guarded_block(region.memory, region.size + ALIGNMENT)
            for index, region in enumerate(manifest.regions)
            if index not in variable_addresses
        }

    def views(self, region: int) -> list[View]:
        return views_in(self._manifest, region)

    def is_const(self, region: int) -> bool:
        views = self.views(region)
        return bool(views) and not any(view.written for view in views)

    def is_output(self, region: int) -> bool:
        return not self._manifest.regions[region].input and self._manifest.regions[region].fill == POISON

    def is_mixed(self, region: int) -> bool:
        """Say whether a region may have gaps between its elements, or both const and writable elements."""
        size = self._manifest.regions[region].size
        views = [view for view in self.views(region) if view.written or self.is_const(region)]
        return bool(views) and not any(view.is_dense and view.span[1] == size for view in views)

    def addresses(self, placement: Placement) -> list[int]:
        count = len(self._manifest.regions)
        return [self._variable_addresses.get(index) or self._address(index, placement) for index in range(count)]

    def load(self, setting: Setting) -> Memory:
        memory = Memory(self._manifest, self._device, self.addresses(setting.placement))
        for region in self._protected:
            self.blocks[region].protect(False)
        for region in range(len(self._manifest.regions)):
            for margin in self._margins(region, memory, setting):
                margin.fill()
            self._load_region(region, memory, setting)
        self._device.finish()
        guarded = [region for region, block in self.blocks.items() if block.guard_bytes]
        self._protected = [region for region in guarded if region < setting.protects_below and self.is_const(region)]
        for region in self._protected:
            self.blocks[region].protect(True)
        return memory

    def stray_writes(self, setting: Setting, memory: Memory) -> Iterator[tuple[int, int]]:
        """Yield (region, offset in region) for the first stray write after, before and inside each region."""
        for region in sorted(self.blocks.keys() - self._protected):
            span = memory.of_region(region)
            for margin in self._margins(region, memory, setting):
                if address := margin.first_write():
                    yield region, address - span.address
            if change := self._forbidden_change(region, span):
                yield region, change.offset

    def _address(self, index: int, placement: Placement) -> int:
        region, block = self._manifest.regions[index], self.blocks[index]
        if not block.guard_bytes:  # No guard pages: centre the array between poisoned margins.
            return margins.centre(region, block, ALIGNMENT)
        last = block.end - region.size
        if placement.is_exact and not has_tensor_map(self._manifest, index):  # A tensor map must stay aligned.
            return last if placement.is_at_end else block.start
        if placement.is_at_end:
            return last - (last - region.remainder) % ALIGNMENT
        return block.start + region.remainder

    def _margins(self, region: int, memory: Memory, setting: Setting) -> list[Margin]:
        if region not in self.blocks:
            return []
        poisons = setting.poison_for(Part.AFTER, region), setting.poison_for(Part.BEFORE, region)
        return margins.around(memory.of_region(region), self.blocks[region], *poisons)

    def _load_region(self, index: int, memory: Memory, setting: Setting) -> None:
        span = memory.of_region(index)
        if self.is_output(index):
            span.fill(setting.poison_for(Part.OUTPUT, index))
        else:
            memory.load_input(index, self._folder)
        if self.is_mixed(index):  # Poison the gaps, and keep a copy to compare with after the run.
            image = self._images[index] = ctypes.create_string_buffer(span.size)
            ctypes.memset(image, setting.poison_for(Part.GAPS, index), span.size)
            _copy_views(self.views(index), image, span.read())
            span.copy_in(ctypes.addressof(image))

    def _forbidden_change(self, index: int, span: Span) -> tolerances.Deviation | None:
        """Find the first byte that has changed in a gap or in a const array."""
        if self.is_mixed(index):
            image, after = self._images.pop(index), span.read()
            _copy_views([view for view in self.views(index) if view.written], image, after)
            return tolerances.compare(ctypes.addressof(image), ctypes.addressof(after), span.size)
        blob = self._manifest.regions[index].input
        return transfer.compare(span, self._folder, blob) if blob and self.is_const(index) else None


def _copy_views(views: list[View], destination: HostBytes, source: HostBytes) -> None:
    for view in views:
        addresses = ctypes.addressof(destination) + view.offset, ctypes.addressof(source) + view.offset
        _core.copy_elements(*addresses, view.itemsize, view.shape, view.strides)
