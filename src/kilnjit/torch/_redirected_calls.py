"""Runs a call of one of torch's build functions with kilnjit, keeping torch's build folder and exception types."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from kilnjit._system import log
from kilnjit.errors import ArgumentError, CompileError, LoadError, ToolchainError
from kilnjit.torch import _extensions

# kilnjit's function for each of torch's. Some projects, such as gsplat, call the private `_jit_compile` directly. Its
# parameters have the same names as those of `load`.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "load": _extensions.load,
    "load_inline": _extensions.load_inline,
    "_jit_compile": _extensions.load,
}

_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_QUOTED_RELATIVE_PATH = r'"([^"\n/][^"\n]*)"'
# torch's load_inline writes the sources to these files, so one source can #include the other. kilnjit cannot do that.
_INLINE_FILES = {"main.cpp", "cuda.cu"}

# True while this thread runs a call that kilnjit has handed back to torch.
_torch_is_building = ContextVar("torch_is_building", default=False)


class ExtensionBuildError(CompileError, RuntimeError):
    """A build failed. torch raises a RuntimeError for this."""


class ExtensionImportError(LoadError, ImportError):
    """A module could not be loaded. torch raises an ImportError for this."""


class ExtensionLibraryError(LoadError, OSError):
    """A library that is not a module could not be loaded. torch raises an OSError for this."""


def call(original: FunctionType, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """Build with kilnjit if it supports the call, or else with `original`, which is torch's own function."""
    # torch's `load` and `load_inline` end by calling `_jit_compile`. Do not take back a build that was handed to them.
    if original.__name__ == "_jit_compile" and _torch_is_building.get():
        return original(*args, **keywords)
    try:
        bound = inspect.signature(original).bind(*args, **keywords)
    except TypeError:
        bound = None
    if bound is None:
        return original(*args, **keywords)  # torch raises its own error.
    bound.apply_defaults()
    name = bound.arguments["name"]
    try:
        return _call_kilnjit(original, bound)
    except CompileError as error:
        message = f"Error building extension '{name}': {error}"
        raise ExtensionBuildError(message, command=error.command, log=error.log) from None
    except LoadError as error:
        # No fallback to torch: the library may be loaded by now, and registering its operators twice would abort.
        error_type = ExtensionImportError if bound.arguments["is_python_module"] else ExtensionLibraryError
        raise error_type(str(error)) from None
    except (ArgumentError, ToolchainError) as error:
        log.say(f"torch builds {name} instead of kilnjit: {error}")
    return _call_torch(original, args, keywords)


def _call_torch(original: FunctionType, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    token = _torch_is_building.set(True)
    try:
        return original(*args, **keywords)
    finally:
        _torch_is_building.reset(token)


def _call_kilnjit(original: FunctionType, bound: inspect.BoundArguments) -> Any:
    function = REPLACEMENTS[original.__name__]
    arguments = _as_arguments_of(function, bound)
    # Do not keep the cache in build_directory: callers often delete that folder, or make a new one for each build.
    given_folder = arguments["build_directory"]
    folder = os.path.abspath(given_folder) if given_folder else _default_folder(arguments["name"])
    quoted = _quoted_paths(arguments)
    _refuse_what_only_torch_does(arguments, quoted)
    # torch writes inline sources into the build folder, so their `#include "..."` must search that folder first.
    if folder and any(os.path.isfile(os.path.join(folder, path)) for path in quoted):
        arguments["extra_include_paths"] = [folder, *(arguments["extra_include_paths"] or ())]
    conventions = _extensions.Conventions(build_folder=folder, keeps_old_operators=True)
    result = _extensions.build_and_load(function, arguments, conventions)
    if not (arguments["is_python_module"] or arguments.get("is_standalone")):
        sys.modules["torch"].ops.loaded_libraries.add(os.path.realpath(result))
    return result


def _as_arguments_of(function: Callable[..., Any], bound: inspect.BoundArguments) -> dict[str, Any]:
    """Bind torch's arguments to kilnjit's function. Drop an argument that kilnjit lacks if it is at its default."""
    signature = inspect.signature(function)
    given = {}
    for name, value in bound.arguments.items():
        default = bound.signature.parameters[name].default
        if default is inspect.Parameter.empty:
            default = None  # `_jit_compile` has few defaults. Its callers pass None for a feature that they do not use.
        is_default = type(value) is type(default) and value == default
        if name in signature.parameters or not is_default:
            given[name] = value
    rebound = signature.bind(**given)
    rebound.apply_defaults()
    return rebound.arguments


def _default_folder(name: str) -> str | None:
    """Return torch's default build folder, or None if it cannot be created or this torch version has no API for it."""
    from torch.utils import cpp_extension

    with contextlib.suppress(OSError, AttributeError, TypeError):
        return os.path.abspath(cpp_extension._get_build_directory(name, verbose=False))
    return None


def _quoted_paths(arguments: _extensions.Arguments) -> set[str]:
    """Return every quoted string in the inline sources that could be a relative #include path."""
    texts = [*_as_list(arguments.get("cpp_sources")), *_as_list(arguments.get("cuda_sources"))]
    return {path for text in texts for path in re.findall(_QUOTED_RELATIVE_PATH, str(text))}


def _refuse_what_only_torch_does(arguments: _extensions.Arguments, quoted_paths: set[str]) -> None:
    """Raise for features that only torch supports, so that `call` falls back to torch. SYCL is rejected later."""
    if sys.modules["torch"].version.hip:
        raise ToolchainError("this torch is built for ROCm.")
    for parameter in _FLAG_LISTS:
        if re.search(r"[$`]", str(arguments[parameter])):
            raise ArgumentError(f"{parameter} needs a shell to expand it.")
    if quoted_paths & _INLINE_FILES:
        raise ArgumentError("the source may include main.cpp or cuda.cu, which only torch's load_inline writes.")
    for path in _as_list(arguments.get("sources")):
        if not os.path.isfile(path):  # Fall back, so that the caller gets torch's FileNotFoundError.
            raise ArgumentError(f"{path} is not a file.")


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())
