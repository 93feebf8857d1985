"""Caches the preprocessor's state after some #include lines, so that a later run can resume from that state.

One cached state is a *layer*. It holds the preprocessed text of the lines, the macros defined at the end, and the list
of headers with `#pragma once`. A layer may continue from another layer, its *base*.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit._model.torch_install import TORCH_LINK
from kilnjit._system.hashing import digest
from kilnjit._toolchains.pruning import libraries, macro_state, preprocessor_flags
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import CompileError

_ENTERED_FILE = re.compile(rb'\n# 1 "([^"\n]*)" 1')
_RESTORED_MACROS = re.compile(rb'(?s)# 1 "[^"\n]*\.macros\.h" 1\n.*?\n# \d+ "<command-line>" 2\n')
_POISON_ERROR = "attempt to use poisoned"


class UsesPoisonedMacro(Exception):
    """A header needs one of the macros that were left out of the command."""


class Preprocessor(NamedTuple):
    command: Sequence[str]
    # Macros whose -D flags were removed from the command, so that more builds can share a layer. That is valid only if
    # no header uses these macros. `#pragma GCC poison` reports any use, even through `##`.
    poisoned: Sequence[str]


class Layer(NamedTuple):
    """The names of a layer's files in the workspace."""

    text: str
    macros: str
    once_only: str  # Lists the headers with `#pragma once`. An empty file marks the layer as unusable.
    remap: str  # Maps the #include names of the `once_only` headers to an empty file. See `continuing`.
    poison_error: str  # Empty unless a header has used a poisoned macro.

    @classmethod
    def named(cls, stem: str) -> Layer:
        return cls(f"{stem}.ii", f"{stem}.macros.h", f"{stem}.once", f"{stem}.remap", f"{stem}.error")


def obtain(
    workspace: Workspace, stem: str, preprocessor: Preprocessor, headers: Sequence[str], base: Layer | None
) -> Layer | None:
    """Get or build the layer that continues `base` with `headers`. Return None if the new layer is unsafe to use."""
    layer = Layer.named(stem)

    def make(branch: Workspace) -> None:
        for name in layer:
            branch.write(name, b"")
        try:
            _make(branch, stem, preprocessor, headers, base)
        except CompileError as error:
            if _POISON_ERROR not in error.log:
                raise
            branch.write(layer.poison_error, os.fsencode(error.log))  # Cached, so later builds skip this attempt.

    base_state = [digest(workspace.read(name)) for name in (base.macros, base.once_only, base.remap)] if base else []
    workspace.stages.obtain(workspace, "torch-headers", [*preprocessor, headers, base_state], list(layer), make)
    if workspace.read(layer.poison_error):
        raise UsesPoisonedMacro
    return layer if workspace.read(layer.once_only) else None


def has_included(workspace: Workspace, layer: Layer, header: str) -> bool:
    return _remap_line(header) in workspace.read(layer.remap).splitlines(keepends=True)


def continuing(workspace: Workspace, command: Sequence[str], layer: Layer) -> list[str]:
    """Return the preprocessor's command, changed so that it resumes where the layer ended."""
    # A new g++ run would read the layer's `#pragma once` headers again. -remap redirects them to an empty file.
    overlay = f"{libraries.OVERLAYS}/{layer.remap}"
    os.makedirs(workspace.real(overlay), exist_ok=True)
    workspace.write(f"{overlay}/header.gcc", workspace.read(layer.remap))
    workspace.write(f"{overlay}/empty.h", b"")
    words = preprocessor_flags.without(command, preprocessor_flags.FORCED_INCLUDES)
    place = _place_of_overlay(words)
    flags = [f"-I{overlay}"] if words[place].startswith("-I") else ["-isystem", overlay]
    words[place:place] = ["-remap", *flags, "-imacros", layer.macros]
    return words


def _place_of_overlay(words: Sequence[str]) -> int:
    """Return the index of the first flag that may name a folder of torch's headers."""
    plain = [index for index, word in enumerate(words) if word.startswith(f"-I{TORCH_LINK}/")]
    system = [index for index, word in enumerate(words) if word.startswith("-isystem")]
    return (plain + system)[0]


def without_restored_macros(text: bytes) -> bytes:
    """Remove the layer's macro definitions from a resumed run's output, where -dD has printed them again."""
    return _RESTORED_MACROS.sub(b"", text, count=1)


def repeats_a_header(workspace: Workspace, layer: Layer, later_text: bytes) -> bool:
    """Say whether one of the layer's `#pragma once` headers was read again. A relative #include bypasses -remap."""
    return not _entered_files(later_text).isdisjoint(workspace.read(layer.once_only).splitlines())


def run_preprocessor(workspace: Workspace, command: Sequence[str], source: str, output: str) -> None:
    depfile = f"{output}.d"
    workspace.run([*command, "-E", "-MD", "-MF", depfile, "-x", "c++", source, "-o", output])
    workspace.check_against_depfile(source, depfile=depfile)


def _make(
    workspace: Workspace, stem: str, preprocessor: Preprocessor, headers: Sequence[str], base: Layer | None
) -> None:
    """Write a layer's files. If the layer is unusable, return early and leave the files empty."""
    layer = Layer.named(stem)
    includes = "".join(f"#include <{header}>\n" for header in headers)
    source = workspace.write(f"{stem}.h", includes.encode() + macro_state.PROBE)
    poison = workspace.write(f"{stem}.poison.h", f"#pragma GCC poison {' '.join(preprocessor.poisoned)}\n".encode())
    command = preprocessor.command
    words = continuing(workspace, command, base) if base else list(command)
    # The poison pragma must be read before any other -include or -imacros file.
    forced = (index for index, word in enumerate(words) if word.startswith(preprocessor_flags.FORCED_INCLUDES))
    first = next(forced, len(words))
    words[first:first] = ["-imacros", poison]
    run_preprocessor(workspace, words, source, f"{stem}.probed.ii")
    text, answers = macro_state.split(workspace.read(f"{stem}.probed.ii"))
    own_text = without_restored_macros(text) if base else text
    if base and repeats_a_header(workspace, base, own_text):
        return
    once_only, popped_macros = macro_state.read_pragmas(workspace.path, sorted(_entered_files(own_text)))
    macros = macro_state.restoring(text, answers, popped_macros)
    if macros is None:
        return
    remap = b"".join(map(_remap_line, _include_names(workspace, map(os.fsdecode, once_only), command)))
    if base:
        once_only += workspace.read(base.once_only).splitlines()
        remap += workspace.read(base.remap)
    workspace.write(layer.text, own_text + b"\n")
    workspace.write(layer.macros, macros)
    workspace.write(layer.once_only, b"\n".join(once_only))
    workspace.write(layer.remap, remap)


def _remap_line(include_name: str) -> bytes:
    return os.fsencode(f"{include_name} empty.h\n")


def _entered_files(preprocessed: bytes) -> set[bytes]:
    return {os.path.normpath(path) for path in set(_ENTERED_FILE.findall(preprocessed))}


def _include_names(workspace: Workspace, paths: Iterable[str], command: Sequence[str]) -> list[str]:
    """Return every name for which `#include <name>` resolves to one of `paths` through a folder after the overlay."""
    place = _place_of_overlay(command)
    plain = preprocessor_flags.searched_folders(command[place:], ("-I",)) if command[place].startswith("-I") else ()
    folders = list(map(os.path.normpath, [*plain, *preprocessor_flags.searched_folders(command, ("-isystem",))]))

    @functools.cache
    def exists(folder: str, name: str) -> bool:
        parent = os.path.dirname(name)
        if parent and not exists(folder, parent):
            return False
        return os.path.exists(workspace.real(f"{folder}/{name}"))

    names = []
    for path in paths:
        for index, folder in enumerate(folders):
            name = path.removeprefix(f"{folder}/")
            is_in_folder = name != path and " " not in name
            if is_in_folder and not any(exists(earlier, name) for earlier in folders[:index]):
                names.append(name)
    return names
