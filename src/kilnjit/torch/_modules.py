"""Loads built extensions. When an extension is rebuilt, the new build replaces the old one's module and operators."""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib.machinery
import os
import sys
from types import ModuleType

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._api.callables import start_observing_if_asked
from kilnjit._devices.host import loader
from kilnjit._model.artifact import Artifact
from kilnjit._sandbox.extension import loaded as loaded_extensions
from kilnjit._system import counters, threads
from kilnjit.errors import LoadError
from kilnjit.torch import _build_folder, _rebuilds, _registrations

_RESET = "_ZN5torch7Library5resetEv"

_lock = threads.Lock()
# All loaded builds, oldest first, keyed by `cpp_jit` folder (or "") and extension name. Builds are never unloaded.
_builds: dict[tuple[str, str], list[Extension]] = collections.defaultdict(list)
_imported_names: set[str] = set()


def load(
    name: str,
    built: Binary,
    as_file: bool = False,
    build_folder: str | None = None,
    keeps_old_operators: bool = False,
    stub_folder: str = "",
    owner: object = None,
) -> tuple[Extension, str | None]:
    """Load an extension, unless this exact build is loaded. Return it, and the path of its copy in `build_folder`.

    `as_file` means that the user will be given the library's path. For `@cpp_jit`, `stub_folder` is the source folder
    and `owner` holds the decorator's arguments. A build may replace another's operators only if their owners are equal.
    """
    with _lock.held():
        builds = _builds[stub_folder, name]
        current = [old for old in builds if not old.is_replaced]
        extension = next((old for old in current if old.built.binary == built.artifact.binary), None)
        version = builds.index(extension) if extension else len(builds)
        binary = extension.binary if extension else built
        if builds and not extension:
            binary = _rebuilds.with_own_symbols(built, {old.handle: old.binary for old in builds})
        # ctypes.CDLL returns the old build for a reused path. So, like torch, give a build with C functions a new path.
        needs_new_path = version and as_file and _rebuilds.has_c_functions(binary)
        file_name = f"{name}_v{version}.so" if needs_new_path else f"{name}.so"
        with _build_folder.holding(build_folder, file_name, binary.artifact.binary) as copy:
            if not extension:
                earlier = [old for old in current if old.registrars]
                if any(old.owner != owner for old in earlier):
                    advice = "Give every @cpp_jit in that folder the same arguments."
                    raise LoadError(f"two builds of {stub_folder} would register the same operators. {advice}")
                _make_room(name, binary, earlier, keeps_old_operators)
                is_debugged_copy = version and binary.recipe.has_line_info  # Debuggers and profilers need a file.
                path = copy or (binary.path if as_file or is_debugged_copy else None)
                extension = Extension(name, built.artifact, binary, owner, path)
                builds.append(extension)
        return extension, copy


def _make_room(name: str, binary: Binary, earlier: list[Extension], keeps_old_operators: bool) -> None:
    """Unregister the old operators that the binary replaces. Raise LoadError if loading would abort the process."""
    namespaces = _registrations.namespaces(_registrations.registrars(binary))
    replaced = earlier
    if keeps_old_operators:
        replaced = [old for old in earlier if namespaces & old.namespaces]
    for namespace in sorted(namespaces.difference(*(old.namespaces for old in replaced))):
        _registrations.check_namespace_is_free(name, namespace)
    repeat = _find_repeat(name, binary, replaced)
    if repeat and replaced != earlier:  # A build we meant to keep may define the operator in a TORCH_LIBRARY_FRAGMENT.
        replaced = earlier
        repeat = _find_repeat(name, binary, replaced)
    if repeat:
        raise LoadError(
            f"the extension {name} registers something that this process has already, and cannot unregister: {repeat}\n"
            "Start a new process, or rename the thing being registered."
        )
    for old in replaced:
        old.unregister_operators()


def _find_repeat(name: str, binary: Binary, replaced: list[Extension]) -> str:
    """Return torch's duplicate-registration error if loading the binary in place of `replaced` would abort, or ""."""
    loaded = [build for builds in _builds.values() for build in builds]
    kinds = {kind for build in loaded for kind in build.registered_kinds}
    staying = [build for build in loaded if not (build.is_replaced or build in replaced)]
    operators = [operator for build in staying for operator in build.operators]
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

    def __init__(self, name: str, built: Artifact, binary: Binary, owner: object, path: str | None) -> None:
        """`built` is the cached build. `binary` is the one to load, which on a reload may be a patched `built`."""
        self._name = name
        self.built = built
        self.binary = binary
        self.owner = owner
        self.path = path or built.path
        self.is_replaced = False
        self._module: ModuleType | None = None
        self.registrars = _registrations.registrars(binary)
        self.namespaces = _registrations.namespaces(self.registrars)
        # A stripped library shows no registrars (TORCH_LIBRARY's static objects), so also look for torch's API calls.
        has_operators = self.registrars or _registrations.defines_operators(binary)
        before = _registrations.operators() if has_operators else set()
        self._opened = _open(binary, path)
        self.handle = self._opened.handle
        self.registered_kinds = _registrations.kinds_in(name, binary)
        self.operators = sorted(_registrations.operators() - before) if has_operators else []
        counters.loads.add()
        self._listed = loaded_extensions.LoadedExtension(name, self.handle, built, binary.recipe, self.operators)
        start_observing_if_asked()
        loaded_extensions.add(self._listed)

    def module(self) -> ModuleType:
        with _lock.held():
            try:
                self._module = self._module or self._import()
            except ImportError as error:
                advice = ""
                if "export function" in str(error):
                    advice = "It needs PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or else is_python_module=False"
                elif "already registered" in str(error):
                    advice = "Bind a class with py::module_local() to load it twice"
                raise LoadError(f"the extension {self._name} cannot be imported: {error}. {advice}".strip()) from error
            self._listed.module = self._module
            loaded_extensions.add(self._listed)
            return self._module

    def _import(self) -> ModuleType:
        """Create the module, and run its initialisation.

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
            # Only a new module has no spec. One with a spec was cached by torch's own loader, so try the next name.
            if module.__spec__ is None:
                break
        module.__spec__ = spec
        module.__loader__ = finder
        finder.exec_module(module)
        module.__name__ = self._name
        module.__file__ = self.path
        return module

    def unregister_operators(self) -> None:
        """Remove this build's operators from torch's dispatcher. The build's code stays loaded."""
        import torch

        address = _core.symbol_address(self.handle, _RESET)
        loaded = _core.loaded_library(os.fsencode(self._opened.name))
        # torch.ops keeps each operator that has been looked up, as an attribute of its namespace.
        split = [operator.partition("::") for operator in self.operators]
        packets = {(space, name): vars(getattr(torch.ops, space)).get(name) for space, _, name in split}
        if not (address and loaded and all(hasattr(packet, "_op") for packet in packets.values() if packet)):
            raise self._cannot_unregister()
        reset = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)
        for registrar in reversed(self.registrars):
            # A registrar's only member is a torch::Library or, in torch's stable ABI, a pointer to one.
            place = loaded[1] + registrar.value
            is_pointer = "STABLE_TORCH" in registrar.name
            if is_pointer != (registrar.size == ctypes.sizeof(ctypes.c_void_p)):
                raise self._cannot_unregister()
            reset(ctypes.c_void_p.from_address(place).value if is_pointer else place)
        # The user may still hold torch.ops handles, which now point to freed memory. Make calling them raise.
        for (space, name), packet in packets.items():
            if packet:
                delattr(getattr(torch.ops, space), name)
                for handle in (packet, *(item for item in vars(packet).values() if hasattr(item, "_overloadpacket"))):
                    handle._op = functools.partial(_refuse_stale, f"{space}::{name}")
        self.is_replaced = True
        self._listed.operators = ()

    def _cannot_unregister(self) -> LoadError:
        return LoadError(
            f"the extension {self._name} has changed, but this torch cannot unregister its old operators. "
            "Start a new process, or put the new operators in another namespace."
        )


def _open(binary: Binary, path: str | None) -> loader.Opened:
    """Load the library, from `path` if one is given.

    The user may later pass `path` to torch.ops.load_library or ctypes. Loading from the same file makes that a no-op. A
    second copy of the library would register its operators again, and torch would abort.
    """
    if path is None:
        return loader.open_library(binary.artifact, binary.recipe)
    return loader.open_library(binary.artifact._replace(path=path), binary.recipe, prefer_file=True)


def _refuse_stale(operator: str, *args: object, **keywords: object) -> None:
    raise LoadError(f"{operator} has been replaced by a newer build. Look it up in torch.ops again.")
