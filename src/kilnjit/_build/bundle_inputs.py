"""Which of the user's files a bundled binary depends on, and whether a build here would read other ones.

A bundle serves without a compiler, and its headers need not be shipped. So only what is here can make it miss.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kilnjit._backends.host.toolchain import flags_of
from kilnjit._backends.toolchain import PACKAGE_LINK
from kilnjit._recipe import relocation
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

_PATH_LINK = f"{LINK_PREFIX}path"
# kilnjit's own headers come first on every search path, so each name that a compiler searches for is sought there.
_FIRST_FOLDER = f"{PACKAGE_LINK}/include/"


def links_of(recipe: Recipe, settings: Settings) -> dict[str, str]:
    """The user's folders, with those of CPATH and its kin: they may move with the project."""
    return recipe.links | {f"{_PATH_LINK}{index}": folder for index, folder in enumerate(settings.header_path)}


def user_headers(recipe: Recipe, artifact: Artifact, settings: Settings) -> dict[str, str]:
    """What a bundle compares. Shared libraries are left out: whichever is there at load is the one that runs."""
    links, found = links_of(recipe, settings), {}
    innermost_first = sorted(links.items(), key=lambda by_link: len(by_link[1]), reverse=True)
    for path, state in artifact.inputs.items():
        is_own = path.partition("/")[0] in links or relocation.is_user_file(path, recipe, settings.header_path)
        is_file = file_state.is_content(state) or state in (file_state.ABSENT, file_state.PRESENT)
        # A shared library that appears beside a static one would be linked in its place.
        archive = artifact.inputs.get(path.removesuffix(".so") + ".a", file_state.ABSENT)
        would_replace = state == file_state.ABSENT and file_state.is_content(archive)
        if is_own and is_file and (would_replace or not re.search(r"\.so[.\d]*$", path)):
            within = (link + path.removeprefix(top) for link, top in innermost_first if path.startswith(f"{top}/"))
            if (path := next(within, path))[0] != "/" or file_state.is_content(state):
                found[path] = state
    return found


def sought_names(artifact: Artifact) -> list[str]:
    """The headers that its build searched for. The name of a folder stands for all the headers in it."""
    paths = (path for path, state in artifact.inputs.items() if state == file_state.ABSENT)
    return [path.removeprefix(_FIRST_FOLDER) for path in paths if path.startswith(_FIRST_FOLDER)]


def flags_in_variables(settings: Settings) -> dict[str, list[str]]:
    """Flags that reach a compiler without being in a recipe, as in CXX="g++ -DFAST", for each variable that is set."""
    flags = {name: flags_of(settings.words(name)) for name in ("CC", "CXX", "CUDACXX") if settings.get(name)}
    return flags | {name: settings.words(name) for name in ("CCC_OVERRIDE_OPTIONS",) if settings.get(name)}


def shipped(state: Mapping[str, str], links: Mapping[str, str]) -> dict[str, str]:
    """A folder of headers that is not here at all was not shipped, and so cannot have been edited."""
    present = {link for link, folder in links.items() if os.path.isdir(folder)}
    return {
        path: was
        for path, was in state.items()
        if path.partition("/")[0] in present or (path[0] == "/" and os.path.exists(path))
    }


def stand_in_for_unshipped(state: Mapping[str, str], compared: Mapping[str, str], links: Mapping[str, str]) -> str:
    """A header that a build here would find in place of one whose folder has gone, and that differs from it."""
    folders = [(link, folder) for link, folder in links.items() if os.path.isdir(folder)]
    for path, was in state.items():
        if path not in compared and file_state.is_content(was):
            name = os.path.basename(path) if path[0] == "/" else path.partition("/")[2]
            for link, folder in folders:
                if f"{link}/{name}" not in state and file_state.digest_file(f"{folder}/{name}") not in (
                    was,
                    file_state.ABSENT,
                ):
                    return f"{folder}/{name}"
    return ""


def has_anything_to_check(settings: Settings) -> bool:
    """Whether `other_environment` is needed. If not, the record that it takes need not be read."""
    return bool(settings.header_path or settings.get("LIBRARY_PATH") or flags_in_variables(settings))


def other_environment(recipe: Recipe, own: Mapping[str, str], system: Mapping[str, Any], settings: Settings) -> str:
    """How the environment would now lead a build to other code. `system` is that record of the bundle's entry."""
    if (recorded := system.get("flags in variables")) is not None:  # The first bundles have no such record.
        for name, flags in flags_in_variables(settings).items():
            if flags != recorded.get(name, []):
                return f"{name} had the flags {' '.join(flags)}" if flags else f"{name} lost its flags"
    read = {path: state for path, state in (*own.items(), *system["inputs"].items()) if file_state.is_content(state)}
    search = _Search(recipe, own, read, settings)
    names = {*system.get("sought", ()), *(name for path in own for name in _endings(path) if name != ".")}
    folders = settings.header_path
    if not any(source.lang == "c" for source in recipe.sources):
        folders = [*settings.folders("CPATH"), *settings.folders("CPLUS_INCLUDE_PATH")]
    archives = {os.path.basename(path) for path in read if path.endswith(".a")}
    found = search.unknown(folders, names, "-I") or search.unknown(settings.folders("LIBRARY_PATH"), archives, "-L")
    return found and f"{found} was on the search path"


def _endings(path: str) -> Iterator[str]:
    """The names by which a path may have been included: a/b.h and b.h for _kj0/a/b.h."""
    while "/" in path:
        path = path.partition("/")[2]
        yield path


class _Search:
    """Looks in folders of the environment for files that the bundled build did not see."""

    def __init__(self, recipe: Recipe, own: Mapping[str, str], read: Mapping[str, str], settings: Settings) -> None:
        self._recipe, self._read = recipe, read
        links = links_of(recipe, settings)
        self._compared = {resolve(path, links) for path in own}
        self._digests: dict[str, set[str]] = {}
        for path, state in read.items():
            for name in _endings(path):
                self._digests.setdefault(name, set()).add(state)

    def unknown(self, folders: Sequence[str], names: set[str], flag: str) -> str:
        """The first such file. The folders that the recipe gives with `flag` are searched before these."""
        words = (*self._recipe.preprocessor, *self._recipe.flags, *self._recipe.link_flags)
        earlier = [word.removeprefix(flag) for word in words if word.startswith(flag)]
        for folder in filter(os.path.isdir, folders):
            pending = sorted(names)
            while pending:
                name = pending.pop()
                path = f"{folder}/{name}"
                if path in self._compared or any(f"{link}/{name}" in self._read for link in earlier):
                    continue
                if os.path.isdir(path):
                    within = [other for other in self._digests if other.startswith(f"{name}/")]
                    if not within and not any(other.startswith(f"{path}/") for other in self._compared):
                        return path
                    pending += within
                elif file_state.digest_file(path) not in (file_state.ABSENT, *self._digests.get(name, ())):
                    return path
        return ""
