"""Which files a compile depended on: those it read, and those it would have read had they been there.

Compilers list only the first kind. The second is found by repeating their search for each #include and
__has_include in the files that were read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit import inputs
from kilnjit.backends.workspace import Workspace

_NAME = rb'(?:"([^"\n]+)"|<([^<>\s]+)>)'
_INCLUDE = re.compile(
    rb"#[ \t]*(?:include|import|embed)(_next)?\b[ \t]*(?:/\*.*?\*/[ \t]*|\\\r?\n[ \t]*)*(?:%s|(\w))" % _NAME
)
# Libraries wrap __has_include in macros of their own, so any header name in brackets counts.
_CONDITION = re.compile(rb"#[ \t]*(?:(?:el)?if\b|define\b(?=.*(?i:has_include)))(?:\\\r?\n|.)*")
_PROBE = re.compile(rb"\(\s*%s\s*\)" % _NAME)
_PROBE_BY_MACRO = re.compile(rb"(?i:has_include)\w*\s*\(\s*(\w+)\s*\)")


class Directives(NamedTuple):
    includes: set[tuple[str, bool]]  # Each name, and whether it is quoted.
    probes: set[tuple[str, bool]]
    computed: bool  # Whether a macro gives an #include its name.
    probed_macros: set[bytes]


class SearchPath(NamedTuple):
    quoted: list[str]  # For "name" only, after the including file's folder.
    angled: list[str]


def parse_search_path(said: str, flags: Sequence[str]) -> SearchPath:
    """From a preprocessor's -v. It does not say where a folder that it skipped would come: no later than here."""
    skipped = re.findall(r'^ignoring (?:nonexistent|duplicate) directory "(.*)"$', said, re.M)
    blocks = re.findall(
        r'^#include "\.\.\." search starts here:\n(.*?)^#include <.*?\n(.*?)^End of search', said, re.M | re.S
    )
    quoted, angled = ([line[1:] for block in blocks for line in block[side].splitlines()] for side in (0, 1))
    given = [flag[2:] for flag in flags if flag.startswith("-I")]
    for folder in skipped:
        ahead = given[: given.index(folder)] if folder in given else []
        angled.insert(max((angled.index(other) + 1 for other in ahead if other in angled), default=0), folder)
    return SearchPath(list(dict.fromkeys(quoted)), list(dict.fromkeys(angled)))


def parse_depfile(text: bytes, escapes_dollars: bool) -> list[str]:
    """The prerequisites in the first Makefile rule. Only spaces part them, since clang and nvcc leave tabs as they are.

    nvcc escapes only spaces; g++ and clang also `$`, `#` and `:`.
    """
    rule = os.fsdecode(text).replace("\\\n", " ").partition(":")[2].partition("\n")[0]
    escape = r"\\([ \t#:])|\$(\$)" if escapes_dollars else r"\\([ \t])()"
    return [re.sub(escape, r"\1\2", word) for word in re.findall(r"(?:\\ |[^ \t])(?:\\ |[^ ])*", rule)]


def content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def directives_in(text: bytes) -> Directives:
    found = _INCLUDE.findall(text)
    conditions = b"\n".join(_CONDITION.findall(text))
    return Directives(
        {(os.fsdecode(quoted or angled), bool(quoted)) for _, quoted, angled, macro in found if not macro},
        {(os.fsdecode(quoted or angled), bool(quoted)) for quoted, angled in _PROBE.findall(conditions)},
        any(macro for *_, macro in found),
        set(_PROBE_BY_MACRO.findall(conditions)),
    )


@inputs.by_stamp
def _directives(path: str) -> Directives:
    return directives_in(content(path))


def dependencies(
    workspace: Workspace, reported: Iterable[str], search: SearchPath, unit: bytes, flags: Sequence[str]
) -> tuple[set[str], set[str]]:
    """The paths whose content mattered, and those where only presence did. `unit` is the generated top file."""
    walk = _Search(workspace, reported, search)
    files = {path: _directives(workspace.real(path)) for path in walk.read}
    # Text with no folder of its own: the unit, and sources that were given as strings.
    texts = [unit, *(source.text for source in workspace.recipe.sources if not source.is_file)]
    files[""] = directives_in(b"\n".join(texts))

    for path, found in files.items():
        for name, quoted in found.includes:
            walk.included(name, os.path.dirname(path), quoted)
        for name, quoted in found.probes | _names_behind(found.probed_macros, walk, texts, flags):
            walk.probed_for(name, os.path.dirname(path), quoted)
    # What no directive names came by a macro or by -include. Its name is its path below some folder.
    askers = ["", *(os.path.dirname(path) for path, found in files.items() if found.computed)]
    for path in walk.read - walk.explained:
        for folder in {*walk.folders("", True), *askers}:
            if folder and path.startswith(folder + "/"):
                for asker in set(askers):
                    walk.included(path.removeprefix(folder + "/"), asker, True)
    return walk.read | walk.aliases, walk.probed - walk.read - walk.aliases


def _names_behind(macros: set[bytes], walk: _Search, texts: list[bytes], flags: Sequence[str]) -> set[tuple[str, bool]]:
    """The headers that `__has_include(MACRO)` may mean. Short lower-case names are a wrapper macro's parameters."""
    if not (macros := {macro for macro in macros if macro.isupper() and len(macro.strip(b"_")) > 1}):
        return set()
    pattern = re.compile(rb"(?:define[ \t]+|-D)(?:%s)[ \t=]+%s" % (b"|".join(macros), _NAME))
    everything = [*texts, *map(os.fsencode, flags), *(content(walk.workspace.real(path)) for path in walk.read)]
    return {
        (os.fsdecode(quoted or angled), bool(quoted)) for text in everything for quoted, angled in pattern.findall(text)
    }


class _Search:
    def __init__(self, workspace: Workspace, reported: Iterable[str], search: SearchPath) -> None:
        self.workspace = workspace
        self._quoted, self._angled = ([*filter(None, map(self._folder, folders))] for folders in search)
        self._identities: dict[str, bytes] = {}
        self._done: set[tuple[str, str]] = set()
        self.read = {path for path in map(workspace.anchored, reported) if path}
        self._read_identities = {self._identity(path) for path in self.read} - {b""}
        self.aliases: set[str] = set()  # Other routes to files that were read, which #pragma once hides.
        self.explained: set[str] = set()
        self.probed: set[str] = set()

    def _folder(self, path: str) -> str:
        return (self.workspace.anchored(path + "/") or "").rstrip("/")

    def _identity(self, path: str) -> bytes:
        """The device and inode, or nothing for an absent file."""
        if path not in self._identities:
            stamp = inputs.stamps([self.workspace.real(path)])
            self._identities[path] = stamp[:16] if any(stamp) else b""
        return self._identities[path]

    def folders(self, beside: str, quoted: bool) -> list[str]:
        return [*filter(None, [beside]), *self._quoted, *self._angled] if quoted else self._angled

    def included(self, name: str, beside: str, quoted: bool) -> None:
        if (mark := (name, beside if quoted else "<")) in self._done:
            return
        self._done.add(mark)
        if name.startswith("/"):
            # Spelled in full, it stays where it is when the toolkit or the project is copied.
            if self._identity(name) in self._read_identities:
                self.aliases.add(name)
            return
        folders = self.folders(beside, quoted)
        top = name.partition("/")[0]  # Most folders lack even that, and one look then serves thousands of names.
        hits = [
            at
            for at, folder in enumerate(folders)
            if self._identity(f"{folder}/{top}") and self._identity(f"{folder}/{name}") in self._read_identities
        ]
        # No hit means a directive that was not reached. Several mean #include_next.
        for at, folder in enumerate(folders[: hits[-1] + 1] if hits else []):
            if at in hits:
                self.explained.add(f"{folder}/{name}")
                self.aliases.add(f"{folder}/{name}")
            else:
                self._watch(folder, name)

    def probed_for(self, name: str, beside: str, quoted: bool) -> None:
        for folder in [""] if name.startswith("/") else self.folders(beside, quoted):
            self._watch(folder, name.lstrip("/"))

    def _watch(self, folder: str, name: str) -> None:
        """Only the first missing step of a path is watched: one absent folder stands for many headers."""
        path = folder
        if folder.startswith("/") and not self._identity(folder + "/."):
            self.probed.add(folder + "/.")
            return
        for step in name.split("/"):
            path = f"{path}/{step}"
            if not self._identity(path):
                break
        self.probed.add(path)
