"""Checks and reads a library's sources, and notices if they change while the library is in use."""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit._model import languages
from kilnjit._model.artifact import Artifact
from kilnjit._model.languages import LANGUAGES
from kilnjit._system import file_state, threads
from kilnjit._system.paths import absolute_path
from kilnjit.errors import ArgumentError, LoadError, SourceChangedError

MAX_SOURCE_BYTES = 256 << 20
# Matches the characters to replace in an inline source's file name: unusual ones, and a leading dot.
_UNSAFE_IN_NAME = r"[^\w.+-]|^\."
_MAX_NAME_LENGTH = 60


class Origin(NamedTuple):
    """Where a source comes from. A file has an absolute `path`. Inline source has `text`, and a file name as `path`."""

    path: str
    lang: str
    text: bytes | None = None


class Sources:
    """Holds a library's sources, and ensures that all the library's binaries are built from the same file versions."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        self.origins = tuple(origins)
        self.backend = backend_of(origins)
        self.label = ", ".join(os.path.basename(origin.path) for origin in origins)
        self._texts: list[bytes] | None = None  # None until the first binary has been built.
        self._first_artifact: Artifact | None = None
        # Path -> version of every file that any build has read. None as long as all builds have read the same files.
        self._merged_inputs: dict[str, str] | None = None
        self._lock = threads.Lock()

    @property
    def in_use(self) -> bool:
        return self._texts is not None

    def read(self) -> list[bytes]:
        """Read the sources again. Raise SourceChangedError if they differ from the texts that are in use."""
        texts = [read_file(origin.path) if origin.text is None else origin.text for origin in self.origins]
        self._check_unchanged(texts)
        return texts

    @property
    def base_folder(self) -> str:
        """Return the folder that stored paths are relative to, so that a project can move."""
        first = self.origins[0]
        return os.path.dirname(first.path) if first.text is None else "/"

    def peek(self) -> list[bytes]:
        """Return the texts that binaries have been built from, or the current texts if there is no binary yet."""
        return self._texts or self.read()

    def register_build(self, texts: list[bytes], artifact: Artifact) -> None:
        """Record that a binary was built from these texts.

        Raise SourceChangedError if an earlier binary was built from another version of a source or a header.
        """
        with self._lock.held():
            self._check_unchanged(texts)
            self._texts = texts
            first = self._first_artifact
            if first is None:  # Most libraries have only one binary, so defer the comparison work.
                self._first_artifact = artifact
                return
            if artifact.inputs == first.inputs and artifact.links == first.links:
                return  # The binaries of one library usually depend on the same files.
            earlier_inputs = self._merged_inputs or first.real_inputs()
            merged, conflict = file_state.merge([earlier_inputs, artifact.real_inputs()])
            if conflict:
                raise SourceChangedError(conflict)
            self._merged_inputs = merged

    def _check_unchanged(self, texts: list[bytes]) -> None:
        if self._texts is None:
            return
        for origin, old, new in zip(self.origins, self._texts, texts, strict=False):
            if old != new:
                raise SourceChangedError(origin.path)


def backend_of(origins: Iterable[Origin]) -> str:
    """Return the back end that builds these sources. Every back end can build C and C++ beside its own language."""
    device_backends = sorted({LANGUAGES[origin.lang].backend for origin in origins} - {"host"})
    if len(device_backends) > 1:
        raise ArgumentError(f"one library cannot have both {' and '.join(device_backends)} source. Load each alone.")
    return device_backends[0] if device_backends else "host"


def from_paths(paths: object, lang: str | None) -> list[Origin]:
    """Check the path or paths that a user gave, and return an Origin for each distinct file."""
    given: list[object] = []
    if isinstance(paths, str | os.PathLike):
        given = [paths]
    elif isinstance(paths, Iterable) and not isinstance(paths, bytes):
        given = list(paths)
    if not given:
        raise ArgumentError(f"the sources must be a path or a list of paths, but got {paths!r}.")
    if any(isinstance(path, str) and "\n" in path for path in given):
        raise ArgumentError("this looks like source text, not a path. Use kilnjit.inline(source) for that.")
    distinct_paths = dict.fromkeys(absolute_path("a source", path) for path in given)
    return [_from_path(path, lang) for path in distinct_paths]


def from_text(text: object, lang: str, name: str | None) -> Origin:
    """Check source text that a user gave, and choose a file name for it."""
    if not isinstance(text, str | bytes):
        raise ArgumentError(f"the source must be text, but got {type(text).__name__}. For a file, use kilnjit.load.")
    data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    _check_size("the source", len(data))
    file_name = re.sub(_UNSAFE_IN_NAME, "_", str(name or "inline"))[:_MAX_NAME_LENGTH]
    language = LANGUAGES[languages.checked(lang)]
    if not languages.of_path(file_name):
        file_name += language.text_suffix
    return Origin(file_name, lang, data)


def read_file(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            _check_size(path, status.st_size)
            return file.read() if stat.S_ISREG(status.st_mode) else b""
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None


def _from_path(path: str, lang: str | None) -> Origin:
    if not os.path.exists(path):
        raise LoadError(f"{path} does not exist.")
    if not os.path.isfile(path):
        raise LoadError(f"{path} is not a file.")
    if '"' in os.path.basename(path):
        raise ArgumentError(f'{path} cannot be compiled: C++ cannot include a file with " in its name.')
    lang = lang or languages.of_path(path)
    if not lang:
        raise ArgumentError(f"the language of {path} is not known from its suffix. Give lang={languages.listed()}.")
    return Origin(path, languages.checked(lang))


def _check_size(name: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise LoadError(f"{name} has {size:,} bytes. The limit for a source is {MAX_SOURCE_BYTES >> 20} MiB.")
