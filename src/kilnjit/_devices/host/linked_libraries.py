"""Checks that a binary will be loaded with the same shared libraries that it was linked against.

The risk is that the dynamic loader reuses any already loaded library of the same name, even if its content differs.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Sequence

from kilnjit import _core
from kilnjit._system import file_state
from kilnjit._system.elf import Elf
from kilnjit.errors import LoadError

_VERSIONED_NAME = r"\.so\.\d"  # Matches "libcublas.so.13", but not "libmine.so".
# Maps library name to digest, for each library that was loaded as a dependency of a kilnjit binary.
_loaded_digests: dict[str, str] = {}


def expected(binary: bytes, run_paths: Sequence[str]) -> dict[str, str]:
    """Map name to path for each of the user's own shared libraries that the binary needs."""
    try:
        elf = Elf(binary)  # Not read_elf, which also reads the symbols: 0.1 s for a torch extension.
        names = list(elf.needed())
        binary_run_paths = elf.run_paths()
    except (ValueError, IndexError, struct.error):
        return {}  # Let the dynamic loader report the damaged binary.
    found = {}
    for name in names:
        folders = list(run_paths)
        # Search the binary's own rpath only for unversioned names, since a versioned one may be a toolkit's library.
        if not re.search(_VERSIONED_NAME, name):
            folders += binary_run_paths
        for folder in folders:
            path = os.path.join(folder, name)
            if os.path.isfile(path):
                found[name] = path
                break
    return found


def check(libraries: dict[str, str], label: str) -> dict[str, str]:
    """Return the digests of the libraries that are not loaded yet.

    Raise LoadError if the process has already loaded a different library under one of these names.
    """
    new = {}
    for name, path in libraries.items():
        loaded = _core.loaded_library(os.fsencode(name))
        if not loaded:
            new[name] = file_state.digest_file(path)
            continue
        loaded_path = loaded[0]
        if name in _loaded_digests:
            is_same = _loaded_digests[name] == file_state.digest_file(path)
        elif re.search(_VERSIONED_NAME, name):
            is_same = True  # Libraries with the same versioned name are meant to be interchangeable.
        else:
            is_same = file_state.digest_file(loaded_path) == file_state.digest_file(path)
        if not is_same:
            other = "an earlier version of it" if loaded_path == path else loaded_path
            raise LoadError(
                f"{label} is linked with {path}, but this process has already loaded {other}, and can have only one "
                f"{os.path.basename(name)}. Start a new process, rename the library, or link it statically."
            )
    return new


def note_loaded(digests: dict[str, str]) -> None:
    _loaded_digests.update(digests)
