"""Makes sure that a binary gets the same shared libraries that it was linked with.

If the process has already loaded a library of the same name, the system's loader reuses it, whatever its content.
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
# The digest of each library that was loaded for one of kilnjit's binaries, by the loader's name for it.
_loaded_digests: dict[str, str] = {}


def expected(binary: bytes, run_paths: Sequence[str]) -> dict[str, str]:
    """Return the path of each of the user's own libraries that the binary needs, by the library's name."""
    try:
        elf = Elf(binary)  # read_elf would read all its symbols too, which takes 0.1 s for a torch extension.
        names = list(elf.needed())
        binary_run_paths = elf.run_paths()
    except (ValueError, IndexError, struct.error):
        return {}  # The system's loader will say what is wrong with the binary.
    found = {}
    for name in names:
        folders = list(run_paths)
        # The binary's own run paths may lead to a toolkit, so a library with a version in its name is not sought there.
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
            is_same = True  # A version in the name promises that one library can stand in for another.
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
