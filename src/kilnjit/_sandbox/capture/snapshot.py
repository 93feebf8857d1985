"""Saves one call to a folder: the code and inputs before the call runs, and the outputs afterwards.

A *region* is a saved range of memory, and a *view* is an array within a region. Overlapping arrays share a region.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Collection, Sequence

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._model import relocation, template_args
from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.formats.capture import (
    ALIGNMENT,
    SOURCES,
    Argument,
    Blob,
    Launch,
    Manifest,
    NoteKind,
    Region,
    StoredType,
    View,
    stored_target,
)
from kilnjit._model.formats.recipe import StoredRecipe
from kilnjit._model.recipe import LINK_PREFIX, TEXT_FOLDER, Recipe
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.arguments import ArgumentReader
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._system import file_state, paths, settings
from kilnjit.errors import CaptureError

MAX_FILE_BYTES = 64 << 20  # A larger header or linked library is assumed to be a system file, and is not saved.
VARIABLE_PREFIX = "::"  # The view of a global variable `v` is named "::v".
RAW_PREFIX = "*"  # The view of the memory around a raw address `p` is named "*p".
POISON = "ff"  # The sandbox fills outputs with this byte (in hex) before a call. Most float dtypes read it as NaN.
_MAX_VARIABLES_IN_NOTE = 8


def result_text(type: StoredType, result: object) -> str | None:
    """Return a call's result as text. Return None for an address or a struct: addresses and padding vary by process."""
    return repr(result) if type.kind in ("integer", "real", "complex", "text") else None


class Snapshot:
    """Saves one call. Use `prepare` and `save_inputs` before the call, and `save_outputs` or `save_failure` after."""

    def __init__(self, step: _core.Step, follows_raw_addresses: bool = False) -> None:
        """With `follows_raw_addresses`, also save the memory around any argument that is a bare address."""
        self._follows_raw_addresses = follows_raw_addresses
        call = step._describe()
        self.callable = call["callable"]
        self.variant = call["variant"]
        self._given_arguments = call["arguments"]  # Pairs of a Python value and the bytes that C++ receives.
        device_index = call["device"]
        origin = self.callable._origin(device_index if device_index >= 0 else None)
        if not origin:
            raise CaptureError("its library was not built by kilnjit")
        self.origin: tuple[Recipe, Artifact, EntryPoint] = origin
        self._recipe, self._artifact, entry = origin
        self._signature = entry.signature
        self.device: Device = call["platform"].open_device(device_index, call["stream"])
        self._planned_signature = call["signature"]
        self._reader = ArgumentReader(self.device, is_kernel=bool(call["launch"]))
        self.note = self._reader.note
        self.may_hold_addresses = self._reader.may_hold_addresses
        self._region_addresses: list[int] = []
        binary = self._artifact.binary
        self.manifest = Manifest(
            name=template_args.join_name(entry.name, "", entry.overload),
            signature=str(entry.signature),
            target=stored_target(call["platform"].name, is_kernel=bool(call["launch"])),
            device="",
            binary=Blob(f"binary{self._artifact.suffix}", len(binary), zlib.crc32(binary)),
            symbol=entry.symbol,
            result=StoredType.of(entry.signature.result),
            arguments=(),
            regions=(),
            views=(),
            launch=Launch(**call["launch"]) if call["launch"] else None,
            success=self.variant.success if self.variant else None,
        )

    def prepare(self) -> int:
        """Work out what to save, and return the total size in bytes."""
        self.device.within(self._describe_call)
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
        return self._with_notes()._replace(binary=binary, recipe=_without_texts(self._recipe))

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

    def save_outputs(self, folder: str, result: object) -> None:
        views = self.device.within(lambda: self._save_written_views(folder))
        if self.variant and isinstance(result, tuple) and result:  # An Op returns (*outputs, C++ result).
            result = result[-1]
        returned = result_text(self.manifest.result, result)
        self.manifest = self.manifest._replace(views=views, outcome="returned", returned=returned)
        capture_folder.write(folder, self.manifest)

    def save_failure(self, folder: str, error: BaseException) -> None:
        capture_folder.write(folder, self.manifest._replace(outcome="failed", returned=str(error)))

    def span(self, index: int) -> Span:
        """Return the live memory, in this process, that the region `index` is saved from."""
        region = self.manifest.regions[index]
        return Span(self.device, region.memory, self._region_addresses[index], region.size)

    def _with_notes(self) -> Manifest:
        notes = self._reader.notes
        return self.manifest._replace(notes=tuple(notes), note_kinds=tuple(notes.values()))

    def _describe_call(self) -> None:
        if self.device.is_recording_a_graph():
            raise CaptureError("a CUDA graph is being captured")
        arguments = self._reader.read(self._signature, self._planned_signature, self._given_arguments)
        if self.manifest.result.kind == "encoded":
            self.note(NoteKind.INCOMPARABLE, f"its result is a {self.manifest.result.text}, which is not compared.")
        if self.manifest.result.kind == "record":
            self.note(NoteKind.INCOMPARABLE, "its result is a struct, which is not compared.")
        self._group_into_regions()
        self._add_variables()
        relative = tuple(map(self._relative_to_region, arguments))
        self.manifest = self.manifest._replace(device=self.device.name(), arguments=relative)

    def _group_into_regions(self) -> None:
        regions: list[Region] = []
        placed = {}
        addresses = self._region_addresses
        for view, memory in sorted(self._reader.views, key=lambda item: (item.memory, item.view.span)):
            start, size = view.span
            last = regions[-1] if regions else None
            # Merely adjacent arrays get separate regions, so that a sanitizer can see one overrun the other.
            if last and last.memory == memory and start < addresses[-1] + last.size:
                regions[-1] = last._replace(size=max(last.size, start + size - addresses[-1]))
            else:
                regions.append(Region(memory, size, remainder=start % ALIGNMENT))
                addresses.append(start)
            placed[view.name] = view._replace(region=len(regions) - 1, offset=view.offset - addresses[-1])
        views = tuple(placed[item.view.name] for item in self._reader.views)
        self.manifest = self.manifest._replace(regions=tuple(regions), views=views)

    def _add_variables(self) -> None:
        """For a kernel, add a region per writable global variable. For host code, note that they are not saved."""
        variables = [(name, symbol) for name, symbol, writable in self._artifact.report.variables if writable]
        if variables and not self.manifest.launch:
            names = ", ".join(name for name, _ in variables[:_MAX_VARIABLES_IN_NOTE])
            self.note(NoteKind.FRESH_STATE, f"its library's variables start afresh in a replay: {names}.")
            return
        for name, symbol in variables:
            variable = self.callable.symbol(name, device=self.device.index)
            self.add_region(
                VARIABLE_PREFIX + name, Region(self.device.memory, variable.size, symbol=symbol), variable._address
            )

    def _relative_to_region(self, argument: Argument) -> Argument:
        """Return the argument with its address expressed as a region and an offset.

        A raw address (one passed without an array) is converted only if it points into a saved region.
        """
        if argument.fields:
            return argument._replace(fields=tuple(map(self._relative_to_region, argument.fields)))
        if argument.kind in ("address", "tensor_map"):
            view = next(view for view in self.manifest.views if view.name == argument.name)
            return argument._replace(region=view.region, offset=view.offset)
        if argument.kind != "raw":
            return argument
        address = argument.offset
        may_follow = self._follows_raw_addresses and not self.place_of(address)
        if may_follow and (around := self.device.memory_around(address)):
            memory, start, size = around
            self.add_region(RAW_PREFIX + argument.name, Region(memory, size, remainder=start % ALIGNMENT), start)
        if place := self.place_of(address):
            return argument._replace(kind="address", region=place[0], offset=place[1])
        self.note(NoteKind.INCOMPARABLE, f"{argument.name} is a raw address, which was not followed.")
        return argument._replace(kind="value", offset=0, shown=f"{address:#x}")

    def _save_regions(self, folder: str) -> tuple[Region, ...]:
        self.device.synchronize()
        regions = []
        for index, region in enumerate(self.manifest.regions):
            blob = transfer.save(self.span(index), folder, f"input-{index}.bin")
            regions.append(region._replace(input=blob))
        return tuple(regions)

    def _save_written_views(self, folder: str) -> tuple[View, ...]:
        self.device.synchronize()
        views = []
        for index, view in enumerate(self.manifest.views):
            if view.written:
                blob = transfer.save(self.span(view.region).part(*view.span), folder, f"output-{index}.bin")
                view = view._replace(output=blob)
            views.append(view)
        return tuple(views)

    def _save_code(self, folder: str) -> None:
        """Write the binary and the user's files, and put the recipe and the notes in the manifest."""
        header_path = settings.read().header_path
        files = self._read_user_files(header_path)
        recipe = _with_header_folders(self._recipe, header_path, files)
        layout = relocation.relative_layout(recipe, [path for path in files if not path.startswith(TEXT_FOLDER)])
        saved_paths = {path: layout.files.get(path, os.path.basename(path)) for path in files}
        paths.write_tree(f"{folder}/{SOURCES}", {saved_paths[path]: data for path, data in files.items()})
        paths.write_tree(folder, {self.manifest.binary.file: self._artifact.binary})

        saved_roots = dict(zip(recipe.roots, layout.roots, strict=True))
        self.manifest = self._with_notes()._replace(
            recipe=_without_texts(recipe._replace(roots=layout.roots)),
            sources=tuple(saved_paths[source.path] for source in recipe.sources if source.text),
            run_paths=tuple(saved_roots.get(path, ".") for path in recipe.run_paths),
        )

    def _read_user_files(self, header_path: Sequence[str]) -> dict[str, bytes]:
        """Return the contents of the user's sources, headers and libraries, by their paths in the build."""
        files = {source.path: source.text for source in self._recipe.sources if source.text}
        for path, state in self._artifact.inputs.items():
            real_path = paths.resolve(path, self._artifact.links)
            if not (file_state.is_content(state) and relocation.is_user_file(path, self._recipe, header_path)):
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
