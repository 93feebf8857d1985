"""Finds NVIDIA's libraries, such as cuBLAS, in installed pip wheels, and suggests the wheel for a missing library."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from kilnjit._toolchains.cuda import toolkits

# Wheel name -> (its libraries, a pattern for the start of its headers' names).
_WHEELS = {
    "nvidia-cublas": ("cublas cublasLt nvblas", "cublas|nvblas"),
    "nvidia-cufft": ("cufft cufftw", "cufft"),
    "nvidia-curand": ("curand", "curand"),
    "nvidia-cusolver": ("cusolver cusolverMg", "cusolver"),
    "nvidia-cusparselt": ("cusparseLt", "cusparseLt"),
    "nvidia-cusparse": ("cusparse", "cusparse"),
    "nvidia-npp": ("nppc nppial nppicc nppidei nppif nppig nppim nppist nppisu nppitc npps", "npp"),
    "nvidia-nvjpeg": ("nvjpeg", "nvjpeg"),
    "nvidia-cufile": ("cufile", "cufile"),
    "nvidia-nvjitlink": ("nvJitLink", "nvJitLink"),
    "nvidia-nvtx": ("nvtx3interop", "nvtx3/"),
    "nvidia-cuda-nvrtc": ("nvrtc", "nvrtc"),
    "nvidia-cuda-cupti": ("cupti", "cupti"),
    "nvidia-cuda-profiler-api": ("", "cuda_profiler_api"),
    "nvidia-cudnn": ("cudnn", "cudnn"),
    "nvidia-nccl": ("nccl", "nccl"),
}
# These wheels are not part of the toolkit. In every CUDA version, each has its own folder and a suffix like -cu13.
_SEPARATE = ("cudnn", "nccl", "cusparselt")
# From this CUDA version on, the toolkit's wheels share one folder, and their names have no suffix such as -cu12.
_FIRST_MERGED_VERSION = 13
LIBRARIES = {library: wheel for wheel, (libraries, _) in _WHEELS.items() for library in libraries.split()}

# These capture the name of the missing file in a linker's or a compiler's error.
_MISSING_LIBRARY = r"(?:cannot find|unable to find library|library not found:) (?:-l)?(\w+)"
_MISSING_HEADER = r"""(?:fatal error: '?|open source file ")([\w/]+\.h\w*)"""


def roots(major: int | None = None) -> list[str]:
    """Return the root folders of NVIDIA's wheels for CUDA version `major`, or for all versions if `major` is None."""
    found = []
    for site in toolkits.sites_with_wheels():
        for name in sorted(os.listdir(f"{site}/nvidia")):
            if major is None:
                is_wanted = True
            elif re.fullmatch(r"cu\d+", name):
                is_wanted = name == f"cu{major}"
            else:
                is_wanted = name in _SEPARATE or major < _FIRST_MERGED_VERSION
            if is_wanted and not name.startswith("_"):
                found.append(f"{site}/nvidia/{name}")
    return found


def missing_libraries(log: str) -> list[str]:
    return [name for name in re.findall(_MISSING_LIBRARY, log) if name in LIBRARIES]


def versioned_file(library: str, folders: Iterable[str]) -> str | None:
    """Find a file such as libcublas.so.13. Wheels lack the libcublas.so that -lcublas would need."""
    for folder in filter(os.path.isdir, folders):
        for name in sorted(os.listdir(folder)):
            if re.fullmatch(rf"lib{library}\.so\.\d+", name):
                return f"{folder}/{name}"
    return None


def advice(log: str, major: int) -> str:
    """If the log reports a missing NVIDIA header or library, say which wheel to install. Otherwise return ""."""
    missing = [(f"lib{library}", LIBRARIES[library]) for library in missing_libraries(log)]
    for header in re.findall(_MISSING_HEADER, log):
        missing += [(header, wheel) for wheel, (_, pattern) in _WHEELS.items() if re.match(pattern, header)]
    if not missing:
        return ""
    what, wheel = missing[0]
    if wheel.removeprefix("nvidia-") in _SEPARATE or major < _FIRST_MERGED_VERSION:
        wheel += f"-cu{major}"
    return f"{what} is in NVIDIA's wheel: pip install {wheel}"
