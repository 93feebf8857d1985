"""Weak references to Python callables. A reference to a bound method stays valid while the method's object lives."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

Callback = Callable[..., Any]

_MIN_BOXES_TO_SWEEP = 32
_boxes: dict[int, _Box] = {}  # Keyed by `id(box.content)`.
_boxes_to_sweep = _MIN_BOXES_TO_SWEEP


def identity(function: Callback) -> object:
    """Return a key for the function. `obj.method` is a new object at each look-up, but its key stays the same."""
    method = _as_method(function)
    return id(function) if method is None else (id(method[0]), id(method[1]))


def refer_to(function: Callback, on_death: Callable[[Any], None]) -> tuple[Callback, Callable[[], Callback | None]]:
    """Return (a callable to hold in order to keep the function alive, a weak reference to that callable)."""
    method = _as_method(function)
    try:
        if isinstance(function, types.MethodType):
            return function, weakref.WeakMethod(function, on_death)
        if method is None:
            return function, weakref.ref(function, on_death)
    except TypeError:  # The object does not support weak references.
        if method is None:
            holder = functools.partial(function)
            return holder, weakref.ref(holder, on_death)
    owner, unbound = method
    get_owner = _refer_to_owner(owner, on_death)
    return function, lambda: None if (found := get_owner()) is None else types.MethodType(unbound, found)


def _as_method(function: Callback) -> tuple[object, Callback] | None:
    """Split a bound method into (object, unbound function). Return None for any other callable."""
    if isinstance(function, types.MethodType):
        return function.__self__, function.__func__
    if not isinstance(function, types.BuiltinMethodType | types.MethodWrapperType) or function.__self__ is None:
        return None
    owner = function.__self__
    for base in type(owner).__mro__:
        unbound = vars(base).get(function.__name__)
        is_builtin = isinstance(unbound, types.MethodDescriptorType | types.WrapperDescriptorType)
        if is_builtin and unbound.__get__(owner) == function:  # type: ignore[union-attr]
            return owner, unbound  # type: ignore[return-value]
    return None


class _Box:
    """Wraps an object that does not support weak references, such as a dict. The box itself supports them."""

    def __init__(self, content: object) -> None:
        self.content = content


def _refer_to_owner(owner: object, on_death: Callable[[Any], None]) -> Callable[[], object | None]:
    try:
        return weakref.ref(owner, on_death)
    except TypeError:
        if len(_boxes) >= _boxes_to_sweep:
            _sweep_boxes()
        get_box = weakref.ref(_boxes.setdefault(id(owner), _Box(owner)), on_death)
        return lambda: None if (box := get_box()) is None else box.content


def _sweep_boxes() -> None:
    """Drop each box that holds the last reference to its content. Sweep again when the box count has doubled."""
    global _boxes_to_sweep
    for key, box in list(_boxes.items()):
        if sys.getrefcount(box.content) <= 2:  # One reference from the box, and one from getrefcount's argument.
            _boxes.pop(key, None)
    _boxes_to_sweep = max(_MIN_BOXES_TO_SWEEP, 2 * len(_boxes))
