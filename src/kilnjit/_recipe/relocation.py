"""A recipe away from the place where it was made: which files are the user's, and how they lie in another folder."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kilnjit._recipe import flags, torch_install
from kilnjit._recipe.options import Options
from kilnjit._recipe.recipe import LINK_PREFIX, Recipe, with_real_paths
from kilnjit._system.paths import resolve

_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/", "/etc/")


def is_user_file(path: str, recipe: Recipe, search_path: Iterable[str] = ()) -> bool:
    """Whether an input is the user's and not the toolchain's. `search_path` has the folders of CPATH and its kin."""
    if not path.startswith("/"):
        return re.match(rf"{LINK_PREFIX}\d+/", path) is not None
    own = tuple(f"{folder}/" for folder in (*recipe.roots, *search_path))
    return path.startswith(own) or not path.startswith(_SYSTEM_FOLDERS)


class Layout(NamedTuple):
    """Relative paths that keep every `..` between a recipe's folders and files working."""

    roots: tuple[str, ...]
    files: dict[str, str]  # By the path that the recipe knows.


def relative_layout(recipe: Recipe, paths: Iterable[str]) -> Layout:
    links = {link: os.path.realpath(root) for link, root in recipe.links.items()}
    files = {path: os.path.normpath(resolve(path, links)) for path in paths}
    top = os.path.commonpath([*links.values(), *map(os.path.dirname, files.values())] or ["/"])
    roots = tuple(os.path.relpath(root, top) for root in links.values())
    return Layout(roots, {path: os.path.relpath(real, top) for path, real in files.items()})


def with_local_torch(recipe: Recipe) -> Recipe:
    """With this process's torch in place of the one that it was made with."""
    if recipe.framework is None:
        return recipe

    return recipe._replace(framework=torch_install.localise(recipe.framework))


def options_of(recipe: Recipe, compiler_names: Collection[str]) -> Options:
    """Return the options that give this recipe again, apart from its target.

    Its compiler is kept only if that is one of `compiler_names` or a program on this machine.
    """

    def words(spelled: Iterable[str]) -> tuple[flags.Word, ...]:
        return flags.read(with_real_paths(spelled, recipe.links))

    framework = with_local_torch(recipe).framework
    given = [flag for flag in recipe.preprocessor if not framework or flag not in framework.preprocessor]
    macros = (flag[2:].partition("=") for flag in given if flag.startswith("-D"))
    return Options(
        include_dirs=tuple(resolve(flag[2:], recipe.links) for flag in given if flag.startswith("-I")),
        defines=tuple((name, value if equals else None) for name, equals, value in macros),
        flags=words(recipe.flags),
        host_flags=words(recipe.host_flags),
        cpp_flags=words(recipe.cpp_flags),
        link_flags=words(flag for flag in recipe.link_flags if not framework or flag not in framework.link_flags),
        std=recipe.std,
        compiler=recipe.compiler if recipe.compiler in compiler_names or os.path.exists(recipe.compiler) else "auto",
        backend=recipe.backend,
        framework=framework,
    ).updated(dict.fromkeys(recipe.features, True))
