"""Rebuilds a captured call's function from its saved sources: for another device, an edited file, or tuning."""

from __future__ import annotations

import os
import re

from kilnjit import _toolchains
from kilnjit._api import build_files
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._model import relocation, sources
from kilnjit._model.formats.capture import SOURCES, Argument, Manifest
from kilnjit._model.options import Options
from kilnjit._model.sources import Origin, Sources
from kilnjit._sandbox.capture.snapshot import VARIABLE_PREFIX
from kilnjit.errors import CaptureError


def load_callable(
    folder: str, manifest: Manifest, arch: str, edited_source: str | None = None, name: str = ""
) -> Function | Kernel:
    """Return the captured function or kernel, built from the capture's sources. `name` selects a different function.

    `edited_source` replaces the source with the same file name. If none has that name, it replaces the function's file.
    """
    origins, options = _sources_and_options(folder, manifest, edited_source)
    program = Program(Sources(origins), options._replace(arch=arch))
    callable_class = Kernel if manifest.launch else Function
    return callable_class(program, name or manifest.name)


def build_extension(
    folder: str, manifest: Manifest, arch: str, edited_source: str | None, lineinfo: bool
) -> tuple[Manifest, bytes]:
    """Build a captured torch extension again. Return the manifest and the new binary."""
    if manifest.symbol:  # A function of `cpp_jit` that kilnjit bound itself.
        function = load_callable(folder, manifest, arch, edited_source).with_options(lineinfo=lineinfo)
        origin = function._origin(None)
        assert origin
        return manifest._replace(symbol=origin[2].symbol), origin[1].binary
    origins, options = _sources_and_options(folder, manifest, edited_source)
    options = options._replace(arch=arch, lineinfo=options.lineinfo or lineinfo)
    return manifest, build_files.obtain_binary(Sources(origins), "shared", options).artifact.binary


def _sources_and_options(folder: str, manifest: Manifest, edited_source: str | None) -> tuple[list[Origin], Options]:
    if not manifest.recipe or len(manifest.sources) != len(manifest.recipe.sources):
        raise CaptureError(f"{folder} has no sources to build from.")
    recipe = manifest.recipe.to_recipe()
    recipe = recipe._replace(roots=tuple(os.path.normpath(f"{folder}/{SOURCES}/{root}") for root in recipe.roots))
    origins = [
        Origin(f"{folder}/{SOURCES}/{path}", source.lang)
        for path, source in zip(manifest.sources, recipe.sources, strict=True)
    ]
    options = relocation.options_of(recipe, _toolchains.get(recipe.backend).compiler_names)
    if edited_source:
        names = [os.path.basename(origin.path) for origin in origins]
        edited_name = os.path.basename(edited_source)
        index = names.index(edited_name) if edited_name in names else _replaced_by(edited_name, names, manifest)
        original = origins[index]
        # Search for headers in the edited file's folder first, and then in the original file's folder.
        include_dirs = (os.path.dirname(edited_source), os.path.dirname(original.path), *options.include_dirs)
        options = options._replace(include_dirs=include_dirs)
        origins[index] = sources.from_paths(edited_source, original.lang)[0]
    return origins, options


def _replaced_by(edited_name: str, names: list[str], manifest: Manifest) -> int:
    """Return the index of the source that an edited file of another name replaces."""
    assert manifest.recipe
    if len(names) == 1 or not manifest.extension:
        return manifest.recipe.home
    suffix = os.path.splitext(edited_name)[1]
    alike = [index for index, name in enumerate(names) if os.path.splitext(name)[1] == suffix]
    if len(alike) != 1:
        raise CaptureError(f"give {edited_name} the name of the source that it replaces: {', '.join(names)}.")
    return alike[0]


def build_for_capture(function: Function | Kernel, device: int | None, manifest: Manifest) -> tuple[Manifest, bytes]:
    """Build a function to run on a capture's data. Return the manifest with the new symbols, and the new binary."""
    origin = function._origin(device)
    assert origin is not None
    _, artifact, entry = origin
    signature = entry.signature
    assert signature is not None
    new_types = [_normalized(type.text) for type in signature.types]
    captured_types = [_normalized(argument.type) for argument in manifest.arguments]
    has_resized_struct = any(
        type.kind == "record" and type.size != packed_size(argument)
        for type, argument in zip(signature.types, manifest.arguments, strict=False)
    )
    if new_types != captured_types or has_resized_struct:
        raise CaptureError(f"{signature} has different parameters from the captured {manifest.signature}.")
    symbols = {VARIABLE_PREFIX + name: symbol for name, symbol, _ in artifact.report.variables}
    regions = list(manifest.regions)
    for view in manifest.views:
        regions[view.region] = regions[view.region]._replace(symbol=symbols.get(view.name, ""))
    return manifest._replace(symbol=entry.symbol, regions=tuple(regions)), artifact.binary


def packed_size(argument: Argument) -> int:
    return len(argument.packed) // 2  # Each byte is stored as two hex digits.


def _normalized(type_text: str) -> str:
    """Remove spelling differences that do not affect how an argument is passed."""
    return re.sub(r"\b(signed )?long( long)?\b", "long", type_text.removeprefix("const "))
