"""Reads, writes and checks the folder of a capture (a call saved for replay).

The folder holds `manifest.json`, the binary, `sources/`, and a file for each input and output.
"""

from __future__ import annotations

import json
import os
import zlib

from kilnjit import _devices
from kilnjit._model.formats import json_data
from kilnjit._model.formats.capture import (
    MANIFEST_NAME,
    READABLE_FORMATS,
    TRITON_MANIFEST_NAME,
    Blob,
    Manifest,
    from_json,
)
from kilnjit._model.formats.text_files import read_json
from kilnjit._system import scratch
from kilnjit.errors import CaptureError


def write(folder: str, manifest: Manifest) -> None:
    text = json.dumps({"format": manifest.format, **json_data.of(manifest)}, indent=1)
    scratch.write_whole(f"{folder}/{MANIFEST_NAME}", text.encode())


def read(folder: str) -> Manifest:
    """Return the manifest of a capture that kilnjit or Triton-Ascend made.

    The manifest is validated, so that no path or offset in it can point outside the capture's own files or memory.
    """
    path = f"{folder}/{MANIFEST_NAME}"
    if not os.path.exists(path):
        return _read_foreign(folder)
    data = read_json(path)
    if data.get("format") not in READABLE_FORMATS:
        problem = f"has capture format {data.get('format')!r}, but this kilnjit reads up to {READABLE_FORMATS[-1]}"
        raise CaptureError(f"{folder} {problem}. Upgrade kilnjit.")
    try:
        manifest = from_json(data)
        if any(region.memory not in _devices.for_memory(region.memory).memories for region in manifest.regions):
            raise ValueError("a memory region is in an unknown kind of memory")
        return manifest
    except (ValueError, IndexError) as error:
        raise CaptureError(f"{path} is damaged: {error}.") from None


def check_files(folder: str, manifest: Manifest) -> None:
    for blob in manifest.blobs():
        path = f"{folder}/{blob.file}"
        if not os.path.isfile(path):
            raise CaptureError(f"{path} is missing.")
        size = os.path.getsize(path)
        if size != blob.size:
            raise CaptureError(f"{path} is damaged: it has {size:,} bytes, not {blob.size:,}.")


def read_blob(folder: str, blob: Blob) -> bytes:
    with open(f"{folder}/{blob.file}", "rb") as file:
        data = file.read()
    verify_checksum(folder, blob, zlib.crc32(data))
    return data


def verify_checksum(folder: str, blob: Blob, actual: int) -> None:
    if blob.crc32 is not None and blob.crc32 != actual:
        raise CaptureError(f"{folder}/{blob.file} is damaged: it fails its checksum.")


def _read_foreign(folder: str) -> Manifest:
    """Read a capture that another tool made, or raise an error that says the folder is not a capture."""
    for platform in _devices.every():
        if manifest := platform.read_foreign_capture(folder):
            return manifest
    if not os.path.isdir(folder):
        reason = "a capture is a folder, and this is a file" if os.path.exists(folder) else "it does not exist"
        raise CaptureError(f"{folder} is not a capture: {reason}.")
    names = os.listdir(folder)
    captures = sorted(name for name in names if os.path.exists(f"{folder}/{name}/{MANIFEST_NAME}"))
    advice = f" It holds {len(captures)} capture(s): name one, such as {folder}/{captures[0]}." if captures else ""
    raise CaptureError(f"{folder} is not a capture: it has no {MANIFEST_NAME} or {TRITON_MANIFEST_NAME}.{advice}")
