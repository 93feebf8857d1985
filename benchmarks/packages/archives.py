"""The pinned packages. They are fetched into .workloads/packages, unless they are there already."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from tests import workloads

FLASH = "flash-attn"
CONV = "causal-conv1d"
GSPLAT = "gsplat"
# Without these, the first two packages try to download a ready wheel.
FORCE_BUILD = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}

# Version, the end of the file's name, and sha256.
_PINS = {
    FLASH: ("2.8.3.post2", ".tar.gz", "d0f9f0b08a986cdeadbffcf5ec8b3a8f514366c68ad1853d3ab061bc83cc340b"),
    CONV: ("1.7.0", ".tar.gz", "3202758494eaa7b597ce1c282dfa188889506bfcb92cad3c407d26736bfcd32b"),
    GSPLAT: ("1.5.3", "-py3-none-any.whl", "515a3773641f5e7f7717acab6276c0b1d6dbcad087b7968ca653337c3189a982"),
}
PACKAGES = tuple(_PINS)


def archive(package: str) -> Path:
    version, ending, sha256 = _PINS[package]
    path = workloads.FOLDER / "packages" / f"{package.replace('-', '_')}-{version}{ending}"
    if not path.exists():
        kind = "--only-binary=:all:" if ending.endswith(".whl") else "--no-binary=:all:"
        download = ["download", "-q", "--no-deps", "--no-build-isolation", kind, "-d", path.parent]
        command = [sys.executable, "-m", "pip", *download, f"{package}=={version}"]
        subprocess.run(command, env=os.environ | FORCE_BUILD, check=True)
    if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
        raise RuntimeError(f"{path} is not the pinned archive. Delete it and try again.")
    return path
