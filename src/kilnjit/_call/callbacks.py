"""Gives a Python callable an address, so that C++ can call it through a function pointer."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

from kilnjit import _core
from kilnjit._call import numbers, results
from kilnjit._call.layout import Layout
from kilnjit._call.packer import Packer
from kilnjit._call.refusals import show
from kilnjit._call.signature import Type
from kilnjit.errors import LaunchError, UnfitError

_C_TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "int8": ctypes.c_int8,
    "int16": ctypes.c_int16,
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "uint8": ctypes.c_uint8,
    "uint16": ctypes.c_uint16,
    "uint32": ctypes.c_uint32,
    "uint64": ctypes.c_uint64,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    "longdouble": ctypes.c_longdouble,
}
_HOLDS_ADDRESS = ("pointer", "stream")

# C++ may keep a function pointer for as long as it likes, so no callback is ever freed.
_callbacks: dict[object, _Callback] = {}


def address_of(function: Callable[..., Any], layout: Layout, target: str) -> int:
    """Return the address of a native function that calls `function`. `layout` is that of the function pointer."""
    if layout.shape != "function":
        raise UnfitError(f"cannot be a Python function, since {layout.problem}.")
    # A bound method is a new object each time that it is looked up, though it does the same.
    identity = (id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function)))
    key = (identity, layout.type.text, target)
    if key not in _callbacks:
        _callbacks.setdefault(key, _Callback(function, layout, target))
    callback = _callbacks[key]
    callback.passing_thread = threading.get_ident()
    return callback.address


def is_callback(address: int) -> bool:
    return any(callback.address == address for callback in list(_callbacks.values()))


class _Callback:
    def __init__(self, function: Callable[..., Any], layout: Layout, target: str) -> None:
        self._function = function
        result, *parameters = layout.members
        self._result = result.type
        self._packer = None if result.type.kind == "none" else Packer(result.type)
        self._readers = [_reader(parameter, target) for parameter in parameters]
        prototype = ctypes.CFUNCTYPE(*(_c_type(member.type) for member in layout.members))
        self._native = prototype(self._call)
        self.address = ctypes.cast(self._native, ctypes.c_void_p).value or 0
        self.passing_thread = 0  # This thread has last passed the callback to a function.

    def _call(self, *arguments: Any) -> Any:
        """Call the function. After an exception, return zero at once until the host function has returned."""
        # A thread that C++ has started has no Python code that waits for it.
        has_python_caller = sys._getframe().f_back is not None
        thread = threading.get_ident() if has_python_caller else self.passing_thread
        if thread in _core.callback_errors:
            return 0
        try:
            values = [read(argument) for read, argument in zip(self._readers, arguments, strict=True)]
            return self._checked(self._function(*values))
        except BaseException as error:
            _core.callback_errors.setdefault(thread, error)
            return 0

    def _checked(self, returned: Any) -> Any:
        """Check a result as an argument is, since ctypes would cut off an integer that is too large."""
        if self._packer is None:
            return None
        is_address = self._result.kind in _HOLDS_ADDRESS
        try:
            if is_address and not (returned is None or isinstance(returned, int | _core.pointer)):
                raise UnfitError(f"needs an address or None, but got {show(returned)}.")
            packed = self._packer.pack(_core.pointer(returned) if is_address else returned, [])
        except UnfitError as error:
            raise LaunchError(f"the result of the callback {self._function!r} {error}") from None
        return int.from_bytes(packed, "little") if is_address else numbers.unpack(self._result, packed)


def _c_type(type: Type) -> Any:
    if type.kind == "none":
        return None
    if type.kind in _HOLDS_ADDRESS:
        return ctypes.c_void_p
    if type.kind in numbers.NUMBER_KINDS and type.dtype in _C_TYPES:
        return _C_TYPES[type.dtype]
    raise UnfitError(f"cannot be a Python function, which cannot take or return {type.text}.")


def _reader(parameter: Layout, target: str) -> Callable[[Any], Any]:
    """Return the function that turns what ctypes gives for a parameter into the callback's argument."""
    type = parameter.type
    if type.kind not in _HOLDS_ADDRESS:
        return lambda number: number
    element = ctypes.c_uint8 if type.dtype == "byte" else _C_TYPES.get(type.dtype)
    if type.kind == "pointer" and element:
        pointer_type = ctypes.POINTER(element)
        return lambda address: ctypes.cast(address, pointer_type) if address else None
    # Text that a callback gets often has a length in place of a NUL, so it is not read as a str.
    if type.dtype == "char":
        return lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_char)) if address else None
    unpack = results.value_unpacker(type, target, lambda: parameter.target)
    return lambda address: unpack(bytes(ctypes.c_void_p(address)))
