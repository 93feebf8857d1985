"""Checks that a struct from one library is defined the same way in the library that it is passed to."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator

from kilnjit._call import handles, leaves
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.layout import Layout, Layouts
from kilnjit._model.signature import Type
from kilnjit.errors import NotPrebuiltError, ToolchainError, UnfitError

UNKNOWN = (UnfitError, NotPrebuiltError, ToolchainError)  # Raised when a layout is not available.

_MAX_REACHED = 16  # Compare at most this many structs, because each may need a compile in both libraries.
# Matches a standard container or smart pointer, and captures its element type.
_CONTAINER = r"std::(?:\w+::)?(?:vector|deque|list|optional|unique_ptr|shared_ptr|span)<(?:const )?([\w:]+)\*?[,>]"
_NUMBER = r"bool|char|short|int|long|float|double|void|unsigned"


def check_handle(handle: type[handles.Handle], wanted: Type, layouts: Layouts) -> None:
    """Raise UnfitError if the libraries define a returned pointer's struct differently. Call `handles.check` first."""
    given, theirs = handle._type, handle._layouts
    if wanted.dtype == "void":
        return
    difference = ""
    if given.size and wanted.size and given.size != wanted.size:
        difference = f"The expected type has {wanted.size} bytes, but the given type has {given.size}."
    elif wanted.dtype in ("struct", "object") and theirs and layouts.library is not theirs.library:
        difference = _deep_difference(layouts, wanted, theirs, given)
    if difference:
        raise UnfitError(
            f"needs this library's {wanted.text}, but got another library's {given.text}, which is a different type of "
            f"that name. {difference} kilnjit.pointer(x) passes the address unchanged."
        )


def difference(own: Layout, other: Layout) -> str:
    """Describe how two structs differ. Return "" if they match, or if either definition is unknown."""
    if own.shape in ("struct", "array") and other.shape in ("struct", "array"):
        return _first_difference(_fields_as_text(own), _fields_as_text(other))
    if own.virtual_functions and other.virtual_functions:
        return _first_difference(_virtuals_as_text(own), _virtuals_as_text(other))
    return ""


def _deep_difference(layouts: Layouts, wanted: Type, theirs: Layouts, given: Type) -> str:
    """Compare a struct across two libraries, including the structs reachable through its pointers and containers."""
    pairs = [(wanted, given)]
    seen = {handles.pointee_of(wanted)}
    for own_type, other_type in itertools.islice(pairs, _MAX_REACHED):  # The loop appends to `pairs`.
        with contextlib.suppress(*UNKNOWN):
            own, other = layouts.of(own_type), theirs.of(other_type)
            if found := difference(own, other):
                return found if own_type is wanted else f"Both use {handles.pointee_of(own_type)}. {found}"
            reached_there = dict(_reached(other))
            for path, pointer in _reached(own):
                if path in reached_there and handles.pointee_of(pointer) not in seen:
                    seen.add(handles.pointee_of(pointer))
                    pairs.append((pointer, reached_there[path]))
    return ""


def _reached(layout: Layout) -> Iterator[tuple[str, Type]]:
    """For each field that points to a struct or is a container of structs, yield (path, pointer type of the struct)."""
    for path, _, field in _innermost_fields(layout):
        type = field.type
        if not path:
            continue
        if type.kind == "pointer" and type.dtype in ("struct", "object") and type.size:
            yield path, type
        elif (held := re.match(_CONTAINER, type.text)) and not re.fullmatch(_NUMBER, held[1]):
            yield path, Type("pointer", f"{held[1]}*", "struct", 0, 1)


def _first_difference(own: Iterator[str], other: Iterator[str]) -> str:
    for one, another in itertools.zip_longest(own, other, fillvalue="nothing"):
        if one != another:
            return f"Where the expected type has {one}, the given type has {another}."
    return ""


def _innermost_fields(layout: Layout, path: str = "", offset: int = 0) -> Iterator[tuple[str, int, Layout]]:
    """Yield (path, offset, layout) of each non-struct field, recursively. Only an array's first element is visited."""
    element, length = leaves.innermost(layout)
    path += f"[{length}]" if layout.shape == "array" else ""
    if element.shape != "struct":
        yield path.lstrip("."), offset, element
        return
    for field in element.members:
        yield from _innermost_fields(field, f"{path}.{field.name}", offset + field.offset)


def _fields_as_text(layout: Layout) -> Iterator[str]:
    """Describe each field in words that do not depend on the language or the compiler."""
    for path, offset, field in _innermost_fields(layout):
        type = field.type
        name = type.dtype if type.dtype in DTYPE_SIZES else leaves.dtype_of(field)
        if type.dtype == "library_class":
            name = type.text.partition(",")[0].rstrip(">") + (">" if "<" in type.text else "")
        elif type.kind == "pointer" and type.dtype in DTYPE_SIZES:
            name += "*"
        bits = f":{field.bit_size}" if field.bit_size else ""
        yield f"{name} {path}{bits} at byte {offset}"


def _virtuals_as_text(layout: Layout) -> Iterator[str]:
    return (f"the virtual function {name}" for name in layout.virtual_functions)
