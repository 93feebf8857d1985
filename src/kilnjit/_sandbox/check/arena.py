"""Places a call's arrays against guards, surrounds them with poison, and finds where a call has disturbed that."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import _core
from kilnjit._devices.blocks import Block, Side
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import ALIGNMENT, Manifest, View
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.check.messages import Stage
from kilnjit._sandbox.restored_call import Memory

# As a float, the first poison is a NaN and the second is huge. As an integer, they are -1 and huge.
POISONS = (0xFF, 0x7B)
NEGATIVE_POISON = 0xFB  # A minimum ignores both of the others.


class Part(enum.Enum):
    """Memory that a right call never depends on."""

    AFTER = enum.auto()
    BEFORE = enum.auto()
    GAPS = enum.auto()  # These lie between the elements of a strided array.
    OUTPUT = enum.auto()  # This is what an output holds before the call.
    SCRATCH = enum.auto()  # This is a GPU's shared memory, which belongs to no region.


class Setting(NamedTuple):
    """The circumstances of one run."""

    stage: Stage
    poison: int = POISONS[0]
    changed: tuple[Part, int] | None = None  # This part of this region has its poison changed.
    protects: bool = True
    changes_to_negative: bool = False

    def poison_for(self, part: Part, region: int) -> int:
        """An output has the other poison, so that a stray value that is copied to it does not look unwritten."""
        poison = _other_poison(self.poison) if part is Part.OUTPUT else self.poison
        if self.changed != (part, region):
            return poison
        return NEGATIVE_POISON if self.changes_to_negative else _other_poison(poison)


def _other_poison(poison: int) -> int:
    return POISONS[1] if poison == POISONS[0] else POISONS[0]


class Arena:
    def __init__(self, manifest: Manifest, folder: str, device: Device, variable_addresses: dict[int, int]) -> None:
        self._manifest = manifest
        self._folder = folder
        self._device = device
        self._variable_addresses = variable_addresses
        self._protected: set[int] = set()
        self._images: dict[int, ctypes.Array[ctypes.c_char]] = {}  # Each is a region with gaps, as a run found it.
        self.blocks: dict[int, Block] = {
            index: device.guarded_block(region.memory, region.size + ALIGNMENT)
            for index, region in enumerate(manifest.regions)
            if index not in variable_addresses
        }

    def views(self, region: int) -> list[View]:
        return [view for view in self._manifest.views if view.region == region]

    def is_const(self, region: int) -> bool:
        views = self.views(region)
        return bool(views) and not any(view.written for view in views)

    def is_output(self, region: int) -> bool:
        return not self._manifest.regions[region].input and self._manifest.regions[region].fill == POISON

    def is_uniform(self, region: int) -> bool:
        """Say whether all the bytes of a region are alike: elements of an array that is written, or else all const."""
        size = self._manifest.regions[region].size
        views = [view for view in self.views(region) if view.written or self.is_const(region)]
        return not views or any(view.is_dense and view.span[1] == size for view in views)

    def addresses(self, stage: Stage) -> list[int]:
        count = len(self._manifest.regions)
        return [self._variable_addresses.get(index) or self._address(index, stage) for index in range(count)]

    def load(self, setting: Setting) -> Memory:
        memory = Memory(self._manifest, self._device, self.addresses(setting.stage))
        for region in list(self._protected):
            self.protect(region, False)
        for region in range(len(self._manifest.regions)):
            for side, span in self._slack(region, memory):
                poison = setting.poison_for(Part[side.name], region)
                self._device.fill(span.memory, span.address, poison, span.size)
            self._load_region(region, memory.of_region(region), setting)
        self._device.finish()
        for region in self.blocks:
            if setting.protects and self.is_const(region):
                self.protect(region, True)
        return memory

    def protect(self, region: int, is_read_only: bool) -> None:
        self.blocks[region].protect(is_read_only)
        if not is_read_only:
            self._protected.discard(region)
        elif self.blocks[region].guard_bytes:
            self._protected.add(region)

    def stray_writes(self, setting: Setting, memory: Memory) -> Iterator[tuple[int, int]]:
        """Yield each region in or near which the call wrote where it may not, with the first such offset."""
        for region in self.blocks.keys() - self._protected:
            start = memory.addresses[region]
            for side, span in self._slack(region, memory):
                offset = transfer.first_change(span, setting.poison_for(Part[side.name], region))
                if offset is not None:
                    yield region, span.address + offset - start
            offset = self._first_change_within(region, memory.of_region(region))
            if offset is not None:
                yield region, offset

    def _address(self, index: int, stage: Stage) -> int:
        region, block = self._manifest.regions[index], self.blocks[index]
        if not block.guard_bytes:  # Its poison is all that it has, so there must be some on each side.
            return (
                block.start + (block.end - block.start - region.size) // (2 * ALIGNMENT) * ALIGNMENT + region.remainder
            )
        if stage.is_exact and not self._has_tensor_map(index):
            return block.end - region.size if stage.is_at_end else block.start
        if not stage.is_at_end:
            return block.start + region.remainder
        last = block.end - region.size
        return last - (last - region.remainder) % ALIGNMENT

    def _has_tensor_map(self, region: int) -> bool:
        arguments = [item for argument in self._manifest.arguments for item in (argument, *argument.fields)]
        return any(argument.map and argument.region == region for argument in arguments)

    def _slack(self, region: int, memory: Memory) -> list[tuple[Side, Span]]:
        if region not in self.blocks:
            return []
        block, span = self.blocks[region], memory.of_region(region)
        end = span.address + span.size
        before = span._replace(address=block.start, size=span.address - block.start)
        return [(Side.AFTER, span._replace(address=end, size=block.end - end)), (Side.BEFORE, before)]

    def _load_region(self, index: int, span: Span, setting: Setting) -> None:
        region = self._manifest.regions[index]
        if self.is_output(index):
            self._device.fill(span.memory, span.address, setting.poison_for(Part.OUTPUT, index), span.size)
        elif region.input:
            transfer.load(span, self._folder, region.input)
        else:
            transfer.fill(span, bytes.fromhex(region.fill))
        if self.is_uniform(index):
            return
        image = ctypes.create_string_buffer(span.size)
        ctypes.memset(image, setting.poison_for(Part.GAPS, index), span.size)
        self._copy_views(self.views(index), image, transfer.read(span))
        self._device.copy_in(span.memory, span.address, ctypes.addressof(image), span.size)
        self._images[index] = image

    def _first_change_within(self, index: int, span: Span) -> int | None:
        if not self.is_uniform(index):
            image, after = self._images.pop(index), transfer.read(span)
            self._copy_views([view for view in self.views(index) if view.written], image, after)
            count, offset, _, _ = _core.compare(
                ctypes.addressof(image), ctypes.addressof(after), span.size, "uint8", 0, 0
            )
            return offset if count else None
        blob = self._manifest.regions[index].input
        if not (blob and self.is_const(index)):
            return None
        comparison = transfer.compare(span, self._folder, blob, "uint8", 0, 0)
        return comparison.offset if comparison.differing else None

    @staticmethod
    def _copy_views(
        views: list[View], target: ctypes.Array[ctypes.c_char], source: ctypes.Array[ctypes.c_char]
    ) -> None:
        for view in views:
            target_address, source_address = (ctypes.addressof(buffer) + view.offset for buffer in (target, source))
            _core.copy_elements(target_address, source_address, view.itemsize, view.shape, view.strides)
