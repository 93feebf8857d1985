"""Gives NVRTC clean copies of the user's headers that have a byte order mark or lone CR line ends.

NVRTC 12.9 and 13.0 cannot read such a header. nvcc can, but CUDA 12's wheels have no nvcc to fall back to.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Mapping, Set

from kilnjit._cpp import include_scan
from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._system import file_state


def clean(text: bytes) -> bytes:
    """Return the text without a byte order mark, and with LF in place of each lone CR."""
    text = text.removeprefix(codecs.BOM_UTF8)
    return re.sub(rb"\r(?!\n)", b"\n", text) if b"\r" in text else text


@file_state.by_stamp
def needs_copy(path: str) -> bool:
    text = include_scan.content(path)
    return clean(text) != text


def redirect_links(folder: str, links: Mapping[str, str], headers: Set[str]) -> None:
    """Point the links in `folder` into a mirror of the file system, in which `headers` are clean copies.

    The mirror has real folders from `/` down to each header, so that `..` still works. Everything else in it is a
    symbolic link to the original.
    """
    mirror = f"{folder}/{LINK_PREFIX}mirror"
    files = {f"{os.path.realpath(os.path.dirname(path))}/{os.path.basename(path)}" for path in headers}
    parents: set[str] = set()  # For /a/b/c.h these are "", "/a" and "/a/b".
    for path in files:
        parts = path.split("/")
        parents.update("/".join(parts[:end]) for end in range(1, len(parts)))
    for parent in sorted(parents):
        os.mkdir(mirror + parent)
        for name in os.listdir(parent or "/"):
            path = f"{parent}/{name}"
            if path in files:
                with open(path, "rb") as original, open(mirror + path, "wb") as copy:
                    copy.write(clean(original.read()))
            elif path not in parents:
                os.symlink(path, mirror + path)
    for link, target in links.items():
        os.unlink(f"{folder}/{link}")
        os.symlink(mirror + os.path.realpath(target), f"{folder}/{link}")
