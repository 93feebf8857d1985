"""The schema of a capture's `manifest.json`, and the checks that keep its paths and offsets within the capture."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._call.signature import Type
from kilnjit._formats import json_codec
from kilnjit._formats.recipe import StoredRecipe
from kilnjit._formats.report import type_from_json, type_to_json
from kilnjit._recipe import languages
from kilnjit._system.paths import is_inside

FORMAT = 1
MANIFEST_NAME, SOURCES = "manifest.json", "sources"
TRITON_MANIFEST_NAME = "kernel_info.json"  # A capture that Triton-Ascend made has this file instead.
ALIGNMENT = 256  # An address keeps its remainder by this, which is what device allocators promise.
TARGETS = ("host", "cuda_host", "npu_host", "kernel", "triton")
Extent = tuple[int, int, int]


class Blob(NamedTuple):
    file: str
    size: int
    crc32: int | None


class Region(NamedTuple):
    """A stretch of memory. Arrays that overlap share one."""

    memory: str  # "host", "cuda", "managed" or "npu"
    size: int
    remainder: int = 0
    input: Blob | None = None
    fill: str = "00"  # Without an input: the bytes that it repeats, in hex.
    symbol: str = ""  # For a variable of the binary, which has its own memory.


class View(NamedTuple):
    """An array within a region."""

    name: str
    region: int
    offset: int  # Of its first element. This and the strides count bytes.
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    written: bool
    output: Blob | None = None

    @property
    def span(self) -> tuple[int, int]:
        """Where its bytes start in the region, and how many there are, gaps included."""
        if not math.prod(self.shape):
            return self.offset, 0
        reaches = [(count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.itemsize

    def index_at(self, offset: int) -> tuple[int, ...]:
        """Of the element at, or just before, an offset within the span."""
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -abs(self.strides[axis])):
            if stride := self.strides[axis]:
                steps = min(offset // abs(stride), self.shape[axis] - 1)
                offset -= steps * abs(stride)
                index[axis] = steps if stride > 0 else self.shape[axis] - 1 - steps
        return tuple(index)


class TensorMap(NamedTuple):
    """cuTensorMapEncodeTiled's arguments."""

    type: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    oob_fill: int


class Argument(NamedTuple):
    name: str
    type: str
    # "value"; "address" for one in its first 8 bytes; "tensor_map"; "stream"; or "ffts", which an NPU supplies.
    kind: str
    packed: str  # As C++ receives it, in hex.
    align: int = 1
    region: int = 0  # Where the address leads.
    offset: int = 0
    map: TensorMap | None = None
    shown: str = ""
    integer: int | None = None


class Launch(NamedTuple):
    grid: Extent
    block: Extent = (1, 1, 1)
    smem: int = 0
    cluster: Extent | None = None
    cooperative: bool = False
    pdl: bool = False


class StoredType(NamedTuple):
    """The type of a function's result. Type documents the fields."""

    kind: str
    text: str
    dtype: str
    size: int
    align: int
    const: bool = False
    rank: int = 0

    @staticmethod
    def of(type: Type) -> StoredType:
        return StoredType(**type_to_json(type))

    def to_type(self) -> Type:
        return type_from_json(self._asdict())


class NoteKind(enum.StrEnum):
    """What a note says about a capture."""

    INCOMPARABLE = "incomparable"  # The call may have an output that a replay cannot see.
    UNFOLLOWED = "unfollowed"  # An argument may hold addresses of memory that was not saved.
    OTHER = "other"


class Manifest(NamedTuple):
    name: str  # As a Library is asked for it.
    signature: str
    target: str
    device: str
    binary: Blob
    symbol: str
    result: StoredType
    arguments: tuple[Argument, ...]
    regions: tuple[Region, ...]
    views: tuple[View, ...]
    launch: Launch | None = None
    recipe: StoredRecipe | None = None  # Its folders are relative to `sources`, and its sources' texts are there.
    sources: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()  # Where, in `sources`, the libraries of the recipe's run paths are.
    notes: tuple[str, ...] = ()  # What could not be followed.
    outcome: str = "unfinished"  # Or "returned", or "failed".
    returned: str | None = None  # The result as text, or the error.
    note_kinds: tuple[str, ...] = ()  # The NoteKind of each note.

    def blobs(self) -> Iterator[Blob]:
        yield from filter(
            None, (self.binary, *(item.input for item in self.regions), *(item.output for item in self.views))
        )


def from_json(data: object) -> Manifest:
    """Damaged data raises a ValueError or an IndexError."""
    manifest = json_codec.load(Manifest, data)
    if len(manifest.note_kinds) != len(manifest.notes):
        manifest = manifest._replace(note_kinds=tuple(map(_kind_from_wording, manifest.notes)))
    _check(manifest)
    return manifest


def _kind_from_wording(note: str) -> NoteKind:
    """The first release stored no `note_kinds`, and worded its notes in these ways."""
    if "raw address" in note or "not compared" in note:
        return NoteKind.INCOMPARABLE
    return NoteKind.UNFOLLOWED if "not followed" in note else NoteKind.OTHER


def _check(manifest: Manifest) -> None:
    def require(holds: object, what: str) -> None:
        if not holds:
            raise ValueError(what)

    paths = [*(blob.file for blob in manifest.blobs()), *manifest.sources, *manifest.run_paths]
    for path in (*paths, *(manifest.recipe.roots if manifest.recipe else ())):
        require(is_inside(path), f"the path {path!r} leads out of the capture")
    require(
        manifest.target in TARGETS[:-1] and (manifest.target == "kernel") == bool(manifest.launch),
        "its target is unknown",
    )
    require(manifest.recipe and 0 <= manifest.recipe.home < len(manifest.recipe.sources), "it has no recipe")
    require(manifest.recipe and manifest.recipe.backend in languages.backends(), "its back end is unknown")
    for source in manifest.recipe.sources if manifest.recipe else ():
        require(source.lang in languages.LANGUAGES, "a source's language is unknown")
    if manifest.outcome == "returned" and manifest.returned is not None and manifest.result.kind != "text":
        require(_is_number(manifest.returned, manifest.result.kind), "its result is not a number")
    for region in manifest.regions:
        require(
            region.size >= 0 and 0 <= region.remainder < ALIGNMENT and bytes.fromhex(region.fill), "a region is wrong"
        )
        require(region.memory in ("host", "cuda", "managed", "npu"), "a region's memory is unknown")
        require(region.input and region.input.size == region.size, "an input is not of its region's size")
    for view in manifest.views:
        start, size = view.span
        fits = (
            min(view.itemsize, view.region, *view.shape) >= 0
            and 0 <= start <= start + size <= manifest.regions[view.region].size
        )
        require(fits and (not view.output or view.output.size == size), f"{view.name} does not fit its memory")
    for item in manifest.arguments:
        size, located = len(bytes.fromhex(item.packed)), item.kind in ("address", "tensor_map")
        require(size and item.align in [1 << power for power in range(8)], f"{item.name} has a wrong size")
        require(
            not located or (size >= 8 and 0 <= item.offset <= manifest.regions[item.region].size),
            f"{item.name} leads nowhere",
        )
        require(located or item.kind in ("value", "stream"), f"{item.name} is of an unknown kind")
        require((item.kind == "tensor_map") == bool(item.map), f"{item.name} has a wrong tensor map")


def _is_number(text: str, kind: str) -> bool:
    parse = int if kind == "integer" else complex
    try:
        parse(text)
    except ValueError:
        return kind == "integer" and text in ("True", "False")
    return True
