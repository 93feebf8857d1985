"""Translates a recipe (the description of one build), whose flags are written for nvcc, into NVRTC's options."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from kilnjit._model.recipe import Recipe
from kilnjit._toolchains.cuda.nvcc_command import standard_flag
from kilnjit._toolchains.cuda.tools import TOOLKIT_LINK, Nvrtc
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import Workspace

# Replacements for the standard headers, which NVRTC lacks.
STDLIB = f"{PACKAGE_LINK}/_toolchains/cuda/nvrtc/stdlib"

# nvcc flags that do not affect device code, or that request NVRTC's default behaviour.
_IGNORED = (
    r"-O\d|-g|-Wall|-Wextra|--?(expt-)?(relaxed-constexpr|extended-lambda)|-Wno-deprecated-(gpu-targets|declarations)"
    r"|--?forward-unknown\S*|-m64|--?allow-unsupported-compiler|--?no-compress|--?res(ource)?-usage|-c|-cubin"
)
# Flags that are ignored along with their value, as in `--threads 4` or `--threads=4`.
_IGNORED_WITH_VALUE = (
    r"-ccbin|--compiler-bindir|-t|--threads|-m|--machine|--optimize|-x|--x|--?cudart|--?cudadevrt|--?compress-mode"
    r"|-X(fatbin|linker|nvlink|archive)|--(fatbin|linker|nvlink|archive)-options"
)
# Flags that are kept, and whose value may be the next word, as in `-maxrregcount 64`.
_KEPT_WITH_VALUE = r"-Xptxas|--ptxas-options|--?maxrregcount|--?diag-suppress|--?std|-include|-isystem"


def for_recipe(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace) -> list[str]:
    """Return NVRTC's options for the recipe. The first option is always -arch."""
    given = [*recipe.preprocessor, *recipe.flags]
    translated = [workspace.spell(flag) for flag in _translate(given)]
    standards = [flag for flag in translated if re.match(r"--?std=", flag)]
    system_flags = [workspace.spell(f"-I{folder}") for flag, folder in itertools.pairwise(given) if flag == "-isystem"]

    flags = [
        f"-arch=sm_{recipe.target[0]}",
        standards[-1] if standards else standard_flag(recipe),
        "-default-device",  # Headers written for nvcc often have helpers without __device__.
        "--device-int128",
    ]
    if nvrtc.version >= [12, 9]:
        flags.append("--no-cache")  # Otherwise NVRTC would initialise the CUDA driver, to use the driver's cache.
    flags.append("--ptxas-options=-v")
    if "fast_math" in recipe.features:
        flags.append("--use_fast_math")
    if recipe.has_line_info:
        flags.append("-lineinfo")
    flags.append(f"-I{PACKAGE_LINK}/include")
    flags += [flag for flag in translated if flag not in standards and flag not in system_flags]

    # NVRTC has no -isystem. To match nvcc's search order, list the -isystem folders after the -I and CPATH folders.
    last_folders = [
        *workspace.settings.folders("CPATH"),
        *(flag.removeprefix("-I") for flag in system_flags),
        *workspace.settings.folders("CPLUS_INCLUDE_PATH"),
        *(f"{TOOLKIT_LINK}{index}" for index in range(len(nvrtc.includes))),
        STDLIB,
    ]
    return flags + [f"-I{folder}" for folder in last_folders]


def _translate(flags: Sequence[str]) -> Iterator[str]:
    """Translate nvcc's flags for NVRTC. A flag and its value become one word.

    Any other flag is passed through. If NVRTC rejects that flag, compiler="auto" falls back to nvcc.
    """
    rest = iter(flags)
    for flag in rest:
        name, _, value = flag.partition("=")
        if not value and re.fullmatch(f"{_KEPT_WITH_VALUE}|{_IGNORED_WITH_VALUE}", name):
            value = next(rest, "")
        if re.fullmatch(f"{_IGNORED}|{_IGNORED_WITH_VALUE}", name):
            continue
        if name in ("-Xptxas", "--ptxas-options"):
            yield from (f"--ptxas-options={part}" for part in value.split(",") if part not in ("-v", "--verbose"))
        elif name == "-isystem":
            yield f"-I{value}"
        elif re.fullmatch(_KEPT_WITH_VALUE, name):
            yield f"{name}={value}"
        else:
            yield flag
