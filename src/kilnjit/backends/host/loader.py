"""Loads a shared library, and describes its functions to the call core."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kilnjit import _core, plans, threads
from kilnjit.artifact import Artifact, Entry
from kilnjit.errors import LaunchError, LoadError
from kilnjit.recipe import Recipe
from kilnjit.signature import Signature

_serials = itertools.count(1)
_loading = threads.Lock()


class Opened(NamedTuple):
    handle: int
    name: str  # dlopen answers this name with the same library, even once no file has it.


class Module:
    """A loaded library. It is never unloaded: its functions, threads and exit handlers may outlive any owner."""

    target = "host"

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self.handle = open_library(artifact, recipe).handle

    def plan(self, entry: Entry, dtypes: Mapping[str, str]) -> tuple[object, ...]:
        signature, thunk = entry.signature, _core.read_pointer(self.handle, entry.symbol)
        assert signature is not None
        if not thunk:
            raise LoadError(f"{signature} cannot be called: its library does not export {entry.symbol}.")
        return plans.describe(signature, self.target, _StatusText(self.handle, signature), thunk, dtypes)


class _StatusText:
    def __init__(self, handle: int, signature: Signature) -> None:
        self._handle, self._signature = handle, signature

    def __call__(self, status: int) -> LaunchError:
        from kilnjit.backends.cuda import driver

        runtime = self._signature.result.text == "cudaError_t"
        return LaunchError(
            f"{self._signature}\n  returned {driver.status_text(status, self._handle if runtime else None)}."
        )


def with_run_paths(binary: bytes, built: Sequence[str], wanted: Sequence[str]) -> bytes:
    """A library from another place, made to look for what it links in the folders that have it here."""
    for old, new in zip(map(os.fsencode, built), wanted, strict=False):
        if old != os.fsencode(new) and os.path.isdir(new):
            # The text must keep its length.
            short = min(os.fsencode(new), _short_name(new), key=len)
            if len(short) <= len(old):
                binary = re.sub(re.escape(old) + rb"(?=[:\0])", lambda _: short.ljust(len(old), b"/"), binary, count=1)  # noqa: B023
    return binary


@functools.cache
def _short_name(folder: str) -> bytes:
    return b"/proc/self/fd/%d" % os.open(folder, os.O_PATH)


def open_library(artifact: Artifact, recipe: Recipe) -> Opened:
    """Load from memory, so that no prune, damaged file or noexec mount can touch running code.

    Debuggers and profilers need a file, so a build with line information is loaded from the cache.
    """
    with _loading.held():
        if not (recipe.run_paths or recipe.link_flags):
            return _open(artifact, recipe)
        from kilnjit.backends.host import linked

        new = linked.check(linked.expected(artifact.binary, recipe.run_paths), recipe.label)
        opened = _open(artifact, recipe)
        linked.note_loaded(new)
        return opened


def _open(artifact: Artifact, recipe: Recipe) -> Opened:
    attempts = [_from_file, _from_memory] if recipe.pinned else [_from_memory, _from_file]
    failures = []
    for attempt in attempts:
        try:
            return attempt(artifact)
        except OSError as error:
            failures.append(str(error))
    if version := re.search(r"(\S+): version `((?:GLIBCXX|CXXABI)_[\d.]+)' not found", " ".join(failures)):
        raise LoadError(
            f"{recipe.label} needs {version[2]}, but this process has loaded the older C++ library {version[1]}. "
            "Update that library (under conda: conda install -c conda-forge libstdcxx-ng), set CXX to an older "
            "compiler, or add link_flags=['-static-libstdc++']."
        )
    if missing := re.search(r"undefined symbol: (\S+)", " ".join(failures)):
        raise LoadError(
            f"{recipe.label} uses {_core.demangle(missing[1])}, which nothing defines. "
            "Add its source file, or its library with libraries=[...]."
        )
    raise LoadError(f"{recipe.label} cannot be loaded: {'; '.join(dict.fromkeys(failures))}.")


def _from_file(artifact: Artifact) -> Opened:
    if artifact.path is None:
        raise OSError("it is not in the cache")
    if _core.loaded_library(os.fsencode(artifact.path)):  # dlopen knows a file by its inode, whatever its name.
        raise OSError("its file is loaded already, and a second load would share that one's variables")
    with open(artifact.path, "rb") as file:
        if file.read() != artifact.binary:
            raise OSError(f"{artifact.path} has changed")
    return _open_anew(artifact.path)


def _from_memory(artifact: Artifact) -> Opened:
    with open(_core.memory_file("kilnjit"), "wb") as file:
        file.write(artifact.binary)
        file.flush()
        return _open_anew(f"/proc/self/fd/{file.fileno()}")


def _open_anew(path: str) -> Opened:
    """dlopen answers a name that it has seen with the old library, so a serial number is spelled in `/.` and `//`."""
    folder, name = os.path.split(path)
    fresh = folder + "".join("/." if bit == "1" else "//" for bit in f"{next(_serials):b}") + "/" + name
    return Opened(_core.open_library(os.fsencode(fresh)), fresh)
