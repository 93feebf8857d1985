"""Turns a compile command into a recipe, and the settings under which to build it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._build import make_recipe
from kilnjit._model import sources
from kilnjit._model.flags import Word
from kilnjit._model.options import Options
from kilnjit._model.recipe import ON_DEMAND, REAL_PATHS, VERBATIM, Framework, Recipe
from kilnjit._model.sources import Origin
from kilnjit._model.torch_install import PYTHON_LINK, TORCH_LINK
from kilnjit._packages.command import CompileCommand
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import toolkits

# The command already says all that these variables would say. An object is not recorded, since no run loads it.
_IGNORED_VARIABLES = ("CC", "CXX", "CUDACXX", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "KILNJIT_RECORD")
_TORCH_LIBRARIES = ("c10", "torch_cpu", "torch_python", "c10_cuda", "torch_cuda")
_TORCH_MACRO = r"-D(_GLIBCXX_USE_CXX11_ABI|TORCH_EXTENSION_NAME|TORCH_API_INCLUDE_EXTENSION_H|PYBIND11_\w+)\b"
_PIPS_FOLDER = r"/pip-(install|req-build|wheel|download)-[^/]+/"


def of(command: CompileCommand, compiler: str, settings: Settings) -> tuple[Recipe, Settings]:
    """`compiler` is the path of the command's compiler."""
    framework = _torch_in(command.flags)
    words = [_through_link(word, framework) for word in command.flags] if framework else command.flags
    nvcc, host_compiler = _compilers(command, compiler, settings)
    modes = [VERBATIM]
    if nvcc and settings.defers_kernels:
        modes.append(ON_DEMAND)
    # pip unpacks a package in a new folder each time, and deletes it afterwards. Its path would only defeat the cache.
    if not re.search(_PIPS_FOLDER, command.source):
        modes.append(REAL_PATHS)
    options = Options(
        flags=tuple(words), compiler=nvcc or compiler, backend="cuda" if nvcc else "host", modes=tuple(modes)
    )
    settings = settings.without(*_IGNORED_VARIABLES)
    settings = settings._replace(env={**settings.env, "NVCC_CCBIN": host_compiler})
    origin = Origin(command.source, command.lang)
    recipe = make_recipe.from_sources("object", [origin], [sources.read_file(origin.path)], options, settings, ())
    return recipe._replace(entries=None, framework=framework), settings


def _compilers(command: CompileCommand, compiler: str, settings: Settings) -> tuple[str, str]:
    """Return the nvcc that the build needs, or "", and the host compiler."""
    if command.lang == "cuda":
        return compiler, command.host_compiler or settings.get("NVCC_CCBIN") or "gcc"
    if command.lang == "c" or not settings.defers_kernels:
        return "", compiler
    # C++ code may pass an on-demand kernel to the CUDA runtime. Intercepting that needs the toolkit's headers.
    parents = [os.path.dirname(word.path) for word in command.flags if word.is_folder]
    roots = [re.sub(r"/targets/[^/]+$", "", parent) for parent in parents if _has(parent, "include/cuda_runtime.h")]
    found = [*(toolkits.at(root, "the command") for root in roots), *toolkits.search(settings.without("CUDACXX"))]
    return next((toolkit.nvcc[0] for toolkit in found if toolkit.nvcc), ""), compiler


def _torch_in(words: Sequence[Word]) -> Framework | None:
    """Describe the torch whose headers the flags name. It need not be the one that this process could import."""
    folders = [word.path for word in words if word.is_folder]
    headers = next((path for path in folders if path.endswith("/torch/include") and _has(path, "ATen")), None)
    python = next((path for path in folders if _has(path, "Python.h") and _has(path, "cpython")), None)
    if not (headers and python):
        return None
    torch = os.path.dirname(headers)
    own_folders = (f"{TORCH_LINK}/include", f"{TORCH_LINK}/include/torch/csrc/api/include", PYTHON_LINK)
    preprocessor = [word for folder in own_folders for word in ("-isystem", folder)]
    preprocessor += [word.text for word in words if re.match(_TORCH_MACRO, word.text)]
    libraries = [f"{TORCH_LINK}/lib/lib{name}.so" for name in _TORCH_LIBRARIES if _has(torch, f"lib/lib{name}.so")]
    links = ((TORCH_LINK, torch), (PYTHON_LINK, python))
    return Framework("the torch of a command", links, tuple(preprocessor), tuple(libraries))


def _through_link(word: Word, framework: Framework) -> Word:
    for link, folder in framework.links:
        if word.is_folder and f"{word.path}/".startswith(f"{folder}/"):
            return Word(word.text + link + word.path.removeprefix(folder))
    return word


def _has(folder: str, name: str) -> bool:
    return os.path.exists(f"{folder}/{name}")
