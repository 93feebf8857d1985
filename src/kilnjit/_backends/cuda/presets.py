"""The flags that `cutlass=` and nvcc's own variables add to the options."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kilnjit._recipe import flags
from kilnjit._recipe.options import Options
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError

_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_CUTLASS_DEFINES = {
    "CUTLASS_ENABLE_TENSOR_CORE_MMA": "1",
    "CUTLASS_ENABLE_SM90_EXTENDED_MMA_SHAPES": "1",
    "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED": None,
    "NDEBUG": None,
}


def with_flags(options: Options, settings: Settings) -> Options:
    # As flags, these reach NVRTC too, and their paths are treated as any others.
    before, after = (flags.read(settings.words(name)) for name in _FLAG_VARIABLES)
    options = options._replace(flags=tuple(_as_nvcc_reads(before + options.flags + after)))
    if options.cutlass:
        options = _with_cutlass(options)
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


def _with_cutlass(options: Options) -> Options:
    defines = dict(_CUTLASS_DEFINES)
    defines |= {"CUTLASS_USE_TANH_FOR_SIGMOID": "1"} if options.fast_math else {}
    defines |= {"CUTLASS_DEBUG_TRACE_LEVEL": "1"} if options.debug else {}
    return options._replace(
        defines=tuple((defines | dict(options.defines)).items()),
        flags=(flags.Word("--expt-relaxed-constexpr"), *options.flags),
        host_flags=(flags.Word("-fno-strict-aliasing"), flags.Word("-fvisibility=hidden"), *options.host_flags),
        std="" if options.std[-2:] in ("98", "03", "11", "14") else options.std,
    )
