"""Shows NVRTC the user's folders with copies of the headers that have a byte order mark or CR line ends.

NVRTC cannot read those, although nvcc can.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Mapping, Set

from kilnjit._bindings import include_scan
from kilnjit._recipe.recipe import LINK_PREFIX
from kilnjit._system import file_state


def readable(text: bytes) -> bytes:
    text = text.removeprefix(codecs.BOM_UTF8)
    return re.sub(rb"\r(?!\n)", b"\n", text) if b"\r" in text else text


@file_state.by_stamp
def needs_copy(path: str) -> bool:
    text = include_scan.content(path)
    return readable(text) != text


def without_marks(folder: str, links: Mapping[str, str], headers: Set[str]) -> None:
    """Point the links in `folder` into a copy of the tree from `/` down to each header, so that `..` still works.

    Everything else in the copy is a link to the real thing.
    """
    mirror = f"{folder}/{LINK_PREFIX}mirror"
    files = {f"{os.path.realpath(os.path.dirname(path))}/{os.path.basename(path)}" for path in headers}
    parents = {"/".join(path.split("/")[:end]) for path in files for end in range(1, path.count("/") + 1)}
    for parent in sorted(parents):
        os.mkdir(mirror + parent)
        for path in (f"{parent}/{name}" for name in os.listdir(parent or "/")):
            if path in files:
                with open(path, "rb") as original, open(mirror + path, "wb") as copy:
                    copy.write(readable(original.read()))
            elif path not in parents:
                os.symlink(path, mirror + path)
    for link, target in links.items():
        os.unlink(f"{folder}/{link}")
        os.symlink(mirror + os.path.realpath(target), f"{folder}/{link}")
