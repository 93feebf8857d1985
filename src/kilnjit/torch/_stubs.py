"""Defines `cpp_jit`, which binds an empty Python function (a stub) to its C++ namesake in the stub's folder."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

from kilnjit import _core
from kilnjit._api import build_files
from kilnjit._api.callables import Function
from kilnjit._api.program import Program
from kilnjit._cpp import scan
from kilnjit._cpp.tokens import code_of
from kilnjit._model import flags, sources
from kilnjit._model.options import Options
from kilnjit._model.sources import Sources
from kilnjit._sandbox.extension import loaded
from kilnjit._system import file_state
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit.errors import ArgumentError, LoadError
from kilnjit.torch import _build_options, _modules

F = TypeVar("F", bound=Callable[..., Any])

_SOURCES = (".cpp", ".cu")
_HEADERS = (".h", ".hpp", ".cuh")
_INCLUDES_TORCH = rb'#\s*include\s*[<"](torch|ATen|c10)/'
_INCLUDES_CUDA = rb'#\s*include\s*[<"]((ATen|c10)/cuda/|cuda[_./]|cu(blas|dnn|fft|rand|solver|sparse)|nccl|nvrtc|nvtx)'

# For each built folder: the files' stat data at build time, and a function that looks up a C++ function by name.
_builds: dict[_Folder, tuple[bytes, Callable[[str], Callable[..., Any]]]] = {}


def cpp_jit(
    function_name: str | None = None,
    extra_source_files: Sequence[StrPath] = (),
    build_directory: StrPath | None = None,
    depth: int = 0,
) -> Callable[[F], F]:
    """Decorate a stub. The first call builds all .cpp and .cu files under the stub's folder, and `extra_source_files`.

    `build_directory` is where the build is cached. The built module is named after the folder `depth` levels up.
    """
    if callable(function_name):
        raise ArgumentError("cpp_jit needs parentheses: write @cpp_jit().")
    caller = sys._getframe(1)
    if not os.path.isfile(caller.f_code.co_filename):
        raise ArgumentError("cpp_jit builds the sources beside its stub, so the stub must be in a file.")
    path = os.path.dirname(os.path.abspath(caller.f_code.co_filename))
    given = [extra_source_files] if isinstance(extra_source_files, str | os.PathLike) else extra_source_files
    folder = _Folder(
        path=path,
        package=_top_level(path, caller.f_globals.get("__package__") or ""),
        name=_as_identifier(os.path.basename(os.path.normpath(path + "/.." * depth))),
        extra=tuple(absolute_path("extra_source_files", item) for item in given),
        roots=(absolute_path("build_directory", build_directory),) if build_directory else (),
    )

    if folder in _builds and _builds[folder][0] != folder.stamps():  # The stubs are being reloaded after a C++ edit.
        del _builds[folder]

    def decorate(stub: F) -> F:
        return cast(F, _Stub(stub, function_name or stub.__name__, folder))

    return decorate


def _as_identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.A)


def _top_level(folder: str, package: str) -> str:
    """Return the folder of the top-level Python package that contains `folder`."""
    folder = os.path.normpath(folder + "/.." * package.count("."))
    while os.path.isfile(f"{os.path.dirname(folder)}/__init__.py") and folder != "/":
        folder = os.path.dirname(folder)
    return folder


class _Folder(NamedTuple):
    """A folder of stubs and sources, plus the arguments of `cpp_jit`. Stubs with equal _Folders share a build."""

    path: str
    package: str
    name: str
    extra: tuple[str, ...]
    roots: tuple[str, ...]

    def stamps(self) -> bytes:
        return file_state.stamps([*self.extra, *self.files(_SOURCES + _HEADERS)])

    def files(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        for parent, folders, names in os.walk(self.path):
            # Skip hidden names, under which editors and notebooks keep backup copies of sources.
            folders[:] = sorted(name for name in folders if name[0] != "." and f"{parent}/{name}" not in self.roots)
            yield from (f"{parent}/{name}" for name in sorted(names) if name.endswith(suffixes) and name[0] != ".")


class _Stub(_core.Forwarder):
    def __init__(self, stub: Callable[..., Any], name: str, folder: _Folder) -> None:
        functools.update_wrapper(self, stub)
        self.__globals__ = inspect.unwrap(stub).__globals__  # torch.library needs these to evaluate annotations.
        self.__signature__ = inspect.signature(stub)
        self._name = name
        self._folder = folder
        self._count = len(self.__signature__.parameters)  # A call with this many positional arguments skips _arrange.

    def _arrange(self, /, *args: object, **keywords: object) -> Any:
        """Apply the stub's keywords and defaults, and build the C++ function if this is the first call."""
        target, arguments = self._resolve(args, keywords)
        return target(*arguments)

    def _resolve(self, args: Sequence[object], keywords: Mapping[str, object]) -> tuple[Any, list[object]]:
        """Return the compiled function, and its arguments by position. `kilnjit.check` calls this too."""
        try:
            bound = self.__signature__.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self._name}{self.__signature__}\n  {error}.") from None
        bound.apply_defaults()
        if self._target is None:
            if self._folder not in _builds:
                _builds.setdefault(self._folder, (self._folder.stamps(), _build(self._folder)))
            self._target = _builds[self._folder][1](self._name)
        return self._target, [*bound.args, *bound.kwargs.values()]

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])

    def __repr__(self) -> str:
        return f"<kilnjit.cpp_jit stub {self._name} in {self._folder.path}>"


def _build(folder: _Folder) -> Callable[[str], Callable[..., Any]]:
    """Build the folder's sources into one binary. Return a function that looks up the binary's functions by name."""
    if not (paths := [*folder.extra, *folder.files(_SOURCES)]):
        raise LoadError(f"cpp_jit found no .cpp or .cu file under {folder.path}.")
    files = Sources(sources.from_paths(paths, None))
    texts = files.read()
    everything = b"\n".join([*texts, *map(sources.read_file, folder.files(_HEADERS))])
    macros = {name for text in texts for name in re.findall(r"\b(PYBIND11_MODULE|TORCH_LIBRARY)", code_of(text))}
    has_kernels = files.backend == "cuda"
    cuda = has_kernels or bool(re.search(_INCLUDES_CUDA, everything))
    beside = os.path.dirname(folder.package)
    options = Options(
        include_dirs=(folder.package, f"{beside}/cutlass/include", f"{beside}/cutlass/tools/util/include"),
        cpp_flags=flags.read(["-O3", "-Wall", "-g0"]),
        lineinfo=has_kernels,
        first_roots=folder.roots,
        backend="cuda" if cuda else "",
    )
    declared = (item for text in texts for item in scan.declarations(text))
    if macros or re.search(_INCLUDES_TORCH, everything) or any(item.uses_torch for item in declared):
        _, arch = _build_options.split_targets([])
        options = _build_options.with_torch(options._replace(arch=arch), folder.name, cuda)
    if not macros:
        return functools.partial(_by_signature, Program(files, options))
    binary = build_files.obtain_binary(files, "shared", options)
    extension, _ = _modules.load(folder.name, binary, stub_folder=folder.path, owner=folder)
    return functools.partial(_from_extension, extension, "PYBIND11_MODULE" in macros, folder.path)


def _by_signature(program: Program, name: str) -> Callable[..., Any]:
    function = Function(program, name)
    signature = program.resolve(name, False)[1].signature
    # If the C++ function takes torch's types, the entry point is a factory that returns a pybind11 wrapper for it.
    if not (signature and signature.result.text == "kilnjit_pybind_function*"):
        return function
    import ctypes

    wrapper = ctypes.cast(function.bind()._run(), ctypes.py_object).value  # `_run` hides the factory from captures.
    assert function._loaded
    binary, entry = function._loaded
    assert binary.instance
    extension = loaded.LoadedExtension(name, binary.instance.library.handle, binary.artifact, binary.recipe)
    extension.module = SimpleNamespace(**{name: wrapper})
    extension.factory = entry.symbol
    loaded.add(extension)
    return cast(Callable[..., Any], wrapper)


def _from_extension(extension: _modules.Extension, has_module: bool, where: str, name: str) -> Callable[..., Any]:
    import torch

    known = {key: item for key, item in vars(extension.module()).items() if callable(item)} if has_module else {}
    for operator in extension.operators:
        namespace, _, own = operator.partition("::")
        for spelling in (own, operator):
            known.setdefault(spelling, getattr(getattr(torch.ops, namespace), own))
    if name not in known:
        listed = ", ".join(known) or "none"
        raise LoadError(f"the sources under {where} bind no function {name!r}. They bind: {listed}.")
    return cast(Callable[..., Any], known[name])
