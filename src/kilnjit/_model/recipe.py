"""Defines the Recipe, which holds everything that a build is made from, as frozen data.

These classes are named tuples, because importing `dataclasses` would slow start-up on a cache hit.
"""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kilnjit._model import languages
from kilnjit._model.flags import Word, is_for_linker
from kilnjit._system.hashing import digest, digest_of

# A cache key must not contain absolute paths, so a Recipe refers to the user's folders by number: "_kj0" means
# `roots[0]`, "_kj1" means `roots[1]`, and so on. The compiler's working folder contains symlinks with these names.
LINK_PREFIX = "_kj"
LINK = r"_kj[a-z]*\d*"  # Matches such a symlink's name, such as "_kj0" or "_kjtorch".
TEXT_FOLDER = "_kjtext"  # Inline sources are written to this subfolder of the compiler's working folder.

DEVICE_CODE = "cubin"  # A binary with only kernels, for any device. The API and stored files call it "cubin".
KINDS = ("object", "shared", "executable", DEVICE_CODE, "ptx")
STAGE = "stage"  # Internal kind, for the intermediate files of one build stage.
FEATURES = ("fast_math", "lineinfo", "debug", "lto")
# Internal feature that skips the device link: the device code is either linked later with other code, or never loaded.
UNLINKED = "unlinked"
# The values of `Recipe.modes`:
ON_DEMAND = "on demand"  # Build only the host code. The binary carries text from which each kernel is compiled later.
FROM_DEVICE_TEXT = "from device text"  # Compile kernels from that text. See formats/device_text.py.
FROM_OBJECT = "from object"  # The attachment is a finished object. Only let it use other sources' on-demand kernels.
VERBATIM = "verbatim"  # The flags come from another build system's command. They name the targets; kilnjit adds none.
REAL_PATHS = "real paths"  # Give the compiler the user's real folders, so that `__FILE__` names a file that exists.
# Makes the linker drop code that is unreachable from the functions bound for Python.
DROP_UNREACHABLE = "-Wl,--gc-sections"
# Goes first among a torch extension's C++ flags, to match torch's own builds, which do not optimise by default.
NO_OPTIMISATION = "-O0"
_RELOCATABLE_FLAGS = ("-rdc", "-rdc=true", "--relocatable-device-code", "--relocatable-device-code=true", "-dc")
_TORCH_FILE_NAMES = {"c++": "main.cpp", "cuda": "cuda.cu"}
# Matches the #include lines that `load_inline` prepends to the user's source.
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
    """An already loaded library, such as torch, to build against. `links` pairs symlink names with its folders."""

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
    flags: tuple[str, ...] = ()  # For the back end's main compiler, such as nvcc for "cuda".
    host_flags: tuple[str, ...] = ()
    # If set, these replace `flags` and `host_flags` for the .cpp files in a build that mixes .cpp and .cu files.
    cpp_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    preprocessor: tuple[str, ...] = ()  # The -I and -D flags, for every compiler.
    # Input files named in flags. They are listed here because compilers do not report them as dependencies.
    files: tuple[str, ...] = ()
    std: str = ""
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # Each is one of FEATURES, or UNLINKED.
    # The cache key contains the identity of the selected compiler, and not this name.
    compiler: str = "auto"
    framework: Framework | None = None
    modes: tuple[str, ...] = ()
    # Large data that the source refers to by its digest. It is kept apart, so that a look-up need not hash it.
    attachment: bytes = b""

    @property
    def label(self) -> str:
        files = self.sources[0].name
        if FROM_DEVICE_TEXT in self.modes:
            return f"a kernel of {files}" if self.entries else f"the kernels of {files}"
        if len(self.sources) > 1:
            files += f" and {len(self.sources) - 1} more"
        return f"{', '.join(self.entries)} of {files}" if self.entries else files

    @property
    def is_device_code(self) -> bool:
        return self.kind == DEVICE_CODE

    @property
    def is_extension(self) -> bool:
        """Say whether this is a torch extension: built as torch would build it, without kilnjit's bindings."""
        return self.framework is not None and self.entries is None

    @property
    def option_for_libraries(self) -> str:
        """Return the option that links a library, for use in error messages."""
        return "extra_ldflags=['-LFOLDER', '-lNAME']" if self.is_extension else "libraries=[...]"

    @property
    def may_be_pruned(self) -> bool:
        """Say whether unused declarations may be dropped before compiling. KILNJIT_FULL_BUILD prevents that."""
        is_bound_device_code = self.is_device_code and self.entries is not None
        return self.may_take_short_route or is_bound_device_code

    @property
    def may_take_short_route(self) -> bool:
        """Say whether the headers of this recipe's host code are large enough to be worth pruning."""
        has_kernels = languages.LANGUAGES[self.sources[0].lang].has_kernels
        return self.framework is not None or (VERBATIM in self.modes and has_kernels)

    @property
    def has_real_paths(self) -> bool:
        """Say whether the binary embeds the real paths of the source folders."""
        return self.has_line_info or REAL_PATHS in self.modes

    @property
    def has_line_info(self) -> bool:
        return "lineinfo" in self.features or "debug" in self.features

    @property
    def is_relocatable(self) -> bool:
        """Say whether one source's device code may refer to another source's device code (nvcc's -rdc)."""
        pairs = itertools.pairwise([*self.flags, ""])  # A flag's value may be the next word.
        return any(flag in _RELOCATABLE_FLAGS and following != "false" for flag, following in pairs)

    @property
    def is_device_link(self) -> bool:
        """Say whether this links relocatable kernels into a binary that can be launched."""
        is_launched = self.is_device_code and self.entries is not None and UNLINKED not in self.features
        return is_launched and self.is_relocatable

    @property
    def links(self) -> dict[str, str]:
        """Map each symlink's name, such as "_kj0", to the user's folder that it points to."""
        return {f"{LINK_PREFIX}{index}": root for index, root in enumerate(self.roots)}

    def facts(self) -> dict[str, str]:
        """Return the named strings ("facts") that are hashed into the cache key. Rebuild messages show the names."""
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
            "modes": self.modes,
            "folders": self.roots if self.has_real_paths else (),
        }
        facts |= {name: "\n".join(values) for name, values in lists.items()}
        return facts | {"kind": f"{self.backend} {self.kind}", "standard": self.std}

    def portable_facts(self) -> dict[str, str]:
        """Return the non-empty facts that do not depend on the project's location, for use across machines."""
        local_names = ("folders", "run paths")
        return {name: fact for name, fact in self.facts().items() if fact and name not in local_names}

    def split_ignored_flags(self) -> tuple["Recipe", tuple[str, ...]]:
        """Remove linker flags from a torch build's compile flags. Return (the new recipe, the removed flags)."""
        ignored = tuple(flag for flag in self.flags if self.framework and is_for_linker(Word(flag)))
        return self._replace(flags=tuple(flag for flag in self.flags if flag not in ignored)), ignored

    def as_compiled(self) -> "Recipe":
        """Return the recipe after `split_ignored_flags`, with an extension's inline sources named as torch names them.

        Fixed names like main.cpp keep the module's name out of `__FILE__`, so equal sources share cached build stages.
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
        """Split a source into (the includes that `load_inline` prepended, the user's text).

        Only the user's text is written to the source file. Otherwise compiler messages would quote the wrong lines.
        """
        match = self.is_extension and not source.is_file and re.match(_IMPLICIT_INCLUDES, source.text)
        if not match:
            return "", source.text
        return match[1].decode(), source.text[match.end() :]

    def parts(self) -> list["Recipe"]:
        """Return one recipe per source, so that each object file is built and cached separately before linking.

        Return [] for a single source, which is compiled and linked in one step, unless it needs a device link.
        """
        if len(self.sources) == 1 and not self.is_device_link:
            return []
        return [self._object_recipe(index) for index in range(len(self.sources))]

    def _object_recipe(self, index: int) -> "Recipe":
        source = self.sources[index]
        entries = self.entries
        if entries is not None and index != self.entry_source:
            # `entries` applies only to `entry_source`. Other sources get bindings for all non-template functions, but
            # none with DROP_UNREACHABLE, because bindings would stop the linker from dropping unused code.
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
    """Return the command-line words, with the first symlink name in each (such as "_kj0") replaced by its folder."""

    def folder_of(match: re.Match[str]) -> str:
        name = match.group()
        return links.get(name, name)

    return [re.sub(LINK, folder_of, word, count=1) for word in words]


def request_digest(recipe: Recipe) -> str:
    """Return a digest of the kind of build, the entry points and the names of the source files.

    The digest ignores source text and options, so it stays the same when the user edits a build. Bundles (files of
    prebuilt binaries) use it in their folder names, so the formula must not change between kilnjit releases.
    """
    source_names = [source.name for source in recipe.sources]
    return digest_of([recipe.kind, recipe.entries, source_names])[:8]
