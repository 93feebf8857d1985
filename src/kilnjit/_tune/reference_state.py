"""What a stored tuning choice remembers of a reference that is a Python function. It is the same in every process."""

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
from collections.abc import Iterator, Sequence
from typing import Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._api.library import Library
from kilnjit._api.program import Program
from kilnjit._call.dtypes import dtype_name
from kilnjit._system.hashing import digest
from kilnjit._tune.choice_keys import base_folder

_MAX_OBJECTS = 10_000
_PLAIN = numbers.Number | str | bytes | enum.Enum | None


class Reference:
    """All that a reference reaches by name in the user's own modules."""

    def __init__(self, reference: object, arguments: Sequence[object]) -> None:
        self._arguments = {id(argument) for argument in arguments}
        self._seen: dict[int, object] = {}  # The values are kept so that no id is used twice.
        self._home: str | None = None
        self._objects: list[Any] = []
        self._attributes: set[str] = set()  # Those that its code names.
        self.programs: list[Program] = []  # Of the kilnjit functions that it may call.
        self.unreadable = ""  # What it uses whose state cannot be read, such as "lock".
        self.code = self._describe(reference)  # Its code, and the functions and plain values that it reaches.
        self.state: list[object] = []  # The contents of the arrays, objects and native sources that it reaches.
        for item in self._objects:  # The list grows as objects lead to others.
            if len(self._objects) > _MAX_OBJECTS:
                self.unreadable = type(self._objects[0]).__name__
                break
            if (state := self._state_of(item)) is not None:
                self.state.append(state)

    def _describe(self, item: Any) -> object:
        if isinstance(item, enum.Enum | tuple) and type(item) is not tuple:  # Its class may have methods.
            self._note_object(type(item))
        if isinstance(item, _PLAIN):
            return repr(item)
        if isinstance(item, set | frozenset):
            return sorted(str(self._describe(member)) for member in item)
        if isinstance(item, types.FunctionType | list | dict):
            if id(item) in self._seen:
                return "seen"
            self._seen[id(item)] = item
        elif not isinstance(item, tuple | types.CodeType | functools.partial):
            self._note_object(item)
        if isinstance(item, Function | Kernel):
            return repr(item)
        parts = [*map(self._describe, self._parts(item))]
        return parts or dtype_name(item) or getattr(item, "__qualname__", type(item).__name__)

    def _parts(self, item: Any) -> Iterator[object]:
        if isinstance(item, types.CodeType):
            self._attributes.update(item.co_names)
            yield from (item.co_code, item.co_names, item.co_consts)
        elif isinstance(item, types.MethodType):
            yield item.__func__
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, tuple | list | dict):
            yield from item.items() if isinstance(item, dict) else item
        elif _is_wrapper(item):
            yield item.__wrapped__
        if isinstance(item, types.FunctionType):
            package = item.__globals__.get("__name__", "").partition(".")[0]
            self._home = package if self._home is None else self._home
            yield item.__code__
            if package == self._home:  # Another library's variables may differ in each process.
                yield from _variables(item)
            if _is_users(item, self._home):
                self._note_surroundings(item, with_variables=package != self._home)

    def _note_surroundings(self, function: types.FunctionType, with_variables: bool) -> None:
        """Note a function's attributes and imports, and its variables if `code` does not have them."""
        attributes = [pair for pair in vars(function).items() if pair[0] != "__wrapped__"]
        variables = _variables(function) if with_variables else ()
        if rest := (*attributes, *variables):
            self._note_object(rest)
        for name, is_relative in _imports(function.__code__):
            if is_relative or _is_users_package(name.partition(".")[0], self._home):
                self.unreadable = f"module that it imports while it runs ({name or '.'})"

    def _note_object(self, item: object) -> None:
        if id(item) not in self._seen and id(item) not in self._arguments:
            self._seen[id(item)] = item
            self._objects.append(item)

    def _state_of(self, item: Any) -> object:
        """None for what its name describes well enough, such as another library's function or module."""
        if isinstance(item, tuple):
            return self._describe(item)
        if isinstance(item, Function | Kernel | Library):
            program = item._Library__program if isinstance(item, Library) else item._program
            assert isinstance(program, Program)
            self.programs.append(program)
            return _facts_of(program)
        if isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._note_object(item.__self__)
            return None
        if isinstance(item, types.ModuleType | type):
            return self._members_of(item) if _is_users(item, self._home) else None
        if item is None or dtype_name(item) or _is_wrapper(item):
            return None
        if callable(item) and hasattr(item, "__name__"):  # It may hold a function of the user's, as np.vectorize does.
            held = [value for value in getattr(item, "__dict__", {}).values() if isinstance(value, types.FunctionType)]
            return [self._describe(function) for function in held if _is_users(function, self._home)] or None
        if (content := _content_of(item)) is not None:
            return [
                repr(getattr(item, "dtype", "")),
                [*getattr(item, "shape", ())],
                hashlib.sha256(content).hexdigest(),
            ]
        try:  # This is how pickle and copy ask an object for its state.
            _, *state = item.__reduce_ex__(2)
        except Exception:
            self.unreadable = type(item).__name__
            return None
        self._note_object(type(item))
        return self._describe([[*part] if isinstance(part, Iterator) else part for part in state])

    def _members_of(self, holder: object) -> object:
        """A class's methods and attributes, or those members of a module that the code names."""
        if not isinstance(holder, type):
            return [self._describe(pair) for pair in vars(holder).items() if pair[0] in self._attributes]
        for base in holder.__bases__:
            self._note_object(base)
        described = []
        for name, member in list(vars(holder).items()):
            member = _behind_descriptor(member)
            is_pythons_own = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
            if isinstance(member, types.FunctionType) or not is_pythons_own:
                described.append(self._describe((name, member)))
        return described


def _behind_descriptor(member: Any) -> object:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def _facts_of(program: Program) -> object:
    """Its sources and options. Paths are relative to the sources, so that a project can move."""
    options, base = program.options, base_folder(program)
    words = (*options.flags, *options.host_flags, *options.link_flags, *options.libraries)
    absolute_paths = [*options.include_dirs, *(word.path for word in words if word.path)]
    paths = [os.path.relpath(path, base) for path in absolute_paths]
    sources = [*map(digest, program.sources.peek())]
    return [sources, options.defines, [word.text for word in words], paths, options.std, options.fast_math]


def _is_wrapper(item: object) -> bool:
    return callable(item) and "__wrapped__" in getattr(item, "__dict__", ())


def _is_users(item: Any, home: str | None) -> bool:
    """Whether a module, class or function is of the reference's own package, or else of no installed one."""
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__ or ""
    return _is_users_package(name.partition(".")[0], home)


def _is_users_package(package: str, home: str | None) -> bool:
    """A package of unknown origin counts as the user's, so that its state is compared."""
    if package in (home, "__main__", ""):
        return True
    if package in (*sys.stdlib_module_names, "kilnjit"):
        return False
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    if not spec:
        return True
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any("-packages/" not in str(place) for place in places)


def _content_of(item: Any) -> bytes | None:
    """The bytes of an array, or None for anything else."""
    if hasattr(type(item), "untyped_storage"):
        flat = item.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
        return bytes(flat.view(sys.modules["torch"].uint8).numpy().tobytes())
    if hasattr(type(item), "tobytes") and hasattr(item, "itemsize"):
        return bytes(item.tobytes())
    return bytes(item) if isinstance(item, bytearray) else None


def _variables(function: types.FunctionType) -> Iterator[object]:
    yield from (function.__defaults__, function.__kwdefaults__, *_held(function))
    yield from map(function.__globals__.get, _globals(function.__code__))


def _imports(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """Each module that the code imports, and whether the import is relative."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":  # Its level and its list of names are loaded just before it.
            yield step.argval, bool(steps[index - 2].argval)
    for inner in code.co_consts:
        yield from _imports(inner) if isinstance(inner, types.CodeType) else ()


def _held(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It was never assigned.
            yield cell.cell_contents


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals(inner) if isinstance(inner, types.CodeType) else ()
