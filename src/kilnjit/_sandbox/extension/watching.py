"""Sends the calls of the loaded extensions to an observer, while a capture or KILNJIT_CHECK asks for them."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

from kilnjit import _core
from kilnjit._sandbox.extension import functions, loaded
from kilnjit._sandbox.extension.functions import ExtensionCall, ExtensionFunction
from kilnjit._sandbox.extension.loaded import LoadedExtension
from kilnjit._system import threads

__tracebackhide__ = True  # Hide this module's frames from pytest's tracebacks.

_lock = threads.Lock()
_observer: Callable[[ExtensionCall], Any] | None = None
_diverted: list[BuiltinFunctionType] = []
_this_thread = threading.local()


def observe(observer: Callable[[ExtensionCall], Any] | None) -> None:
    """From now on, `observer` makes each call, through `ExtensionCall._run`. None ends that."""
    global _observer
    _observer = observer
    _update()


def _update() -> None:
    with _lock.held():
        wanted = [pair for extension in loaded.built for pair in _builtins(extension)] if _observer else []
        for builtin, function in wanted:
            _core.divert(builtin, functools.partial(_on_call, function))
        still_wanted = {id(builtin) for builtin, _ in wanted}
        for builtin in _diverted:
            if id(builtin) not in still_wanted:
                _core.divert(builtin, None)
        _diverted[:] = [builtin for builtin, _ in wanted]


loaded.on_change.append(_update)


def _builtins(extension: LoadedExtension) -> Iterator[tuple[BuiltinFunctionType, ExtensionFunction]]:
    for path, member in functions.members(extension.module) if extension.module else ():
        if isinstance(member, BuiltinFunctionType):
            yield member, ExtensionFunction(extension, path, member)
    for name in extension.operators:
        packet = functions.operator_named(name)
        for operator in (packet, *functions.overloads_of(packet)):
            if isinstance(operator._op, BuiltinFunctionType):
                yield operator._op, ExtensionFunction(extension, functions.path_of(operator), operator)


def _on_call(
    function: ExtensionFunction, original: Callable[..., Any], args: list[Any], keywords: dict[str, Any]
) -> Any:
    observer = _observer
    # Saving a call may itself call the extension, to pickle an argument.
    if not observer or getattr(_this_thread, "is_observing", False) or _is_traced(function):
        return original(*args, **keywords)

    def run() -> Any:
        _this_thread.is_observing = False
        try:
            return original(*args, **keywords)
        finally:
            _this_thread.is_observing = True

    _this_thread.is_observing = True
    try:
        return observer(ExtensionCall(function, args, keywords, run))
    finally:
        _this_thread.is_observing = False


def _is_traced(function: ExtensionFunction) -> bool:
    """Say whether torch is tracing an operator with fake tensors, so that none of the extension's kernels runs."""
    torch = sys.modules["torch"]
    return function.is_operator and torch._guards.detect_fake_mode() is not None
