"""Helpers for using a recipe (a build's inputs) in another folder or on another machine.

They separate user files from toolchain files, arrange user files under one folder, and recover a recipe's options.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kilnjit._model import flags, torch_install
from kilnjit._model.options import Options
from kilnjit._model.recipe import LINK_PREFIX, Recipe, with_real_paths
from kilnjit._system.paths import resolve

_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/", "/etc/")
# A recipe names each user folder by a symlink. This matches such a name, like "_kj0/", but not torch's "_kjtorch/".
_USER_LINK = rf"{LINK_PREFIX}\d+/"


class Places(NamedTuple):
    """The paths of a recipe's folders and files, relative to the deepest folder that contains them all.

    The relative positions are preserved, so that an include such as "../common.h" still works.
    """

    roots: tuple[str, ...]
    files: dict[str, str]  # Maps each path, as the recipe spells it, to its relative path.


def is_user_file(path: str, recipe: Recipe, search_path: Iterable[str] = ()) -> bool:
    """Say whether an input belongs to the user, and not to the toolchain.

    `search_path` lists the folders from CPATH and similar variables. Files in those folders count as the user's.
    """
    if not path.startswith("/"):
        return re.match(_USER_LINK, path) is not None
    user_folders = tuple(f"{folder}/" for folder in (*recipe.roots, *search_path))
    return path.startswith(user_folders) or not path.startswith(_SYSTEM_FOLDERS)


def relative_layout(recipe: Recipe, paths: Iterable[str]) -> Places:
    links = {link: os.path.realpath(root) for link, root in recipe.links.items()}
    real_paths = {path: os.path.normpath(resolve(path, links)) for path in paths}
    folders = [*links.values(), *map(os.path.dirname, real_paths.values())]
    top = os.path.commonpath(folders) if folders else "/"
    return Places(
        roots=tuple(os.path.relpath(root, top) for root in links.values()),
        files={path: os.path.relpath(real_path, top) for path, real_path in real_paths.items()},
    )


def with_local_torch(recipe: Recipe) -> Recipe:
    """Return the recipe, changed to build against this process's torch installation."""
    if recipe.framework is None:
        return recipe
    return recipe._replace(framework=torch_install.localise(recipe.framework))


def options_of(recipe: Recipe, compiler_names: Collection[str]) -> Options:
    """Return the options that would reproduce this recipe, except for its target architecture.

    The compiler falls back to "auto" unless it is in `compiler_names` or its path exists on this machine.
    """

    def read_flags(words: Iterable[str]) -> tuple[flags.Word, ...]:
        return flags.read(with_real_paths(words, recipe.links))

    framework = with_local_torch(recipe).framework
    preprocessor = list(recipe.preprocessor)
    link_flags = list(recipe.link_flags)
    if framework:  # Remove the framework's flags, because making a recipe from the options adds them again.
        preprocessor = [flag for flag in preprocessor if flag not in framework.preprocessor]
        link_flags = [flag for flag in link_flags if flag not in framework.link_flags]

    include_dirs = []
    defines = []
    for flag in preprocessor:
        if flag.startswith("-I"):
            include_dirs.append(resolve(flag.removeprefix("-I"), recipe.links))
        elif flag.startswith("-D"):
            name, equals, value = flag.removeprefix("-D").partition("=")
            defines.append((name, value if equals else None))

    has_compiler = recipe.compiler in compiler_names or os.path.exists(recipe.compiler)
    options = Options(
        include_dirs=tuple(include_dirs),
        defines=tuple(defines),
        flags=read_flags(recipe.flags),
        host_flags=read_flags(recipe.host_flags),
        cpp_flags=read_flags(recipe.cpp_flags),
        link_flags=read_flags(link_flags),
        std=recipe.std,
        compiler=recipe.compiler if has_compiler else "auto",
        backend=recipe.backend,
        framework=framework,
    )
    return options.updated(dict.fromkeys(recipe.features, True))
