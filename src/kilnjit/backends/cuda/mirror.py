"""Shows NVRTC the user's folders with some headers' byte order marks removed, since it cannot skip them."""

from __future__ import annotations

import codecs
import os
from collections.abc import Mapping, Set

from kilnjit.recipe import LINK_PREFIX


def without_marks(folder: str, anchors: Mapping[str, str], headers: Set[str]) -> None:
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
                    copy.write(original.read().removeprefix(codecs.BOM_UTF8))
            elif path not in parents:
                os.symlink(path, mirror + path)
    for link, target in anchors.items():
        os.unlink(f"{folder}/{link}")
        os.symlink(mirror + os.path.realpath(target), f"{folder}/{link}")
