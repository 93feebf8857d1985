"""Decides whether a bundled binary is stale, that is, whether building it on this machine would read different files.

A bundle is an archive of prebuilt binaries, and may be deployed without the headers. So a header that is missing on
this machine never makes a binary stale. Paths are recorded relative to *links*: names such as `_kj0` that replace the
user's folders. A file's *state* is its digest, or else a marker such as ABSENT.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.host.wrappers import flags_of
from kilnjit._toolchains.toolchain import PACKAGE_LINK

_PATH_LINK = f"{LINK_PREFIX}path"
# The compiler tries kilnjit's include folder first for each #include, so the misses there list the included names.
_FIRST_FOLDER = f"{PACKAGE_LINK}/include/"
_COMPILER_VARIABLES = ("CC", "CXX", "CUDACXX", "PYTORCH_NVCC")
_SHARED_LIBRARY = r"\.so[.\d]*$"  # Matches the end of "libm.so" and "libm.so.6".


def links_of(recipe: Recipe, settings: Settings) -> dict[str, str]:
    """Map link names to the user's folders. Folders in CPATH and the like get links too, as deploying can move them."""
    return recipe.links | {f"{_PATH_LINK}{index}": folder for index, folder in enumerate(settings.header_path)}


def user_headers(recipe: Recipe, artifact: Artifact, settings: Settings) -> dict[str, str]:
    """Return the state of each user file that must be unchanged for a bundle to use this artifact.

    Shared libraries are left out: they are resolved at load time, so their build-time content does not matter.
    """
    links = links_of(recipe, settings)
    innermost_first = sorted(links, key=lambda link: len(links[link]), reverse=True)

    def through_link(path: str) -> str:
        for link in innermost_first:
            if path.startswith(f"{links[link]}/"):
                return link + path.removeprefix(links[link])
        return path

    headers = {}
    for path, state in artifact.inputs.items():
        is_users = path.partition("/")[0] in links or relocation.is_user_file(path, recipe, settings.header_path)
        is_file = file_state.is_content(state) or state in (file_state.ABSENT, file_state.PRESENT)
        if not (is_users and is_file):
            continue
        if re.search(_SHARED_LIBRARY, path) and not _would_replace_archive(path, artifact.inputs):
            continue
        portable_path = through_link(path)
        if not portable_path.startswith("/") or file_state.is_content(state):
            headers[portable_path] = state
    return headers


def sought_names(artifact: Artifact) -> list[str]:
    """Return the header names that the build searched for. For `sys/x.h`, the list may have only the folder `sys`."""
    paths = (path for path, state in artifact.inputs.items() if state == file_state.ABSENT)
    return [path.removeprefix(_FIRST_FOLDER) for path in paths if path.startswith(_FIRST_FOLDER)]


def flags_in_variables(settings: Settings) -> dict[str, list[str]]:
    """Map each environment variable to the compiler flags that it adds, as in CXX="g++ -DFAST"."""
    flags = {name: flags_of(settings.words(name)) for name in _COMPILER_VARIABLES if settings.get(name)}
    if settings.get("CCC_OVERRIDE_OPTIONS"):
        flags["CCC_OVERRIDE_OPTIONS"] = settings.words("CCC_OVERRIDE_OPTIONS")
    return flags | {name: flags_of(settings.words(name)) for name in settings.nvcc_stage_variables}


def shipped(headers: Mapping[str, str], links: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that were deployed to this machine. Only those can have been edited here."""
    present_links = {link for link, folder in links.items() if os.path.isdir(folder)}
    return {
        path: state
        for path, state in headers.items()
        if path.partition("/")[0] in present_links or (path[0] == "/" and os.path.exists(path))
    }


def replacement_for_unshipped(
    headers: Mapping[str, str], shipped_headers: Mapping[str, str], links: Mapping[str, str]
) -> str:
    """Return a local file that a build would read instead of an undeployed header, if their contents differ, or ""."""
    folders = {link: folder for link, folder in links.items() if os.path.isdir(folder)}
    for path, state in headers.items():
        if path in shipped_headers or not file_state.is_content(state):
            continue
        name = os.path.basename(path) if path[0] == "/" else path.partition("/")[2]
        for link, folder in folders.items():
            if f"{link}/{name}" in headers:
                continue
            candidate = f"{folder}/{name}"
            if file_state.digest_file(candidate) not in (state, file_state.ABSENT):
                return candidate
    return ""


def environment_affects_builds(settings: Settings) -> bool:
    """Say whether any variable that `environment_change` checks is in use. If none is, that call can be skipped."""
    return bool(settings.header_path or settings.get("LIBRARY_PATH") or flags_in_variables(settings))


def environment_change(
    recipe: Recipe, headers: Mapping[str, str], system: Mapping[str, Any], settings: Settings
) -> str:
    """Say why environment variables would make a build here differ from the bundled build, or return "".

    `headers` and `system` are the JSON blobs that `bundle_writer.py` stored under those names.
    """
    recorded_flags = system.get("flags in variables")
    if recorded_flags is not None:  # Older bundles do not record these flags.
        for name, flags in flags_in_variables(settings).items():
            if name == "PYTORCH_NVCC" and not recipe.framework:
                continue
            if flags != recorded_flags.get(name, []):
                return f"{name} had the flags {' '.join(flags)}" if flags else f"{name} lost its flags"

    inputs = (*headers.items(), *system["inputs"].items())
    files_read = {path: state for path, state in inputs if file_state.is_content(state)}
    links = links_of(recipe, settings)
    checked = {resolve(path, links) for path in headers}
    header_names = set(system.get("sought", ()))
    for path in headers:
        header_names.update(name for name in _include_names(path) if name != ".")
    if any(source.lang == "c" for source in recipe.sources):
        header_folders = settings.header_path
    else:
        header_folders = [*settings.folders("CPATH"), *settings.folders("CPLUS_INCLUDE_PATH")]
    archive_names = {os.path.basename(path) for path in files_read if path.endswith(".a")}
    searches = [("-I", header_folders, header_names), ("-L", settings.folders("LIBRARY_PATH"), archive_names)]
    words = (*recipe.preprocessor, *recipe.flags, *recipe.link_flags)
    for flag, folders, names in searches:
        earlier_folders = [word.removeprefix(flag) for word in words if word.startswith(flag)]
        if folders and (found := _first_unknown(folders, names, earlier_folders, files_read, checked)):
            return f"{found} was on the search path"
    return ""


def _would_replace_archive(library: str, inputs: Mapping[str, str]) -> bool:
    """Say whether `library` was absent and its `.a` was linked. If the `.so` appeared, the linker would prefer it."""
    archive_state = inputs.get(library.removesuffix(".so") + ".a", file_state.ABSENT)
    return inputs[library] == file_state.ABSENT and file_state.is_content(archive_state)


def _include_names(path: str) -> Iterator[str]:
    """Yield the names by which a path may have been included, such as a/b.h and b.h for _kj0/a/b.h."""
    while "/" in path:
        path = path.partition("/")[2]
        yield path


def _first_unknown(
    folders: list[str], names: set[str], earlier_folders: list[str], files_read: dict[str, str], checked: set[str]
) -> str:
    """Look up `names` in `folders`, and return the first match that the bundled build did not read, or "".

    Names found in `earlier_folders` are skipped, because the compiler searches those folders first. Paths in `checked`
    are skipped because they are compared elsewhere.
    """
    digests_by_name: dict[str, set[str]] = {}
    for path, state in files_read.items():
        for name in _include_names(path):
            digests_by_name.setdefault(name, set()).add(state)
    for folder in filter(os.path.isdir, folders):
        pending = sorted(names)
        while pending:
            name = pending.pop()
            path = f"{folder}/{name}"
            if path in checked:
                continue
            if any(f"{earlier}/{name}" in files_read for earlier in earlier_folders):
                continue
            if os.path.isdir(path):
                names_inside = [other for other in digests_by_name if other.startswith(f"{name}/")]
                if not names_inside and not any(other.startswith(f"{path}/") for other in checked):
                    return path
                pending += names_inside
            elif file_state.digest_file(path) not in (file_state.ABSENT, *digests_by_name.get(name, ())):
                return path
    return ""
