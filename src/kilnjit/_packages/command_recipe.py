"""Turns a compile command into a recipe, and the settings under which to build it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._build import make_recipe
from kilnjit._model import sources
from kilnjit._model.flags import Word
from kilnjit._model.options import Options
from kilnjit._model.recipe import FROM_OBJECT, ON_DEMAND, REAL_PATHS, TEXT_FOLDER, VERBATIM, Framework, Recipe, Source
from kilnjit._model.sources import Origin
from kilnjit._model.torch_install import CONDA_LINK, PYTHON_LINK, TORCH_LINK
from kilnjit._packages.command import CompileCommand, UnknownCommand, is_nvcc
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import nvcc_command, toolkits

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
    settings = _settings_for(host_compiler, settings)
    origin = Origin(command.source, command.lang)
    recipe = make_recipe.from_sources("object", [origin], [sources.read_file(origin.path)], options, settings, ())
    if REAL_PATHS in modes:
        recipe = recipe._replace(flags=(*recipe.flags, *_spelling_flags(command, recipe)))
    return recipe._replace(entries=None, framework=framework), settings


def of_object(name: str, binary: bytes, compiler: str, settings: Settings) -> tuple[Recipe, Settings]:
    """Return the recipe that lets an object from the plain compiler use other sources' on-demand kernels."""
    source = Source(f"{TEXT_FOLDER}/{name}", "c++", digest(binary).encode())
    nvcc, host_compiler = (compiler, "gcc") if is_nvcc(compiler) else ("nvcc", compiler)
    modes = (VERBATIM, FROM_OBJECT)
    recipe = Recipe("cuda", "object", (source,), entries=None, compiler=nvcc, modes=modes, attachment=binary)
    return recipe, _settings_for(host_compiler, settings)


def _settings_for(host_compiler: str, settings: Settings) -> Settings:
    kept = settings.without(*_IGNORED_VARIABLES).with_search_paths_as_gcc_reads_them()
    return kept._replace(env={**kept.env, "NVCC_CCBIN": host_compiler})


def _spelling_flags(command: CompileCommand, recipe: Recipe) -> list[str]:
    """Return the flags that make `__FILE__` spell each folder as the command did. Of two that match, the last wins."""
    maps = []
    for link, folder in sorted(recipe.links.items(), key=lambda item: len(item[1])):
        given = os.path.join(command.folders_as_given.get(folder, folder), "")
        if '"' in folder or (command.lang == "cuda" and not nvcc_command.is_plain(folder)):
            maps.append((f"{link}/", given))  # The compiler may be given the link instead.
        if given != f"{folder}/" or maps:
            maps.append((f"{folder}/", given))
    has_own_map = any("prefix-map=" in flag for flag in recipe.flags)
    if maps and (has_own_map or any("=" in old + new for old, new in maps)):
        raise UnknownCommand("kilnjit cannot keep the spelling of its paths")
    flags = [f"-fmacro-prefix-map={old}={new}" for old, new in maps]
    return nvcc_command.for_host(flags) if command.lang == "cuda" else flags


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
    links = {TORCH_LINK: torch, PYTHON_LINK: python}
    own_folders = [f"{TORCH_LINK}/include", f"{TORCH_LINK}/include/torch/csrc/api/include", PYTHON_LINK]
    # conda's build of torch keeps pybind11, and some of its own headers, beside Python's folder.
    environment = os.path.dirname(python)
    if not _has(headers, "pybind11") and _has(environment, "pybind11"):
        links[CONDA_LINK] = environment
        own_folders += [CONDA_LINK, f"{CONDA_LINK}/torch/csrc/api/include"]
    preprocessor = [word for folder in own_folders for word in ("-isystem", folder)]
    preprocessor += [word.text for word in words if re.match(_TORCH_MACRO, word.text)]
    libraries = [f"{TORCH_LINK}/lib/lib{name}.so" for name in _TORCH_LIBRARIES if _has(torch, f"lib/lib{name}.so")]
    return Framework("the torch of a command", tuple(links.items()), tuple(preprocessor), tuple(libraries))


def _through_link(word: Word, framework: Framework) -> Word:
    for link, folder in framework.links:
        if word.is_folder and f"{word.path}/".startswith(f"{folder}/"):
            return Word(word.text + link + word.path.removeprefix(folder))
    return word


def _has(folder: str, name: str) -> bool:
    return os.path.exists(f"{folder}/{name}")
