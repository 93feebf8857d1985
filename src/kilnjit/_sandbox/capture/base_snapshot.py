"""Saves one call to a folder: the code and inputs before the call runs, and the outputs afterwards.

A *region* is a saved range of memory, and a *view* is an array within a region. Overlapping arrays share a region.
"""

from __future__ import annotations

import abc
import os
import zlib
from collections.abc import Collection, Sequence

from kilnjit._devices.device import Device
from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats.capture import ALIGNMENT, SOURCES, Blob, Manifest, NoteKind, Region, View
from kilnjit._model.formats.recipe import StoredRecipe
from kilnjit._model.recipe import LINK_PREFIX, TEXT_FOLDER, Recipe
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.arguments import UnplacedView
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._system import file_state, paths, settings
from kilnjit.errors import CaptureError

MAX_FILE_BYTES = 64 << 20  # A larger header or linked library is assumed to be a system file, and is not saved.


class BaseSnapshot(abc.ABC):
    """Saves one call. Use `prepare` and `save_inputs` before the call, and `save_outputs` or `save_failure` after."""

    manifest: Manifest

    def __init__(self, device: Device, recipe: Recipe | None, artifact: Artifact) -> None:
        self.device = device
        self.artifact = artifact
        self._recipe = recipe
        self._region_addresses: list[int] = []
        self.notes: dict[str, NoteKind] = {}  # Messages for the user about what the capture lacks.
        self.may_hold_addresses: set[str] = set()  # Names of the arrays whose elements may be pointers.
        self.filled_regions: set[int] = set()  # Output regions. They get a fill byte instead of saved contents.
        self.unforeseen_bytes = 0  # What `save_outputs` has written beyond the size that `prepare` gave.

    @abc.abstractmethod
    def _describe_call(self) -> None:
        """Complete the manifest's arguments, regions and views."""

    @abc.abstractmethod
    def save_outputs(self, folder: str, result: object) -> None: ...

    def note(self, kind: NoteKind, text: str) -> None:
        self.notes[text] = kind

    def prepare(self) -> int:
        """Work out what to save, and return the total size in bytes."""
        self.device.within(self._describe)
        input_bytes = sum(region.size for region in self.manifest.regions)
        output_spans = [view.span for view in self.manifest.views if view.written]
        output_bytes = sum(size for _, size in output_spans)
        return self.manifest.binary.size + input_bytes + output_bytes

    def save_inputs(self, folder: str) -> None:
        regions = self.device.within(lambda: self._save_regions(folder))
        self.manifest = self.manifest._replace(regions=regions)
        self._save_code(folder)
        capture_folder.write(folder, self.manifest)

    def for_sandbox(self, binary: Blob) -> Manifest:
        """Return the manifest for a sandbox process. It omits the sources, and its regions have no input files yet."""
        return self._with_notes()._replace(binary=binary, recipe=self._recipe and _without_texts(self._recipe))

    def place_of(self, address: int) -> tuple[int, int] | None:
        """Return the index of the region that contains an address, and the address's offset in that region."""
        for index, (start, region) in enumerate(zip(self._region_addresses, self.manifest.regions, strict=True)):
            if start <= address < start + region.size:
                return index, address - start
        return None

    def add_region(self, name: str, region: Region, address: int, dtype: str = "uint8") -> None:
        """Add a region that is not an argument, with one writable view that covers the whole region."""
        regions, views = self.manifest.regions, self.manifest.views
        view = View(name, len(regions), 0, dtype, 1, (region.size,), (1,), written=True)
        self.manifest = self.manifest._replace(regions=(*regions, region), views=(*views, view))
        self._region_addresses.append(address)

    def save_failure(self, folder: str, error: BaseException) -> None:
        capture_folder.write(folder, self.manifest._replace(outcome="failed", returned=str(error)))

    def span(self, index: int) -> Span:
        """Return the live memory, in this process, that the region `index` is saved from."""
        region = self.manifest.regions[index]
        return Span(self.device, region.memory, self._region_addresses[index], region.size)

    def _with_notes(self) -> Manifest:
        return self.manifest._replace(notes=tuple(self.notes), note_kinds=tuple(self.notes.values()))

    def _binary_blob(self) -> Blob:
        binary = self.artifact.binary
        return Blob(f"binary{self.artifact.suffix}", len(binary), zlib.crc32(binary))

    def _describe(self) -> None:
        if self.device.is_recording_a_graph():
            raise CaptureError("a CUDA graph is being captured")
        self.manifest = self.manifest._replace(device=self.device.name())
        self._describe_call()

    def _group_into_regions(self, unplaced: Sequence[UnplacedView]) -> None:
        regions: list[Region] = []
        placed = {}
        addresses = self._region_addresses
        for view, memory in sorted(unplaced, key=lambda item: (item.memory, item.view.span)):
            start, size = view.span
            last = regions[-1] if regions else None
            # Merely adjacent arrays get separate regions, so that a sanitizer can see one overrun the other.
            if last and last.memory == memory and start < addresses[-1] + last.size:
                regions[-1] = last._replace(size=max(last.size, start + size - addresses[-1]))
            else:
                regions.append(Region(memory, size, remainder=start % ALIGNMENT))
                addresses.append(start)
            placed[view.name] = view._replace(region=len(regions) - 1, offset=view.offset - addresses[-1])
        views = tuple(placed[item.view.name] for item in unplaced)
        self.manifest = self.manifest._replace(regions=tuple(regions), views=views)

    def _save_regions(self, folder: str) -> tuple[Region, ...]:
        self.device.synchronize()
        regions = []
        for index, region in enumerate(self.manifest.regions):
            blob = transfer.save(self.span(index), folder, f"input-{index}.bin")
            regions.append(region._replace(input=blob))
        return tuple(regions)

    def _save_code(self, folder: str) -> None:
        """Write the binary and the user's files, and put the recipe and the notes in the manifest."""
        assert self._recipe
        header_path = settings.read().header_path
        files = self._read_user_files(self._recipe, header_path)
        recipe = _with_header_folders(self._recipe, header_path, files)
        layout = relocation.relative_layout(recipe, [path for path in files if not path.startswith(TEXT_FOLDER)])
        saved_paths = {path: layout.files.get(path, os.path.basename(path)) for path in files}
        paths.write_tree(f"{folder}/{SOURCES}", {saved_paths[path]: data for path, data in files.items()})
        paths.write_tree(folder, {self.manifest.binary.file: self.artifact.binary})

        saved_roots = dict(zip(recipe.roots, layout.roots, strict=True))
        self.manifest = self._with_notes()._replace(
            recipe=_without_texts(recipe._replace(roots=layout.roots)),
            sources=tuple(saved_paths[source.path] for source in recipe.sources if source.text),
            run_paths=tuple(saved_roots.get(path, ".") for path in recipe.run_paths),
        )

    def _read_user_files(self, recipe: Recipe, header_path: Sequence[str]) -> dict[str, bytes]:
        """Return the contents of the user's sources, headers and libraries, by their paths in the build."""
        files = {source.path: source.text for source in recipe.sources if source.text}
        for path, state in self.artifact.inputs.items():
            real_path = paths.resolve(path, self.artifact.links)
            if not (file_state.is_content(state) and relocation.is_user_file(path, recipe, header_path)):
                continue
            if file_state.digest_file(real_path) != state:
                self.note(NoteKind.OTHER, f"{real_path} is missing, or has changed since the build, and was left out.")
            elif os.path.getsize(real_path) <= MAX_FILE_BYTES:
                with open(real_path, "rb") as file:
                    files[path] = file.read()
        return files


def _without_texts(recipe: Recipe) -> StoredRecipe:
    return StoredRecipe.of(recipe._replace(sources=tuple(source._replace(text=b"") for source in recipe.sources)))


def _with_header_folders(recipe: Recipe, header_path: Sequence[str], files: Collection[str]) -> Recipe:
    """Add an -I for each CPATH folder that contains any of `files`, so that a rebuild does not need CPATH."""
    for folder in header_path:
        if any(path.startswith(f"{folder}/") for path in files):
            flag = f"-I{LINK_PREFIX}{len(recipe.roots)}"
            recipe = recipe._replace(roots=(*recipe.roots, folder), preprocessor=(*recipe.preprocessor, flag))
    return recipe
