"""Words the bug reports (findings) of `kilnjit.check`, and decides which array to blame for a stray access."""

from __future__ import annotations

import math

from kilnjit._devices.blocks import Side
from kilnjit._model.formats.capture import Manifest, View
from kilnjit._sandbox.check.messages import Finding
from kilnjit._sandbox.manifests import base_name, views_in

_VERBS = {True: "wrote", False: "read", None: "read or wrote"}


class Wording:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.function = base_name(manifest.name)

    def array(self, view: View) -> str:
        count = math.prod(view.shape)
        size = " x ".join(f"{extent:,}" for extent in view.shape) or "1"
        return f"{view.name!r} ({size} element{'' if count == 1 else 's'})"

    def position(self, view: View, offset: int) -> tuple[int, str]:
        """Return the flat index of the element at a byte offset in an array, and its full index as text."""
        index = view.index_at(offset)
        number = 0
        for position, extent in zip(index, view.shape, strict=True):
            number = number * extent + position
        return number, f"element {list(index)}" if len(index) > 1 else f"element {number:,}"

    def stray_access(self, region: int, offset: int, is_write: bool | None) -> Finding:
        """Describe a forbidden access, given its offset in a region (the memory of one array, or overlapping ones)."""
        if offset < 0:
            return self.outside(region, Side.BEFORE, is_write, offset)
        if offset >= self._manifest.regions[region].size:
            return self.outside(region, Side.AFTER, is_write, offset)
        for view in views_in(self._manifest, region):
            start, size = view.span
            if not view.written and start <= offset < start + size and _is_in_element(view, offset - start):
                return self.const_written(view, offset - start)
        return self.in_gaps(region, is_write)

    def outside(
        self, region: int, side: Side, is_write: bool | None, offset: int | None = None, how_far: str = ""
    ) -> Finding:
        """Describe an access before or after a region. Blame the region's array that is closest to the access."""

        def reach(view: View) -> tuple[int, bool]:
            start, size = view.span
            return start + size if side is Side.AFTER else -start, view.written == bool(is_write)

        view = max(views_in(self._manifest, region), key=reach)
        place = "past the end" if side is Side.AFTER else "before the start"
        message = f"{self.function} {_VERBS[is_write]} {how_far}{place} of {self.array(view)}"
        element = None
        if offset is not None:
            element = (offset - view.span[0]) // view.itemsize
            message += f", first at element {element:,}"
        kind = "overrun" if side is Side.AFTER else "underrun"
        return Finding(kind, view.name, message, element)

    def in_gaps(self, region: int, is_write: bool | None) -> Finding:
        view = max(views_in(self._manifest, region), key=lambda view: view.written == bool(is_write))
        strides = [stride // view.itemsize for stride in view.strides]
        access = f"{self.function} {_VERBS[is_write]} between the elements of {self.array(view)}"
        message = f"{access}, whose strides are {strides}"
        return Finding("overrun", view.name, message)

    def const_written(self, view: View, offset: int | None) -> Finding:
        message = f"{self.function} wrote to the const array {self.array(view)}"
        if offset is None:
            return Finding("const_written", view.name, message)
        element, position = self.position(view, offset)
        return Finding("const_written", view.name, f"{message}, first at {position}", element)

    def unwritten(self, view: View, count: int, offset: int) -> Finding:
        element, position = self.position(view, offset)
        message = f"{self.function} did not write {count:,} of the elements of {self.array(view)}, first {position}"
        if count == math.prod(view.shape):
            message = f"{self.function} did not write {self.array(view)}. To zero it first, list it in zeroed="
        return Finding("unwritten", view.name, message, element)

    def read_before_written(self, region: int) -> Finding:
        view = views_in(self._manifest, region)[0]
        message = f"{self.function} read {self.array(view)} before writing it. To zero it first, list it in zeroed="
        return Finding("unwritten", view.name, message)


def _is_in_element(view: View, offset: int) -> bool:
    element = view.offset + sum(
        position * stride for position, stride in zip(view.index_at(offset), view.strides, strict=True)
    )
    return 0 <= view.span[0] + offset - element < view.itemsize
