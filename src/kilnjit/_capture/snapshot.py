"""Writes one bound call into a folder: first all that it is made from, and after it has run, what it wrote."""

from __future__ import annotations

import ctypes
import math
import os
import reprlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kilnjit import _backends, _core
from kilnjit._call.signature import Type
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import transfer
from kilnjit._capture.transfer import Span
from kilnjit._formats.capture import (
    ALIGNMENT,
    SOURCES,
    Argument,
    Blob,
    Launch,
    Manifest,
    NoteKind,
    Region,
    StoredType,
    TensorMap,
    View,
)
from kilnjit._formats.recipe import StoredRecipe
from kilnjit._recipe import relocation, template_args
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state, paths, settings
from kilnjit._system.paths import resolve
from kilnjit.errors import CaptureError

MAX_FILE_BYTES = 64 << 20  # Of a header or a linked library. Larger ones belong to the system.
_BY_REFERENCE = type(ctypes.byref(ctypes.c_int()))


class Array(NamedTuple):
    """What the call core says of one."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: str
    device: int
    map: TensorMap | None


def describe(value: object) -> Array | None:
    if (found := _core.describe(value)) is None:
        return None
    if found["map"]:
        found["map"] = TensorMap(**found["map"])
    array = Array(**found)
    if found["strides"] is None:  # C-contiguous.
        return array._replace(
            strides=tuple(array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape)))
        )
    return array


class Note(NamedTuple):
    """Something that a capture lacks."""

    kind: NoteKind
    text: str


class Snapshot:
    def __init__(self, step: _core.Step) -> None:
        self.step = step
        call = step._describe()
        self._callable, self._given = call["callable"], call["arguments"]
        target, index = call["target"], call["device"]
        if not (origin := self._callable._origin(index if index >= 0 else None)):
            raise CaptureError("its library was not built by kilnjit")
        self._recipe, self._artifact, entry = origin
        self._signature = entry.signature
        self.device = _backends.open_device(target, index, call["stream"])
        self._notes: list[Note] = []
        self._views: list[tuple[View, str]] = []  # Their offsets are still addresses. With each, its memory.
        self._texts: list[object] = []
        self._starts: list[int] = []
        binary = Blob(f"binary{self._artifact.suffix}", len(self._artifact.binary), zlib.crc32(self._artifact.binary))
        name = template_args.join_name(entry.name, "", entry.overload)
        self.manifest = Manifest(
            name=name,
            signature=str(entry.signature),
            target=target,
            device="",
            binary=binary,
            symbol=entry.symbol,
            result=StoredType.of(entry.signature.result),
            arguments=(),
            regions=(),
            views=(),
            launch=Launch(**call["launch"]) if call["launch"] else None,
        )

    def plan(self) -> int:
        """Work out what to save. Returns its size."""
        return self.device.within(self._plan)

    def _plan(self) -> int:
        if self.device.is_recording_a_graph():
            raise CaptureError("a CUDA graph is being captured")
        names = [name or f"arg{index}" for index, name in enumerate(self._signature.names)]
        described = zip(names, self._signature.types, self._given, strict=True)
        arguments = [self._argument(name, type, *given) for name, type, given in described]
        if self.manifest.result.kind == "record":
            self._notes.append(Note(NoteKind.INCOMPARABLE, "its result is a struct, which is not compared."))
        regions, views = self._merge()
        for view, region, address in self._variables(len(regions)):
            views.append(view)
            regions.append(region)
            self._starts.append(address)
        arguments = [self._placed(item, regions, views) for item in arguments]
        self.manifest = self.manifest._replace(
            device=self.device.name(), arguments=tuple(arguments), regions=tuple(regions), views=tuple(views)
        )
        written = sum(view.span[1] for view in views if view.written)
        return self.manifest.binary.size + sum(region.size for region in regions) + written

    def _argument(self, name: str, type: Type, given: Any, packed: bytes) -> Argument:
        item = Argument(name, type.text, "value", packed.hex(), 8 if type.kind in ("pointer", "tensor") else type.align)
        value = given.value if isinstance(given, _core.pointer | _core.strided) else given
        if type.kind == "record" and type.align >= 8 and any(packed):
            self._notes.append(
                Note(NoteKind.UNFOLLOWED, f"{name} is a struct. If it holds addresses, they were not followed.")
            )
        if type.kind not in ("pointer", "tensor", "tensor_map", "stream"):
            shown = f"{len(packed)} bytes" if type.kind == "record" else reprlib.repr(value)
            return item._replace(shown=shown, integer=int(value) if type.kind == "integer" else None)
        address = int.from_bytes(packed[:8], "little")
        if type.kind == "pointer" and not address and value is not _core.CURRENT_STREAM:
            return item._replace(shown="null")
        if array := self._array_behind(type, value, address):
            of_structs = type.dtype in ("struct", "object", "library_class") and type.align >= 8 and not array.map
            if of_structs or "address" in (array.dtype, type.dtype):
                self._notes.append(
                    Note(NoteKind.UNFOLLOWED, f"the elements of {name} may hold addresses, which were not followed.")
                )
            view = View(name, 0, array.address, array.dtype, array.itemsize, array.shape, array.strides, not type.const)
            self._views.append((view, array.memory))
            if array.map:
                return item._replace(kind="tensor_map", map=array.map)
            return item._replace(kind="address")
        # A void* takes stream objects too. A number is known as a stream only by the parameter's name.
        is_object = not isinstance(value, int) and describe(value) is None
        if type.kind == "stream" or (type.dtype == "void" and (is_object or "stream" in name.lower())):
            if value is not _core.CURRENT_STREAM:
                self.device.note_stream_argument(address)
            return item._replace(kind="stream", packed="00" * 8, shown="a stream")
        return item._replace(kind="raw", offset=address)

    def _array_behind(self, type: Type, value: Any, address: int) -> Array | None:
        """None for a stream, and for an address that does not say how far its memory goes."""
        if type.kind == "stream" or isinstance(value, ctypes._Pointer):
            return None
        if isinstance(value, str | ctypes.c_char_p) or (isinstance(value, bytes) and type.dtype == "char"):
            text: Any = value.encode() if isinstance(value, str) else getattr(value, "value", value)
            self._texts.append(ctypes.create_string_buffer(text))  # With the NUL at its end.
            return describe(self._texts[-1])
        array = describe(getattr(value, "_obj", None) if isinstance(value, _BY_REFERENCE) else value)
        if array is None or array.address == address or array.map:
            return array
        # A kernel may know pinned memory by another address.
        pinned = array.memory == "host" and self.manifest.launch and not isinstance(value, ctypes.c_void_p)
        return array if pinned else None

    def _placed(self, item: Argument, regions: list[Region], views: list[View]) -> Argument:
        """With its address as a place in a region. A raw one can be followed only into another argument's memory."""
        if item.kind in ("address", "tensor_map"):
            view = next(view for view in views if view.name == item.name)
            return item._replace(region=view.region, offset=view.offset)
        if item.kind != "raw":
            return item
        for index, (start, region) in enumerate(zip(self._starts, regions, strict=True)):
            if start <= item.offset < start + region.size:
                return item._replace(kind="address", region=index, offset=item.offset - start)
        self._notes.append(Note(NoteKind.INCOMPARABLE, f"{item.name} is a raw address, which was not followed."))
        return item._replace(kind="value", offset=0, shown=f"{item.offset:#x}")

    def _merge(self) -> tuple[list[Region], list[View]]:
        regions: list[Region] = []
        placed = {}
        for view, memory in sorted(self._views, key=lambda pair: (pair[1], pair[0].span)):
            start, size = view.span
            # Arrays that only touch stay apart, so that a sanitizer can see one run into the next.
            if regions and regions[-1].memory == memory and start < self._starts[-1] + regions[-1].size:
                regions[-1] = regions[-1]._replace(size=max(regions[-1].size, start + size - self._starts[-1]))
            else:
                regions.append(Region(memory, size, start % ALIGNMENT))
                self._starts.append(start)
            placed[view.name] = view._replace(region=len(regions) - 1, offset=view.offset - self._starts[-1])
        return regions, [placed[view.name] for view, _ in self._views]

    def _variables(self, first: int) -> Iterator[tuple[View, Region, int]]:
        state = [(name, symbol) for name, symbol, writable in self._artifact.report.variables if writable]
        if state and self.manifest.target != "kernel":
            self._notes.append(
                Note(
                    NoteKind.OTHER,
                    f"its library's variables start afresh in a replay: {', '.join(name for name, _ in state[:8])}.",
                )
            )
            return
        for index, (name, symbol) in enumerate(state, first):
            found = self._callable.symbol(name, device=self.device.index)
            view = View(f"::{name}", index, 0, "uint8", 1, (found.size,), (1,), True)
            yield view, Region("cuda", found.size, symbol=symbol), found.address

    def span(self, region: int, start: int, size: int) -> Span:
        return Span(self.device, self.manifest.regions[region].memory, self._starts[region] + start, size)

    def save_inputs(self, folder: str) -> None:
        def save() -> tuple[Region, ...]:
            self.device.synchronize()
            return tuple(
                region._replace(input=transfer.save(self.span(index, 0, region.size), folder, f"input-{index}.bin"))
                for index, region in enumerate(self.manifest.regions)
            )

        self.manifest = self.manifest._replace(regions=self.device.within(save))
        self._save_code(folder)
        capture_folder.write(folder, self.manifest)

    def _save_code(self, folder: str) -> None:
        recipe, files = _with_users_files(self._recipe, self._artifact, self._notes)
        places = relocation.relative_layout(recipe, [path for path in files if not path.startswith("_kjtext")])
        names = {path: places.files.get(path, os.path.basename(path)) for path in files}
        paths.write_tree(f"{folder}/{SOURCES}", {names[path]: data for path, data in files.items()})
        paths.write_tree(folder, {self.manifest.binary.file: self._artifact.binary})
        without_texts = tuple(source._replace(text=b"") for source in recipe.sources)
        roots = dict(zip(recipe.roots, places.roots, strict=True))
        self.manifest = self.manifest._replace(
            recipe=StoredRecipe.of(recipe._replace(roots=places.roots, sources=without_texts)),
            sources=tuple(names[item.path] for item in recipe.sources if item.text),
            run_paths=tuple(roots.get(path, ".") for path in recipe.run_paths),
            notes=tuple(note.text for note in self._notes),
            note_kinds=tuple(note.kind for note in self._notes),
        )

    def save_outputs(self, folder: str, result: object) -> None:
        def save() -> tuple[View, ...]:
            self.device.synchronize()
            return tuple(
                view._replace(output=transfer.save(self.span(view.region, *view.span), folder, f"output-{index}.bin"))
                if view.written
                else view
                for index, view in enumerate(self.manifest.views)
            )

        views = self.device.within(save)
        self.manifest = self.manifest._replace(
            views=views, outcome="returned", returned=result_text(self.manifest.result, result)
        )
        capture_folder.write(folder, self.manifest)

    def save_failure(self, folder: str, error: BaseException) -> None:
        capture_folder.write(folder, self.manifest._replace(outcome="failed", returned=str(error)))


def result_text(type: StoredType, result: object) -> str | None:
    """None for what cannot be compared: an address differs in each process, and a struct's padding may."""
    return repr(result) if type.kind in ("integer", "real", "complex", "text") else None


def _with_users_files(recipe: Recipe, artifact: Artifact, notes: list[Note]) -> tuple[Recipe, dict[str, bytes]]:
    """Its sources, headers and libraries. Folders of CPATH that supplied some become the recipe's own."""
    searched, files = settings.read().header_path, {item.path: item.text for item in recipe.sources if item.text}
    for path, state in artifact.inputs.items():
        real = resolve(path, artifact.links)
        if not (file_state.is_content(state) and relocation.is_user_file(path, recipe, searched)):
            continue
        if file_state.digest_file(real) != state:
            notes.append(Note(NoteKind.OTHER, f"{real} is missing, or has changed since the build, and was left out."))
        elif os.path.getsize(real) <= MAX_FILE_BYTES:
            with open(real, "rb") as file:
                files[path] = file.read()
    for folder in searched:
        if any(path.startswith(f"{folder}/") for path in files):
            flag = f"-I{LINK_PREFIX}{len(recipe.roots)}"
            recipe = recipe._replace(roots=(*recipe.roots, folder), preprocessor=(*recipe.preprocessor, flag))
    return recipe, files
