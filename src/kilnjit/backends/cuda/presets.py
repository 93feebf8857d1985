"""What `cutlass=`, `nccl=` and nvcc's own variables add to the options."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator

from kilnjit import flags
from kilnjit.errors import ArgumentError, ToolchainError
from kilnjit.options import Options
from kilnjit.settings import Settings

NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_CUTLASS_FOLDERS = ("include", "tools/library/include", "tools/library/src", "tools/util/include")
_CUTLASS_DEFINES = {
    "CUTLASS_ENABLE_TENSOR_CORE_MMA": "1",
    "CUTLASS_ENABLE_SM90_EXTENDED_MMA_SHAPES": "1",
    "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED": None,
    "NDEBUG": None,
}


def expand(options: Options, settings: Settings) -> Options:
    # As flags, these reach NVRTC too, and their paths are treated as any others.
    before, after = (flags.read(settings.words(name)) for name in NVCC_VARIABLES)
    options = options._replace(flags=tuple(_as_nvcc_reads(before + options.flags + after)))
    if options.cutlass:
        options = _with_cutlass(options, settings)
    if options.nccl:
        root = _root("nccl", options.nccl, ("NCCL_HOME", "NCCL_ROOT"), "nvidia/nccl", "include/nccl.h", settings)
        options = options._replace(include_dirs=(*options.include_dirs, f"{root}/include"))
    return options


def _as_nvcc_reads(words: Iterable[flags.Word]) -> Iterator[flags.Word]:
    for word in words:
        if not word.for_host and re.match(
            r"--?(arch|gencode|code|gpu-architecture|gpu-code|generate-code)\b", word.text
        ):
            raise ArgumentError(
                f"the flag {word.text} would contradict the target. Use arch=, as in arch='8.0;9.0+PTX'."
            )
        if not word.for_host and re.fullmatch(r"-[DU]\w+(=[\w.+-]*)?(,[A-Za-z_]\w*(=[\w.+-]*)?)+", word.text):
            yield from (flags.Word(word.text[:2] + macro) for macro in word.text[2:].split(","))
        else:
            yield word


def _with_cutlass(options: Options, settings: Settings) -> Options:
    variables = ("CUTLASS_PATH", "TORCHINDUCTOR_CUTLASS_DIR")
    root = _root("cutlass", options.cutlass, variables, "cutlass_library/source", "include/cutlass/cutlass.h", settings)
    defines = dict(_CUTLASS_DEFINES)
    defines |= {"CUTLASS_USE_TANH_FOR_SIGMOID": "1"} if options.fast_math else {}
    defines |= {"CUTLASS_DEBUG_TRACE_LEVEL": "1"} if options.debug else {}
    return options._replace(
        include_dirs=(*options.include_dirs, *(f"{root}/{folder}" for folder in _CUTLASS_FOLDERS)),
        defines=tuple((defines | dict(options.defines)).items()),
        flags=(flags.Word("--expt-relaxed-constexpr"), *options.flags),
        host_flags=(flags.Word("-fno-strict-aliasing"), flags.Word("-fvisibility=hidden"), *options.host_flags),
        std="" if options.std[-2:] in ("98", "03", "11", "14") else options.std,
    )


def _root(option: str, given: bool | str, variables: tuple[str, ...], wheel: str, sign: str, settings: Settings) -> str:
    named = [(f"{option}=", given)] if isinstance(given, str) else [(name, settings.get(name)) for name in variables]
    for origin, root in named:
        if root and not os.path.isfile(f"{root}/{sign}"):
            raise ToolchainError(f"{origin} names {root}, which has no {sign}.")
        if root:
            return os.path.abspath(root)
    for root in (*(f"{site or '.'}/{wheel}" for site in sys.path), "/usr", "/usr/local"):
        if os.path.isfile(f"{root}/{sign}"):
            return os.path.abspath(root)
    package = {"cutlass": "nvidia-cutlass", "nccl": "nvidia-nccl-cu13"}[option]
    raise ToolchainError(f"{sign} was not found. Run pip install {package}, set {variables[0]}, or give {option}=PATH.")
