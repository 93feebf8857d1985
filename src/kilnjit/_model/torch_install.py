"""Locates this process's torch installation, for builds that link against torch."""

from __future__ import annotations

import os
import sys
import sysconfig

from kilnjit._model.recipe import LINK_PREFIX, Framework
from kilnjit.errors import ToolchainError

TORCH_LINK = f"{LINK_PREFIX}torch"
PYTHON_LINK = f"{LINK_PREFIX}python"
CONDA_LINK = f"{LINK_PREFIX}conda"


def localise(framework: Framework) -> Framework:
    """Return `framework` (a description of the torch to build against), updated to match this process's torch."""
    try:
        import torch
    except ImportError:
        raise ToolchainError(f"this source needs {framework.abi}, but torch is not installed.") from None

    commit = torch.version.git_version[:12]
    cxx11_abi = int(torch.compiled_with_cxx11_abi())
    python = f"{sys.implementation.cache_tag}{sys.abiflags}"
    abi = f"torch {torch.__version__} ({commit}, C++11 ABI {cxx11_abi}) on {python}"
    links = {
        TORCH_LINK: os.path.dirname(torch.__file__),
        PYTHON_LINK: sysconfig.get_path("include", "posix_prefix"),
    }
    if folder := conda_headers():
        links[CONDA_LINK] = folder
    return framework._replace(abi=abi, links=tuple(links.items()))


def conda_headers() -> str | None:
    """Return the conda environment's include folder, if torch needs it.

    conda's build of torch keeps pybind11, and some of torch's own headers, in that folder.
    """
    import torch

    torch_has_pybind11 = os.path.isdir(f"{os.path.dirname(torch.__file__)}/include/pybind11")
    is_conda = os.path.isdir(f"{sys.base_prefix}/conda-meta")
    return f"{sys.base_prefix}/include" if is_conda and not torch_has_pybind11 else None
