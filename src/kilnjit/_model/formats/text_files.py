"""Reads the text files of a capture (a call saved for replay), with a limit on their size."""

from __future__ import annotations

import json
import os
from typing import Any

from kilnjit.errors import CaptureError

MAX_MANIFEST_BYTES = 256 << 20


def read_text(path: str) -> str:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_MANIFEST_BYTES:
            raise CaptureError(f"{path} is missing, or larger than {MAX_MANIFEST_BYTES >> 20} MiB.")
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError as error:
        raise CaptureError(f"{path} cannot be read: {error.strerror}.") from None


def read_json(path: str) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CaptureError(f"{path} is damaged: {error}.") from None
    if not isinstance(data, dict):
        raise CaptureError(f"{path} is damaged: it is not a JSON object.")
    return data
