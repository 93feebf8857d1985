"""Loads built extensions. A changed one takes over its name, and the operators that the old one had registered."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import re
import threading
from types import ModuleType

from kilnjit import _core, counters
from kilnjit.backends.host import loader
from kilnjit.elf import OBJECT, Elf
from kilnjit.errors import LoadError
from kilnjit.program import Binary
from kilnjit.recipe import digest

_REGISTRAR = r"_Z[LN].*TORCH_LIBRARY\w*_static_init_"

_lock = threading.RLock()
_loaded: dict[tuple[str, str], Extension] = {}  # By name and content.


def load(name: str, binary: Binary, folder: str = "", owner: object = None) -> Extension:
    """`folder` keeps extensions of one name apart. Only the same `owner` may replace one's operators."""
    key = (f"{folder}/{name}", digest(binary.artifact.binary))
    with _lock:
        if key not in _loaded:
            for old in [old for old, extension in _loaded.items() if old[0] == key[0] and extension.registrars]:
                if _loaded[old].owner != owner:
                    raise LoadError(
                        f"two builds of {folder} would register the same operators. Give its stubs the same arguments."
                    )
                _loaded.pop(old).withdraw()
            _loaded[key] = Extension(name, binary, owner)
        return _loaded[key]


class Extension:
    def __init__(self, name: str, binary: Binary, owner: object) -> None:
        self._name, self._path, self.owner = name, binary.artifact.path, owner
        self._module: ModuleType | None = None
        # TORCH_LIBRARY and its kin each define a static object, which registers operators as the library loads.
        symbols = Elf(binary.artifact.binary).symbols if b"_static_init_" in binary.artifact.binary else []
        found = [item for item in symbols if item.type == OBJECT and re.match(_REGISTRAR, item.name)]
        self.registrars = [item.value for item in found]
        for item in found:
            if match := re.search(r"TORCH_LIBRARY_static_init_(\w+)$", _core.demangle(item.name)):
                _check_namespace_is_free(name, match[1])
        before = _operators() if self.registrars else set()
        self._opened = loader.open_library(binary.artifact, binary.recipe)
        self.operators = sorted(_operators() - before) if self.registrars else []
        counters.loads.append(None)

    def module(self) -> ModuleType:
        with _lock:
            if self._module is None:
                self._module = self._import()
            return self._module

    def _import(self) -> ModuleType:
        # Python and pybind11 each remember a module by its full name. Only the last part must be the extension's.
        unique = f"kilnjit_{self._opened.handle:x}.{self._name}"
        finder = importlib.machinery.ExtensionFileLoader(unique, self._opened.name)
        try:
            module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(unique, finder, origin=finder.path))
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

        library = ctypes.CDLL(None, handle=self._opened.handle)
        reset = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("_ZN5torch7Library5resetEv", library))
        base = ctypes.c_size_t.from_address(self._opened.handle).value  # A handle is a link_map, which starts so.
        for offset in reversed(self.registrars):  # Each holds a torch::Library and nothing else.
            reset(base + offset)
        for operator in self.operators:  # What torch.ops has handed out now points to freed memory.
            namespace, _, name = operator.partition("::")
            if packet := vars(getattr(torch.ops, namespace)).pop(name, None):
                for handle in (packet, *(item for item in vars(packet).values() if hasattr(item, "_overloadpacket"))):
                    handle._op = functools.partial(_refuse_stale, operator)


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
