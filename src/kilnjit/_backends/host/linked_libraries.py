"""Makes sure that a binary gets the very shared libraries that it was linked with.

The system's loader answers a library's name with whichever library of that name the process already has.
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

_VERSIONED = r"\.so\.\d"
# The digest of each library that a binary has brought in, by the name that the loader knows it by.
_brought_in: dict[str, str] = {}


def expected(binary: bytes, run_paths: Sequence[str]) -> dict[str, str]:
    """The user's own libraries that the binary needs: the file for each name."""
    try:
        elf = Elf(binary)  # read_elf would read all its symbols too, which takes 0.1 s for a torch extension.
        names, own_paths = list(elf.needed()), elf.run_paths()
    except (ValueError, IndexError, struct.error):
        return {}  # The system's loader will say what is wrong with it.
    found = {}
    for name in names:
        # The binary's own run paths may lead to a toolkit, so a library with a version in its name is not sought there.
        folders = run_paths if re.search(_VERSIONED, name) else [*run_paths, *own_paths]
        paths = (os.path.join(folder, name) for folder in folders)
        if path := next(filter(os.path.isfile, paths), None):
            found[name] = path
    return found


def check(libraries: dict[str, str], label: str) -> dict[str, str]:
    """Refuse if another library has one of these names. Returns the digests of those that are not loaded yet."""
    new = {}
    for name, path in libraries.items():
        if not (loaded := _core.loaded_library(os.fsencode(name))):
            new[name] = file_state.digest_file(path)
            continue
        if name in _brought_in:
            is_same = _brought_in[name] == file_state.digest_file(path)
        else:  # A version in the name, as in libcublas.so.13, promises that one library can stand in for another.
            is_same = bool(re.search(_VERSIONED, name)) or file_state.digest_file(loaded[0]) == file_state.digest_file(
                path
            )
        if not is_same:
            other = "an earlier version of it" if loaded[0] == path else loaded[0]
            raise LoadError(
                f"{label} is linked with {path}, but this process has already loaded {other}, and can have only one "
                f"{os.path.basename(name)}. Start a new process, rename the library, or link it statically."
            )
    return new


def note_loaded(digests: dict[str, str]) -> None:
    _brought_in.update(digests)
