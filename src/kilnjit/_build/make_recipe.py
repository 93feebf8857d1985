"""Makes the Recipe for some sources under some options, in the present environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from kilnjit import _backends
from kilnjit._cache.layout import SOURCES
from kilnjit._recipe import flags
from kilnjit._recipe.options import Options
from kilnjit._recipe.recipe import FEATURES, LINK_PREFIX, TEXT_FOLDER, Recipe, Source
from kilnjit._recipe.sources import Origin, backend_of
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings


def target(
    origins: Sequence[Origin], options: Options, settings: Settings, device: int | None = None
) -> tuple[str, ...]:
    return _backends.get(backend_of(origins)).choose_target(options.arch, settings, device)


def prepare(
    kind: str,
    origins: Sequence[Origin],
    texts: Sequence[bytes],
    options: Options,
    settings: Settings,
    target: tuple[str, ...],
) -> Recipe:
    if options.lineinfo or options.debug:
        origins = [_as_file(origin, options.applied_to(settings)) for origin in origins]
    backend = backend_of(origins)
    options = _backends.get(backend).expand_options(options, settings)
    return _make(options.backend or backend, kind, origins, texts, options)._replace(target=target)


def _as_file(origin: Origin, settings: Settings) -> Origin:
    """Line information must lead to a file, so source that was given as text gets one."""
    if origin.text is None:
        return origin
    from kilnjit._cache import side_files

    path = side_files.store(settings, SOURCES, origin.path, digest(origin.text), origin.path, origin.text)
    return Origin(path, origin.lang) if path else origin


class _Roots:
    """Gives each folder its link name."""

    def __init__(self) -> None:
        self.link_by_folder: dict[str, str] = {}
        self.files: list[str] = []

    def folder(self, path: str) -> str:
        return self.link_by_folder.setdefault(path, f"{LINK_PREFIX}{len(self.link_by_folder)}")

    def file(self, path: str) -> str:
        return f"{self.folder(os.path.dirname(path))}/{os.path.basename(path)}"

    def spell(self, words: Iterable[flags.Word]) -> tuple[str, ...]:
        spelled = []
        for word in words:
            path = word.path and (self.folder(word.path) if word.is_folder else self.file(word.path))
            if path and not word.is_folder:
                self.files.append(path)
            spelled.append(word.text + path)
        return tuple(spelled)


def _make(backend: str, kind: str, origins: Sequence[Origin], texts: Sequence[bytes], options: Options) -> Recipe:
    roots = _Roots()
    sources = tuple(
        Source(roots.file(origin.path) if origin.text is None else f"{TEXT_FOLDER}/{origin.path}", origin.lang, text)
        for origin, text in zip(origins, texts, strict=True)
    )
    includes = [f"-I{roots.folder(path)}" for path in options.include_dirs]
    defines = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in options.defines]
    own = [word for word in options.flags if not (word.for_host or _is_for_linker(word))]
    host = [*(word for word in options.flags if word.for_host), *options.host_flags]
    link = [*filter(_is_for_linker, (*options.flags, *options.cpp_flags)), *options.link_flags, *options.libraries]
    cpp = [word for word in options.cpp_flags if not _is_for_linker(word)]
    if cpp and backend == "host":
        own, host, cpp = cpp, [], []
    if framework := options.framework:
        includes += framework.preprocessor
        link += map(flags.Word, framework.link_flags)
    if kind not in ("shared", "executable"):
        link = []
    return Recipe(
        backend,
        kind,
        sources,
        preprocessor=(*includes, *defines),
        flags=roots.spell(own),
        host_flags=roots.spell(host),
        cpp_flags=roots.spell(cpp),
        link_flags=roots.spell(link),
        run_paths=_run_paths(link),
        roots=tuple(roots.link_by_folder),
        files=tuple(roots.files),
        std=options.std,
        features=tuple(name for name in FEATURES if getattr(options, name)),
        compiler=options.compiler,
        framework=framework,
    )


def _is_for_linker(word: flags.Word) -> bool:
    """Libraries must follow the objects that need them, wherever the user wrote them."""
    if word.for_host or word.text in ("-lineinfo", "-lto"):
        return False
    return bool(re.match(r"-[lL]|-Wl,", word.text) or re.search(r"^[^-].*\.(a|o|so[.\d]*)$", word.text + word.path))


def _run_paths(link: Sequence[flags.Word]) -> tuple[str, ...]:
    """A run path for each folder that supplies a shared library. Only these tie a key to a place."""
    names = [
        word.text[3:] if word.text[2:3] == ":" else f"lib{word.text[2:]}.so" for word in link if word.text[:2] == "-l"
    ]
    folders = [
        word.path
        for word in link
        if word.text == "-L"
        and os.path.basename(word.path) != "stubs"
        and any(".so" in name and os.path.exists(os.path.join(word.path, name)) for name in names)
    ]
    folders += (os.path.dirname(word.text) for word in link if re.match(r"/.*\.so[.\d]*$", word.text))
    return tuple(dict.fromkeys(folders))
