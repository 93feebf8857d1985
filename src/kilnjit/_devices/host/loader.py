"""Loads a shared library into this process."""

import itertools
import os
import re
from typing import NamedTuple

from kilnjit import _core
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._model.signature import Signature
from kilnjit._system import threads
from kilnjit.errors import LaunchError, LoadError, MissingSymbolError

# This matches "/lib/libstdc++.so.6: version `GLIBCXX_3.4.32' not found".
_MISSING_CPP_LIBRARY_VERSION = r"(\S+): version `((?:GLIBCXX|CXXABI)_[\d.]+)' not found"

_serials = itertools.count(1)
_loading = threads.Lock()


class Opened(NamedTuple):
    handle: int
    name: str  # dlopen returns the same library for this name, even after the file is gone.


class LoadedLibrary:
    """Dropping this object does not unload the library, whose functions, threads and exit handlers may outlive it."""

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self.handle = open_library(artifact, recipe).handle

    @property
    def base(self) -> int:
        """Return the address to which the offsets of its symbols are added."""
        return _core.library_base(self.handle)

    def device_variable(self, offset: int) -> tuple[int, int] | None:
        """Return a device variable's address and size in the current context. `offset` is its host placeholder's."""
        return None

    def unload(self) -> None:
        import _ctypes

        _ctypes.dlclose(self.handle)

    def find_thunk(self, symbol: str) -> int:
        """Return the address of the generated wrapper that a symbol points to, or 0."""
        return _core.read_pointer(self.handle, symbol)

    def status_error(self, signature: Signature, status: int) -> LaunchError:
        """Return the error for a function that has returned a cudaError_t or a CUresult other than success."""
        from kilnjit._devices.cuda import driver

        # The CUDA runtime has its own status codes, and the library links the runtime that can name them.
        runtime_user = self.handle if signature.result.text == "cudaError_t" else None
        return LaunchError(f"{signature}\n  returned {driver.status_text(status, runtime_user)}.")


def open_library(artifact: Artifact, recipe: Recipe, prefer_file: bool = False) -> Opened:
    """Load the library from memory, so that cache eviction, a damaged file or a noexec mount cannot affect it.

    Debuggers and profilers need a file, so a build with line information is loaded from the cache.
    """
    prefer_file = prefer_file or recipe.has_line_info
    with _loading.held():
        new_digests = check_dependencies(artifact, recipe)
        opened = _open(artifact, recipe, prefer_file)
        if new_digests:
            from kilnjit._devices.host import linked_libraries

            linked_libraries.note_loaded(new_digests)
        return opened


def check_dependencies(artifact: Artifact, recipe: Recipe) -> dict[str, str]:
    """Check the user's libraries that the binary links. See `linked_libraries.check`."""
    if not (recipe.run_paths or recipe.link_flags):
        return {}
    from kilnjit._devices.host import linked_libraries

    return linked_libraries.check(linked_libraries.expected(artifact.binary, recipe.run_paths), recipe.label)


def _open(artifact: Artifact, recipe: Recipe, prefer_file: bool) -> Opened:
    attempts = [_from_file, _from_memory] if prefer_file else [_from_memory, _from_file]
    failures = []
    for attempt in attempts:
        try:
            return attempt(artifact)
        except OSError as error:
            failures.append(str(error))
    messages = " ".join(failures)
    if too_old := re.search(_MISSING_CPP_LIBRARY_VERSION, messages):
        cpp_library, version = too_old.groups()
        option = "extra_ldflags" if recipe.is_extension else "link_flags"
        raise LoadError(
            f"{recipe.label} needs {version}, but this process has loaded the older C++ library {cpp_library}. "
            "Update that library (under conda: conda install -c conda-forge libstdcxx-ng), set CXX to an older "
            f"compiler, or add {option}=['-static-libstdc++']."
        )
    if missing := re.search(r"undefined symbol: (\S+)", messages):
        raise MissingSymbolError(
            f"{recipe.label} uses {_core.demangle(missing[1])}, which nothing defines. "
            f"Add its source file, or its library with {recipe.option_for_libraries}."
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
    return _open_under_new_name(artifact.path)


def _from_memory(artifact: Artifact) -> Opened:
    with open(_core.memory_file("kilnjit"), "wb") as file:
        file.write(artifact.binary)
        file.flush()
        return _open_under_new_name(f"/proc/self/fd/{file.fileno()}")


def _open_under_new_name(path: str) -> Opened:
    """Load a library under a spelling of its path that has not been used before.

    dlopen returns the old library for a name that it has seen. So the bits of a serial number are written into the
    path, as `/.` for 1 and `//` for 0, which leave it naming the same file.
    """
    folder, name = os.path.split(path)
    bits = f"{next(_serials):b}"
    serial = "".join("/." if bit == "1" else "//" for bit in bits)
    unique_path = f"{folder}{serial}/{name}"
    return Opened(_core.open_library(os.fsencode(unique_path)), unique_path)
