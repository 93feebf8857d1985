"""The languages, and which back end builds each. A new back end is a folder of `backends/` and a line here."""

from __future__ import annotations

import os
from typing import NamedTuple

from kilnjit.errors import ArgumentError
from kilnjit.settings import DEFAULT_TIMEOUT


class Language(NamedTuple):
    backend: str
    suffixes: tuple[str, ...]
    text_suffix: str  # For source that is given as text.
    timeout: float = DEFAULT_TIMEOUT


LANGUAGES = {
    "c": Language("host", (".c",), ".c"),
    "c++": Language("host", (".cc", ".cpp", ".cxx"), ".cpp"),
    "cuda": Language("cuda", (".cu", ".cuh"), ".cu"),
    "ascend": Language("ascend", (".asc",), ".cpp", timeout=120.0),  # As in the loaders that its users know.
}


def backends() -> list[str]:
    return list(dict.fromkeys(language.backend for language in LANGUAGES.values()))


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
