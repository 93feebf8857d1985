"""Answers a call of torch's `load` or `load_inline` with kilnjit's, and keeps to what the callers of torch expect."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from kilnjit._system import log
from kilnjit.errors import ArgumentError, CompileError, LoadError, ToolchainError
from kilnjit.torch import _build_folder, _extensions, _modules

_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
# This matches a word that may end in a relative path, such as "-I.", "-Llib" and "helper.o".
_RELATIVE_PATH = r"(?P<flag>-[IL]|-isystem|-iquote|-include|@|-.*[=,]|)(?P<path>[^-/][^=,]*)"
_QUOTED_RELATIVE_PATH = r'"([^"\n/][^"\n]*)"'
# torch's load_inline writes the source texts to these files, so one text can include the other.
_INLINE_FILES = {"main.cpp", "cuda.cu"}


class ExtensionBuildError(CompileError, RuntimeError):
    """A build failed. torch raises a RuntimeError for this."""


class ExtensionImportError(LoadError, ImportError):
    """A module could not be loaded. torch raises an ImportError for this."""


class ExtensionLibraryError(LoadError, OSError):
    """A library that is not a module could not be loaded. torch raises an OSError for this."""


def call(original: FunctionType, args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """Build with kilnjit if it supports the call, or else with `original`, which is torch's own function."""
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
        # torch must not try next: the library may be loaded by now, and registering its operators twice would abort.
        error_type = ExtensionImportError if bound.arguments["is_python_module"] else ExtensionLibraryError
        raise error_type(str(error)) from None
    except (ArgumentError, ToolchainError) as error:
        log.say(f"{name} is left to torch: {error}")
    return original(*args, **keywords)


def _call_kilnjit(original: FunctionType, bound: inspect.BoundArguments) -> Any:
    import torch

    if torch.version.hip:
        raise ToolchainError("this torch is built for ROCm.")
    is_inline = original.__name__ == "load_inline"
    function: Any = _extensions.load_inline if is_inline else _extensions.load
    arguments = _without_unused_unknowns(bound, inspect.signature(function))
    name = arguments["name"]
    # kilnjit's functions would make this folder a cache root. Callers often delete it, or make one for each build.
    given_folder = arguments.pop("build_directory", None)
    folder = os.path.abspath(given_folder) if given_folder else _default_folder(name)
    for parameter in _FLAG_LISTS:
        arguments[parameter] = _resolve_flags(parameter, arguments[parameter], folder)
    if not is_inline:
        _check_sources_exist(arguments["sources"])
    elif folder and _includes_from(folder, arguments):
        arguments["extra_include_paths"] = [folder, *(arguments["extra_include_paths"] or ())]

    if arguments.get("is_standalone"):
        program = function(**arguments)
        with _build_folder.holding(folder, name, Path(program).read_bytes()) as copy:
            return copy or program
    with _modules.loading_like_torch(folder) as request:
        result = function(**arguments)
    if arguments["is_python_module"]:
        return result
    library = request.saved_path or result
    torch.ops.loaded_libraries.add(os.path.realpath(library))
    return library


def _without_unused_unknowns(bound: inspect.BoundArguments, supported: inspect.Signature) -> dict[str, Any]:
    """Return the arguments by name, but not those that only a newer torch has and that are at their defaults."""
    arguments = {}
    for name, value in bound.arguments.items():
        default = bound.signature.parameters[name].default
        is_default = type(value) is type(default) and value == default
        if name in supported.parameters or not is_default:
            arguments[name] = value
    return arguments


def _default_folder(name: str) -> str | None:
    """Return the folder in which torch would build, or None if it cannot be made or this torch does not say."""
    from torch.utils import cpp_extension

    with contextlib.suppress(OSError, AttributeError, TypeError):
        return os.path.abspath(cpp_extension._get_build_directory(name, verbose=False))
    return None


def _resolve_flags(parameter: str, flags: Any, folder: str | None) -> Any:
    """Return the flags with the meaning that they have in torch, which gives them to a shell in the build folder."""
    try:
        line = " ".join(flags)
        words = shlex.split(line)
    except (TypeError, ValueError):
        return flags  # There are no flags, or kilnjit's function will say what is wrong with them.
    if "$" in line or "`" in line:
        raise ArgumentError(f"{parameter} needs a shell to expand it.")
    if folder is None or isinstance(flags, str):
        return flags
    return [shlex.quote(_resolve_path(word, folder)) for word in words]


def _resolve_path(word: str, folder: str) -> str:
    match = re.fullmatch(_RELATIVE_PATH, word)
    if not match or word.startswith(("-D", "-U")):
        return word
    path = os.path.join(folder, match["path"])
    # In "-x cuda" or "-arch=native", the value is not a path even if the folder has a file of that name.
    is_path = match["flag"] in ("-I", "-L") or "." in match["path"] or "/" in match["path"]
    if is_path and os.path.exists(path):
        return match["flag"] + path
    return word


def _check_sources_exist(sources: Any) -> None:
    """Leave a missing source to torch, which raises a FileNotFoundError at once."""
    for path in _as_list(sources):
        if not os.path.isfile(path):
            raise ArgumentError(f"{path} is not a file.")


def _includes_from(folder: str, arguments: Mapping[str, Any]) -> bool:
    """Say whether an inline source names a file in the build folder, where torch's `#include "..."` looks first."""
    texts = [*_as_list(arguments["cpp_sources"]), *_as_list(arguments["cuda_sources"])]
    quoted = {path for text in texts for path in re.findall(_QUOTED_RELATIVE_PATH, str(text))}
    if quoted & _INLINE_FILES:
        raise ArgumentError("the source names a file that only torch writes.")
    return any(os.path.isfile(os.path.join(folder, path)) for path in quoted)


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, str | os.PathLike):
        return [given]
    return list(given or ())
