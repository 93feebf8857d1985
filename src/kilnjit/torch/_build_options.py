"""Chooses the build options that give the same result as torch.utils.cpp_extension."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._cache.store import Store
from kilnjit._model import flags
from kilnjit._model.options import Options
from kilnjit._model.recipe import Framework
from kilnjit._model.torch_install import CONDA_LINK, PYTHON_LINK, TORCH_LINK, conda_headers, localise
from kilnjit._system import settings
from kilnjit._toolchains.cuda import targets, toolchain
from kilnjit.errors import ToolchainError

_NVCC_FLAGS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
]
# nvcc's flags that choose GPUs, such as "-arch=sm_80" and "-gencode". The second group is the value, if it is attached.
_TARGET_FLAG = r"--?(arch|gpu-architecture|code|gpu-code|gencode|generate-code)(?:=(.+))?"


def with_torch(options: Options, name: str | None, cuda: bool) -> Options:
    """Add torch's headers, libraries and flags. `name` is the module's name, or None for a standalone program."""
    import torch

    if cuda and torch.version.hip:
        raise ToolchainError("this torch is built for ROCm, and kilnjit does not translate CUDA source for it.")
    folder = f"{os.path.dirname(torch.__file__)}/lib"
    libraries = ["c10", "torch_cpu", "torch"]
    if name:
        libraries.append("torch_python")
    if cuda:
        libraries += [item for item in ("c10_cuda", "torch_cuda") if os.path.exists(f"{folder}/lib{item}.so")]
    headers = [f"{TORCH_LINK}/include", f"{TORCH_LINK}/include/torch/csrc/api/include", PYTHON_LINK]
    if conda_headers():
        headers += CONDA_LINK, f"{CONDA_LINK}/torch/csrc/api/include"
    preprocessor = [word for path in headers for word in ("-isystem", path)]
    preprocessor.append(f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}")
    if name:
        preprocessor += [f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    # Up to torch 2.8, an extension needs these macros to share pybind11's types with torch.
    for part in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if (value := getattr(torch._C, f"_PYBIND11_{part}", None)) is not None:
            preprocessor.append(f'-DPYBIND11_{part}="{value}"')
    link = [f"-L{TORCH_LINK}/lib", *(f"-l{item}" for item in libraries)]
    # Only a standalone program needs a run path. For an extension, torch's libraries are already loaded.
    if not name:
        link += ["-Xlinker", f"-rpath={folder}"]
    return options._replace(
        framework=localise(Framework("torch", (), tuple(preprocessor), tuple(link))),
        std="c++17" if torch.__version__ < "2.12" else "c++20",
        flags=(*flags.read(_NVCC_FLAGS if cuda else []), *options.flags),
        backend="cuda" if cuda else "",
    )


def split_targets(cuda_flags: Sequence[str]) -> tuple[list[str], str]:
    """Remove nvcc's GPU selection flags. Return the other flags, and kilnjit's `arch=` option for the same GPUs.

    If no flag selects a GPU, the GPUs come from TORCH_CUDA_ARCH_LIST.
    """
    kept = []
    values: dict[str, list[str]] = {"virtual": [], "code": []}
    rest = iter(cuda_flags)
    for flag in rest:
        if match := re.fullmatch(_TARGET_FLAG, flag):
            value = (match[2] or next(rest, "")).rpartition("code=")[2]
            values["virtual" if "arch" in match[1] else "code"] += re.findall(r"[\w-]+", value)
        else:
            kept.append(flag)
    if any(name.startswith("lto_") for name in values["virtual"] + values["code"]):
        # torch never links device code across files, so link-time optimisation would have nothing to add.
        kept = [flag for flag in kept if flag not in ("-dlto", "--dlink-time-opt")]
    names = values["code"]
    has_code_flag = any(re.match(r"--?(gpu-)?code", flag) for flag in cuda_flags)
    if not has_code_flag:
        names += [target for name in values["virtual"] for target in _targets_of_arch(name)]
    chosen = [name.replace("lto_", "sm_") for name in names]
    return kept, ";".join(chosen) or targets.as_torch_means(settings.read().get("TORCH_CUDA_ARCH_LIST"))


def _targets_of_arch(name: str) -> list[str]:
    """Return the targets that nvcc builds for `-arch=name` without a `-code` flag."""
    if name not in ("all", "all-major"):
        return [f"{name}+PTX" if name.startswith("sm_") else name]
    environment = settings.read()
    known = sorted(toolchain.find_nvcc(environment, Store(environment).cached_probe).targets)
    majors = [number for number in known if number % 10 == 0]
    chosen = known if name == "all" else sorted({known[0], *majors})
    return [f"sm_{number}+PTX" if number == majors[-1] else f"sm_{number}" for number in chosen]
