"""A capture's folder: `manifest.json`, the binary, `sources/`, and a file for each input and output."""

from __future__ import annotations

import json
import os
import zlib

from kilnjit import _backends
from kilnjit._formats import json_codec
from kilnjit._formats.capture import FORMAT, MANIFEST_NAME, TRITON_MANIFEST_NAME, Blob, Manifest, from_json
from kilnjit._formats.text_files import read_json
from kilnjit._system import scratch
from kilnjit.errors import CaptureError


def write(folder: str, manifest: Manifest) -> None:
    scratch.write_whole(
        f"{folder}/{MANIFEST_NAME}", json.dumps({"format": FORMAT, **json_codec.dump(manifest)}, indent=1).encode()
    )


def read(folder: str) -> Manifest:
    """A capture of kilnjit's or of Triton-Ascend's, checked so that nothing in it leads outside its files or memory."""
    if not os.path.exists(f"{folder}/{MANIFEST_NAME}"):
        return _read_foreign(folder)
    data = read_json(f"{folder}/{MANIFEST_NAME}")
    if data.get("format") != FORMAT:
        raise CaptureError(
            f"{folder} has capture format {data.get('format')!r}, but this kilnjit reads {FORMAT}. Upgrade it."
        )
    try:
        return from_json(data)
    except (ValueError, IndexError) as error:
        raise CaptureError(f"{folder}/{MANIFEST_NAME} is damaged: {error}.") from None


def _read_foreign(folder: str) -> Manifest:
    for backend in _backends.every():
        if manifest := backend.read_foreign_capture(folder):
            return manifest
    names = os.listdir(folder) if os.path.isdir(folder) else []
    captures = sorted(name for name in names if os.path.exists(f"{folder}/{name}/{MANIFEST_NAME}"))
    advice = f" It holds {len(captures)}: name one, such as {folder}/{captures[0]}." if captures else ""
    raise CaptureError(f"{folder} is not a capture: it has no {MANIFEST_NAME} or {TRITON_MANIFEST_NAME}.{advice}")


def check_files(folder: str, manifest: Manifest) -> None:
    for blob in manifest.blobs():
        path = f"{folder}/{blob.file}"
        if not os.path.isfile(path):
            raise CaptureError(f"{path} is missing.")
        if os.path.getsize(path) != blob.size:
            raise CaptureError(f"{path} is damaged: it has {os.path.getsize(path):,} bytes, not {blob.size:,}.")


def read_blob(folder: str, blob: Blob) -> bytes:
    with open(f"{folder}/{blob.file}", "rb") as file:
        data = file.read()
    check_sum(folder, blob, zlib.crc32(data))
    return data


def check_sum(folder: str, blob: Blob, found: int) -> None:
    if blob.crc32 not in (None, found):
        raise CaptureError(f"{folder}/{blob.file} is damaged: it fails its checksum.")
