"""The compiler that a back end has chosen for a build."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._system import package

# Compilers reach kilnjit's own headers through a symlink with this name, in the build folder.
PACKAGE_LINK = f"{LINK_PREFIX}lib"
PACKAGE_LINKS = {PACKAGE_LINK: package.FOLDER}

# A probe runs a compiler to learn facts such as its version. It returns those facts, and the files they depend on.
Probe = Callable[[], tuple[Any, Sequence[str]]]
# `cached_probe(question, probe)` caches the facts under the key `question`, until one of the probe's files changes.
ProbeCache = Callable[[object, Probe], Any]

Tools = TypeVar("Tools")


class Toolchain(NamedTuple, Generic[Tools]):
    name: str
    identity: dict[str, str]  # Becomes part of the cache key.
    links: dict[str, str]  # Symlink name -> folder. Builds use only the symlinks, so the toolchain can be moved.
    tools: Tools  # The back end's own description of the compiler.
    files: Sequence[str] = ()  # The programs and scripts whose content is hashed into `identity`.
    fallback: str = ""  # If this compiler fails, the build is tried again with this value of `compiler=`.
