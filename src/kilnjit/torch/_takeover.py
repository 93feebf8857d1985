"""Redirects the build functions of torch.utils.cpp_extension to kilnjit, in this process and its children."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from kilnjit._system import environment, log
from kilnjit.torch import _redirected_calls
from kilnjit.torch._startup import _kilnjit_import_hook as import_hook

_STARTUP_FOLDER = os.path.dirname(import_hook.__file__)

_redirected: list[FunctionType] = []
_original_methods: dict[Any, Callable[..., None]] = {}  # `build_extensions`, by its class.


def use_for_cpp_extension(enabled: bool = True) -> None:
    """Make torch.utils.cpp_extension's `load` and `load_inline` build with kilnjit. `enabled=False` undoes that.

    The setting applies to this process, and to child processes started from now on. torch is not imported.
    """
    _set_for_children(enabled)
    if enabled:
        import_hook.install(patch)
        if module := sys.modules.get(import_hook.MODULE):
            patch(module)
    else:
        import_hook.uninstall()
        while _redirected:
            _restore(_redirected.pop())
        while _original_methods:
            command_class, method = _original_methods.popitem()
            command_class.build_extensions = method


def patch(module: ModuleType) -> None:
    """Redirect the functions of torch.utils.cpp_extension. In a child process, sitecustomize.py calls this."""
    for name in _redirected_calls.REPLACEMENTS:
        if not hasattr(module, name):  # `_jit_compile` is private, so a later torch may drop it.
            continue
        function = inspect.unwrap(getattr(module, name), stop=_is_redirected)
        if _is_redirected(function):
            continue
        if isinstance(function, FunctionType) and function.__globals__ is vars(module) and not function.__closure__:
            _redirect(function)
        else:
            log.warn(f"{module.__name__}.{name} has been replaced by {function!r}, so kilnjit does not redirect it.")
    if hasattr(module, "BuildExtension") and module.BuildExtension not in _original_methods:
        _wrap_build_extensions(module.BuildExtension)


def _wrap_build_extensions(command_class: Any) -> None:
    """Replace the method in its class. `_redirect` cannot take it, since a method that calls `super()` is a closure."""
    original = _original_methods[command_class] = command_class.build_extensions

    @functools.wraps(original)
    def build_extensions(command: object) -> None:
        # Imported lazily: a program that only loads a cached extension does not need it.
        importlib.import_module("kilnjit.torch._build_extension").build_extensions(original, command)

    command_class.build_extensions = build_extensions


def _set_for_children(enabled: bool) -> None:
    """Add or remove the PYTHONPATH folder whose sitecustomize.py sets up the redirection in child processes."""
    search_path = environment.snapshot().get("PYTHONPATH")
    folders = search_path.split(os.pathsep) if search_path else []
    folders = [folder for folder in folders if folder != _STARTUP_FOLDER]
    if enabled:
        folders.insert(0, _STARTUP_FOLDER)
    environment.change("PYTHONPATH", os.pathsep.join(folders) if folders else None)


def _is_redirected(function: Callable[..., Any]) -> bool:
    return getattr(function, "__code__", None) is _trampoline.__code__


def _redirect(function: FunctionType) -> None:
    """Replace the function's `__code__` in place, so that even references imported earlier are redirected."""
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    _redirected.append(function)
    function.__kwdefaults__ = {"_kilnjit_call": functools.partial(_redirected_calls.call, original)}
    function.__code__ = _trampoline.__code__
    vars(function)["__wrapped__"] = original  # `inspect` then still shows torch's signature and source.


def _restore(function: FunctionType) -> None:
    original = vars(function).pop("__wrapped__")
    function.__code__ = original.__code__
    function.__kwdefaults__ = original.__kwdefaults__


def _trampoline(*args: object, _kilnjit_call: Callable[..., Any], **keywords: object) -> Any:
    # This code runs with torch's globals and cannot see kilnjit. So the function to call arrives as a keyword default.
    return _kilnjit_call(args, keywords)
