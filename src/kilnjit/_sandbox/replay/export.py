"""Implements `kilnjit export`, which writes a saved call (capture) as a C++ program that needs no Python or kilnjit.

The exported folder is a copy of `runner/`, plus the capture's files, a generated `call.h`, and extra Makefile rules.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from kilnjit import _toolchains
from kilnjit._cpp import glue
from kilnjit._model.formats.capture import SOURCES, Manifest
from kilnjit._model.languages import LANGUAGES
from kilnjit._model.recipe import Recipe
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.replay import call_header
from kilnjit._system import package, scratch
from kilnjit._system.paths import is_within, write_tree
from kilnjit.errors import ArgumentError, CaptureError


def export(folder: str, output: str) -> None:
    manifest = capture_folder.read(folder)
    if manifest.recipe is None:
        raise CaptureError("a Triton-Ascend capture has no outputs to check. Run it with kilnjit replay.")
    if manifest.extension:
        raise CaptureError("a torch extension's call needs Python, so it cannot be exported. Use `kilnjit replay`.")
    capture_folder.check_files(folder, manifest)
    is_empty = os.path.isdir(output) and not os.listdir(output)
    if is_within(output, folder) or (os.path.lexists(output) and not is_empty):
        raise ArgumentError(f"{output} must be a new or empty folder, outside the capture.")
    try:
        with scratch.drafting(output) as draft:
            _write_program(folder, manifest, manifest.recipe.to_recipe(), draft)
    except OSError as error:
        raise CaptureError(f"{output} cannot be written: {error}.") from None


def _write_program(folder: str, manifest: Manifest, recipe: Recipe, draft: str) -> None:
    shutil.copytree(f"{package.FOLDER}/_sandbox/replay/runner", draft, copy_function=shutil.copyfile)
    os.chmod(draft, 0o755)  # copytree copied the mode of the installed folder, which may be read-only.
    shutil.copytree(f"{package.FOLDER}/include", f"{draft}/include", copy_function=shutil.copyfile)
    for path in Path(folder, SOURCES).rglob("*"):
        if path.is_file() and not path.is_symlink():
            write_tree(draft, {str(path.relative_to(folder)): path.read_bytes()})
    for blob in manifest.blobs():
        transfer.copy(folder, blob, draft)
    write_tree(draft, {"call.h": call_header.generate(folder, manifest).encode()})

    lines = _libraries_variable(draft, manifest)
    if command := _rebuild_command(manifest, recipe):
        compiler_variable, arguments = command
        _write_unit(draft, manifest, recipe)
        lines += [
            "# Builds the binary again from sources/, with line information. FLAGS adds to the flags.",
            "rebuild: replay",
            f"\t$({compiler_variable}) {_quote_for_make([*arguments, '-o', manifest.binary.file])} $(FLAGS)",
        ]
    else:
        lines += [
            "rebuild:",
            "\t$(error make cannot rebuild this kind of binary. Use kilnjit replay --source)",
        ]
    with open(f"{draft}/Makefile", "a", errors="surrogateescape") as makefile:
        makefile.write("\n" + "\n".join(lines) + "\n")


def _quote_for_make(words: Iterable[str]) -> str:
    """Join words so that they survive expansion by make and then by the shell."""
    return shlex.join(word.replace("\n", " ") for word in words).replace("$", "$$")


def _libraries_variable(draft: str, manifest: Manifest) -> list[str]:
    """Return the Makefile line that sets LIBRARIES, or no lines if the capture has no libraries.

    The replay program links these libraries directly, so they are already loaded when it dlopens the captured binary.
    """
    flags = []
    for path in manifest.run_paths:
        folder = f"{SOURCES}/{path}"
        names = os.listdir(f"{draft}/{folder}") if os.path.isdir(f"{draft}/{folder}") else []
        flags += [f"-L{folder}", "-Xlinker", f"-rpath=$ORIGIN/{folder}"]
        flags += [f"-l:{name}" for name in names if ".so" in name]
    if not flags:
        return []
    return ["LIBRARIES = -Wl,--no-as-needed " + _quote_for_make(flags).replace("#", r"\#")]


def _rebuild_command(manifest: Manifest, recipe: Recipe) -> tuple[str, list[str]] | None:
    """Return the compiler's make variable and the compiler's arguments, or None if make cannot rebuild the binary."""
    languages = {source.lang for source in recipe.sources}
    mixes_c_with_others = "c" in languages and len(languages) > 1
    lacks_sources = len(manifest.sources) != len(recipe.sources)
    if recipe.framework or mixes_c_with_others or lacks_sources:
        return None
    sources = [f"{SOURCES}/{path}" for path in manifest.sources]
    sources[recipe.entry_source] = _unit_name(recipe)
    roots = tuple(os.path.normpath(f"{SOURCES}/{root}") for root in recipe.roots)
    return _toolchains.get(recipe.backend).rebuild_command(recipe._replace(roots=roots), sources)


def _unit_name(recipe: Recipe) -> str:
    return "unit" + LANGUAGES[recipe.sources[recipe.entry_source].lang].text_suffix


def _write_unit(draft: str, manifest: Manifest, recipe: Recipe) -> None:
    """Write a translation unit that includes the captured function's source, and then the generated binding code."""
    path = f"{SOURCES}/{manifest.sources[recipe.entry_source]}"
    with open(f"{draft}/{path}", "rb") as file:
        source = recipe.sources[recipe.entry_source]._replace(text=file.read())
    is_kernel = manifest.launch is not None
    requests = [glue.asked_request(manifest.name, source)]
    unit = glue.head(source, path, requests, is_kernel) + glue.bindings(source, requests)
    if not is_kernel:
        # The exported program looks up the symbol name that was captured, so rename the new symbol to match.
        new_name = f"{glue.symbol_prefix(source)}_0"
        captured_name = manifest.symbol.removeprefix("kilnjit_entry_")
        unit = unit.replace(new_name, captured_name)
    write_tree(draft, {_unit_name(recipe): os.fsencode(unit)})
