"""Loads built extensions. When an extension is rebuilt, the new build replaces the old one's module and operators."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import importlib.machinery
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._devices.host import loader
from kilnjit._system import counters, threads
from kilnjit._system.elf import OBJECT, Elf, ElfSymbol
from kilnjit._system.hashing import digest
from kilnjit.errors import LoadError
from kilnjit.torch import _build_folder, _rebuilds, _registrations

_REGISTRAR = r"_Z[LN].*TORCH_LIBRARY\w*_static_init_"
_RESET = "_ZN5torch7Library5resetEv"

_lock = threads.Lock()
_loaded: dict[tuple[str, str], Extension] = {}  # The key is the extension's name and the digest of its binary.
_builds: dict[str, list[Extension]] = collections.defaultdict(list)  # These include the builds that were replaced.
_imported_names: set[str] = set()
_torch_request: ContextVar[TorchRequest | None] = ContextVar("torch_request", default=None)


class TorchRequest:
    """A load on behalf of code that called torch's own function."""

    def __init__(self, build_folder: str | None) -> None:
        self.build_folder = build_folder
        self.saved_path: str | None = None  # This is set once the library has been saved in that folder.


@contextlib.contextmanager
def loading_like_torch(build_folder: str | None) -> Iterator[TorchRequest]:
    """Within the block, load each extension from a file in `build_folder`, and beside earlier ones of its name."""
    request = TorchRequest(build_folder)
    token = _torch_request.set(request)
    try:
        yield request
    finally:
        _torch_request.reset(token)


def load(name: str, binary: Binary, folder: str = "", owner: object = None, as_file: bool = False) -> Extension:
    """Load an extension, unless this very build is loaded already.

    Extensions from different folders may have the same name. An earlier build of the same extension loses its
    operators to the new one, provided that both have the same `owner`. `as_file` says that the caller gets its path.
    """
    full_name = f"{folder}/{name}"
    key = (full_name, digest(binary.artifact.binary))
    request = _torch_request.get()
    build_folder = request.build_folder if request else None
    with _lock.held():
        version = len(_builds[full_name])
        cached_path = binary.artifact.path
        if key in _loaded:
            version = _loaded[key].version
            binary = _loaded[key].binary
        elif version:
            binary = _rebuilds.with_own_symbols(binary, {old.handle: old.binary for old in _builds[full_name]})
        # For a path that it has seen, ctypes returns the earlier build. So C functions need a new path, as in torch.
        needs_new_path = version and as_file and _rebuilds.has_c_functions(binary)
        file_name = f"{name}_v{version}.so" if needs_new_path else f"{name}.so"
        with _build_folder.holding(build_folder, file_name, binary.artifact.binary) as saved_path:
            if key not in _loaded:
                _make_room(name, full_name, binary, owner, keeps_old_operators=bool(request))
                is_debugged_copy = version and binary.recipe.has_line_info  # Debuggers and profilers need a file.
                path = saved_path or (binary.path if as_file or is_debugged_copy else None)
                _loaded[key] = Extension(name, binary, owner, path, cached_path, version)
                _builds[full_name].append(_loaded[key])
        if request:
            request.saved_path = saved_path
        return _loaded[key]


def _make_room(name: str, full_name: str, binary: Binary, owner: object, keeps_old_operators: bool) -> None:
    """Unregister the operators that the binary replaces, or raise LoadError if loading it would abort."""
    earlier = {key: old for key, old in _loaded.items() if key[0] == full_name and old.registrars}
    namespaces = _namespaces(_registrars(binary))
    replaced = earlier
    if keeps_old_operators:  # torch keeps those of both builds, which is possible unless both define the same.
        replaced = {key: old for key, old in earlier.items() if namespaces & _namespaces(old.registrars)}
    if any(old.owner != owner for old in replaced.values()):
        folder = os.path.dirname(full_name)
        raise LoadError(f"two builds of {folder} would register the same operators. Give its stubs the same arguments.")
    freed = {namespace for old in replaced.values() for namespace in _namespaces(old.registrars)}
    for namespace in sorted(namespaces - freed):
        _check_namespace_is_free(name, namespace)
    repeat = _find_repeat(name, binary, list(replaced.values()))
    if repeat and replaced != earlier:
        replaced = earlier
        repeat = _find_repeat(name, binary, list(replaced.values()))
    if repeat:
        raise LoadError(
            f"the extension {name} registers something that this process has already, and cannot unregister: {repeat}\n"
            "Start a new process, or register it under another name."
        )
    for key, old in replaced.items():
        old.unregister_operators()
        del _loaded[key]


def _find_repeat(name: str, binary: Binary, replaced: list[Extension]) -> str:
    """Return the message with which the process would abort if the binary took the place of these builds, or ""."""
    kinds = {kind for builds in _builds.values() for build in builds for kind in build.registered_kinds}
    operators = [operator for other in _loaded.values() if other not in replaced for operator in other.operators]
    has_common_kind = bool(kinds) and not kinds.isdisjoint(_registrations.kinds_in(name, binary))
    if not (has_common_kind or (operators and _registrations.may_define(binary, operators))):
        return ""

    def replace() -> None:
        for old in replaced:
            old.unregister_operators()
        _open(binary, None)

    return _registrations.find_repeat(replace)


class Extension:
    """One build of an extension, loaded into this process."""

    def __init__(
        self, name: str, binary: Binary, owner: object, path: str | None, cached_path: str | None, version: int
    ) -> None:
        self._name = name
        self.path = path or cached_path
        self.binary = binary
        self.owner = owner
        self.version = version  # So many builds of the extension were loaded before this one.
        self._module: ModuleType | None = None
        self.registrars = _registrars(binary)
        # A stripped library shows no registrars.
        has_operators = self.registrars or _registrations.defines_operators(binary)
        before = _operators() if has_operators else set()
        self._opened = _open(binary, path)
        self.handle = self._opened.handle
        self.registered_kinds = _registrations.kinds_in(name, binary)
        self.operators = sorted(_operators() - before) if has_operators else []
        counters.loads.add()

    def module(self) -> ModuleType:
        with _lock.held():
            if self._module is None:
                self._module = self._import()
            return self._module

    def _create(self) -> tuple[ModuleType, importlib.machinery.ExtensionFileLoader]:
        """Create the module object.

        Python and pybind11 both cache an extension module by its full name. So only the first build of an extension is
        created under the plain name, and each later build gets a unique prefix.
        """
        names = [f"kilnjit_{self.handle:x}.{self._name}"]
        if self._name not in sys.modules and self._name not in _imported_names:
            names.insert(0, self._name)
        _imported_names.add(self._name)
        for name in names:
            finder = importlib.machinery.ExtensionFileLoader(name, self._opened.name)
            spec = importlib.machinery.ModuleSpec(name, finder, origin=finder.path)
            module = finder.create_module(spec)
            # A module that already has a spec came from that cache, where torch's own loader had put it.
            if module.__spec__ is None:
                break
        module.__spec__ = spec
        module.__loader__ = finder
        return module, finder

    def _import(self) -> ModuleType:
        try:
            module, finder = self._create()
            finder.exec_module(module)
        except ImportError as error:
            advice = ""
            if "export function" in str(error):
                advice = "It needs PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or else is_python_module=False"
            elif "already registered" in str(error):
                advice = "Bind a class with py::module_local() to load it twice"
            raise LoadError(f"the extension {self._name} cannot be imported: {error}. {advice}".strip()) from error
        module.__name__ = self._name
        module.__file__ = self.path
        return module

    def unregister_operators(self) -> None:
        """Remove this build's operators from torch's dispatcher. The build's code stays loaded."""
        import torch

        address = _core.symbol_address(self.handle, _RESET)
        loaded = _core.loaded_library(os.fsencode(self._opened.name))
        packets = [vars(getattr(torch.ops, namespace)).get(name) for namespace, _, name in self._split_operators()]
        if not (address and loaded and all(hasattr(packet, "_op") for packet in packets if packet)):
            raise self._cannot_unregister()
        reset = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)
        for registrar in reversed(self.registrars):
            # A registrar's only member is a torch::Library. With the stable ABI, it is a pointer to one instead.
            place = loaded[1] + registrar.value
            is_pointer = "STABLE_TORCH" in registrar.name
            if is_pointer != (registrar.size == ctypes.sizeof(ctypes.c_void_p)):
                raise self._cannot_unregister()
            reset(ctypes.c_void_p.from_address(place).value if is_pointer else place)
        # The user may still hold objects from torch.ops, which now point to freed memory. Calling one must raise.
        for namespace, _, name in self._split_operators():
            if packet := vars(getattr(torch.ops, namespace)).pop(name, None):
                for handle in (packet, *(item for item in vars(packet).values() if hasattr(item, "_overloadpacket"))):
                    handle._op = functools.partial(_refuse_stale, f"{namespace}::{name}")

    def _split_operators(self) -> list[tuple[str, str, str]]:
        return [operator.partition("::") for operator in self.operators]

    def _cannot_unregister(self) -> LoadError:
        return LoadError(
            f"the extension {self._name} has changed, but this torch cannot unregister its old operators. "
            "Start a new process, or give them another namespace."
        )


def _open(binary: Binary, path: str | None) -> loader.Opened:
    """Load the library, from `path` if there is one.

    The caller may give that path to torch.ops.load_library or ctypes. They must then find the library loaded already,
    because a second copy would register its operators again, and torch would abort.
    """
    if path is None:
        return loader.open_library(binary.artifact, binary.recipe)
    return loader.open_library(binary.artifact._replace(path=path), binary.recipe, prefer_file=True)


def _registrars(binary: Binary) -> list[ElfSymbol]:
    """Return the static objects of the TORCH_LIBRARY macros, which register operators while the library is loading."""
    symbols = Elf(binary.artifact.binary).symbols if b"_static_init_" in binary.artifact.binary else []
    return [item for item in symbols if item.type == OBJECT and re.match(_REGISTRAR, item.name)]


def _namespaces(registrars: list[ElfSymbol]) -> set[str]:
    """Return the namespaces that these registrars define. Those of fragments and implementations define none."""
    matches = [re.search(r"TORCH_LIBRARY_static_init_(\w+)$", _core.demangle(item.name)) for item in registrars]
    return {match[1] for match in matches if match}


def _refuse_stale(operator: str, *args: object, **keywords: object) -> None:
    raise LoadError(f"{operator} has been replaced by a newer build. Look it up in torch.ops again.")


def _operators() -> set[str]:
    import torch

    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def _check_namespace_is_free(name: str, namespace: str) -> None:
    """Raise if another library owns the namespace. torch would abort the process if it found that while loading."""
    import torch

    try:
        torch.library.Library(namespace, "DEF")._destroy()  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise LoadError(
            f"the extension {name} has TORCH_LIBRARY({namespace}), but another library has that namespace. "
            "Use TORCH_LIBRARY_FRAGMENT, or another namespace."
        ) from error
