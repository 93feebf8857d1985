"""Lists the torch extensions that this process has loaded."""

from __future__ import annotations

import gc
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from kilnjit import _core
from kilnjit._system import elf

if TYPE_CHECKING:
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.recipe import Recipe

CUSTOM_CLASS = b"6detail10class_base"  # Part of a symbol that `torch::class_` uses.
_IMPLEMENTS_OPERATORS = (b"7Library5_impl", b"aoti_torch_library_impl")
_TORCH_LIBRARIES = {"libc10.so", "libtorch_cpu.so", "libtorch.so"}


class LoadedExtension:
    def __init__(
        self, name: str, handle: int, artifact: Artifact, recipe: Recipe | None, operators: Sequence[str] = ()
    ) -> None:
        """An installed library has no recipe."""
        self.name = name
        self.handle = handle
        self.artifact = artifact
        self.recipe = recipe
        self.operators = operators
        self.module: object = None
        self.factory = ""  # For `cpp_jit`: the symbol of a thunk that returns the only function in `module`.


built: list[LoadedExtension] = []  # Those that kilnjit has loaded, oldest first.
on_change: list[Callable[[], None]] = []


def add(extension: LoadedExtension) -> None:
    """List an extension, or note that its module has now been imported."""
    if extension not in built:
        built.append(extension)
    for listener in on_change:
        listener()


def other_files() -> list[str]:
    """Return the files of the loaded libraries that use torch, apart from torch's own and those in `built`."""
    torch = sys.modules.get("torch")
    if not (torch and torch.__file__):
        return []
    with open("/proc/self/maps", "rb") as maps:
        lines = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    paths = dict.fromkeys(os.fsdecode(fields[5]) for fields in lines if len(fields) == 6 and b"x" in fields[1])
    own_folder = os.path.realpath(os.path.dirname(torch.__file__))
    candidates = [path for path in paths if os.path.isfile(path) and not path.startswith(f"{own_folder}/")]
    return [path for path in candidates if _is_another_extension(path)]


def _is_another_extension(path: str) -> bool:
    try:
        if _TORCH_LIBRARIES.isdisjoint(elf.mapped(path).needed()):
            return False
    except (OSError, ValueError, IndexError, struct.error):  # It cannot be read, or is not an ordinary library.
        return False
    library = _core.loaded_library(os.fsencode(path))
    return library is not None and all(library[1] != _core.library_base(item.handle) for item in built)


def unseen() -> list[str]:
    """Describe the code whose calls `watching.py` cannot see."""
    found = [f"{os.path.basename(path)}, which kilnjit did not load" for path in other_files()]
    for extension in built:
        binary = extension.artifact.binary
        if CUSTOM_CLASS in binary:
            found.append(f"the torch::class_ methods of {extension.name}")
        if not extension.operators and any(mark in binary for mark in _IMPLEMENTS_OPERATORS):
            found.append(f"the operators that {extension.name} implements but does not define")
    return found + [f"the calls of {operator} from TorchScript" for operator in _operators_in_torchscript()]


def _operators_in_torchscript() -> list[str]:
    """TorchScript calls operators without Python. This finds those in the code that this process has compiled."""
    operators = [operator for extension in built for operator in extension.operators]
    if not operators:
        return []
    torch = sys.modules["torch"]
    graphs = [function.graph for function in torch.jit._state._python_cu.get_functions()]
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.jit.RecursiveScriptModule)]
    graphs += [module._c._get_method(name).graph for module in modules for name in module._c._method_names()]
    text = "".join(map(str, graphs))
    return [operator for operator in operators if f" {operator}(" in text]
