"""Makes a Recipe, the full description of one build, from sources, options and the current environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from kilnjit import _toolchains
from kilnjit._cache.folders import SOURCES
from kilnjit._model import flags
from kilnjit._model.options import Options
from kilnjit._model.recipe import FEATURES, LINK_PREFIX, TEXT_FOLDER, VERBATIM, Recipe, Source
from kilnjit._model.sources import Origin, backend_of
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings

_ABSOLUTE_SHARED_LIBRARY = r"/.*\.so[.\d]*$"  # Matches "/opt/lib/libm.so.6".


def from_sources(
    kind: str,
    origins: Sequence[Origin],
    texts: Sequence[bytes],
    options: Options,
    settings: Settings,
    target: tuple[str, ...],
    *,
    links_device_code: bool = False,
) -> Recipe:
    """Return the recipe for these sources. `texts[i]` is the content of `origins[i]`.

    With `links_device_code`, a source's device code may use device code from the other sources and from libraries.
    """
    if options.lineinfo or options.debug:
        origins = [_as_file(origin, options.applied_to(settings)) for origin in origins]
    if VERBATIM not in options.modes:
        options = _toolchains.get(backend_of(origins)).expand_options(options, settings)
    is_linked = kind in ("shared", "executable") or links_device_code
    recipe = _from_options(kind, origins, texts, options, is_linked)
    if links_device_code and not recipe.is_relocatable:
        recipe = recipe._replace(flags=(*recipe.flags, "-rdc=true"))
    return recipe._replace(target=target)


def _from_options(
    kind: str, origins: Sequence[Origin], texts: Sequence[bytes], options: Options, is_linked: bool
) -> Recipe:
    """Sort the options' flags into a recipe's fields, and replace the user's folders with symlink names."""
    backend = options.backend or backend_of(origins)
    links = _Links()
    sources = tuple(
        Source(links.source(origin), origin.lang, text) for origin, text in zip(origins, texts, strict=True)
    )
    includes = [f"-I{links.folder(path)}" for path in options.include_dirs]
    defines = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in options.defines]

    compiler_flags = [word for word in options.flags if not (word.for_host or flags.is_for_linker(word))]
    host_flags = [word for word in options.flags if word.for_host]
    host_flags += options.host_flags
    cpp_flags = [word for word in options.cpp_flags if not flags.is_for_linker(word)]
    if cpp_flags and backend == "host":
        # With no device code, `cpp_flags` replaces the other compile flags.
        compiler_flags = cpp_flags
        host_flags = []
        cpp_flags = []

    # Libraries must come after the objects that need them, so move any link flags out of the compile flags.
    among_compile_flags = [word for word in (*options.flags, *options.cpp_flags) if flags.is_for_linker(word)]
    link_flags = [*among_compile_flags, *options.link_flags, *options.libraries]
    if framework := options.framework:
        includes += framework.preprocessor
        link_flags += map(flags.Word, framework.link_flags)
    if not is_linked:
        link_flags = []

    # Argument order matters: the `links.words` calls collect the folders and files that `roots` and `files` then list.
    recipe = Recipe(
        backend,
        kind,
        sources,
        preprocessor=(*includes, *defines),
        flags=links.words(compiler_flags),
        host_flags=links.words(host_flags),
        cpp_flags=links.words(cpp_flags),
        link_flags=links.words(link_flags),
        run_paths=_run_paths(link_flags),
        roots=tuple(links.link_by_folder),
        files=tuple(links.files_in_flags),
        std=options.std,
        features=tuple(name for name in FEATURES if getattr(options, name)),
        compiler=options.compiler,
        framework=framework,
        modes=options.modes,
    )
    if framework and is_linked:
        # In torch's own builds, link flags among the compile flags never reach the linker. So move them back.
        count = len(among_compile_flags)
        flags_and_ignored = (*recipe.flags, *recipe.link_flags[:count])
        recipe = recipe._replace(flags=flags_and_ignored, link_flags=recipe.link_flags[count:])
    return recipe


def _as_file(origin: Origin, settings: Settings) -> Origin:
    """Write an inline source to a file in the cache, because debug line information must refer to a real file."""
    if origin.text is None:
        return origin
    from kilnjit._cache import side_files

    path = side_files.store(settings, SOURCES, origin.path, digest(origin.text), origin.path, origin.text)
    return Origin(path, origin.lang) if path else origin


class _Links:
    """Replaces the user's folders in paths with symlink names (`_kj0`, `_kj1`, ...), numbered in order of first use."""

    def __init__(self) -> None:
        self.link_by_folder: dict[str, str] = {}
        self.files_in_flags: list[str] = []

    def folder(self, path: str) -> str:
        return self.link_by_folder.setdefault(path, f"{LINK_PREFIX}{len(self.link_by_folder)}")

    def file(self, path: str) -> str:
        return f"{self.folder(os.path.dirname(path))}/{os.path.basename(path)}"

    def source(self, origin: Origin) -> str:
        return self.file(origin.path) if origin.text is None else f"{TEXT_FOLDER}/{origin.path}"

    def words(self, words: Iterable[flags.Word]) -> tuple[str, ...]:
        rewritten = []
        for word in words:
            if not word.path:
                path = ""
            elif word.is_folder:
                path = self.folder(word.path)
            else:
                path = self.file(word.path)
                self.files_in_flags.append(path)
            rewritten.append(word.text + path)
        return tuple(rewritten)


def _run_paths(link_flags: Sequence[flags.Word]) -> tuple[str, ...]:
    """Return the folders of the linked shared libraries, for the rpath. These absolute paths are in the cache key."""
    libraries = [flags.library_file_name(word.text) for word in link_flags if word.text.startswith("-l")]
    shared_libraries = [name for name in libraries if ".so" in name]
    folders = []
    for word in link_flags:
        is_search_folder = word.text == "-L" and os.path.basename(word.path) != "stubs"
        if is_search_folder and any(os.path.exists(os.path.join(word.path, name)) for name in shared_libraries):
            folders.append(word.path)
    folders += [os.path.dirname(word.text) for word in link_flags if re.match(_ABSOLUTE_SHARED_LIBRARY, word.text)]
    return tuple(dict.fromkeys(folders))
