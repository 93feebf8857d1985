"""Refers to a Python function without keeping it alive. A bound method lives for as long as its object does."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Reference = Callable[[], Function | None]

_MIN_SWEPT_COUNT = 32


def identity(function: Function) -> object:
    """Return a key for the function. A bound method is a new object at each look-up, but always has the same key."""
    method = _as_method(function)
    return id(function) if method is None else (id(method[0]), id(method[1]))


def refer_to(function: Function, on_death: Callable[[Any], None]) -> tuple[Function, Reference]:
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
    get_owner = _owners.refer_to(owner, on_death)
    return function, lambda: None if (found := get_owner()) is None else types.MethodType(unbound, found)


def _as_method(function: Function) -> tuple[object, Function] | None:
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
    """Stands for an object that allows no weak reference, such as a dict."""

    def __init__(self, content: object) -> None:
        self.content = content

    def is_sole_owner(self) -> bool:
        return sys.getrefcount(self.content) <= 2  # The other reference is the argument's.


class _Owners:
    """Refers weakly to the objects of bound methods."""

    def __init__(self) -> None:
        self._boxes: dict[int, _Box] = {}
        self._swept_count = _MIN_SWEPT_COUNT

    def refer_to(self, owner: object, on_death: Callable[[Any], None]) -> Callable[[], object | None]:
        try:
            return weakref.ref(owner, on_death)
        except TypeError:
            get_box = weakref.ref(self._box_for(owner), on_death)
            return lambda: None if (box := get_box()) is None else box.content

    def _box_for(self, owner: object) -> _Box:
        if len(self._boxes) >= self._swept_count:
            self._sweep()
        return self._boxes.setdefault(id(owner), _Box(owner))

    def _sweep(self) -> None:
        """Drop the objects that nothing else has. The next sweep waits until the number of boxes has doubled."""
        for key, box in list(self._boxes.items()):
            if box.is_sole_owner():
                self._boxes.pop(key, None)
        self._swept_count = max(_MIN_SWEPT_COUNT, 2 * len(self._boxes))


_owners = _Owners()
