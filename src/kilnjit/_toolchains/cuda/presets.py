"""Expands `cutlass=`, NVCC_PREPEND_FLAGS and NVCC_APPEND_FLAGS into ordinary options."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kilnjit._model import flags
from kilnjit._model.options import Options
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError

_TARGET_FLAG = r"--?(arch|gencode|code|gpu-architecture|gpu-code|generate-code)\b"
# nvcc reads a flag such as -DA=1,B as two macros.
_MACRO_LIST = r"-[DU]\w+(=[\w.+-]*)?(,[A-Za-z_]\w*(=[\w.+-]*)?)+"
_TOO_OLD_FOR_CUTLASS = ("98", "03", "11", "14")
_CUTLASS_DEFINES = {
    "CUTLASS_ENABLE_TENSOR_CORE_MMA": "1",
    "CUTLASS_ENABLE_SM90_EXTENDED_MMA_SHAPES": "1",
    "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED": None,
    "NDEBUG": None,
}


def with_flags(options: Options, settings: Settings) -> Options:
    # nvcc could read these variables itself. Turning them into ordinary flags makes them apply to NVRTC too.
    # Paths in them are then also treated like the paths in any other flag.
    before = flags.read(settings.words("NVCC_PREPEND_FLAGS"))
    after = flags.read(settings.words("NVCC_APPEND_FLAGS"))
    options = options._replace(flags=tuple(_normalized(before + options.flags + after)))
    return _with_cutlass(options) if options.cutlass else options


def _normalized(words: Iterable[flags.Word]) -> Iterator[flags.Word]:
    """Yield the words, with -DA,B split into -DA and -DB. Raise ArgumentError for a flag that selects a target."""
    for word in words:
        if not word.for_host and re.match(_TARGET_FLAG, word.text):
            raise ArgumentError(
                f"the flag {word.text} selects a GPU architecture. Use arch= instead, as in arch='8.0;9.0+PTX'."
            )
        if not word.for_host and re.fullmatch(_MACRO_LIST, word.text):
            option, macros = word.text[:2], word.text[2:]
            yield from (flags.Word(option + macro) for macro in macros.split(","))
        else:
            yield word


def _with_cutlass(options: Options) -> Options:
    defines = dict(_CUTLASS_DEFINES)
    if options.fast_math:
        defines["CUTLASS_USE_TANH_FOR_SIGMOID"] = "1"
    if options.debug:
        defines["CUTLASS_DEBUG_TRACE_LEVEL"] = "1"
    return options._replace(
        defines=tuple((defines | dict(options.defines)).items()),
        flags=(flags.Word("--expt-relaxed-constexpr"), *options.flags),
        host_flags=(flags.Word("-fno-strict-aliasing"), flags.Word("-fvisibility=hidden"), *options.host_flags),
        std="" if options.std.endswith(_TOO_OLD_FOR_CUTLASS) else options.std,
    )
