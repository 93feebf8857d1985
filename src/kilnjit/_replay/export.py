"""`kilnjit export`: a capture as a C++ program with a Makefile, which needs neither Python nor kilnjit."""

from __future__ import annotations

import operator
import os
import re
import shlex
import shutil
import struct
from collections.abc import Iterable, Iterator

from kilnjit import _backends
from kilnjit._bindings import glue
from kilnjit._bindings.glue import literal
from kilnjit._call import clusters, plan
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import transfer
from kilnjit._formats.capture import SOURCES, Argument, Launch, Manifest
from kilnjit._recipe.languages import LANGUAGES
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import package, scratch
from kilnjit._system.paths import is_within, write_tree
from kilnjit.errors import ArgumentError, CaptureError


def export(folder: str, output: str) -> None:
    manifest = capture_folder.read(folder)
    if manifest.recipe is None:
        raise CaptureError("a Triton-Ascend capture has no outputs to check. Run it with kilnjit replay.")
    capture_folder.check_files(folder, manifest)
    if is_within(output, folder) or (os.path.lexists(output) and (not os.path.isdir(output) or os.listdir(output))):
        raise ArgumentError(f"{output} must be a new or empty folder, outside the capture.")
    try:
        with scratch.drafting(output) as draft:
            _write(folder, manifest, manifest.recipe.to_recipe(), draft)
    except OSError as error:
        raise CaptureError(f"{output} cannot be written: {error}.") from None


def _write(folder: str, manifest: Manifest, recipe: Recipe, draft: str) -> None:
    shutil.copytree(f"{package.FOLDER}/_replay/runner", draft, copy_function=shutil.copyfile)
    os.chmod(draft, 0o755)
    shutil.copytree(f"{package.FOLDER}/include", f"{draft}/include", copy_function=shutil.copyfile)
    if os.path.isdir(f"{folder}/{SOURCES}"):
        write_tree(f"{draft}/{SOURCES}", dict(_tree(f"{folder}/{SOURCES}")))
    for blob in manifest.blobs():
        transfer.copy(folder, blob, draft)
    write_tree(draft, {"call.h": "\n".join(_description(manifest, _cluster(folder, manifest))).encode()})
    with open(f"{draft}/Makefile", "a", errors="surrogateescape") as makefile:
        rules = (*_link_rule(draft, manifest), *_rebuild_rule(draft, manifest, recipe))
        makefile.writelines(f"\n{line}" for line in (*rules, ""))


def _tree(folder: str) -> Iterator[tuple[str, bytes]]:
    for parent, _, names in os.walk(folder):
        for name in (name for name in names if not os.path.islink(f"{parent}/{name}")):
            with open(f"{parent}/{name}", "rb") as file:
                yield os.path.relpath(file.name, folder), file.read()


def _braces(*items: object) -> str:
    def spell(item: object) -> str:
        return _braces(*item) if isinstance(item, tuple) else str(item).lower() if isinstance(item, bool) else str(item)

    return "{" + ", ".join(map(spell, items)) + "}"


def _bytes(data: bytes) -> str:
    return f'std::string("{"".join(f"{chr(92)}{byte:03o}" for byte in data)}", {len(data)})'


def _list(kind: str, name: str, rows: Iterable[str]) -> Iterator[str]:
    yield f"inline const std::vector<{kind}> {name} = {{"
    yield from (f"    {row}" for row in rows)
    yield "};"


def _comment(text: str) -> str:
    return "// " + re.sub(r"[^ -~]|\\|\?\?", "_", text)


def _cluster(folder: str, manifest: Manifest) -> clusters.Cluster:
    if manifest.target != "kernel":
        return clusters.Cluster()
    return clusters.required(capture_folder.read_blob(folder, manifest.binary), manifest.symbol)


def _description(manifest: Manifest, cluster: clusters.Cluster) -> Iterator[str]:
    def argument(item: Argument) -> str:
        region = item.region if item.kind in ("address", "tensor_map") else -1
        row = _braces(_bytes(bytes.fromhex(item.packed)), item.kind == "stream", region, item.offset, item.map or ())
        return f"{row},  {_comment(f'{item.type} {item.name} {item.shown}'.strip())}"

    device = plan.device_kind(manifest.target, uses_device=manifest.device != "host")
    launch, result = manifest.launch or Launch((0, 0, 0)), manifest.result
    yield from (_comment(text) for text in (manifest.signature, f"Captured on: {manifest.device}", *manifest.notes))
    yield '#pragma once\n\n#include "description.h"\n'
    yield f"constexpr On kDevice = On::{device};"
    yield f"constexpr bool kIsKernel = {manifest.target == 'kernel':d};"
    yield f"constexpr bool kHasOutputs = {manifest.outcome == 'returned':d};"
    yield f"constexpr const char* kBinary = {literal('./' + manifest.binary.file)};"
    yield f"constexpr const char* kSymbol = {literal(manifest.symbol)};"
    grid = tuple(map(operator.floordiv, launch.grid, cluster.grid_unit))
    for_driver = launch._replace(grid=grid, cluster=launch.cluster or (0, 0, 0))
    is_portable = cluster.is_portable and clusters.Cluster(launch.cluster or ()).is_portable
    yield f"constexpr Launch kLaunch = {_braces(*for_driver)};"
    yield f"constexpr bool kNeedsLargeClusters = {not is_portable:d};"
    yield f"constexpr size_t kResultSize = {max(result.size, 8)};"
    yield f"constexpr const char* kResultDtype = {literal(result.dtype)};"
    yield f"inline const std::string kResult = {_bytes(_expected_result(manifest))};"
    regions = (
        _braces(f"Memory::{item.memory}", item.size, item.remainder, literal(item.input.file), literal(item.symbol))
        for item in manifest.regions
        if item.input
    )
    yield from _list("Region", "kRegions", (f"{row}," for row in regions))
    yield from _list("Argument", "kArguments", map(argument, manifest.arguments))
    outputs = (
        _braces(*map(literal, (view.name, view.dtype, view.output.file)), view.region, *view.span)
        for view in manifest.views
        if view.output
    )
    yield from _list("Output", "kOutputs", (f"{row}," for row in outputs))
    yield ""


def _expected_result(manifest: Manifest) -> bytes:
    result, text = manifest.result, manifest.returned if manifest.outcome == "returned" else None
    if result.kind == "status":
        return bytes(result.size)
    if text and result.kind == "integer":
        return (int({"True": 1, "False": 0}.get(text, text)) % 2**64).to_bytes(8, "little")[: result.size]
    formats = {"float16": "e", "float32": "f", "float64": "d", "complex64": "ff", "complex128": "dd"}
    if text and "nan" not in text and (format := formats.get(result.dtype)):
        return struct.pack(format, *(complex(text).real, complex(text).imag)[: len(format)])
    return b""


def _command(words: Iterable[str]) -> str:
    """For make, and then the shell."""
    return shlex.join(word.replace("\n", " ") for word in words).replace("$", "$$")


def _link_rule(draft: str, manifest: Manifest) -> Iterator[str]:
    """The program links the captured libraries itself, so that they are there when it opens the binary."""
    words = []
    for folder in (f"{SOURCES}/{path}" for path in manifest.run_paths):
        names = os.listdir(f"{draft}/{folder}") if os.path.isdir(f"{draft}/{folder}") else []
        words += [
            f"-L{folder}",
            "-Xlinker",
            f"-rpath=$ORIGIN/{folder}",
            *(f"-l:{name}" for name in names if ".so" in name),
        ]
    if words:
        yield "LIBRARIES = -Wl,--no-as-needed " + _command(words).replace("#", r"\#")


def _rebuild_rule(draft: str, manifest: Manifest, recipe: Recipe) -> Iterator[str]:
    command = _rebuild_command(manifest, recipe)
    if command is None:
        yield "rebuild:"
        yield "\t$(error only C or C++ or CUDA source with no torch can be rebuilt here. Use kilnjit replay --source)"
        return
    _write_unit(draft, manifest, recipe)
    compiler, arguments = command
    yield "# Builds the binary again from sources/, with line information. FLAGS adds to the flags."
    yield "rebuild: replay"
    yield f"\t$({compiler}) {_command([*arguments, '-o', manifest.binary.file])} $(FLAGS)"


def _rebuild_command(manifest: Manifest, recipe: Recipe) -> tuple[str, list[str]] | None:
    languages = {source.lang for source in recipe.sources}
    mixes_c = "c" in languages and len(languages) > 1
    if recipe.framework or mixes_c or len(manifest.sources) != len(recipe.sources):
        return None
    sources = [f"{SOURCES}/{path}" for path in manifest.sources]
    sources[recipe.entry_source] = _unit_name(recipe)
    roots = tuple(os.path.normpath(f"{SOURCES}/{root}") for root in recipe.roots)
    return _backends.get(recipe.backend).rebuild_command(recipe._replace(roots=roots), sources)


def _unit_name(recipe: Recipe) -> str:
    return "unit" + LANGUAGES[recipe.sources[recipe.entry_source].lang].text_suffix


def _write_unit(draft: str, manifest: Manifest, recipe: Recipe) -> None:
    """Write the file that includes the captured function's source, and binds that function."""
    path = f"{SOURCES}/{manifest.sources[recipe.entry_source]}"
    with open(f"{draft}/{path}", "rb") as file:
        source = recipe.sources[recipe.entry_source]._replace(text=file.read())
    is_kernel = manifest.target == "kernel"
    requests = [glue.asked_request(manifest.name, source)]
    unit = glue.head(source, path, requests, is_kernel) + glue.bindings(source, requests)
    if not is_kernel:
        # The exported program looks for the function by the symbol that it had in the capture.
        unit = unit.replace(f"{glue.symbol_prefix(source)}_0", manifest.symbol.removeprefix("kilnjit_entry_"))
    write_tree(draft, {_unit_name(recipe): os.fsencode(unit)})
