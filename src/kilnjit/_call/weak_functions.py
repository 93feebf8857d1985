"""Refers to a Python function without keeping it alive. A bound method lives for as long as its object does."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

Callback = Callable[..., Any]

_MIN_BOXES_TO_SWEEP = 32
_boxes: dict[int, _Box] = {}  # By the id of the content.
_boxes_to_sweep = _MIN_BOXES_TO_SWEEP


def identity(function: Callback) -> object:
    """Return a key for the function. A bound method is a new object at each look-up, but always has the same key."""
    method = _as_method(function)
    return id(function) if method is None else (id(method[0]), id(method[1]))


def refer_to(function: Callback, on_death: Callable[[Any], None]) -> tuple[Callback, Callable[[], Callback | None]]:
    """Return the object that keeps the function alive, and a weak reference to that."""
    method = _as_method(function)
    try:
        if isinstance(function, types.MethodType):
            return function, weakref.WeakMethod(function, on_death)
        if method is None:
            return function, weakref.ref(function, on_death)
    except TypeError:  # The object allows no weak reference.
        if method is None:
            holder = functools.partial(function)
            return holder, weakref.ref(holder, on_death)
    owner, unbound = method
    get_owner = _refer_to_owner(owner, on_death)
    return function, lambda: None if (found := get_owner()) is None else types.MethodType(unbound, found)


def _as_method(function: Callback) -> tuple[object, Callback] | None:
    """Return a bound method's object, and the function that takes that object first. Return None for any other."""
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
    """A weakly referable holder for an object that allows no weak reference, such as a dict."""

    def __init__(self, content: object) -> None:
        self.content = content


def _refer_to_owner(owner: object, on_death: Callable[[Any], None]) -> Callable[[], object | None]:
    """Return a weak reference to a bound method's object."""
    try:
        return weakref.ref(owner, on_death)
    except TypeError:
        if len(_boxes) >= _boxes_to_sweep:
            _sweep_boxes()
        get_box = weakref.ref(_boxes.setdefault(id(owner), _Box(owner)), on_death)
        return lambda: None if (box := get_box()) is None else box.content


def _sweep_boxes() -> None:
    """Drop each box that holds the last reference to its content. Sweep again when the boxes have doubled."""
    global _boxes_to_sweep
    for key, box in list(_boxes.items()):
        if sys.getrefcount(box.content) <= 2:  # The box's reference, and the argument's.
            _boxes.pop(key, None)
    _boxes_to_sweep = max(_MIN_BOXES_TO_SWEEP, 2 * len(_boxes))
