"""Converts Python values that kilnjit's C++ argument packer cannot read: enum names, paths, handles and containers."""

from __future__ import annotations

import array
import ctypes
import functools
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

from kilnjit import _core
from kilnjit._call import callbacks, containers, definitions, handles
from kilnjit._call.packer import Complete
from kilnjit._call.plan import Convert, EntryKind
from kilnjit._call.refusals import show
from kilnjit._model import numbers
from kilnjit._model.layout import Layout, Layouts
from kilnjit._model.signature import Type
from kilnjit.errors import UnfitError, suggestion

# Matches built-in integer types. These cannot be enums, so there is no need to ask the compiler for enumerators.
_PLAIN_INTEGER = r"((const|unsigned|signed|char|short|int|long|bool|_Bool|size_t|u?int\d+_t) ?)+"
_ARRAY_OF_TEXTS = r"(const )+char\* ?(const)?(\*|\[\])"  # Matches "const char**" and "const char* const[]".
_MAX_LISTED_NAMES = 12


def converter(type: Type, entry_kind: EntryKind, layouts: Layouts, complete: Complete, place: object) -> Convert:
    """Return a parameter's `ParameterPlan.convert`. `complete` sets up conversions for a container's elements.

    `place`, if not None, identifies the parameter in the loaded code. Callbacks passed to it are kept alive per place.
    """
    if type.kind == "integer":
        if re.fullmatch(_PLAIN_INTEGER, type.text):
            return lambda value: value
        return enum_converter(functools.partial(layouts.of, type))
    if type.kind == "pointer":
        resolved_pointee = functools.partial(layouts.resolved_target, type)
        get_layout = functools.partial(layouts.of, type)
        return pointer_converter(type, entry_kind, get_layout, resolved_pointee, layouts, place)
    if type.kind == "span":
        return functools.partial(_list_for_span, type)
    return containers.Encoder(type, complete).encode


def enum_converter(get_layout: Callable[[], Layout]) -> Convert:
    @functools.cache
    def enumerators() -> dict[str, int]:
        return dict(get_layout().enumerators)

    def convert(name: str) -> object:
        values = enumerators()
        if name in values or not values:
            return values.get(name, name)
        listed = ", ".join(list(values)[:_MAX_LISTED_NAMES])
        if len(values) > _MAX_LISTED_NAMES:
            listed += ", ..."
        raise UnfitError(f"needs one of {listed}, but got {name!r}.{suggestion(name, values)}")

    return convert


def pointer_converter(
    pointer: Type,
    entry_kind: EntryKind,
    get_layout: Callable[[], Layout],
    resolved_pointee: Callable[[], str],
    layouts: Layouts,
    place: object = None,
) -> Convert:
    accepted_handles: weakref.WeakSet[type] = weakref.WeakSet()
    is_on_host = entry_kind is not EntryKind.KERNEL
    takes_path = is_on_host and pointer.dtype == "char" and pointer.const
    takes_texts = is_on_host and bool(re.fullmatch(_ARRAY_OF_TEXTS, pointer.text))
    takes_callback = is_on_host and pointer.dtype == "function"

    @functools.cache
    def callback_parameter() -> callbacks.CallbackParameter:
        if place is None:
            return callbacks.CallbackParameter(get_layout(), entry_kind)
        return callbacks.parameter_at(place, get_layout(), entry_kind)

    def convert(value: Any) -> Any:
        if isinstance(value, handles.Handle):
            if type(value) not in accepted_handles:
                handles.check(type(value), pointer, entry_kind, resolved_pointee)
                definitions.check_handle(type(value), pointer, layouts)
                accepted_handles.add(type(value))
            return _core.pointer(value)
        if takes_path and isinstance(value, os.PathLike):
            return _without_nul(os.fsencode(value))
        if takes_texts and isinstance(value, list | tuple) and all(isinstance(item, str | bytes) for item in value):
            return (ctypes.c_char_p * (len(value) + 1))(*map(_without_nul, map(os.fsencode, value)), None)
        if takes_callback and callable(value):
            return _core.pointer(callback_parameter().address_of(value))
        return value

    return convert


def _without_nul(text: bytes) -> bytes:
    if b"\0" in text:
        raise UnfitError("needs text without a NUL character, since C ends a string there.")
    return text


def _list_for_span(span: Type, value: Any) -> Any:
    if not isinstance(value, list | tuple) or span.dtype not in numbers.TYPE_CODES:
        return value
    if not span.const:
        raise UnfitError(f"may be written to, but got {show(value)}. Pass an array.")
    kind = "real" if span.dtype.startswith("float") else "integer"
    packed = containers.pack_numbers(Type(kind, span.dtype, span.dtype, span.size, span.align), value)
    return array.array(numbers.TYPE_CODES[span.dtype], packed)
