"""Generates `call.h`, which describes a captured call to the C++ program that `kilnjit export` writes.

The structs in `call.h` are initialised by position, so the field order must match `runner/description.h`.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable

from kilnjit import _devices
from kilnjit._cpp.glue_text import literal
from kilnjit._model.formats.capture import Argument, Launch, Manifest
from kilnjit._sandbox.capture import folder as capture_folder

_MIN_RESULT_BYTES = 8
_NO_REGION = -1
_STRUCT_FORMATS = {"float16": "e", "float32": "f", "float64": "d", "complex64": "ff", "complex128": "dd"}
# Text that could end or extend a `//` comment: a non-ASCII or control character, a backslash, or a trigraph's `??`.
_UNSAFE_IN_COMMENT = r"[^ -~]|\\|\?\?"


def generate(folder: str, manifest: Manifest) -> str:
    binary = capture_folder.read_blob(folder, manifest.binary)
    device, grid_unit, needs_large_clusters = _devices.get(manifest.platform).exported_constants(manifest, binary)
    is_kernel = manifest.launch is not None
    has_outputs = manifest.outcome == "returned"
    lines = [
        _comment(manifest.signature),
        _comment(f"Captured on: {manifest.device}"),
        *map(_comment, manifest.notes),
        "#pragma once",
        "",
        '#include "description.h"',
        "",
        f"constexpr On kDevice = On::{device};",
        f"constexpr bool kIsKernel = {int(is_kernel)};",
        f"constexpr bool kHasOutputs = {int(has_outputs)};",
        f"constexpr const char* kBinary = {literal('./' + manifest.binary.file)};",
        f"constexpr const char* kSymbol = {literal(manifest.symbol)};",
        f"constexpr Launch kLaunch = {_launch_initializer(manifest, grid_unit)};",
        f"constexpr bool kNeedsLargeClusters = {int(needs_large_clusters)};",
        f"constexpr size_t kResultSize = {max(manifest.result.size, _MIN_RESULT_BYTES)};",
        f"constexpr const char* kResultDtype = {literal(manifest.result.dtype)};",
        f"inline const std::string kResult = {_byte_string(_expected_result(manifest))};",
        *_vector("Region", "kRegions", _region_rows(manifest)),
        *_vector("Argument", "kArguments", map(_argument_row, manifest.arguments)),
        *_vector("Output", "kOutputs", _output_rows(manifest)),
    ]
    return "\n".join(lines) + "\n"


def _launch_initializer(manifest: Manifest, grid_unit: tuple[int, ...]) -> str:
    launch = manifest.launch or Launch(grid=(0, 0, 0))
    grid = tuple(count // unit for count, unit in zip(launch.grid, grid_unit, strict=False))
    cluster = launch.cluster or (0, 0, 0)
    return _braces(grid, launch.block, launch.smem, cluster, launch.cooperative, launch.pdl)


def _expected_result(manifest: Manifest) -> bytes:
    """Return the bytes that the call should return, or no bytes if its result is not to be compared."""
    result = manifest.result
    if result.kind == "status":
        return bytes(result.size)  # A status of zero means success.
    text = manifest.returned
    if manifest.outcome != "returned" or not text:
        return b""
    if result.kind == "integer":
        integer = int({"True": 1, "False": 0}.get(text, text))
        twos_complement = (integer % 2**64).to_bytes(8, "little")
        return twos_complement[: result.size]
    struct_format = _STRUCT_FORMATS.get(result.dtype)
    if struct_format is None or "nan" in text:
        return b""
    number = complex(text)
    if result.dtype.startswith("complex"):
        return struct.pack(struct_format, number.real, number.imag)
    return struct.pack(struct_format, number.real)


def _region_rows(manifest: Manifest) -> list[str]:
    rows = []
    for region in manifest.regions:
        if region.input:
            memory = f"Memory::{region.memory}"
            row = _braces(memory, region.size, region.remainder, literal(region.input.file), literal(region.symbol))
            rows.append(f"{row},")
    return rows


def _argument_row(argument: Argument) -> str:
    description = f"{argument.type} {argument.name} {argument.shown}".strip()
    return f"{_argument_initializer(argument)},  {_comment(description)}"


def _argument_initializer(argument: Argument) -> str:
    packed = _byte_string(bytes.fromhex(argument.packed))
    is_stream = argument.kind == "stream"
    region = argument.region if argument.kind in ("address", "tensor_map") else _NO_REGION
    fields = tuple(map(_argument_initializer, argument.fields))
    return _braces(packed, is_stream, region, argument.offset, argument.map or (), fields, argument.place)


def _output_rows(manifest: Manifest) -> list[str]:
    rows = []
    for view in manifest.views:
        if view.output:
            start, size = view.span
            row = _braces(literal(view.name), literal(view.dtype), literal(view.output.file), view.region, start, size)
            rows.append(f"{row},")
    return rows


def _vector(element_type: str, name: str, rows: Iterable[str]) -> list[str]:
    indented = [f"    {row}" for row in rows]
    return [f"inline const std::vector<{element_type}> {name} = {{", *indented, "};"]


def _braces(*items: object) -> str:
    """Return a C++ initialiser list, such as `{1, true, {2, 3}}`."""
    return "{" + ", ".join(map(_initializer, items)) + "}"


def _initializer(item: object) -> str:
    if isinstance(item, tuple):
        return _braces(*item)
    if isinstance(item, bool):
        return "true" if item else "false"
    return str(item)


def _byte_string(data: bytes) -> str:
    octal_escapes = "".join(f"\\{byte:03o}" for byte in data)
    return f'std::string("{octal_escapes}", {len(data)})'


def _comment(text: str) -> str:
    return "// " + re.sub(_UNSAFE_IN_COMMENT, "_", text)
