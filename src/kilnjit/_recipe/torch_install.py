"""Describes the torch that this process has, for builds that link with it."""

from __future__ import annotations

import os
import sys
import sysconfig

from kilnjit._recipe.recipe import LINK_PREFIX, Framework
from kilnjit.errors import ToolchainError

TORCH_LINK, PYTHON_LINK = f"{LINK_PREFIX}torch", f"{LINK_PREFIX}python"
CONDA_LINK = f"{LINK_PREFIX}conda"


def localise(framework: Framework) -> Framework:
    """As it is with this process's torch."""
    try:
        import torch
    except ImportError:
        raise ToolchainError(f"this source needs {framework.abi}, but torch is not installed.") from None

    build = f"{torch.__version__} ({torch.version.git_version[:12]}, C++11 ABI {torch.compiled_with_cxx11_abi():d})"
    abi = f"torch {build} on {sys.implementation.cache_tag}{sys.abiflags}"
    links = {TORCH_LINK: os.path.dirname(torch.__file__), PYTHON_LINK: sysconfig.get_path("include", "posix_prefix")}
    if folder := conda_headers():
        links[CONDA_LINK] = folder
    return framework._replace(abi=abi, links=tuple(links.items()))


def conda_headers() -> str | None:
    """conda's torch has pybind11, and some of its own headers, in the environment's include folder."""
    import torch

    has_own = os.path.isdir(f"{os.path.dirname(torch.__file__)}/include/pybind11")
    is_conda = os.path.isdir(f"{sys.base_prefix}/conda-meta")
    return f"{sys.base_prefix}/include" if is_conda and not has_own else None
