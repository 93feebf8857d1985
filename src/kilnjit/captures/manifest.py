"""A capture's folder: `manifest.json`, the binary, `sources/`, and a file for each input and output."""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kilnjit import languages, parcels, scratch, shapes
from kilnjit.errors import CaptureError
from kilnjit.recipe import Recipe
from kilnjit.signature import Type

FORMAT = 1
NAME, SOURCES = "manifest.json", "sources"
ALIGNMENT = 256  # An address keeps its remainder by this, which is what device allocators promise.
MAX_MANIFEST_BYTES = 256 << 20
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


class Manifest(NamedTuple):
    name: str  # As a Library is asked for it.
    signature: str
    target: str
    device: str
    binary: Blob
    symbol: str
    result: Type
    arguments: tuple[Argument, ...]
    regions: tuple[Region, ...]
    views: tuple[View, ...]
    launch: Launch | None = None
    recipe: Recipe | None = None  # Its folders are relative to `sources`, and its sources' texts are there.
    sources: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()  # Where, in `sources`, the libraries of the recipe's run paths are.
    notes: tuple[str, ...] = ()  # What could not be followed.
    outcome: str = "unfinished"  # Or "returned", or "failed".
    returned: str | None = None  # The result as text, or the error.

    def blobs(self) -> Iterator[Blob]:
        yield from filter(
            None, (self.binary, *(item.input for item in self.regions), *(item.output for item in self.views))
        )


def write(folder: str, manifest: Manifest) -> None:
    scratch.write_whole(f"{folder}/{NAME}", json.dumps({"format": FORMAT, **shapes.dump(manifest)}, indent=1).encode())


def read(folder: str) -> Manifest:
    """A capture of kilnjit's or of Triton-Ascend's, checked so that nothing in it leads outside its files or memory."""
    from kilnjit.captures import triton

    if os.path.exists(f"{folder}/{triton.NAME}") and not os.path.exists(f"{folder}/{NAME}"):
        return triton.read(folder)
    if not os.path.exists(f"{folder}/{NAME}"):
        inner = (
            sorted(name for name in os.listdir(folder) if os.path.exists(f"{folder}/{name}/{NAME}"))
            if os.path.isdir(folder)
            else []
        )
        advice = f" It holds {len(inner)}: name one, such as {folder}/{inner[0]}." if inner else ""
        raise CaptureError(f"{folder} is not a capture: it has no {NAME} or {triton.NAME}.{advice}")
    data = read_json(f"{folder}/{NAME}")
    if data.get("format") != FORMAT:
        raise CaptureError(
            f"{folder} has capture format {data.get('format')!r}, but this kilnjit reads {FORMAT}. Upgrade it."
        )
    try:
        manifest = shapes.load(Manifest, data)
        _check(manifest)
    except (ValueError, IndexError) as error:
        raise CaptureError(f"{folder}/{NAME} is damaged: {error}.") from None
    return manifest


def read_text(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_MANIFEST_BYTES:
            raise CaptureError(f"{path} is missing, or larger than {MAX_MANIFEST_BYTES >> 20} MiB.")
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError as error:
        raise CaptureError(f"{path} cannot be read: {error.strerror}.") from None


def read_json(path: str) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CaptureError(f"{path} is damaged: {error}.") from None
    if not isinstance(data, dict):
        raise CaptureError(f"{path} is damaged: it is not a JSON object.")
    return data


def _check(manifest: Manifest) -> None:
    def require(holds: object, what: str) -> None:
        if not holds:
            raise ValueError(what)

    paths = [*(blob.file for blob in manifest.blobs()), *manifest.sources, *manifest.run_paths]
    for path in (*paths, *(manifest.recipe.roots if manifest.recipe else ())):
        require(parcels.is_inside(path), f"the path {path!r} leads out of the capture")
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


def check_files(folder: str, manifest: Manifest) -> None:
    for blob in manifest.blobs():
        path = f"{folder}/{blob.file}"
        if not os.path.isfile(path):
            raise CaptureError(f"{path} is missing.")
        if os.path.getsize(path) != blob.size:
            raise CaptureError(f"{path} is damaged: it has {os.path.getsize(path):,} bytes, not {blob.size:,}.")


def read_blob(folder: str, blob: Blob) -> bytes:
    with open(f"{folder}/{blob.file}", "rb") as file:
        data = file.read()
    check_sum(folder, blob, zlib.crc32(data))
    return data


def check_sum(folder: str, blob: Blob, found: int) -> None:
    if blob.crc32 not in (None, found):
        raise CaptureError(f"{folder}/{blob.file} is damaged: it fails its checksum.")
