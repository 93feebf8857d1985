"""Recognises *trusted* headers, from libraries that are written to behave the same under NVRTC and nvcc."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from kilnjit._system import file_state
from kilnjit._toolchains.cuda.tools import TOOLKIT_LINK
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import Workspace

# Each library's folder name, and a file whose presence confirms that the folder is that library.
_LANDMARKS = {
    "cutlass": "cutlass.h",
    "cute": "config.hpp",
    "cub": "version.cuh",
    "thrust": "version.h",
    "cuda": "std/version",
    "nv": "target",
}
_TOOLKIT_LANDMARK = "cuda_runtime_api.h"
# NVIDIA's headers have one of these words near the top. A user's own header in an NVIDIA folder does not.
_NOTICES = (b"NVIDIA", b"LLVM", b"automatically generated")
_NOTICE_BYTES = 2048
# The only trusted header of the DeepGEMM library. It tests for NVRTC just to choose __host__ or __device__.
_DEEP_GEMM_HEADER = "/deep_gemm/common/compile.cuh"


def other_headers(workspace: Workspace) -> Iterator[str]:
    """Yield the real path of each untrusted header that NVRTC has read."""
    for path in sorted(workspace.observation().read):
        link, _, _ = path.partition("/")
        if link == PACKAGE_LINK:
            continue
        real = workspace.real(path)
        is_toolkits = link.startswith(TOOLKIT_LINK)
        if is_toolkits and _is_in_cccl(path):
            continue
        if os.path.isfile(real) and not (_has_notice(real) if is_toolkits else _is_trusted(real)):
            yield real


def _is_in_cccl(path: str) -> bool:
    """Say whether a header is in CCCL, by path alone: CCCL has too many files to open, and some lack _NOTICES."""
    parts = path.split("/")[1:]
    if parts[0] == "cccl":
        parts = parts[1:]
    return len(parts) > 1 and parts[0] in ("cuda", "cub", "thrust", "nv")


@file_state.by_stamp
def _is_trusted(path: str) -> bool:
    return path.endswith(_DEEP_GEMM_HEADER) or (_is_in_library(path.split("/")) and _has_notice(path))


def _is_in_library(parts: Sequence[str]) -> bool:
    for end in range(len(parts) - 1, 0, -1):
        folder = "/".join(parts[:end])
        landmark = _LANDMARKS.get(parts[end - 1])
        if landmark and os.path.exists(f"{folder}/{landmark}"):
            return True
        is_toolkits = end == len(parts) - 1 or parts[end] in ("crt", "cooperative_groups")
        if is_toolkits and os.path.exists(f"{folder}/{_TOOLKIT_LANDMARK}"):
            return True
    return False


@file_state.by_stamp
def _has_notice(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(_NOTICE_BYTES)
    return any(notice in start for notice in _NOTICES)
