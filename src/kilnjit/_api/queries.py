"""Asks the compiler about a library's source: for a constant's value, or for the layout of a type."""

from __future__ import annotations

import json
import re

from kilnjit import _toolchains
from kilnjit._api.binary import Binary
from kilnjit._api.program import Program
from kilnjit._call import handles
from kilnjit._cpp import diagnostics, glue
from kilnjit._model import template_args
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.formats.layout import layout_from_json
from kilnjit._model.languages import LANGUAGES
from kilnjit._model.layout import Layout
from kilnjit._model.queries import CONSTANT, LAYOUT, Query
from kilnjit._model.signature import Type
from kilnjit.errors import CompileError, UnboundError, UnfitError

# Matches each compiler's spelling of an anonymous namespace. Such a qualifier is not valid in source code.
_ANONYMOUS_NAMESPACE = r"(\{anonymous\}|\(anonymous namespace\)|<unnamed>|_GLOBAL__N_\w+)::"
_PLAIN_TYPE = r"[\w:*& ]+"


def constant(program: Program, expression: str) -> int | float | bool | str:
    query = Query(CONSTANT, template_args.tidy(expression))
    texts = program.sources.peek()
    words = [word.encode() for word in re.findall(r"\w+", expression)]
    likeliest_first = sorted(range(len(texts)), key=lambda index: -sum(word in texts[index] for word in words))
    failures = []
    for index in likeliest_first:
        # Prefer the device compiler: it is faster, and reports the value that kernels see.
        on_device = LANGUAGES[program.sources.origins[index].lang].has_kernels
        try:
            return json.loads(program.answer(query, on_device, index))  # type: ignore[no-any-return]
        except CompileError as error:
            failures.append((_complaint(error), error))
    complaint, first = failures[0]
    message = f"{expression} is not a constant of {program.sources.label}: {complaint}."
    raise UnboundError(message, command=first.command, log=first.log)


def layout(program: Program, binary: Binary, entry: EntryPoint, type: Type) -> Layout:
    index = _source_of(program, binary, entry)
    lang = program.sources.origins[index].lang
    if known := _toolchains.get(LANGUAGES[lang].backend).known_layout(type):
        return known
    query = Query(LAYOUT, type.text if lang == "c" else _cpp_spelling(entry, type))
    try:
        answer = program.answer(query, binary.recipe.is_device_code, index, binary.recipe.target)
    except CompileError as error:
        raise UnfitError(f"the compiler cannot describe {type.text}: {_complaint(error)}.") from error
    found = layout_from_json(json.loads(answer))
    is_value = found.shape in ("struct", "array", "enum")
    if is_value and type.size and found.size != type.size:
        raise UnfitError(f"the compiler describes {type.text} with {found.size} bytes, but it has {type.size}.")
    return found


def resolved_target(program: Program, binary: Binary, entry: EntryPoint, pointer: Type) -> str:
    if program.sources.origins[_source_of(program, binary, entry)].lang != "c":
        return handles.pointee_of(pointer)  # In C++, the compiler has already resolved any typedef.
    return layout(program, binary, entry, pointer).target


def _source_of(program: Program, binary: Binary, entry: EntryPoint) -> int:
    """Return the index, among the library's sources, of the source that contains the entry point."""
    source = binary.recipe.sources[glue.source_of(entry, binary.recipe)]
    return program.sources.peek().index(source.text)


def _cpp_spelling(entry: EntryPoint, type: Type) -> str:
    """Return C++ text that names a type, for use in a query.

    A simple name is used unchanged, so that all functions that use the type share one cached query. Compilers may print
    a template instance's name in a shortened form, so such a type is taken from `decltype(&function)` where possible.
    """
    text = re.sub(_ANONYMOUS_NAMESPACE, "", type.text)
    assert entry.signature is not None
    type_names = [each.text for each in (entry.signature.result, *entry.signature.types)]
    is_named_once = type_names.count(type.text) == 1
    if re.fullmatch(_PLAIN_TYPE, text) or entry.overload is not None or not is_named_once:
        return re.sub(r"^const |&$", "", text)
    return f"kilnjit_bind::KjTypeAt<{type_names.index(type.text)}, decltype(&::{entry.name})>"


def _complaint(error: CompileError) -> str:
    """Return the compiler's message about a failed query. If the error is in the user's source, re-raise it instead."""
    if not diagnostics.is_in_binding(error):
        raise error
    return diagnostics.errors(error.log)[0].message.rstrip(".")
