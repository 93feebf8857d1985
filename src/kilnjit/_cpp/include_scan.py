"""Finds, without a compiler, the headers in the user's folders that a build's sources could include.

The scan ignores #if, so it finds more headers than a compile reads. `headers` lists the files to send along with a
remote build. If that list misses a header, the remote build fails or is rejected, and the build runs locally.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterator

from kilnjit._model.recipe import Recipe, Source
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

NEAREST_HEADERS = 32

# Captures a.h in #include "a.h", __has_include(<a.h>) and asm(".incbin \"a.h\"").
_INCLUDED_NAME = re.compile(rb"""(?:include|import|embed|incbin)\w*[ \t(\\]*(?:"([^"\n\\]+)\\?"|<([^<>\s]+)>)""")
_INCLUDE_BY_MACRO = re.compile(rb"#[ \t]*include[ \t]+\w")
# These two are matched against flags that have been joined with newlines. They capture a flag's folder or file.
_FOLDER_FLAG = r"(?:^|\n)(?:-I|-(?:isystem|iquote|idirafter)\n)(.+)"
_FILE_FLAG = r"(?:^|\n)-(?:include|imacros)\n(.+)"
# An #include may take its file name from a macro. To cover that case, collect everything that looks like a header name
# from #define lines, -D flags and `#include MACRO(...)` lines.
_MACRO_LINE = re.compile(rb"^[ \t]*(?:#[ \t]*(?:define|include[ \t]+\w)|-D).*", re.M)
_HEADER_NAME = re.compile(rb"[\w./+-]+\.(?:h|hh|hpp|hxx|cuh|inc|inl|def|c|cpp|cu)\b")


def included_names(text: bytes) -> set[tuple[str, bool]]:
    """Return the name in each #include, __has_include and the like, and whether it is in quotes."""
    return {(os.fsdecode(quoted or angled), bool(quoted)) for quoted, angled in _INCLUDED_NAME.findall(text)}


def content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def direct_includes(recipe: Recipe, path: str, text: bytes) -> list[str]:
    """Return the headers that the file at `path` includes directly. Only the user's folders are searched."""
    links = recipe.links
    include_folders = [flag.removeprefix("-I") for flag in recipe.preprocessor if flag.startswith("-I")]
    found = []
    for name, quoted in sorted(included_names(text)):
        folders = [os.path.dirname(path), *include_folders] if quoted else include_folders
        paths = [f"{folder}/{name}" for folder in folders if folder.partition("/")[0] in links]
        found += [path for path in paths if os.path.isfile(resolve(path, links))][:1]
    return found


def nearest_texts(recipe: Recipe, source: Source) -> list[bytes]:
    """Return the text of a source and of its nearest headers. Reading all of a large library would be slow."""
    return list(itertools.islice(_texts_by_distance(recipe, source), 1 + NEAREST_HEADERS))


def texts_with(words: Collection[str], recipe: Recipe, source: Source) -> list[bytes]:
    """Return the text of each file that contains one of `words`, searching the source and all of its headers."""
    return [text for text in _texts_by_distance(recipe, source) if any(word.encode() in text for word in words)]


def _texts_by_distance(recipe: Recipe, source: Source) -> Iterator[bytes]:
    links = recipe.links
    files = [(source.path, source.text)]
    seen_paths = set()
    seen_texts = {source.text}
    yield source.text
    for path, text in files:  # The list grows during the loop, which makes the search breadth first.
        for header in direct_includes(recipe, path, text):
            if header in seen_paths:
                continue
            seen_paths.add(header)
            header_text = content(resolve(header, links))
            if header_text not in seen_texts:
                seen_texts.add(header_text)
                files.append((header, header_text))
                yield header_text


def headers(recipe: Recipe, settings: Settings) -> set[str]:
    """Return the paths of the headers that the recipe could include, as the compiler would spell them."""
    flags = "\n".join((*recipe.preprocessor, *recipe.flags, *recipe.host_flags, *recipe.cpp_flags))
    links = recipe.links
    folders = [folder for folder in re.findall(_FOLDER_FLAG, flags) if folder.partition("/")[0] in links]
    folders += settings.header_path
    found: set[str] = set()
    absent: set[str] = set()
    seen: set[tuple[str, str]] = set()
    names_in_macros = _header_names_in_macros(os.fsencode(flags))
    macro_include_folders: set[str] = set()  # The folders of the files that have `#include MACRO`.
    # Each item is the folder and the text of a file that has not been scanned yet.
    pending = [(os.path.dirname(source.path) if source.is_file else "", source.text) for source in recipe.sources]

    def visit(path: str) -> None:
        real = resolve(path, links)
        if not os.path.isfile(real):
            absent.add(path)
            return
        # Identify a file by its real path and the first part of `path`, a symlink to a user's folder. By `path` alone,
        # a header that includes "../a/itself.h" would be visited under ever longer names.
        identity = (path.partition("/")[0], os.path.realpath(real))
        if identity not in seen:
            seen.add(identity)
            found.add(path)
            pending.append((os.path.dirname(path), content(real)))

    def search(name: str, first_folder: str) -> None:
        in_folders = [f"{folder}/{name}" for folder in (first_folder, *folders) if folder]
        for path in [name] if name.startswith("/") else in_folders:
            if path not in found and path not in absent:
                visit(path)

    for name in re.findall(_FILE_FLAG, flags):
        if name in recipe.files:
            visit(name)
        else:
            search(name, "")
    while pending:
        own_folder, text = pending.pop()
        for name, quoted in included_names(text):
            search(name, own_folder if quoted else "")
        names_in_macros |= _header_names_in_macros(text)
        if _INCLUDE_BY_MACRO.search(text):
            macro_include_folders.add(own_folder)
        if not pending:
            for name in names_in_macros:
                for folder in macro_include_folders:
                    search(name, folder)
    return found


def libraries(recipe: Recipe) -> set[str]:
    """Return every file in the recipe's -L folders that matches one of the recipe's -l flags."""
    folders = [flag.removeprefix("-L") for flag in recipe.link_flags if flag.startswith("-L")]
    files = []
    for flag in recipe.link_flags:
        if flag.startswith("-l:"):
            files.append(flag.removeprefix("-l:"))
        elif flag.startswith("-l"):
            name = flag.removeprefix("-l")
            files += [f"lib{name}.so", f"lib{name}.a"]
    paths = {f"{folder}/{file}" for folder in folders for file in files}
    return {path for path in paths if os.path.isfile(resolve(path, recipe.links))}


def _header_names_in_macros(text: bytes) -> set[str]:
    macro_lines = b"\n".join(_MACRO_LINE.findall(text))
    return {os.fsdecode(name) for name in _HEADER_NAME.findall(macro_lines)}
