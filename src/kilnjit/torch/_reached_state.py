"""Fingerprints the Python functions that allocate a torch op's outputs, so edits invalidate torch.compile's cache."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import hashlib
import importlib.util
import numbers
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._api.library import Library
from kilnjit._model.dtypes import dtype_name
from kilnjit.torch import _compile_cache

_MAX_OBJECTS = 10_000
_PICKLE_PROTOCOL = 2
_PLAIN_VALUE = numbers.Number | str | bytes | enum.Enum | None


def fingerprint(functions: object) -> object:
    """Return JSON data that is the same in every process, or a random value (a cache miss) if state is unreadable."""
    from torch.utils._python_dispatch import _disable_current_modes

    # Reading the real tensors that the functions may refer to would fail under an active FakeTensorMode.
    with _disable_current_modes():
        reached = ReachedState(functions)
    return os.urandom(16).hex() if reached.unreadable else [reached.code, reached.state]


class ReachedState:
    """Describes some functions, and everything in the user's own modules that they refer to by name.

    - `code` describes the bytecode, including the functions and plain values that it refers to.
    - `state` describes the contents of the arrays, objects and C++ sources that the bytecode refers to.
    - `unreadable` is true if the state of some object, such as a lock, could not be read.
    """

    def __init__(self, functions: object) -> None:
        self._seen: dict[int, object] = {}  # Holding the objects keeps their ids from being reused.
        self._own_package: str | None = None  # The top-level package of the first function visited.
        self._queue: list[Any] = []  # The objects whose state is to be read.
        self._names_in_code: set[str] = set()  # The global and attribute names that the bytecode uses.
        self.unreadable = False
        self.code = self._describe(functions)
        self.state: list[object] = []
        for item in self._queue:  # The queue grows during the loop, as objects lead to others.
            if len(self._queue) > _MAX_OBJECTS:
                self.unreadable = True
                break
            self.state.append(self._state_of(item))

    def _describe(self, item: Any) -> object:
        """Describe a value as JSON data. Queue any nested objects whose state must be read separately."""
        if isinstance(item, enum.Enum | tuple) and type(item) is not tuple:
            self._enqueue(type(item))  # The class of an enum or a named tuple may have methods.
        if isinstance(item, _PLAIN_VALUE):
            return repr(item)
        if isinstance(item, set | frozenset):
            return sorted(str(self._describe(member)) for member in item)
        if isinstance(item, types.FunctionType | list | dict):
            if id(item) in self._seen:
                return "seen"
            self._seen[id(item)] = item
        elif not isinstance(item, tuple | types.CodeType | functools.partial):
            self._enqueue(item)
        if isinstance(item, Function | Kernel):
            return repr(item)
        if parts := list(map(self._describe, self._parts(item))):
            return parts
        return dtype_name(item) or getattr(item, "__qualname__", type(item).__name__)

    def _parts(self, item: Any) -> Iterator[object]:
        """Yield the values that a container, a function or a wrapper is made of."""
        if isinstance(item, types.CodeType):
            self._names_in_code.update(item.co_names)
            yield from (item.co_code, item.co_names, item.co_consts)
        elif isinstance(item, types.MethodType):
            yield item.__func__
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, dict):
            yield from item.items()
        elif isinstance(item, tuple | list):
            yield from item
        elif _is_wrapper(item):
            yield item.__wrapped__
        if isinstance(item, types.FunctionType):
            yield from self._parts_of_function(item)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[object]:
        """Yield a function's code. If the user wrote the function, also yield its defaults, closure and globals."""
        home = function.__globals__.get("__name__", "")
        if self._own_package is None:
            self._own_package = home.partition(".")[0]
        yield function.__code__
        if not (self._is_users(home) or self._is_users(function.__module__)):
            return  # Another library's variables may differ in each process.
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from (item for item in vars(function).items() if item[0] != "__wrapped__")
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable was never assigned.
                yield cell.cell_contents
        instructions = list(_instructions(function.__code__))
        for index, instruction in enumerate(instructions):
            if instruction.opname == "LOAD_GLOBAL":
                yield function.__globals__.get(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                # IMPORT_NAME is preceded by two loads: the import level (non-zero if relative), then the names.
                is_relative = instructions[index - 2].argval
                if is_relative or self._is_users(instruction.argval):
                    self.unreadable = True  # This import may not have run yet, so its module cannot be inspected.

    def _is_users(self, module_name: str | None) -> bool:
        """Say whether a module is the user's own: in `_own_package`, or outside site-packages, stdlib and kilnjit.

        A module of unknown origin counts as the user's, so that its state is included in the fingerprint.
        """
        package = (module_name or "").partition(".")[0]
        if package in (self._own_package, "__main__", ""):
            return True
        if package in sys.stdlib_module_names or package == "kilnjit":
            return False
        module = sys.modules.get(package)
        spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
        if not spec:
            return True
        locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
        # "-packages/" matches both site-packages and dist-packages.
        return any("-packages/" not in str(location) for location in locations or ())

    def _enqueue(self, item: object) -> None:
        if id(item) not in self._seen:
            self._seen[id(item)] = item
            self._queue.append(item)

    def _state_of(self, item: Any) -> object:
        """Describe an object's state. Return None if the name alone identifies it, as for a third-party function."""
        if isinstance(item, Function | Kernel | Library):
            program: Any = item._Library__program if isinstance(item, Library) else item._program
            return _compile_cache.source_digest(program)
        if isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._enqueue(item.__self__)
            return None
        if isinstance(item, types.ModuleType):
            members = vars(item).items() if self._is_users(item.__name__) else ()
            return [self._describe((name, value)) for name, value in members if name in self._names_in_code]
        if isinstance(item, type):
            return self._state_of_class(item) if self._is_users(item.__module__) else None
        if item is None or dtype_name(item) or _is_wrapper(item):
            return None
        if callable(item) and hasattr(item, "__name__"):
            # A callable object may wrap the user's functions, as np.vectorize does.
            held = [value for value in getattr(item, "__dict__", {}).values() if isinstance(value, types.FunctionType)]
            return [self._describe(function) for function in held if self._is_users(function.__module__)]
        content = _array_bytes(item)
        if content is not None:
            dtype = getattr(item, "dtype", "")
            shape = getattr(item, "shape", ())
            return [repr(dtype), list(shape), hashlib.sha256(content).hexdigest()]
        return self._pickled_state(item)

    def _state_of_class(self, cls: type) -> object:
        """Describe a class's methods and attributes, and queue its base classes."""
        for base in cls.__bases__:
            self._enqueue(base)
        described = []
        for name, member in list(vars(cls).items()):
            member = _behind_descriptor(member)
            is_set_by_python = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
            if isinstance(member, types.FunctionType) or not is_set_by_python:
                described.append(self._describe((name, member)))
        return described

    def _pickled_state(self, item: Any) -> object:
        """Describe an object by the state that pickle would save."""
        try:
            _constructor, *state = item.__reduce_ex__(_PICKLE_PROTOCOL)
        except Exception:
            self.unreadable = True
            return None
        self._enqueue(type(item))
        # __reduce_ex__ returns the items of a list or a dict as iterators.
        return self._describe([list(part) if isinstance(part, Iterator) else part for part in state])


def _behind_descriptor(member: Any) -> object:
    """Return the function behind a static method, a class method or a property, or else the member itself."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def _is_wrapper(item: object) -> bool:
    return callable(item) and "__wrapped__" in getattr(item, "__dict__", ())


def _array_bytes(item: Any) -> bytes | None:
    """Return the bytes of an array, or None for anything else."""
    is_torch_tensor = hasattr(type(item), "untyped_storage")
    if is_torch_tensor:
        flat = item.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
        return bytes(flat.view(sys.modules["torch"].uint8).numpy().tobytes())
    if hasattr(type(item), "tobytes") and hasattr(item, "itemsize"):
        return bytes(item.tobytes())
    return bytes(item) if isinstance(item, bytearray) else None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of some code, and then those of the functions and comprehensions in it."""
    yield from (item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
