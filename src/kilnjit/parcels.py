"""A recipe away from the place where it was made: which files are the user's, and how they lie in another folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kilnjit import flags
from kilnjit.options import Options
from kilnjit.recipe import LINK_PREFIX, Recipe, resolve, with_real_paths

_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/", "/etc/")


def is_users(path: str, recipe: Recipe, search_path: Iterable[str] = ()) -> bool:
    """Whether an input is the user's and not the toolchain's. `search_path` has the folders of CPATH and its kin."""
    if not path.startswith("/"):
        return re.match(rf"{LINK_PREFIX}\d+/", path) is not None
    own = tuple(f"{folder}/" for folder in (*recipe.roots, *search_path))
    return path.startswith(own) or not path.startswith(_SYSTEM_FOLDERS)


class Layout(NamedTuple):
    """Relative paths that keep every `..` between a recipe's folders and files working."""

    roots: tuple[str, ...]
    files: dict[str, str]  # By the path that the recipe knows.


def layout(recipe: Recipe, paths: Iterable[str]) -> Layout:
    anchors = {link: os.path.realpath(root) for link, root in recipe.anchors.items()}
    files = {path: os.path.normpath(resolve(path, anchors)) for path in paths}
    top = os.path.commonpath([*anchors.values(), *map(os.path.dirname, files.values())] or ["/"])
    roots = tuple(os.path.relpath(root, top) for root in anchors.values())
    return Layout(roots, {path: os.path.relpath(real, top) for path, real in files.items()})


def is_inside(path: str) -> bool:
    """Whether a path from outside stays within the folder that it is relative to."""
    return bool(path) and not path.startswith("/") and "\0" not in path and ".." not in path.split("/")


def write_tree(folder: str, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        os.makedirs(os.path.dirname(f"{folder}/{path}"), exist_ok=True)
        with open(f"{folder}/{path}", "wb") as file:
            file.write(data)


def localised(recipe: Recipe) -> Recipe:
    """With this process's torch in place of the one that it was made with."""
    if recipe.framework is None:
        return recipe
    from kilnjit.torch import building

    return recipe._replace(framework=building.localised(recipe.framework))


def options_of(recipe: Recipe) -> Options:
    """The options that give this recipe again, apart from its target."""

    def words(spelled: Iterable[str]) -> tuple[flags.Word, ...]:
        return flags.read(with_real_paths(spelled, recipe.anchors))

    framework = localised(recipe).framework
    given = [flag for flag in recipe.preprocessor if not framework or flag not in framework.preprocessor]
    macros = (flag[2:].partition("=") for flag in given if flag.startswith("-D"))
    return Options(
        include_dirs=tuple(resolve(flag[2:], recipe.anchors) for flag in given if flag.startswith("-I")),
        defines=tuple((name, value if equals else None) for name, equals, value in macros),
        flags=words(recipe.flags),
        host_flags=words(recipe.host_flags),
        cpp_flags=words(recipe.cpp_flags),
        link_flags=words(flag for flag in recipe.link_flags if not framework or flag not in framework.link_flags),
        std=recipe.std,
        compiler=recipe.compiler if recipe.compiler in ("nvrtc", "nvcc") or os.path.exists(recipe.compiler) else "auto",
        with_cuda=recipe.backend == "cuda",
        framework=framework,
    ).updated(dict.fromkeys(recipe.features, True))
