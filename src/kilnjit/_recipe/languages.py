"""The languages, and which back end builds each. A new back end is a folder of `_backends/` and a line here."""

import os
from typing import NamedTuple

from kilnjit._system.settings import DEFAULT_TIMEOUT
from kilnjit.errors import ArgumentError


class Language(NamedTuple):
    backend: str
    suffixes: tuple[str, ...]
    text_suffix: str  # For source that is given as text.
    timeout: float = DEFAULT_TIMEOUT
    has_kernels: bool = False  # Python can launch its kernels directly, without a host function.
    takes_gcc_pragmas: bool = True
    embeds_parameter_names: bool = False  # Its libraries can be loaded without their source, so they carry the names.


LANGUAGES = {
    "c": Language("host", (".c",), ".c"),
    "c++": Language("host", (".cc", ".cpp", ".cxx"), ".cpp"),
    "cuda": Language("cuda", (".cu", ".cuh"), ".cu", has_kernels=True, takes_gcc_pragmas=False),
    # The loaders that Ascend's users know have this timeout.
    "ascend": Language("ascend", (".asc",), ".cpp", timeout=120.0, embeds_parameter_names=True),
}


def backends() -> list[str]:
    return list(dict.fromkeys(language.backend for language in LANGUAGES.values()))


def is_host(lang: str) -> bool:
    return LANGUAGES[lang].backend == "host"


def of_path(path: str) -> str | None:
    suffix = os.path.splitext(path)[1].lower()
    return next((name for name, language in LANGUAGES.items() if suffix in language.suffixes), None)


def listed() -> str:
    *first, last = map(repr, LANGUAGES)
    return f"{', '.join(first)} or {last}"


def checked(lang: object) -> str:
    if not isinstance(lang, str) or lang not in LANGUAGES:
        raise ArgumentError(f"lang needs one of {listed()}, but got {lang!r}.")
    return lang
