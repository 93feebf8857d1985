"""Loads built extensions. When an extension is rebuilt, the new build replaces the old one's module and operators."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import os
import re
import sys
from types import ModuleType

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._backends.host import loader
from kilnjit._system import counters, threads
from kilnjit._system.elf import OBJECT, Elf
from kilnjit._system.hashing import digest
from kilnjit.errors import LoadError

_REGISTRAR = r"_Z[LN].*TORCH_LIBRARY\w*_static_init_"
_RESET = "_ZN5torch7Library5resetEv"

_lock = threads.Lock()
_loaded: dict[tuple[str, str], Extension] = {}  # The key is the extension's name and the digest of its binary.
_imported_names: set[str] = set()


def load(name: str, binary: Binary, folder: str = "", owner: object = None) -> Extension:
    """Load an extension, unless this very build is loaded already.

    Extensions from different folders may have the same name. An earlier build of the same extension loses its
    operators to the new one, provided that both have the same `owner`.
    """
    full_name = f"{folder}/{name}"
    key = (full_name, digest(binary.artifact.binary))
    with _lock.held():
        if key not in _loaded:
            for old_key, old in list(_loaded.items()):
                if old_key[0] != full_name or not old.registrars:
                    continue
                if old.owner != owner:
                    raise LoadError(
                        f"two builds of {folder} would register the same operators. Give its stubs the same arguments."
                    )
                old.unregister_operators()
                del _loaded[old_key]
            _loaded[key] = Extension(name, binary, owner)
        return _loaded[key]


class Extension:
    """One build of an extension, loaded into this process."""

    def __init__(self, name: str, binary: Binary, owner: object) -> None:
        self._name = name
        self._path = binary.artifact.path
        self.owner = owner
        self._module: ModuleType | None = None
        # Each TORCH_LIBRARY macro defines a static object, which registers operators while the library is loading.
        symbols = Elf(binary.artifact.binary).symbols if b"_static_init_" in binary.artifact.binary else []
        self.registrars = [item for item in symbols if item.type == OBJECT and re.match(_REGISTRAR, item.name)]
        for item in self.registrars:
            if match := re.search(r"TORCH_LIBRARY_static_init_(\w+)$", _core.demangle(item.name)):
                _check_namespace_is_free(name, match[1])
        before = _operators() if self.registrars else set()
        self._opened = loader.open_library(binary.artifact, binary.recipe)
        self.operators = sorted(_operators() - before) if self.registrars else []
        counters.loads.append(None)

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
        names = [f"kilnjit_{self._opened.handle:x}.{self._name}"]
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
        module.__file__ = self._path
        return module

    def unregister_operators(self) -> None:
        """Remove this build's operators from torch's dispatcher. The build's code stays loaded."""
        import torch

        address = _core.symbol_address(self._opened.handle, _RESET)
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
