"""The supported languages, and the back end that builds each. To add a language, add a line to LANGUAGES."""

import os
from typing import NamedTuple

from kilnjit._system.settings import DEFAULT_TIMEOUT
from kilnjit.errors import ArgumentError


class Language(NamedTuple):
    backend: str
    suffixes: tuple[str, ...]
    text_suffix: str  # A source that is given as text gets a file name with this suffix.
    timeout: float = DEFAULT_TIMEOUT
    has_kernels: bool = False  # Python can launch its kernels directly, without a host function.
    takes_gcc_pragmas: bool = True


LANGUAGES = {
    "c": Language("host", (".c",), ".c"),
    "c++": Language("host", (".cc", ".cpp", ".cxx"), ".cpp"),
    "cuda": Language("cuda", (".cu", ".cuh"), ".cu", has_kernels=True, takes_gcc_pragmas=False),
    # The timeout matches that of other Ascend JIT loaders.
    "ascend": Language("ascend", (".asc",), ".cpp", timeout=120.0),
}


def backends() -> list[str]:
    return list(dict.fromkeys(language.backend for language in LANGUAGES.values()))


def is_host(lang: str) -> bool:
    return LANGUAGES[lang].backend == "host"


def of_path(path: str) -> str | None:
    suffix = os.path.splitext(path)[1].lower()
    for name, language in LANGUAGES.items():
        if suffix in language.suffixes:
            return name
    return None


def listed() -> str:
    *others, last = map(repr, LANGUAGES)
    return f"{', '.join(others)} or {last}"


def checked(lang: object) -> str:
    if not isinstance(lang, str) or lang not in LANGUAGES:
        raise ArgumentError(f"lang needs one of {listed()}, but got {lang!r}.")
    return lang
