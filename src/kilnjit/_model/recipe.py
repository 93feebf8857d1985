"""Defines the Recipe, which holds everything that a build is made from, as frozen data.

These classes are named tuples and not dataclasses. Importing `dataclasses` would make a warm start 50% slower.
"""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kilnjit._model import languages
from kilnjit._model.flags import Word, is_for_linker
from kilnjit._system.hashing import digest, digest_of

# A cache key must hold no absolute path, so a Recipe names the user's folders by number: "_kj0" stands for `roots[0]`,
# "_kj1" for `roots[1]`, and so on. The folder in which the compiler runs has a symbolic link with each of these names.
LINK_PREFIX = "_kj"
LINK = r"_kj[a-z]*\d*"  # Matches a link's name, such as "_kj0" or "_kjtorch".
TEXT_FOLDER = "_kjtext"  # A source that was given as text is written to this folder of the workspace.

DEVICE_CODE = "cubin"  # A binary of kernels alone, for any device. The API and stored files use this spelling.
KINDS = ("object", "shared", "executable", DEVICE_CODE, "ptx")
STAGE = "stage"  # The kind of the files that one stage of a build makes. Users cannot ask for it.
FEATURES = ("fast_math", "lineinfo", "debug", "lto")
# kilnjit itself adds this feature to device code that is one part of a device link, or that is never loaded.
UNLINKED = "unlinked"
# With this flag, a link drops the code that no bound function can reach.
DROP_UNREACHABLE = "-Wl,--gc-sections"
# An extension's C++ flags start with this one, since torch optimises only when it is asked to.
NO_OPTIMISATION = "-O0"
_RELOCATABLE_FLAGS = ("-rdc", "-rdc=true", "--relocatable-device-code", "--relocatable-device-code=true", "-dc")
_TORCH_FILE_NAMES = {"c++": "main.cpp", "cuda": "cuda.cu"}
# `load_inline` puts such lines before the user's text.
_IMPLICIT_INCLUDES = rb"((?:#include <[\w/.]+>\n)+)#line 1\n"


class Source(NamedTuple):
    path: str  # Such as "_kj0/add.cu" for a file, or "_kjtext/add.cu" for text.
    lang: str  # A key of languages.LANGUAGES.
    text: bytes

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_file(self) -> bool:
        return not self.path.startswith(TEXT_FOLDER)


class Framework(NamedTuple):
    """A library that the process has already loaded, such as torch. The compiler reaches its folders through links."""

    abi: str
    links: tuple[tuple[str, str], ...]
    preprocessor: tuple[str, ...]
    link_flags: tuple[str, ...]


class Recipe(NamedTuple):
    backend: str
    kind: str  # One of KINDS, or STAGE.
    sources: tuple[Source, ...]
    # The names of the functions that Python will call. An empty tuple means every function that is not a template.
    # None means that the binary gets no bindings.
    entries: tuple[str, ...] | None = ()
    entry_source: int = 0  # The index of the source in which `entries` are looked up.
    roots: tuple[str, ...] = ()  # The user's folders.
    flags: tuple[str, ...] = ()  # For the back end's own compiler.
    host_flags: tuple[str, ...] = ()
    # In a build that mixes .cpp and .cu files, these replace `flags` and `host_flags` for the .cpp files, if given.
    cpp_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    preprocessor: tuple[str, ...] = ()  # The -I and -D flags, for every compiler.
    # The input files that flags name. They are listed here because compilers do not report reading them.
    files: tuple[str, ...] = ()
    std: str = ""
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # Each is one of FEATURES, or UNLINKED.
    # Not part of the cache key, which holds the identity of the compiler that this name selects.
    compiler: str = "auto"
    framework: Framework | None = None

    @property
    def label(self) -> str:
        files = self.sources[0].name
        if len(self.sources) > 1:
            files += f" and {len(self.sources) - 1} more"
        return f"{', '.join(self.entries)} of {files}" if self.entries else files

    @property
    def is_device_code(self) -> bool:
        return self.kind == DEVICE_CODE

    @property
    def is_extension(self) -> bool:
        """Say whether this is built as torch's own loader would build it, with no bindings of kilnjit's."""
        return self.framework is not None and self.entries is None

    @property
    def option_for_libraries(self) -> str:
        """Return the argument with which the user can link a library, for messages."""
        return "extra_ldflags=['-LFOLDER', '-lNAME']" if self.is_extension else "libraries=[...]"

    @property
    def may_be_pruned(self) -> bool:
        """Say whether a compiler may get pruned text, unless KILNJIT_FULL_BUILD is set."""
        is_bound_device_code = self.is_device_code and self.entries is not None
        return self.framework is not None or is_bound_device_code

    @property
    def has_line_info(self) -> bool:
        """Say whether the binary holds its folders' real paths, for debuggers and profilers."""
        return "lineinfo" in self.features or "debug" in self.features

    @property
    def is_relocatable(self) -> bool:
        """Say whether the device code of one source may refer to that of another."""
        pairs = itertools.pairwise([*self.flags, ""])  # A flag's value may be the next word.
        return any(flag in _RELOCATABLE_FLAGS and following != "false" for flag, following in pairs)

    @property
    def is_device_link(self) -> bool:
        """Say whether this links relocatable kernels into a binary that can be launched."""
        is_launched = self.is_device_code and self.entries is not None and UNLINKED not in self.features
        return is_launched and self.is_relocatable

    @property
    def links(self) -> dict[str, str]:
        """Map each link's name to the user's folder that it leads to."""
        return {f"{LINK_PREFIX}{index}": root for index, root in enumerate(self.roots)}

    def facts(self) -> dict[str, str]:
        """Return the facts that the cache key is made from. Their names are shown to explain a rebuild."""
        facts = {f"source {source.path}": f"{source.lang} {digest(source.text)}" for source in self.sources}
        lists = {
            "entries": ("(none)",) if self.entries is None else self.entries,
            "order of sources": (*(source.path for source in self.sources), str(self.entry_source)),
            "flags": self.flags,
            "host flags": self.host_flags,
            "C++ flags": self.cpp_flags,
            "link flags": self.link_flags,
            "run paths": self.run_paths,
            "framework": (self.framework.abi,) if self.framework else (),
            "defines and include folders": self.preprocessor,
            "target": self.target,
            "options": self.features,
            "folders": self.roots if self.has_line_info else (),
        }
        facts |= {name: "\n".join(values) for name, values in lists.items()}
        return facts | {"kind": f"{self.backend} {self.kind}", "standard": self.std}

    def portable_facts(self) -> dict[str, str]:
        """Return the facts that also hold on another machine, where the same project may be in another folder."""
        local_names = ("folders", "run paths")
        return {name: fact for name, fact in self.facts().items() if fact and name not in local_names}

    def split_ignored_flags(self) -> tuple["Recipe", tuple[str, ...]]:
        """Take out the link flags that were given among torch's compile flags. Return the rest, and those flags."""
        ignored = tuple(flag for flag in self.flags if self.framework and is_for_linker(Word(flag)))
        return self._replace(flags=tuple(flag for flag in self.flags if flag not in ignored)), ignored

    def as_compiled(self) -> "Recipe":
        """Return the recipe as compilers see it, in which an extension's inline sources have torch's file names.

        The module's name then stays out of `__FILE__`, so modules with the same source share their build stages.
        """
        recipe, _ = self.split_ignored_flags()
        if not self.is_extension:
            return recipe
        sources = [
            source if source.is_file else source._replace(path=f"{TEXT_FOLDER}/{_TORCH_FILE_NAMES[source.lang]}")
            for source in self.sources
        ]
        return recipe._replace(sources=tuple(sources))

    def split_implicit_includes(self, source: Source) -> tuple[str, bytes]:
        """Return the includes that `load_inline` has put before a source, and the text that follows them.

        Only that text goes into the source's file, because compilers quote a line by its place in the file.
        """
        match = self.is_extension and not source.is_file and re.match(_IMPLICIT_INCLUDES, source.text)
        if not match:
            return "", source.text
        return match[1].decode(), source.text[match.end() :]

    def parts(self) -> list["Recipe"]:
        """Return a recipe for each source's object file, so that each is built and cached separately before linking.

        A recipe with a single source is built at once, and has no parts, unless it is a device link.
        """
        if len(self.sources) == 1 and not self.is_device_link:
            return []
        return [self._object_recipe(index) for index in range(len(self.sources))]

    def _object_recipe(self, index: int) -> "Recipe":
        source = self.sources[index]
        entries = self.entries
        if entries is not None and index != self.entry_source:
            # The named entries belong to one source. Each other source binds all its functions that are not templates,
            # unless the link drops unreachable code: those bindings would keep that code reachable.
            entries = None if entries and DROP_UNREACHABLE in self.link_flags else ()
        part = self._replace(
            kind="object", sources=(source,), entries=entries, entry_source=0, link_flags=(), run_paths=()
        )
        if self.is_device_code:
            return part._replace(kind=DEVICE_CODE, features=(*self.features, UNLINKED))
        if not languages.is_host(source.lang):
            return part._replace(cpp_flags=())
        if self.cpp_flags:
            return part._replace(flags=(), host_flags=(), target=())
        return part


def with_real_paths(words: Iterable[str], links: Mapping[str, str]) -> list[str]:
    """Return command-line words with the first link in each replaced by the folder that it leads to."""

    def folder_of(match: re.Match[str]) -> str:
        name = match.group()
        return links.get(name, name)

    return [re.sub(LINK, folder_of, word, count=1) for word in words]


def request_digest(recipe: Recipe) -> str:
    """Return a digest of the kind of build, the entry points and the names of the source files.

    It stays the same when a source's text or an option changes, so it links a build to its earlier versions.
    Bundles use it in their folder names, so it must not change between versions.
    """
    source_names = [source.name for source in recipe.sources]
    return digest_of([recipe.kind, recipe.entries, source_names])[:8]
