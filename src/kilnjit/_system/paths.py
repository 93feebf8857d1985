"""Absolute paths, paths that start with a link name, and folders of files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kilnjit.errors import ArgumentError

StrPath = str | os.PathLike[str]


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def absolute(path: str) -> str:
    if not path.startswith("/") and not working_folder():
        raise ArgumentError(f"the path {path!r} is relative, but the working folder has been deleted.")
    return os.path.abspath(path)


def resolve(path: str, links: Mapping[str, str]) -> str:
    """The real path behind one that may start with a link's name."""
    link, slash, rest = path.partition("/")
    return links[link] + slash + rest if link in links else path


def one_line(name: str, value: object) -> str:
    """Return the text or path that a user gave for the argument `name`. It must be usable as one command-line word."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or any(character in text for character in "\0\n\r"):
        raise ArgumentError(f"{name} needs text on one line, but got {value!r}.")
    return text


def absolute_path(name: str, value: object) -> str:
    """Check the path that a user gave for the argument `name`, and make it absolute."""
    path = os.path.expanduser(one_line(name, value)) if isinstance(value, str | os.PathLike) else ""
    if not path:
        raise ArgumentError(f"{name} needs a path, but got {value!r}.")
    # abspath would drop `link/..` by its spelling, and land in another folder than the system does.
    if ".." in path.split("/") and absolute(path):
        return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))
    return absolute(path)


def is_inside(path: str) -> bool:
    """Whether a path from outside stays within the folder that it is relative to."""
    return bool(path) and not path.startswith("/") and "\0" not in path and ".." not in path.split("/")


def write_tree(folder: str, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        os.makedirs(os.path.dirname(f"{folder}/{path}"), exist_ok=True)
        with open(f"{folder}/{path}", "wb") as file:
            file.write(data)


def is_within(path: str, folder: str) -> bool:
    real_folder = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), real_folder]) == real_folder
