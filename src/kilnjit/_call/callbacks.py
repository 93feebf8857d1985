"""Gives a Python callable an address, so that C++ can call it through a function pointer.

kilnjit cannot see whether C++ stores the pointer. So an address stays valid while its Python function is alive, and
each parameter keeps its most recent callbacks alive. Calling the address of a freed function raises an error.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from kilnjit import _core
from kilnjit._call import results, stubs, weak_functions
from kilnjit._call.packer import Packer
from kilnjit._call.plan import EntryKind
from kilnjit._call.refusals import show
from kilnjit._call.weak_functions import Callback
from kilnjit._model import numbers
from kilnjit._model.layout import Layout
from kilnjit._model.signature import Type
from kilnjit._system import threads
from kilnjit.errors import LaunchError, UnfitError

KEPT_BY_PARAMETER = 16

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


class Address(int):
    """The address of a callback. This object keeps the Python function alive."""

    function: Callback


class CallbackParameter:
    def __init__(self, layout: Layout, entry_kind: EntryKind) -> None:
        """`layout` describes the function pointer's type."""
        if layout.shape != "function":
            raise UnfitError(f"cannot be a Python function, since {layout.problem}.")
        key = (layout.members, entry_kind)
        self._type = _callback_types.get(key) or _callback_types.setdefault(key, _CallbackType(layout, entry_kind))
        self._recent: collections.deque[Address] = collections.deque(maxlen=KEPT_BY_PARAMETER)

    def address_of(self, function: Callback) -> Address:
        latest = self._recent[-1] if self._recent else None
        if latest is not None and latest.function is function:
            self._type.note_passing(latest)
            return latest
        address = self._type.address_of(function)
        self._type.note_passing(address)
        with contextlib.suppress(ValueError, IndexError):  # Another thread may change the deque meanwhile.
            self._recent.remove(address)
        self._recent.append(address)
        return address


def parameter_at(place: object, layout: Layout, entry_kind: EntryKind) -> CallbackParameter:
    """Return the CallbackParameter for the key `place`. It is never freed, as C++ may still hold its callbacks."""
    key = (place, layout.members, entry_kind)
    return _parameters.get(key) or _parameters.setdefault(key, CallbackParameter(layout, entry_kind))


def is_callback(address: int) -> bool:
    return any(address in known.functions for known in list(_callback_types.values()))


class _CallbackType:
    """All callbacks of one C function type. They enter Python through a shared ctypes function that is never freed."""

    def __init__(self, layout: Layout, entry_kind: EntryKind) -> None:
        self._text = layout.type.text
        result, *parameters = layout.members
        self._result = result.type
        self._packer = None if result.type.kind == "none" else Packer(result.type)
        self._readers = [_reader(parameter, entry_kind) for parameter in parameters]
        self._c_types = [_c_type(member.type) for member in layout.members]
        self._natives: list[object] = []
        self._stubs = self._make_stubs()
        self._lock = threads.Lock()
        self._addresses: dict[object, int] = {}
        self.functions: dict[int, Callable[[], Callback | None]] = {}  # Weak references, by address.
        self._passing_threads: dict[int, int] = {}  # For each address, the thread that last passed it to C++.
        self._last_passing_thread = threading.get_ident()
        _core.record_calls()

    def _make_stubs(self) -> stubs.Stubs | None:
        """Return machine-code stubs, one per callback, or None if the parameters use up all argument registers.

        A stub puts its own address in an unused argument register, so that `_call` knows which callback was called.
        """
        machine = os.uname().machine
        processor = stubs.PROCESSORS.get(machine)
        if processor is None:
            return None
        parameters = self._c_types[1:]
        floats = sum(item in (ctypes.c_float, ctypes.c_double) for item in parameters)
        long_doubles = parameters.count(ctypes.c_longdouble)
        integers = len(parameters) - floats - long_doubles
        if machine != "x86_64":  # x86 passes a long double on the stack.
            floats += long_doubles
        if integers < processor.integer_registers:
            return stubs.Stubs(processor, self._native(self._call, [ctypes.c_uint64]), stubs.Register(False, integers))
        if floats < stubs.FLOAT_REGISTERS:
            return stubs.Stubs(processor, self._native(self._call, [ctypes.c_double]), stubs.Register(True, floats))
        return None

    def _native(self, handler: Callback, more_parameters: list[Any]) -> int:
        native = ctypes.CFUNCTYPE(*self._c_types, *more_parameters)(handler)
        self._natives.append(native)
        return ctypes.cast(native, ctypes.c_void_p).value or 0

    def _new_address(self) -> int:
        if self._stubs:
            with self._lock.held():
                return self._stubs.take()
        address = ctypes.c_uint64()
        address.value = self._native(functools.partial(self._call, address=address), [])
        return address.value

    def address_of(self, function: Callback) -> Address:
        """Return the same address for as long as the function lives, so that C++ can compare function pointers."""
        identity = weak_functions.identity(function)
        number = self._addresses.get(identity, 0)
        reference = self.functions.get(number)
        kept = reference() if reference else None
        if kept is None:
            number = self._new_address()
            forget = functools.partial(self._forget, identity, number)
            kept, self.functions[number] = weak_functions.refer_to(function, forget)
            self._addresses[identity] = number
        address = Address(number)
        address.function = kept
        return address

    def note_passing(self, address: Address) -> None:
        self._passing_threads[int(address)] = self._last_passing_thread = threading.get_ident()

    def _forget(self, identity: object, address: int, reference: object) -> None:
        self.functions.pop(address, None)
        self._passing_threads.pop(address, None)
        if self._addresses.get(identity) == address:
            self._addresses.pop(identity, None)

    def _call(self, *arguments: Any, address: Any = None) -> Any:
        """Call the Python function. Once a callback raises, all callbacks return 0 until the C++ call returns."""
        address = address.value if address else arguments[-1]
        if type(address) is float:  # The stub has put the address's bits in a float register.
            (address,) = struct.unpack("Q", struct.pack("d", address))
        passing_thread = 0
        # A thread started by C++ has no Python caller, so report errors to the thread that passed the callback to C++.
        if sys._getframe().f_back is None:
            passing_thread = self._passing_threads.get(address, self._last_passing_thread)
        if _has_any_failed and _core.has_caller_failed(passing_thread):
            return 0
        try:
            function = self._function_at(address)
            values = [read(argument) for read, argument in zip(self._readers, arguments, strict=False)]
            return self._checked(function, function(*values))
        except BaseException as error:
            _report(error, passing_thread)
            return 0

    def _function_at(self, address: int) -> Callback:
        reference = self.functions.get(address)
        function = reference() if reference else None
        if function is None:
            raise LaunchError(
                f"C++ has called a callback of the type {self._text} that Python has dropped. kilnjit keeps only the "
                f"last {KEPT_BY_PARAMETER} functions passed to each parameter. Keep a reference to the function for "
                "as long as C++ may call it."
            )
        return function

    def _checked(self, function: Callback, returned: Any) -> Any:
        """Validate the callback's result, because ctypes would silently truncate an integer that is too large."""
        if self._packer is None:
            return None
        is_address = self._result.kind in _HOLDS_ADDRESS
        try:
            if is_address and not (returned is None or isinstance(returned, int | _core.pointer)):
                raise UnfitError(f"needs an address or None, but got {show(returned)}.")
            packed = self._packer.pack(_core.pointer(returned) if is_address else returned, [])
        except UnfitError as error:
            raise LaunchError(f"the result of the callback {function!r} {error}") from None
        return int.from_bytes(packed, "little") if is_address else numbers.unpack(self._result, packed)


_callback_types: dict[object, _CallbackType] = {}
_parameters: dict[object, CallbackParameter] = {}
_has_any_failed = False  # Fast path: until some callback has raised, skip `_core.has_caller_failed`.


def _report(error: BaseException, passing_thread: int) -> None:
    """Make the kilnjit call that ran the callback raise `error`. With no such call, use `threading.excepthook`."""
    global _has_any_failed
    _has_any_failed = True
    message = "".join(traceback.format_exception_only(error)).strip()
    if not _core.fail_caller(passing_thread, error, message.encode(errors="replace").decode().replace("\0", " ")):
        threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))


def _c_type(type: Type) -> Any:
    if type.kind == "none":
        return None
    if type.kind in _HOLDS_ADDRESS:
        return ctypes.c_void_p
    if type.kind in numbers.NUMBER_KINDS and type.dtype in _C_TYPES:
        return _C_TYPES[type.dtype]
    raise UnfitError(f"cannot be a Python function, which cannot take or return {type.text}.")


def _reader(parameter: Layout, entry_kind: EntryKind) -> Callable[[Any], Any]:
    """Return a function that converts a raw ctypes argument to the value that the Python callback receives."""
    type = parameter.type
    if type.kind not in _HOLDS_ADDRESS:
        return lambda number: number
    element = ctypes.c_uint8 if type.dtype == "byte" else _C_TYPES.get(type.dtype)
    if type.kind == "pointer" and element:
        pointer_type = ctypes.POINTER(element)
        return lambda address: ctypes.cast(address, pointer_type) if address else None
    # Do not convert to str: text for a callback often comes with a length, and has no final NUL.
    if type.dtype == "char":
        return lambda address: ctypes.cast(address, ctypes.POINTER(ctypes.c_char)) if address else None
    unpack = results.Unpacker(entry_kind).for_scalar(type, lambda: parameter.target)
    return lambda address: unpack(bytes(ctypes.c_void_p(address)))
