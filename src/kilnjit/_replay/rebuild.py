"""A capture's sources as a callable again: for another device, for an edited file, or to tune."""

from __future__ import annotations

import os

from kilnjit import _backends
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._call.signature import Signature
from kilnjit._formats.capture import SOURCES, Manifest
from kilnjit._recipe import relocation, sources
from kilnjit._recipe.options import Options
from kilnjit._recipe.sources import Origin, Sources
from kilnjit.errors import CaptureError


def ingredients(folder: str, manifest: Manifest, edited: str | None = None) -> tuple[list[Origin], Options]:
    """`edited` takes the place of the source of its name, or else of the one that has the entry."""
    if not manifest.recipe or len(manifest.sources) != len(manifest.recipe.sources):
        raise CaptureError(f"{folder} has no sources to build from.")
    recipe = manifest.recipe.to_recipe()
    recipe = recipe._replace(roots=tuple(os.path.normpath(f"{folder}/{SOURCES}/{root}") for root in recipe.roots))
    origins = [
        Origin(f"{folder}/{SOURCES}/{path}", item.lang)
        for path, item in zip(manifest.sources, recipe.sources, strict=True)
    ]
    options = relocation.options_of(recipe, _backends.get(recipe.backend).compiler_names)
    if edited:
        names = [os.path.basename(origin.path) for origin in origins]
        at = names.index(name) if (name := os.path.basename(edited)) in names else recipe.entry_source
        # Headers beside the edited file come first, and then those that were beside the original.
        beside = map(os.path.dirname, (edited, origins[at].path))
        options = options._replace(include_dirs=(*beside, *options.include_dirs))
        origins[at] = sources.from_paths(edited, origins[at].lang)[0]
    return origins, options


def callable_of(
    folder: str, manifest: Manifest, arch: str, edited: str | None = None, name: str = ""
) -> Function | Kernel:
    origins, options = ingredients(folder, manifest, edited)
    program = Program(Sources(origins), options._replace(arch=arch))
    return (Kernel if manifest.target == "kernel" else Function)(program, name or manifest.name)


def check_fits(signature: Signature, manifest: Manifest) -> None:
    """Other code can run on a capture's data only if it takes the same."""

    def plain(text: str) -> str:
        return text.removeprefix("const ").replace("long long", "long")

    sizes = [
        (type.size, len(item.packed) // 2)
        for type, item in zip(signature.types, manifest.arguments, strict=False)
        if type.kind == "record"
    ]
    same = [plain(type.text) for type in signature.types] == [plain(item.type) for item in manifest.arguments]
    if not same or any(new != old for new, old in sizes):
        raise CaptureError(f"{signature} has other parameters than the captured {manifest.signature}.")
