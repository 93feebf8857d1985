"""The compiler that a back end has chosen for a recipe."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._system import package

# Compilers reach kilnjit's own headers through this link.
PACKAGE_LINK = f"{LINK_PREFIX}lib"
PACKAGE_LINKS = {PACKAGE_LINK: package.FOLDER}

# A probe asks a compiler about itself. It returns the answer, and the files that the answer depends on.
Probe = Callable[[], tuple[Any, Sequence[str]]]
# `cached_probe(question, probe)` returns the probe's answer, and runs the probe only if one of those files has changed.
ProbeCache = Callable[[object, Probe], Any]

Tools = TypeVar("Tools")


class Toolchain(NamedTuple, Generic[Tools]):
    name: str
    identity: dict[str, str]  # Becomes part of the cache key.
    links: dict[str, str]  # The toolchain's folders are reached through these links, so that it can be moved.
    tools: Tools  # The back end's own description of the compiler.
    files: Sequence[str] = ()  # `identity` covers the content of these programs and scripts.
    fallback: str = ""  # If this compiler fails, the build is tried again with this value of `compiler=`.
