"""A Recipe: everything that a build is made from, as frozen data.

The classes on a warm start's path are named tuples, since importing `dataclasses` would add half to its time.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kilnjit._recipe import languages
from kilnjit._system.hashing import digest, digest_of

# A Recipe names a folder by its place in `roots`, so that its key holds no absolute path. A compiler
# finds a symbolic link of that name in its working folder.
LINK_PREFIX = "_kj"
LINK = r"_kj[a-z]*\d*"
TEXT_FOLDER = "_kjtext"  # Where a source that has no file is written.

KINDS = ("object", "shared", "executable", "cubin", "ptx")
FEATURES = ("fast_math", "lineinfo", "debug", "lto")


class Source(NamedTuple):
    path: str  # "_kj0/add.cu" or "_kjtext/add.cu"
    lang: str  # A key of languages.LANGUAGES.
    text: bytes

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_file(self) -> bool:
        return not self.path.startswith(TEXT_FOLDER)


class Framework(NamedTuple):
    """A library that the process already has, such as torch. Like a toolchain's, its folders have link names."""

    abi: str
    links: tuple[tuple[str, str], ...]
    preprocessor: tuple[str, ...]
    link_flags: tuple[str, ...]


class Recipe(NamedTuple):
    backend: str
    kind: str  # One of KINDS, or "header" for a precompiled one.
    sources: tuple[Source, ...]
    # What Python will call: () for every plain function, None for nothing. Names are sought in sources[home].
    entries: tuple[str, ...] | None = ()
    entry_source: int = 0
    roots: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # For the back end's own compiler.
    host_flags: tuple[str, ...] = ()
    cpp_flags: tuple[str, ...] = ()  # If given, C++ files among .cu files get these in place of those two.
    link_flags: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    preprocessor: tuple[str, ...] = ()  # -I and -D, for every compiler.
    files: tuple[str, ...] = ()  # Files that flags name, which no compiler reports having read.
    std: str = ""
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # Of FEATURES.
    compiler: str = "auto"  # The key has the identity of the compiler that this leads to.
    framework: Framework | None = None

    @property
    def label(self) -> str:
        more = f" and {len(self.sources) - 1} more" if len(self.sources) > 1 else ""
        files = self.sources[0].name + more
        return f"{', '.join(self.entries)} of {files}" if self.entries else files

    @property
    def has_line_info(self) -> bool:
        """Whether the binary holds its folders' real paths, for debuggers and profilers."""
        return "lineinfo" in self.features or "debug" in self.features

    @property
    def links(self) -> dict[str, str]:
        """The user's folders, by link name."""
        return {f"{LINK_PREFIX}{index}": root for index, root in enumerate(self.roots)}

    def facts(self) -> dict[str, str]:
        """What the key is made from, each under the name that explains a rebuild."""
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
        """Those that hold on another machine too, where the same project may be in another folder."""
        return {name: fact for name, fact in self.facts().items() if fact and name not in ("folders", "run paths")}

    def parts(self) -> list["Recipe"]:
        """The objects that are built and cached one by one before a link, if there are several."""
        if len(self.sources) == 1:
            return []
        whole = self._replace(kind="object", entry_source=0, link_flags=(), run_paths=())
        as_cpp = whole._replace(flags=(), host_flags=(), target=()) if self.cpp_flags else whole
        plain = None if self.entries is None else ()
        return [
            (as_cpp if languages.is_host(source.lang) else whole._replace(cpp_flags=()))._replace(
                sources=(source,), entries=self.entries if index == self.entry_source else plain
            )
            for index, source in enumerate(self.sources)
        ]


def with_real_paths(words: Iterable[str], links: Mapping[str, str]) -> list[str]:
    """Command-line words, with the link in each replaced by its folder."""
    return [re.sub(LINK, lambda link: links.get(link[0], link[0]), word, count=1) for word in words]


def request_digest(recipe: Recipe) -> str:
    """What stays the same when a source or an option changes. Bundles are laid out by it too."""
    return digest_of([recipe.kind, recipe.entries, [source.name for source in recipe.sources]])[:8]
