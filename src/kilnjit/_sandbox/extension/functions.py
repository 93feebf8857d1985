"""Finds out which extension a callable belongs to, and what its parameters are called."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._model.artifact import Artifact, Report
from kilnjit._sandbox.extension import loaded, source_names
from kilnjit._sandbox.extension.loaded import LoadedExtension
from kilnjit._system import elf

# With these variables, torch gets each GPU tensor's memory straight from cudaMalloc, where a check can see it.
WITHOUT_CACHING_ALLOCATOR = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "PYTORCH_CUDA_ALLOC_CONF": "backend:native",
    "PYTORCH_ALLOC_CONF": "backend:native",
}
_PARAMETER = r"(?:\(|, )(\w+): "  # In the first line of pybind11's docstring, such as "f(x: int, arg1: float) -> None".
_UNNAMED = r"arg\d+"


@dataclasses.dataclass(frozen=True)
class ExtensionFunction:
    extension: LoadedExtension
    path: str  # As `StoredExtension.function` has it.
    target: Any = dataclasses.field(compare=False)  # The built-in function, or the operator in `torch.ops`.
    first_arguments: tuple[Any, ...] = dataclasses.field(default=(), compare=False)  # A bound method's object.

    @property
    def is_operator(self) -> bool:
        return "::" in self.path

    @property
    def name(self) -> str:
        return self.path.removesuffix(".default")

    @functools.cached_property
    def _overloads(self) -> list[list[str]]:
        """The names that Python knows for each overload's parameters."""
        if self.is_operator:
            return [[item.name for item in overload._schema.arguments] for overload in overloads_of(self.target)]
        start = rf"(?m)^(?:\d+\. )?{re.escape(self.target.__name__)}(?=\((?!\*args))(.*)"
        return [re.findall(_PARAMETER, line) for line in re.findall(start, self.target.__doc__ or "")]

    @property
    def keywords(self) -> set[str]:
        return {name for names in self._overloads for name in names}

    def names(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
        """Return the names of a call's positional arguments. The C++ source's names beat pybind11's "arg0"."""
        count = len(args)
        overloads = self._overloads
        if self.is_operator and len(overloads) > 1:
            with contextlib.suppress(RuntimeError):  # No overload takes the arguments.
                chosen = sys.modules["torch"]._C._jit_resolve_packet(self.path, *args, **keywords)
                overloads = [overloads[self.target.overloads().index(chosen)]]
        fitting = {tuple(names[:count]) for names in overloads if len(names) >= count}
        names = fitting.pop() if len(fitting) == 1 else tuple(f"arg{index}" for index in range(count))
        if all(re.fullmatch(_UNNAMED, name) for name in names):
            return source_names.parameters_of(self.extension, self.path, count) or list(names)
        return list(names)

    def call(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> ExtensionCall:
        return ExtensionCall(self, (*self.first_arguments, *args), keywords)


class ExtensionCall(NamedTuple):
    function: ExtensionFunction
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    run: Callable[[], Any] | None = None  # Makes the real call, for a call that the program itself made.

    def _run(self) -> Any:
        assert self.run
        return self.run()


def members(owner: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (path, object) for the built-in functions and the classes of a module, its submodules and its classes."""
    for name, stored in list(vars(owner).items()):
        member = getattr(stored, "__func__", stored)  # This unwraps a method.
        if isinstance(member, BuiltinFunctionType):
            if name != "__new__" and not name.startswith("_pybind11"):
                yield prefix + name, member
        elif _is_part_of(owner, name, member):
            yield prefix + name, member
            if not hasattr(member, "__members__"):  # An enum's methods are pybind11's own.
                yield from members(member, f"{prefix}{name}.")


def _is_part_of(owner: object, name: str, member: object) -> bool:
    """Say whether a submodule or a class was defined in `owner`, and not just imported there."""
    if isinstance(member, ModuleType):
        return member.__name__.endswith(f".{name}") and member.__spec__ is None
    if not isinstance(member, type) or name.startswith("__"):
        return False
    outer = f"{owner.__qualname__}." if isinstance(owner, type) else ""
    is_bound = type(member).__name__ == "pybind11_type" or hasattr(member, "__pybind11_native_enum__")
    return is_bound and member.__qualname__ == outer + name


def operator_named(path: str) -> Any:
    namespace, _, rest = path.partition("::")
    return functools.reduce(getattr, [namespace, *rest.split(".")], sys.modules["torch"].ops)


def overloads_of(operator: Any) -> list[Any]:
    if hasattr(operator, "_overloadpacket"):
        return [operator]
    return [getattr(operator, name) for name in operator.overloads()]


def path_of(operator: Any) -> str:
    if "_overloadpacket" in vars(operator):
        return f"{operator._overloadpacket._qualified_op_name}.{operator._overloadname}"
    return str(operator._qualified_op_name)


def identify(callable: Any) -> ExtensionFunction | None:
    """Return None if the callable is not an extension's."""
    if isinstance(callable, MethodType):
        function = identify(callable.__func__)
        return function and dataclasses.replace(function, first_arguments=(callable.__self__,))
    if type(callable).__module__ == "torch._ops" and type(callable).__name__ in ("OpOverload", "OpOverloadPacket"):
        return _identify_operator(callable)
    callable = getattr(callable, "__func__", callable)
    if not isinstance(callable, BuiltinFunctionType):
        return None
    for extension in reversed(loaded.built):
        if path := _path_in(extension.module, callable):
            return ExtensionFunction(extension, path, callable)
    for file in loaded.other_files():
        if path := _path_in(_module_in(file), callable):
            return ExtensionFunction(_installed(file), path, callable)
    return None


def _path_in(module: object, function: object) -> str | None:
    return next((path for path, member in members(module) if member is function), None) if module else None


def _identify_operator(operator: Any) -> ExtensionFunction | None:
    path = path_of(operator)
    name = path.partition(".")[0]
    for extension in reversed(loaded.built):
        if name in extension.operators:
            return ExtensionFunction(extension, path, operator)
    # The sandbox loads only the file that is chosen here, so it will notice a wrong guess.
    namespace, _, own_name = name.partition("::")
    for file in loaded.other_files() if namespace != "aten" else ():
        library = elf.mapped(file)
        if library.contains(f"{namespace}\0".encode()) and library.contains(own_name.encode()):
            return ExtensionFunction(_installed(file), path, operator)
    return None


@functools.cache
def _installed(path: str) -> LoadedExtension:
    """Describe an extension that kilnjit did not load, such as an installed package's."""
    artifact = Artifact(Path(path).read_bytes(), ".so", Report(), inputs={}, links={}, path=path)
    name = os.path.basename(path).partition(".")[0]
    extension = LoadedExtension(name, _core.open_library(os.fsencode(path)), artifact, recipe=None)
    extension.module = _module_in(path)
    return extension


def _module_in(path: str) -> ModuleType | None:
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType and module.__spec__]
    files = {module: vars(module).get("__file__") or "" for module in modules}
    libraries = [module for module, file in files.items() if file.endswith(".so")]
    return next((module for module in libraries if os.path.realpath(files[module]) == path), None)
