"""Checks and resolves paths, and writes folders of files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kilnjit.errors import ArgumentError

StrPath = str | os.PathLike[str]


def working_folder() -> str | None:
    """Return the working folder, or None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def absolute(path: str) -> str:
    if not path.startswith("/") and not working_folder():
        raise ArgumentError(f"the path {path!r} is relative, but the working folder has been deleted.")
    return os.path.abspath(path)


def resolve(path: str, links: Mapping[str, str]) -> str:
    """Expand a path whose first component is a name in `links`. For example, `_kj0/add.cu` becomes `/src/add.cu`."""
    link, slash, rest = path.partition("/")
    return links[link] + slash + rest if link in links else path


def one_line(name: str, value: object) -> str:
    """Check that the user's argument `name` is a str or a path without NULs or line breaks, and return it as a str."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or any(character in text for character in "\0\n\r"):
        raise ArgumentError(f"{name} needs text on one line, but got {value!r}.")
    return text


def absolute_path(name: str, value: object) -> str:
    """Check the path that a user gave for the argument `name`, and make it absolute."""
    path = os.path.expanduser(one_line(name, value)) if isinstance(value, str | os.PathLike) else ""
    if not path:
        raise ArgumentError(f"{name} needs a path, but got {value!r}.")
    absolute_spelling = absolute(path)  # Raises for a relative path if the working folder has been deleted.
    if ".." not in path.split("/"):
        return absolute_spelling
    # abspath drops `symlink/..` as text, whereas the operating system follows the symlink first. So use realpath.
    folder, file_name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), file_name))


def is_inside(path: str) -> bool:
    """Say whether an untrusted path is relative and has no `..` component. Symbolic links are not checked."""
    return bool(path) and not path.startswith("/") and "\0" not in path and ".." not in path.split("/")


def is_within(path: str, folder: str) -> bool:
    """Say whether `path` is `folder` or lies below it, after symbolic links have been followed."""
    real_folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), real_folder]) == real_folder


def write_tree(folder: str, files: Mapping[str, bytes]) -> None:
    for relative_path, data in files.items():
        path = f"{folder}/{relative_path}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
