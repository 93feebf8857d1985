"""The headers in the user's folders that a recipe's sources could include, found without a compiler.

Conditions are not evaluated, so this finds more than a compile reads.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from kilnjit.backends import includes
from kilnjit.recipe import Recipe, resolve
from kilnjit.settings import Settings

_FOLDER_FLAG = r"(?:^|\n)(?:-I|-(?:isystem|iquote|idirafter)\n)(.+)"
_FILE_FLAG = r"(?:^|\n)-(?:include|imacros)\n(.+)"
# A macro may give an #include its name, so whatever a directive or a define has that looks like a header counts.
_NAMED_BY_MACRO = re.compile(rb"^[ \t]*(?:#[ \t]*(?:define|include[ \t]+\w)|-D).*", re.M)
_HEADER_NAME = re.compile(rb"[\w./+-]+\.(?:h|hh|hpp|hxx|cuh|inc|inl|def|c|cpp|cu)\b")


def headers(recipe: Recipe, settings: Settings) -> tuple[set[str], set[str]]:
    """Those that exist, and the paths where one was looked for in vain."""
    flags = "\n".join((*recipe.preprocessor, *recipe.flags, *recipe.host_flags, *recipe.cpp_flags))
    anchors = recipe.anchors
    folders = [folder for folder in re.findall(_FOLDER_FLAG, flags) if folder.partition("/")[0] in anchors]
    folders += settings.header_path
    found, absent, seen = set[str](), set[str](), set[tuple[str, str]]()
    by_macro = _names_in(os.fsencode(flags))
    askers: set[str] = set()  # The folders of files that include by a macro.
    pending = [(os.path.dirname(source.path) if source.is_file else "", source.text) for source in recipe.sources]

    def visit(path: str) -> None:
        real = resolve(path, anchors)
        if not os.path.isfile(real):
            absent.add(path)
        # By its real path too, or a header that includes "../a/itself.h" would have ever longer names.
        elif (mark := (path.partition("/")[0], os.path.realpath(real))) not in seen:
            seen.add(mark)
            found.add(path)
            pending.append((os.path.dirname(path), includes.content(real)))

    def look(name: str, beside: str) -> None:
        for path in [name] if name.startswith("/") else [f"{folder}/{name}" for folder in (beside, *folders) if folder]:
            if path not in found and path not in absent:
                visit(path)

    for name in re.findall(_FILE_FLAG, flags):
        visit(name) if name in recipe.files else look(name, "")
    while pending:
        beside, text = pending.pop()
        directives = includes.directives_in(text)
        for name, quoted in directives.includes | directives.probes:
            look(name, beside if quoted else "")
        by_macro |= _names_in(text)
        if directives.computed:
            askers.add(beside)
        if not pending:
            for name, folder in [(name, folder) for name in by_macro for folder in askers]:
                look(name, folder)
    return found, absent


def library_candidates(recipe: Recipe, more_folders: Iterable[str] = ()) -> set[str]:
    """Each path that its -l flags could mean, in its -L folders and these."""
    folders, names = ([flag[2:] for flag in recipe.link_flags if flag[:2] == start] for start in ("-L", "-l"))
    files = [file for name in names for file in ([name[1:]] if name[:1] == ":" else [f"lib{name}.so", f"lib{name}.a"])]
    return {f"{folder}/{file}" for folder in (*folders, *more_folders) for file in files}


def libraries(recipe: Recipe) -> tuple[set[str], set[str]]:
    """Likewise, every file that its -l flags may mean in its -L folders."""
    paths = library_candidates(recipe)
    present = {path for path in paths if os.path.isfile(resolve(path, recipe.anchors))}
    return present, paths - present


def _names_in(text: bytes) -> set[str]:
    return set(map(os.fsdecode, _HEADER_NAME.findall(b"\n".join(_NAMED_BY_MACRO.findall(text)))))
