"""Words the bug reports (findings) of `kilnjit.check`, and decides which array to blame for a stray access."""

from __future__ import annotations

import dataclasses
import math

from kilnjit._devices.blocks import Side
from kilnjit._model.formats.capture import Manifest, View
from kilnjit._sandbox.check.messages import Finding
from kilnjit._sandbox.manifests import base_name, views_in

_VERBS = {True: "wrote", False: "read", None: "read or wrote"}
_TEMPORARY = "temporary buffer"


def shown(name: str) -> str:
    """Quote a parameter's name, but not a description such as "the result"."""
    return name if " " in name.partition("[")[0] else repr(name)


@dataclasses.dataclass(frozen=True)
class Wording:
    manifest: Manifest
    first_made: int = 0  # From this index on, the regions are memory that the call allocated.
    kernel: str | None = None  # The kernel to blame, within a host function.

    def by(self, kernel: str | None) -> Wording:
        return dataclasses.replace(self, kernel=kernel)

    @property
    def function(self) -> str:
        return self.kernel or base_name(self.manifest.name)

    @property
    def blamed_kernel(self) -> str | None:
        return base_name(self.manifest.name) if self.manifest.launch else self.kernel

    @property
    def region_count(self) -> int:
        return len(self.manifest.regions)

    def regions_by_interest(self) -> list[int]:
        """Return the regions of arguments and results, and then the others. Variables have no guards."""
        named = {view.region for view in self.manifest.views}
        regions = [index for index, region in enumerate(self.manifest.regions) if not region.symbol]
        return sorted(regions, key=lambda region: region not in named)

    def finding(self, kind: str, view: View | None, message: str, element: int | None = None) -> Finding:
        if view is None or view.name.startswith(_TEMPORARY):
            return Finding(kind, None, message, None, self.blamed_kernel)
        return Finding(kind, view.name, message, element, self.blamed_kernel)

    def array(self, view: View) -> str:
        count = math.prod(view.shape)
        size = " x ".join(f"{extent:,}" for extent in view.shape) or "1"
        return f"{shown(view.name)} ({size} {_unit(view)}{'' if count == 1 else 's'})"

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
        if offset >= self.manifest.regions[region].size:
            return self.outside(region, Side.AFTER, is_write, offset)
        for view in self._views_in(region):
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

        view = max(self._views_in(region), key=reach)
        place = "past the end" if side is Side.AFTER else "before the start"
        message = f"{self.function} {_VERBS[is_write]} {how_far}{place} of {self.array(view)}"
        element = None
        if offset is not None:
            element = (offset - view.span[0]) // view.itemsize
            message += f", first at {_unit(view)} {element:,}"
        kind = "overrun" if side is Side.AFTER else "underrun"
        return self.finding(kind, view, message, element)

    def in_gaps(self, region: int, is_write: bool | None) -> Finding:
        view = max(self._views_in(region), key=lambda view: view.written == bool(is_write))
        strides = [stride // view.itemsize for stride in view.strides]
        access = f"{self.function} {_VERBS[is_write]} between the elements of {self.array(view)}"
        message = f"{access}, whose strides are {strides}"
        return self.finding("overrun", view, message)

    def const_written(self, view: View, offset: int | None) -> Finding:
        message = f"{self.function} wrote to the const array {self.array(view)}"
        if self.manifest.extension:
            message = f"{self.function} wrote to {self.array(view)}, which the reference only reads"
        if offset is None:
            return self.finding("const_written", view, message)
        element, position = self.position(view, offset)
        return self.finding("const_written", view, f"{message}, first at {position}", element)

    def unwritten(self, view: View, count: int, offset: int) -> Finding:
        element, position = self.position(view, offset)
        message = f"{self.function} did not write {count:,} of the elements of {self.array(view)}, first {position}"
        if count == math.prod(view.shape):
            message = f"{self.function} did not write {self.array(view)}{self._zeroing_advice}"
        return self.finding("unwritten", view, message, element)

    def read_before_written(self, region: int) -> Finding:
        view = self._views_in(region)[0]
        message = f"{self.function} read {self.array(view)} before writing it{self._zeroing_advice}"
        return self.finding("unwritten", view, message)

    def used_after_free(self, region: int) -> Finding:
        view = self._views_in(region)[0]
        message = f"{self.function} used the memory of {self.array(view)} after it was freed"
        return self.finding("use_after_free", view, f"{message}. Keep a tensor alive while a pointer to it is in use")

    def other_values(self, view: View, offset: int, cause: str) -> Finding:
        element, position = self.position(view, offset)
        message = f"{self.function} wrote other values to {self.array(view)} in another run, first at {position}"
        return self.finding("nondeterministic", view, f"{message}. {cause}", element)

    def other_result(self, one: str, other: str, cause: str) -> Finding:
        message = f"{base_name(self.manifest.name)} returned {one} in one run, and {other} in another. {cause}"
        return self.finding("nondeterministic", None, message)

    def left_running(self, kernel: str | None) -> Finding:
        problem = f"left {kernel} running on another stream"
        if not kernel:
            problem = "left work running on another stream, or used its results too early"
        advice = "Make the caller's stream wait for that stream"
        return self.by(kernel).finding("race", None, f"{base_name(self.manifest.name)} {problem}. {advice}")

    @property
    def _zeroing_advice(self) -> str:
        return "" if self.manifest.extension else ". To zero it first, list it in zeroed="

    def _views_in(self, region: int) -> list[View]:
        if views := views_in(self.manifest, region):
            return views
        name = f"{_TEMPORARY} {region - self.first_made + 1}"
        return [View(name, region, 0, "uint8", 1, (self.manifest.regions[region].size,), (1,), written=True)]


def _unit(view: View) -> str:
    return "byte" if view.name.startswith(_TEMPORARY) else "element"


def _is_in_element(view: View, offset: int) -> bool:
    element = view.offset + sum(
        position * stride for position, stride in zip(view.index_at(offset), view.strides, strict=True)
    )
    return 0 <= view.span[0] + offset - element < view.itemsize
