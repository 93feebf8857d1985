"""The schema of `manifest.json` in a capture (a saved call), and checks that its paths and offsets are in bounds."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._model import languages
from kilnjit._model.formats.recipe import StoredRecipe
from kilnjit._model.signature import ADDRESS_SIZE, Type
from kilnjit._system.paths import is_inside

FORMAT = 2
EXTENSION_FORMAT = 3  # For a call of a torch extension, which a reader of version 2 would misread.
READABLE_FORMATS = (1, 2, 3)  # Version 1 lacks only the `fields` of an argument.
MANIFEST_NAME = "manifest.json"
SOURCES = "sources"  # The capture's folder for the user's source files.
TRITON_MANIFEST_NAME = "kernel_info.json"  # A capture made by Triton-Ascend has this file, not MANIFEST_NAME.
# Device allocators guarantee this alignment. A replay preserves each address modulo ALIGNMENT.
ALIGNMENT = 256

# Maps (platform, is a kernel) to the stored `Manifest.target`. For a pair not listed, `target` is the platform's name.
_TARGET_SPELLINGS = {("cuda", True): "kernel", ("cuda", False): "cuda_host", ("ascend", False): "npu_host"}
_ARGUMENT_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)

Extent = tuple[int, int, int]


class Blob(NamedTuple):
    """A file of raw bytes in the capture's folder."""

    file: str
    size: int
    crc32: int | None


class Region(NamedTuple):
    """A contiguous range of memory. Arrays that overlap share one region."""

    memory: str  # A key of `Platform.memories`, such as "host" or "cuda".
    size: int
    remainder: int = 0  # The region's address modulo ALIGNMENT.
    input: Blob | None = None  # The region's contents before the call.
    fill: str = "00"  # Bytes in hex, repeated to fill a region that has no `input`.
    symbol: str = ""  # Set if the region is a variable in the binary, so a replay need not allocate it.


class View(NamedTuple):
    """An array within a region."""

    name: str
    region: int
    offset: int  # The first element is at this offset in the region. The offset and the strides are in bytes.
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    written: bool
    output: Blob | None = None  # The array's contents after the call.

    @property
    def span(self) -> tuple[int, int]:
        """Return the offset of the array's lowest byte in the region, and its size in bytes, gaps included."""
        if math.prod(self.shape) == 0:
            return self.offset, 0
        start = self.offset
        size = self.itemsize
        for count, stride in zip(self.shape, self.strides, strict=True):
            first_to_last = (count - 1) * stride
            start += min(first_to_last, 0)  # A negative stride puts elements before the first one.
            size += abs(first_to_last)
        return start, size

    @property
    def is_dense(self) -> bool:
        """Say whether the array's elements fill its span, in any order of its axes."""
        expected = self.itemsize
        for stride, count in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if count > 1 and stride:
                if stride != expected:
                    return math.prod(self.shape) == 0
                expected *= count
        return True

    def index_at(self, offset: int) -> tuple[int, ...]:
        """Return the index of the element at, or just before, a byte offset from the start of the span."""
        index = [0] * len(self.shape)
        largest_stride_first = sorted(range(len(index)), key=lambda axis: -abs(self.strides[axis]))
        for axis in largest_stride_first:
            stride = self.strides[axis]
            if stride == 0:
                continue
            last = self.shape[axis] - 1
            steps = min(offset // abs(stride), last)
            offset -= steps * abs(stride)
            index[axis] = steps if stride > 0 else last - steps
        return tuple(index)


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, from which a replay recreates a tensor map."""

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
    # "value", "address", "tensor_map", "stream" or "ffts". For an "address", the first 8 bytes of `packed` are a
    # pointer. An "ffts" argument is an Ascend NPU's control address, which the NPU supplies during the replay.
    # An extension's arguments are of the kind "python". They are only shown: `StoredExtension.call` has their values.
    kind: str
    packed: str  # The bytes that C++ receives, in hex.
    align: int = 1
    region: int = 0  # For an address or a tensor map: it points to byte `offset` of the region with this index.
    offset: int = 0
    map: TensorMap | None = None
    shown: str = ""  # The value as `kilnjit inspect` shows it.
    integer: int | None = None  # The value of an integer argument.
    # For a struct: the fields that hold an address, tensor map or stream. A replay patches each into `packed`.
    fields: tuple[Argument, ...] = ()
    place: int = 0  # For a field: its byte offset in the struct.


class Launch(NamedTuple):
    grid: Extent
    block: Extent = (1, 1, 1)
    smem: int = 0
    cluster: Extent | None = None
    cooperative: bool = False
    pdl: bool = False


class StoredType(NamedTuple):
    """The type of a function's result. The fields are documented in _model/signature.py."""

    kind: str
    text: str
    dtype: str
    size: int
    align: int
    const: bool = False
    rank: int = 0

    @staticmethod
    def of(type: Type) -> StoredType:
        size = type.packed_size if type.kind == "encoded" else type.size
        return StoredType(type.kind, type.text, type.dtype, size, type.align, type.const, type.rank)

    def to_type(self) -> Type:
        return Type(**self._asdict())


class ResultValue(NamedTuple):
    """A result, or a part of one, that is not an array."""

    name: str
    type: StoredType
    text: str | None  # None if the value cannot be compared.


class StoredExtension(NamedTuple):
    """What a call of a torch extension needs, besides its binary and its memory."""

    name: str
    function: str  # An attribute's path in the module, such as "ops.add", or an operator, such as "ns::add.Tensor".
    call: str  # The arguments and torch's settings, pickled, in hex. A tensor is stored as the name of its view.
    path: str = ""  # For an installed library, whose file is used where it lies. It has no recipe.
    pinned: tuple[int, ...] = ()  # The regions that are pinned host memory.
    # Each tensor among the arguments and the results after the call, as a contiguous array in the file `output`.
    outputs: tuple[View, ...] = ()
    values: tuple[ResultValue, ...] = ()


class NoteKind(enum.StrEnum):
    """The category of an entry in `Manifest.notes`."""

    INCOMPARABLE = "incomparable"  # The call may have an output that a replay cannot see.
    UNFOLLOWED = "unfollowed"  # An argument may hold addresses of memory that was not saved.
    FRESH_STATE = "fresh state"  # The library's variables were not saved.
    OTHER = "other"


class Manifest(NamedTuple):
    name: str  # The name by which the entry point is requested from a Library.
    signature: str
    target: str  # See `stored_target`.
    device: str  # The device's name, or "host".
    binary: Blob
    symbol: str
    result: StoredType
    arguments: tuple[Argument, ...]
    regions: tuple[Region, ...]
    views: tuple[View, ...]
    launch: Launch | None = None
    # How to rebuild the binary. The recipe's folders are relative to the SOURCES folder, which holds the source texts.
    recipe: StoredRecipe | None = None
    sources: tuple[str, ...] = ()
    # Subfolders of SOURCES that contain copies of the shared libraries from the binary's rpath folders.
    run_paths: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # Each note tells the user about something that could not be captured.
    outcome: str = "unfinished"  # "unfinished", "returned" or "failed".
    returned: str | None = None  # The call's result as text, or its error.
    note_kinds: tuple[str, ...] = ()  # The NoteKind of each note.
    success: int | None = None  # If set, the function returns a status code, and only this value means success.
    extension: StoredExtension | None = None
    # The variables that had changed before the call, but were not saved. A FRESH_STATE note names them.
    unsaved: tuple[Region, ...] = ()

    @property
    def format(self) -> int:
        return EXTENSION_FORMAT if self.extension else FORMAT

    @property
    def platform(self) -> str:
        return next((name for (name, _), text in _TARGET_SPELLINGS.items() if text == self.target), self.target)

    @property
    def uses_device(self) -> bool:
        return self.device != "host"

    @property
    def is_foreign(self) -> bool:
        """Say whether another tool, such as Triton, made the capture. Such a capture has a binary but no sources."""
        return self.platform not in languages.backends()

    def blobs(self) -> Iterator[Blob]:
        yield self.binary
        yield from (region.input for region in self.regions if region.input)
        outputs = self.extension.outputs if self.extension else ()
        yield from (view.output for view in (*self.views, *outputs) if view.output)


def stored_target(platform: str, is_kernel: bool) -> str:
    return _TARGET_SPELLINGS.get((platform, is_kernel), platform)


def from_json(data: object) -> Manifest:
    """Load and check a manifest. Damaged data raises a ValueError or an IndexError."""
    from kilnjit._model.formats import validation  # Slow to import, and tuning needs only this module's classes.

    manifest = validation.load(Manifest, data)
    if len(manifest.note_kinds) != len(manifest.notes):
        manifest = manifest._replace(note_kinds=tuple(map(_kind_from_wording, manifest.notes)))
    _check(manifest)
    return manifest


def _kind_from_wording(note: str) -> NoteKind:
    """Infer a note's kind from its text, for a capture from the first release, which stored no `note_kinds`."""
    if "raw address" in note or "not compared" in note:
        return NoteKind.INCOMPARABLE
    if "not followed" in note:
        return NoteKind.UNFOLLOWED
    if "start afresh" in note:
        return NoteKind.FRESH_STATE
    return NoteKind.OTHER


def _check(manifest: Manifest) -> None:
    _check_paths(manifest)
    _check_target(manifest)
    _check_recipe(manifest.recipe)
    _check_result(manifest)
    for region in manifest.regions:
        _check_region(region)
        if region.symbol and not (manifest.launch or manifest.extension):
            raise ValueError("it saves a global variable for a host function, but only kernels can have such a region")
    for view in manifest.views:
        _check_view(view, manifest.regions)
    if manifest.extension:
        _check_extension(manifest.extension)
        return
    if manifest.unsaved:
        raise ValueError("it lists unsaved variables, but only an extension's capture can")
    for argument in manifest.arguments:
        _check_argument(argument, manifest.regions)


def _check_extension(extension: StoredExtension) -> None:
    if extension.path or not bytes.fromhex(extension.call):
        raise ValueError("its extension has no binary or no arguments")
    for view in extension.outputs:
        if not (view.output and view.is_dense and view.span == (0, view.output.size)):
            raise ValueError(f"{view.name} does not match the size of its output file")


def _check_paths(manifest: Manifest) -> None:
    paths = [*(blob.file for blob in manifest.blobs()), *manifest.sources, *manifest.run_paths]
    if manifest.recipe:
        paths += manifest.recipe.roots
    for path in paths:
        if not is_inside(path):
            raise ValueError(f"the path {path!r} leads out of the capture")


def _check_target(manifest: Manifest) -> None:
    is_kernel = manifest.launch is not None
    platforms_with_kernels = [language.backend for language in languages.LANGUAGES.values() if language.has_kernels]
    is_possible = not manifest.is_foreign and (not is_kernel or manifest.platform in platforms_with_kernels)
    if not is_possible or manifest.target != stored_target(manifest.platform, is_kernel):
        raise ValueError("its target is unknown")


def _check_recipe(recipe: StoredRecipe | None) -> None:
    if recipe is None or not 0 <= recipe.home < len(recipe.sources):
        raise ValueError("it has no recipe")
    if recipe.backend not in languages.backends():
        raise ValueError("its back end is unknown")
    if any(source.lang not in languages.LANGUAGES for source in recipe.sources):
        raise ValueError("a source's language is unknown")


def _check_result(manifest: Manifest) -> None:
    kind, text = manifest.result.kind, manifest.returned
    if manifest.outcome != "returned" or text is None or kind == "text":
        return
    try:
        if kind != "integer":
            complex(text)
        elif text not in ("True", "False"):
            int(text)
    except ValueError:
        raise ValueError("its result is not a number") from None


def _check_region(region: Region) -> None:
    if region.size < 0 or not 0 <= region.remainder < ALIGNMENT or not bytes.fromhex(region.fill):
        raise ValueError("a memory region has an invalid size, remainder or fill")
    if region.input is None or region.input.size != region.size:
        raise ValueError("a memory region has no input file of the same size")


def _check_view(view: View, regions: tuple[Region, ...]) -> None:
    start, size = view.span
    has_negative_field = min(view.itemsize, view.region, *view.shape) < 0
    is_in_region = not has_negative_field and 0 <= start <= start + size <= regions[view.region].size
    output_fits = view.output is None or view.output.size == size
    if not (is_in_region and output_fits):
        raise ValueError(f"{view.name} does not match the size of its memory region or output file")


def _check_argument(argument: Argument, regions: tuple[Region, ...]) -> None:
    size = len(bytes.fromhex(argument.packed))
    if size == 0 or argument.align not in _ARGUMENT_ALIGNMENTS:
        raise ValueError(f"{argument.name} has an invalid size or alignment")
    if argument.kind in ("address", "tensor_map"):
        if size < ADDRESS_SIZE or not 0 <= argument.offset <= regions[argument.region].size:
            raise ValueError(f"{argument.name} is not a valid pointer into its memory region")
    elif argument.kind not in ("value", "stream"):
        raise ValueError(f"{argument.name} is of an unknown kind")
    needs_map = argument.kind == "tensor_map"
    has_map = argument.map is not None
    if needs_map != has_map:
        raise ValueError(f"{argument.name} has a missing or unexpected tensor map")
    for field in argument.fields:
        _check_argument(field, regions)
        if not 0 <= field.place <= size - len(bytes.fromhex(field.packed)):
            raise ValueError(f"{field.name} is outside its struct")
