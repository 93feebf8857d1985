"""The headers in the user's folders that a recipe's sources could include, found without a compiler.

They are what a build on another machine is sent. Conditions are not evaluated, so this finds more than a compile
reads. If it finds too little, that build fails or is refused, and is made here instead.
"""

from __future__ import annotations

import os
import re

from kilnjit._recipe.recipe import Recipe
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

_INCLUDED_NAME = re.compile(rb"""(?:include|import|embed|incbin)\w*[ \t(\\]*(?:"([^"\n\\]+)\\?"|<([^<>\s]+)>)""")
_INCLUDE_BY_MACRO = re.compile(rb"#[ \t]*include[ \t]+\w")
_FOLDER_FLAG = r"(?:^|\n)(?:-I|-(?:isystem|iquote|idirafter)\n)(.+)"
_FILE_FLAG = r"(?:^|\n)-(?:include|imacros)\n(.+)"
# A macro may give an #include its name, so whatever a directive or a define has that looks like a header counts.
_NAMED_BY_MACRO = re.compile(rb"^[ \t]*(?:#[ \t]*(?:define|include[ \t]+\w)|-D).*", re.M)
_HEADER_NAME = re.compile(rb"[\w./+-]+\.(?:h|hh|hpp|hxx|cuh|inc|inl|def|c|cpp|cu)\b")


def included_names(text: bytes) -> set[tuple[str, bool]]:
    """The name in each #include, __has_include and the like, and whether it is in quotes."""
    return {(os.fsdecode(quoted or angled), bool(quoted)) for quoted, angled in _INCLUDED_NAME.findall(text)}


def content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def headers(recipe: Recipe, settings: Settings) -> set[str]:
    flags = "\n".join((*recipe.preprocessor, *recipe.flags, *recipe.host_flags, *recipe.cpp_flags))
    links = recipe.links
    folders = [folder for folder in re.findall(_FOLDER_FLAG, flags) if folder.partition("/")[0] in links]
    folders += settings.header_path
    found, absent, seen = set[str](), set[str](), set[tuple[str, str]]()
    by_macro = _names_in(os.fsencode(flags))
    askers: set[str] = set()  # The folders of files that include by a macro.
    pending = [(os.path.dirname(source.path) if source.is_file else "", source.text) for source in recipe.sources]

    def visit(path: str) -> None:
        real = resolve(path, links)
        if not os.path.isfile(real):
            absent.add(path)
        # By its real path too, or a header that includes "../a/itself.h" would have ever longer names.
        elif (mark := (path.partition("/")[0], os.path.realpath(real))) not in seen:
            seen.add(mark)
            found.add(path)
            pending.append((os.path.dirname(path), content(real)))

    def look(name: str, beside: str) -> None:
        for path in [name] if name.startswith("/") else [f"{folder}/{name}" for folder in (beside, *folders) if folder]:
            if path not in found and path not in absent:
                visit(path)

    for name in re.findall(_FILE_FLAG, flags):
        visit(name) if name in recipe.files else look(name, "")
    while pending:
        beside, text = pending.pop()
        for name, quoted in included_names(text):
            look(name, beside if quoted else "")
        by_macro |= _names_in(text)
        if _INCLUDE_BY_MACRO.search(text):
            askers.add(beside)
        if not pending:
            for name, folder in [(name, folder) for name in by_macro for folder in askers]:
                look(name, folder)
    return found


def libraries(recipe: Recipe) -> set[str]:
    """Every file that its -l flags may mean in its -L folders."""
    folders, names = ([flag[2:] for flag in recipe.link_flags if flag[:2] == start] for start in ("-L", "-l"))
    files = [file for name in names for file in ([name[1:]] if name[:1] == ":" else [f"lib{name}.so", f"lib{name}.a"])]
    paths = {f"{folder}/{file}" for folder in folders for file in files}
    return {path for path in paths if os.path.isfile(resolve(path, recipe.links))}


def _names_in(text: bytes) -> set[str]:
    return set(map(os.fsdecode, _HEADER_NAME.findall(b"\n".join(_NAMED_BY_MACRO.findall(text)))))
