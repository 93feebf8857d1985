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
_RTLD_DI_TLS_DATA = 10

_serials = itertools.count(1)
_loading = threads.Lock()


class Opened(NamedTuple):
    handle: int
    name: str  # Passing this name to dlopen returns the same library, even after the file is gone.


class LoadedLibrary:
    """A loaded shared library. Deleting this object does not unload the library, whose code may still be called."""

    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        self.handle, self.file = open_library(artifact, recipe)

    @property
    def base(self) -> int:
        """Return the library's load address, which symbol offsets are relative to."""
        return _core.library_base(self.handle)

    def device_variable(self, offset: int) -> tuple[int, int] | None:
        """Return a device variable's (address, size) in the current context, or None. A plain host library has none.

        `offset` locates, within the library, the placeholder that nvcc puts in the host code for the device variable.
        """
        return None

    def unload(self) -> None:
        import _ctypes

        _ctypes.dlclose(self.handle)

    def find_thunk(self, symbol: str) -> int:
        """Return the address of a generated call wrapper (thunk), read from the variable `symbol`. 0 if not found."""
        return _core.read_pointer(self.handle, symbol)

    def status_error(self, signature: Signature, status: int) -> LaunchError:
        """Return the error for a function that has returned a cudaError_t or a CUresult other than success."""
        from kilnjit._devices.cuda import driver

        # cudaError_t codes differ from the driver's. To name one, use the CUDA runtime that this library links.
        runtime_user = self.handle if signature.result.text == "cudaError_t" else None
        return LaunchError(f"{signature}\n  returned {driver.status_text(status, runtime_user)}.")


def thread_local_block(handle: int) -> int:
    """Return the address of this thread's copy of a library's thread-local variables, or 0 if there is none yet."""
    import ctypes

    block = ctypes.c_size_t()
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(handle), _RTLD_DI_TLS_DATA, ctypes.byref(block))
    return block.value


def open_library(artifact: Artifact, recipe: Recipe, prefer_file: bool = False) -> Opened:
    """Load the library from memory, so that cache eviction, a damaged file or a noexec mount cannot affect it.

    Debuggers and profilers need a real file, so a build with line information is loaded from its cache file instead.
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
    """Raise LoadError if a dependency clashes with a loaded library. Return digests of unloaded dependencies."""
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
    if _core.loaded_library(os.fsencode(artifact.path)):  # dlopen would reuse it, however the path is spelled.
        raise OSError("its file is loaded already, and a second load would share the first load's global variables")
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
    """Load a library under a new spelling of its path, because dlopen returns the old library for a known name.

    The spelling encodes a serial number in binary, with `/.` for 1 and `//` for 0. For example, number 2 turns
    `/a/x.so` into `/a/.///x.so`, which is still the same file.
    """
    folder, name = os.path.split(path)
    bits = f"{next(_serials):b}"
    serial = "".join("/." if bit == "1" else "//" for bit in bits)
    unique_path = f"{folder}{serial}/{name}"
    return Opened(_core.open_library(os.fsencode(unique_path)), unique_path)
