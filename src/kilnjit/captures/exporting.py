"""`kilnjit export`: a capture as a C++ program with a Makefile, which needs neither Python nor kilnjit."""

from __future__ import annotations

import operator
import os
import re
import shlex
import shutil
import struct
from collections.abc import Iterable, Iterator

import kilnjit
from kilnjit import parcels, scratch
from kilnjit.backends import glue
from kilnjit.backends.cuda import clusters, nvcc, targets
from kilnjit.backends.glue import literal
from kilnjit.captures import manifest as manifests
from kilnjit.captures import transfer
from kilnjit.captures.manifest import SOURCES, Argument, Launch, Manifest
from kilnjit.captures.replaying import is_within
from kilnjit.errors import ArgumentError, CaptureError
from kilnjit.languages import LANGUAGES
from kilnjit.recipe import Recipe, with_real_paths

_PACKAGE = os.path.dirname(kilnjit.__file__)


def export(folder: str, output: str) -> None:
    manifest = manifests.read(folder)
    if manifest.recipe is None:
        raise CaptureError("a Triton-Ascend capture has no outputs to check. Run it with kilnjit replay.")
    manifests.check_files(folder, manifest)
    if is_within(output, folder) or (os.path.lexists(output) and (not os.path.isdir(output) or os.listdir(output))):
        raise ArgumentError(f"{output} must be a new or empty folder, outside the capture.")
    try:
        with scratch.drafting(output) as draft:
            _write(folder, manifest, manifest.recipe, draft)
    except OSError as error:
        raise CaptureError(f"{output} cannot be written: {error}.") from None


def _write(folder: str, manifest: Manifest, recipe: Recipe, draft: str) -> None:
    shutil.copytree(f"{_PACKAGE}/captures/runner", draft, copy_function=shutil.copyfile)
    os.chmod(draft, 0o755)
    shutil.copytree(f"{_PACKAGE}/include", f"{draft}/include", copy_function=shutil.copyfile)
    if os.path.isdir(f"{folder}/{SOURCES}"):
        parcels.write_tree(f"{draft}/{SOURCES}", dict(_tree(f"{folder}/{SOURCES}")))
    for blob in manifest.blobs():
        transfer.copy(folder, blob, draft)
    parcels.write_tree(draft, {"call.h": "\n".join(_description(manifest, _cluster(folder, manifest))).encode()})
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
    return clusters.required(manifests.read_blob(folder, manifest.binary), manifest.symbol)


def _description(manifest: Manifest, cluster: clusters.Cluster) -> Iterator[str]:
    def argument(item: Argument) -> str:
        region = item.region if item.kind in ("address", "tensor_map") else -1
        row = _braces(_bytes(bytes.fromhex(item.packed)), item.kind == "stream", region, item.offset, item.map or ())
        return f"{row},  {_comment(f'{item.type} {item.name} {item.shown}'.strip())}"

    device = "npu" if manifest.target == "npu_host" else "host" if manifest.device == "host" else "gpu"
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
    languages = {source.lang for source in recipe.sources}
    if (
        recipe.backend not in ("host", "cuda")
        or recipe.framework
        or len(manifest.sources) != len(recipe.sources)
        or ("c" in languages and len(languages) > 1)
    ):
        yield "rebuild:"
        yield "\t$(error only C or C++ or CUDA source with no torch can be rebuilt here. Use kilnjit replay --source)"
        return
    paths, is_kernel = [f"{SOURCES}/{path}" for path in manifest.sources], manifest.target == "kernel"
    with open(f"{draft}/{paths[recipe.home]}", "rb") as file:
        source = recipe.sources[recipe.home]._replace(text=file.read())
    requests = [glue.asked_request(manifest.name, source)]
    unit = glue.head(source, paths[recipe.home], requests, is_kernel) + glue.bindings(source, requests)
    if not is_kernel:  # The program finds the function by the symbol that it had.
        unit = unit.replace(f"{glue.symbol_prefix(source)}_0", manifest.symbol.removeprefix("kilnjit_entry_"))
    paths[recipe.home] = "unit" + LANGUAGES[source.lang].text_suffix
    parcels.write_tree(draft, {paths[recipe.home]: os.fsencode(unit)})

    anchors = recipe._replace(roots=tuple(os.path.normpath(f"{SOURCES}/{root}") for root in recipe.roots)).anchors
    own = with_real_paths((*recipe.preprocessor, *recipe.flags), anchors)
    host = with_real_paths((*recipe.host_flags, *recipe.cpp_flags), anchors)
    link, fast = with_real_paths(recipe.link_flags, anchors), "fast_math" in recipe.features
    words = ["-O3", f"-std={recipe.std or ('gnu17' if source.lang == 'c' else 'c++17')}", "-Iinclude", *own]
    if recipe.backend == "cuda":
        words += *targets.gencodes(recipe.target, False), "-lineinfo", *["--use_fast_math"] * fast, *nvcc.for_host(host)
        words += ["-fatbin", "--no-compress"] if is_kernel else ["-shared", "-Xcompiler=-fPIC", *nvcc.for_linker(link)]
        words += paths
    else:
        words += "-g", "-fPIC", "-shared", *["-ffast-math"] * fast, *host
        words += "-x", source.lang, *paths, "-x", "none", *link
    compiler = "$(NVCC)" if recipe.backend == "cuda" else "$(CXX)"
    yield "# Builds the binary again from sources/, with line information. FLAGS adds to the flags."
    yield "rebuild: replay"
    yield f"\t{compiler} {_command([*words, '-o', manifest.binary.file])} $(FLAGS)"
