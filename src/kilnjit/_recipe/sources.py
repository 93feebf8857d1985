"""A library's files, as it first read them."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit._recipe import languages
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.languages import LANGUAGES
from kilnjit._system import file_state, threads
from kilnjit._system.paths import absolute_path
from kilnjit.errors import ArgumentError, LoadError, SourceChangedError

MAX_SOURCE_BYTES = 256 << 20
UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


class Origin(NamedTuple):
    """Where a source comes from: an absolute path, or a name and its text."""

    path: str
    lang: str
    text: bytes | None = None


def backend_of(origins: Iterable[Origin]) -> str:
    """Any back end can build the host's languages beside its own."""
    names = sorted({LANGUAGES[origin.lang].backend for origin in origins} - {"host"})
    if len(names) > 1:
        raise ArgumentError(f"one library cannot have both {' and '.join(names)} source. Load them apart.")
    return names[0] if names else "host"


def from_paths(paths: object, lang: str | None) -> list[Origin]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(given, Iterable) or isinstance(given, bytes) or not (given := list(given)):
        raise ArgumentError(f"the sources must be a path or a list of paths, but got {paths!r}.")
    if any(isinstance(path, str) and "\n" in path for path in given):
        raise ArgumentError("this looks like source text, not a path. Use kilnjit.inline(source) for that.")
    origins = []
    for path in dict.fromkeys(absolute_path("a source", path) for path in given):
        if not os.path.isfile(path):
            raise LoadError(f"{path} {'is not a file' if os.path.exists(path) else 'does not exist'}.")
        if '"' in os.path.basename(path):
            raise ArgumentError(f'{path} cannot be compiled: C++ cannot include a file with " in its name.')
        if not (chosen := lang or languages.of_path(path)):
            raise ArgumentError(f"the language of {path} is not known from its suffix. Give lang={languages.listed()}.")
        origins.append(Origin(path, languages.checked(chosen)))
    return origins


def from_text(text: object, lang: str, name: str | None) -> Origin:
    if not isinstance(text, str | bytes):
        raise ArgumentError(f"the source must be text, but got {type(text).__name__}. For a file, use kilnjit.load.")
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    _check_size("the source", len(data))
    stem = re.sub(r"[^\w.+-]|^\.", "_", str(name or "inline"))[:60]
    suffix = LANGUAGES[languages.checked(lang)].text_suffix
    return Origin(stem if languages.of_path(stem) else stem + suffix, lang, data)


def _check_size(name: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise LoadError(f"{name} has {size:,} bytes. The limit for a source is {MAX_SOURCE_BYTES >> 20} MiB.")


def read_file(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            _check_size(path, status.st_size)
            data = file.read() if stat.S_ISREG(status.st_mode) else b""
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith(UTF16_MARKS):
        raise LoadError(f"{path} is saved as UTF-16, which compilers cannot read. Save it as UTF-8.")
    return data


class Sources:
    """Makes sure that all of a library's binaries come from one version of each file."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        self.origins = tuple(origins)
        self.backend = backend_of(origins)
        self.label = ", ".join(os.path.basename(origin.path) for origin in origins)
        self._texts: list[bytes] | None = None  # Set once something has been built from them.
        self._first: Artifact | None = None
        self._inputs: dict[str, str] | None = None  # Of all binaries so far, once there is more than one.
        self._lock = threads.Lock()

    @property
    def in_use(self) -> bool:
        return self._texts is not None

    def read(self) -> list[bytes]:
        texts = [read_file(origin.path) if origin.text is None else origin.text for origin in self.origins]
        self._compare(texts)
        return texts

    def peek(self) -> list[bytes]:
        """The texts in use, or else the present ones."""
        return self._texts or self.read()

    def _compare(self, texts: list[bytes]) -> None:
        for origin, old, new in zip(self.origins, self._texts or (), texts, strict=False):
            if old != new:
                raise SourceChangedError(origin.path)

    def register_build(self, texts: list[bytes], artifact: Artifact) -> None:
        """Note that a binary was built from these texts. It is refused if an earlier one saw a file otherwise."""
        with self._lock.held():
            self._compare(texts)
            self._texts = texts
            if self._first is None:  # Most libraries have one binary, and never pay for the comparison.
                self._first = artifact
                return
            if artifact.inputs == self._first.inputs and artifact.links == self._first.links:
                return  # Variants usually read the same files.
            merged, conflict = file_state.merge([self._inputs or self._first.real_inputs(), artifact.real_inputs()])
            if conflict:
                raise SourceChangedError(conflict)
            self._inputs = merged
