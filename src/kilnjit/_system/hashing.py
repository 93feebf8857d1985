"""The hash functions used for cache keys, checksums and file states."""

from __future__ import annotations

import hashlib
import json


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of(value: object) -> str:
    """Return the digest of a value's JSON form."""
    return digest(json.dumps(value, sort_keys=True).encode())
