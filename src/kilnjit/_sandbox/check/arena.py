"""Places a call's arrays next to guard pages, fills nearby memory with poison bytes, and detects stray writes.

A *view* is one array. A *region* is the memory of one array, or of several arrays that overlap. The manifest's regions
come first. The memory that a call allocates during a run becomes further regions, numbered in order.
"""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import _core
from kilnjit._devices.blocks import GUARD_BYTES, SMALL_GUARD_BYTES, Block, Side
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import ALIGNMENT, Manifest, Region, View
from kilnjit._sandbox import margins, tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON
from kilnjit._sandbox.capture.transfer import HostBytes, Span
from kilnjit._sandbox.check.messages import Placement
from kilnjit._sandbox.check.setting import Part, Setting
from kilnjit._sandbox.manifests import has_tensor_map
from kilnjit._sandbox.margins import Margin
from kilnjit._sandbox.restored_call import Memory

MAX_LARGE_GUARDS = 64  # Later regions get small guards, or a long list of tensors would use up the address space.
# A 32-bit index that has overflowed points at most this many elements away from the array.
_FAR_ELEMENTS = {Side.BEFORE: 1 << 31, Side.AFTER: 1 << 32}
_MAX_FAR_BYTES = 16 << 30  # A fault further away than this is reported without naming an array.
_WIDEST_ELEMENT = 8

_host = Device()


class Stray(NamedTuple):
    """A forbidden access."""

    region: int
    offset: int  # In bytes from the region's start.
    is_write: bool | None = True


class Arena:
    def __init__(self, manifest: Manifest, folder: str, device: Device, variable_addresses: dict[int, int]) -> None:
        self._manifest = manifest
        self._folder = folder
        self._device = device
        self._variable_addresses = variable_addresses
        self._setting = Setting(Placement(is_at_end=True))
        self._protected: list[int] = []
        self._images: dict[int, HostBytes] = {}  # For each region that `is_mixed`, its bytes before the run.
        self._margins: dict[int, list[Margin]] = {}
        self._early_strays: list[Stray] = []  # Found around the regions that `remove` took out.
        self.far_margin: Margin | None = None  # All the distant padding is one chunk of memory.
        self.regions = list(manifest.regions)
        self.spans: list[Span] = []
        self.views: dict[int, list[View]] = collections.defaultdict(list)
        for view in manifest.views:
            self.views[view.region].append(view)
        self.blocks: dict[int, Block] = {}
        for index, region in enumerate(self.regions):
            if index not in variable_addresses:
                self.blocks[index] = self._new_block(index, region)

    def close(self) -> None:
        while self.blocks:
            self.blocks.popitem()[1].close()

    @property
    def made_count(self) -> int:
        return len(self.regions) - len(self._manifest.regions)

    def is_made(self, region: int) -> bool:
        """Say whether the call itself allocated a region."""
        return region >= len(self._manifest.regions)

    def is_const(self, region: int) -> bool:
        views = self.views[region]
        return bool(views) and not any(view.written for view in views)

    def is_output(self, region: int) -> bool:
        return not self.regions[region].input and self.regions[region].fill == POISON

    def is_mixed(self, region: int) -> bool:
        """Say whether a region may have gaps between its elements, or both const and writable elements."""
        size = self.regions[region].size
        is_const = self.is_const(region)
        views = [view for view in self.views[region] if view.written or is_const]
        return bool(views) and not any(view.is_dense and view.span[1] == size for view in views)

    def addresses(self, placement: Placement) -> list[int]:
        count = len(self._manifest.regions)
        return [self._variable_addresses.get(index) or self._address(index, placement) for index in range(count)]

    def load(self, setting: Setting) -> Memory:
        """Prepare for a run. The previous run's made regions must have been removed."""
        self._setting = setting
        self._early_strays = []
        self.far_margin = None
        del self.regions[len(self._manifest.regions) :]
        memory = Memory(self._manifest, self._device, self.addresses(setting.placement))
        self.spans = [memory.of_region(index) for index in range(len(self.regions))]
        for region in self._protected:
            self.blocks[region].protect(False)
        for region in range(len(self.regions)):
            if region in self.blocks:
                self._surround(region)
            self._load_region(region, memory)
        self._device.finish()
        guarded = [region for region, block in self.blocks.items() if block.guard_bytes]
        self._protected = [region for region in guarded if region < setting.protects_below and self.is_const(region)]
        for region in self._protected:
            self.blocks[region].protect(True)
        return memory

    def make(self, memory: str, size: int) -> int:
        """Add a poisoned region during a run, and return its index."""
        index = len(self.regions)
        region = Region(memory, size, fill=POISON)
        self.blocks[index] = self._new_block(index, region)
        self.regions.append(region)
        self.spans.append(Span(self._device, memory, self._address(index, self._setting.placement), size))
        self._surround(index)
        self.spans[index].fill(self._setting.poison_for(Part.OUTPUT, index))
        if memory != "host":
            self._device.synchronize()  # The call may use the memory on any stream.
        return index

    def poison_freed(self, region: int) -> None:
        self.spans[region].fill(self._setting.poison_for(Part.FREED, region))

    def remove(self, region: int, looks_for_strays: bool) -> Block:
        """Take a made region out of the arena. The caller now owns its block."""
        if looks_for_strays:
            self._early_strays += self._stray_writes_at(region)
        return self.blocks.pop(region)

    def region_near(self, address: int) -> int | None:
        return next((region for region, block in self.blocks.items() if block.is_near(address)), None)

    def stray_writes(self) -> list[Stray]:
        """Return the first stray write after, before and inside each region."""
        regions = sorted(self.blocks.keys() - self._protected)
        return [*self._early_strays, *(stray for region in regions for stray in self._stray_writes_at(region))]

    def _stray_writes_at(self, region: int) -> Iterator[Stray]:
        span = self.spans[region]
        for margin in self._margins[region]:
            if address := margin.first_write():
                yield Stray(region, address - span.address)
        if change := self._forbidden_change(region, span):
            yield Stray(region, change.offset)

    def _new_block(self, index: int, region: Region) -> Block:
        extension = self._manifest.extension
        # Only an extension can tell pinned memory from other host memory. For other calls, the device pins all of it.
        is_pageable = extension and region.memory == "host" and index not in extension.pinned
        device = _host if is_pageable else self._device
        guard_bytes = GUARD_BYTES if index < MAX_LARGE_GUARDS else SMALL_GUARD_BYTES
        return device.guarded_block(region.memory, region.size + ALIGNMENT, guard_bytes)

    def _address(self, index: int, placement: Placement) -> int:
        region, block = self.regions[index], self.blocks[index]
        if not block.guard_bytes:  # No guard pages: centre the array between poisoned margins.
            return margins.centre(region, block, ALIGNMENT)
        is_mapped_by_tma = not self._manifest.extension and has_tensor_map(self._manifest, index)
        alignment = ALIGNMENT if is_mapped_by_tma else placement.alignment
        if not placement.is_at_end:
            return block.start + region.remainder % alignment
        last = block.end - region.size
        return last - (last - region.remainder) % alignment

    def _surround(self, region: int) -> None:
        """Set a region's guards as the setting asks, and poison the memory around the region."""
        span, block = self.spans[region], self.blocks[region]
        poisons = {side: self._setting.poison_for(Part[side.name], region) for side in (Side.AFTER, Side.BEFORE)}
        after, before = margins.around(span, block, *poisons.values())
        around = [after, *self._pad(region, Side.AFTER, after), before, *self._pad(region, Side.BEFORE, before)]
        self._margins[region] = around
        for margin in around:
            margin.fill()

    def _pad(self, region: int, side: Side, inner: Margin) -> list[Margin]:
        """Replace a guard with memory, if the setting asks for that. Return the new margin, which adjoins `inner`."""
        padding = self._setting.padding
        if not padding or (region, side) in padding.guarded:
            self.blocks[region].unpad(side)
            return []
        itemsize = max((view.itemsize for view in self.views[region]), default=_WIDEST_ELEMENT)
        far_bytes = min(_FAR_ELEMENTS[side] * itemsize, _MAX_FAR_BYTES) if padding.is_far else 0
        ranges = self.blocks[region].pad(side, far_bytes)
        padded = [inner._replace(span=inner.span._replace(address=item.start, size=len(item))) for item in ranges]
        if padded[1:] and not self.far_margin:
            self.far_margin = padded[1]
            self.far_margin.fill()
        return padded[:1]

    def _load_region(self, index: int, memory: Memory) -> None:
        span = self.spans[index]
        if self.is_output(index):
            span.fill(self._setting.poison_for(Part.OUTPUT, index))
        else:
            memory.load_input(index, self._folder)
        if self.is_mixed(index):  # Poison the gaps, and keep a copy to compare with after the run.
            image = self._images[index] = ctypes.create_string_buffer(span.size)
            ctypes.memset(image, self._setting.poison_for(Part.GAPS, index), span.size)
            _copy_views(self.views[index], image, span.read())
            span.copy_in(ctypes.addressof(image))

    def _forbidden_change(self, index: int, span: Span) -> tolerances.Deviation | None:
        """Find the first byte that has changed in a gap or in a const array."""
        if self.is_mixed(index):
            image, after = self._images.pop(index), span.read()
            _copy_views([view for view in self.views[index] if view.written], image, after)
            return tolerances.compare(ctypes.addressof(image), ctypes.addressof(after), span.size)
        blob = self.regions[index].input
        return transfer.compare(span, self._folder, blob) if blob and self.is_const(index) else None


def _copy_views(views: list[View], destination: HostBytes, source: HostBytes) -> None:
    for view in views:
        addresses = ctypes.addressof(destination) + view.offset, ctypes.addressof(source) + view.offset
        _core.copy_elements(*addresses, view.itemsize, view.shape, view.strides)
