"""Loads built extensions. A changed one takes over its name, and the operators that the old one had registered."""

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
_loaded: dict[tuple[str, str], Extension] = {}  # By name and content.
_named: set[str] = set()


def load(name: str, binary: Binary, folder: str = "", owner: object = None) -> Extension:
    """`folder` keeps extensions of one name apart. Only the same `owner` may replace one's operators."""
    key = (f"{folder}/{name}", digest(binary.artifact.binary))
    with _lock.held():
        if key not in _loaded:
            for old in [old for old, extension in _loaded.items() if old[0] == key[0] and extension.registrars]:
                if _loaded[old].owner != owner:
                    raise LoadError(
                        f"two builds of {folder} would register the same operators. Give its stubs the same arguments."
                    )
                _loaded[old].withdraw()
                del _loaded[old]
            _loaded[key] = Extension(name, binary, owner)
        return _loaded[key]


class Extension:
    def __init__(self, name: str, binary: Binary, owner: object) -> None:
        self._name, self._path, self.owner = name, binary.artifact.path, owner
        self._module: ModuleType | None = None
        # TORCH_LIBRARY and its kin each define a static object, which registers operators as the library loads.
        symbols = Elf(binary.artifact.binary).symbols if b"_static_init_" in binary.artifact.binary else []
        found = [item for item in symbols if item.type == OBJECT and re.match(_REGISTRAR, item.name)]
        self.registrars = found
        for item in found:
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
        """Python and pybind11 each remember a module by its full name, so only the first can have the plain one."""
        is_free = self._name not in sys.modules and self._name not in _named
        _named.add(self._name)
        for name in (*([self._name] if is_free else []), f"kilnjit_{self._opened.handle:x}.{self._name}"):
            finder = importlib.machinery.ExtensionFileLoader(name, self._opened.name)
            spec = importlib.machinery.ModuleSpec(name, finder, origin=finder.path)
            module = finder.create_module(spec)
            if module.__spec__ is None:  # Otherwise it is one that torch's own loader has made.
                break
        module.__spec__, module.__loader__ = spec, finder
        return module, finder

    def _import(self) -> ModuleType:
        try:
            module, finder = self._create()
            finder.exec_module(module)
        except ImportError as error:
            if "export function" in str(error):
                advice = "It needs PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or else is_python_module=False"
            else:
                advice = "Bind a class with py::module_local() to load it twice" * ("already registered" in str(error))
            raise LoadError(f"the extension {self._name} cannot be imported: {error}. {advice}".strip()) from error
        module.__name__, module.__file__ = self._name, self._path
        return module

    def withdraw(self) -> None:
        """Unregister its operators. Its code stays loaded."""
        import torch

        address = _core.symbol_address(self._opened.handle, _RESET)
        loaded = _core.loaded_library(os.fsencode(self._opened.name))
        packets = [vars(getattr(torch.ops, namespace)).get(name) for namespace, _, name in self._split_operators()]
        if not (address and loaded and all(hasattr(packet, "_op") for packet in packets if packet)):
            raise self._cannot_withdraw()
        reset = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address)
        for registrar in reversed(self.registrars):
            # Each holds a torch::Library and nothing else, or for the stable ABI just a pointer to one.
            place = loaded[1] + registrar.value
            is_pointer = "STABLE_TORCH" in registrar.name
            if is_pointer != (registrar.size == ctypes.sizeof(ctypes.c_void_p)):
                raise self._cannot_withdraw()
            reset(ctypes.c_void_p.from_address(place).value if is_pointer else place)
        for namespace, _, name in self._split_operators():  # What torch.ops has handed out points to freed memory.
            if packet := vars(getattr(torch.ops, namespace)).pop(name, None):
                for handle in (packet, *(item for item in vars(packet).values() if hasattr(item, "_overloadpacket"))):
                    handle._op = functools.partial(_refuse_stale, f"{namespace}::{name}")

    def _split_operators(self) -> list[tuple[str, str, str]]:
        return [operator.partition("::") for operator in self.operators]

    def _cannot_withdraw(self) -> LoadError:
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
    """A clash while the library loads would end the process."""
    import torch

    try:
        torch.library.Library(namespace, "DEF")._destroy()  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise LoadError(
            f"the extension {name} has TORCH_LIBRARY({namespace}), but another library has that namespace. "
            "Use TORCH_LIBRARY_FRAGMENT, or another namespace."
        ) from error
