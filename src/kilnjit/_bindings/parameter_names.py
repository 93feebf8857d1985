"""Finds the names of a bound function's parameters in the scan, because the compiler gives only their types.

A wrong name would send a keyword argument to the wrong parameter. So names are given only if no other declaration
could be the function's.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kilnjit._bindings import scan
from kilnjit._bindings.declaration import Declaration, Parameter
from kilnjit._bindings.user_code import UserCode
from kilnjit._call.signature import Type
from kilnjit._recipe.artifact import EntryPoint

_FEW_NAMES = 16  # With at most this many names to find, a file is scanned only if it mentions one of them.
_PLAIN_SIZES = {"short": 2, "int": 4, "unsigned": 4, "long": 8, "long long": 8, "float": 4, "double": 8}


class Mentions(NamedTuple):
    """All that the user's files say about one unqualified function name."""

    declarations: list[Declaration]
    is_macro: bool = False
    is_unparsed: bool = False  # The name also occurs where the scan cannot tell whether a function is declared.
    # These are the classes and namespace aliases of the files that mention the name.
    other_scopes: frozenset[str] = frozenset()


def _unqualified(name: str) -> str:
    """Return "f" for "ns::f<float>"."""
    return name.partition("<")[0].rpartition("::")[2]


def search(entries: Collection[EntryPoint], texts: UserCode, asked: bool) -> dict[str, Mentions]:
    """Return what the user's files say about each entry point, by its unqualified name.

    `asked` says that these functions were not among the plain ones of the source, and are bound by request.
    """
    return _search(frozenset(_unqualified(entry.name) for entry in entries), texts, asked)


# This is cached because every variant of a source gives the same result, and reading CUTLASS is slow.
@functools.lru_cache(maxsize=8)
def _search(names: frozenset[str], texts: UserCode, asked: bool) -> dict[str, Mentions]:
    declarations: dict[str, list[Declaration]] = {name: [] for name in names}
    macros: set[str] = set()
    unparsed: set[str] = set()
    scopes: set[str] = set()
    for index, text in enumerate(texts.read()):
        if len(names) <= _FEW_NAMES and not any(_contains_word(text, name) for name in names):
            continue
        outline = scan.outline(text)
        macros |= outline.macros & names
        unparsed |= outline.unparsed_names & names
        scopes |= outline.other_scopes
        is_source = index < len(texts.sources)
        for item in outline.declarations:
            # A source's plain functions are bound under their own #if lines. So if one had to be asked for, the
            # compiler has shown that its conditional definitions in the source are left out.
            is_dead = asked and is_source and item.defined and not (item.template or item.certain)
            if not is_dead and _unqualified(item.name) in names:
                declarations[_unqualified(item.name)].append(item)
    other_scopes = frozenset(scopes)
    return {name: Mentions(declarations[name], name in macros, name in unparsed, other_scopes) for name in names}


def _contains_word(text: bytes, name: str) -> bool:
    word = name.encode()
    return word in text and bool(re.search(rb"\b%s\b" % re.escape(word), text))


def parameters(entry: EntryPoint, types: Sequence[Type], found: dict[str, Mentions]) -> Sequence[Parameter] | None:
    """Return the entry point's parameters as the source declares them, or None if the declaration is in doubt.

    `types` are the parameter types that the compiler reported, and `found` is the result of `search`.
    """
    name = entry.name.partition("<")[0].removeprefix("::")
    mentions = found[_unqualified(entry.name)]
    if mentions.is_macro:
        return None
    same_name = [item for item in mentions.declarations if f"::{item.name}".endswith(f"::{name}")]
    # If S is a class or a namespace alias, a declaration of outer::S::f says nothing about S::f.
    if "::" in name and name.partition("::")[0] in mentions.other_scopes:
        same_name = [item for item in same_name if item.name == name]
    is_variant = "<" in entry.name
    candidates = [item for item in same_name if item.template == is_variant and _fits(item.parameters, types)]
    if entry.overload is not None:
        candidates = [item for item in candidates if _is_spelled_as(item, entry.overload)] or candidates

    # A declaration is the function's if it has exactly this name and these types, and no #if can leave it out.
    exact = [item for item in candidates if item.name == name]
    is_sure = any(item.certain and (entry.overload is None or _is_spelled_as(item, entry.overload)) for item in exact)
    if is_sure:
        candidates = exact
    elif mentions.is_unparsed or any(item.has_directive and item not in candidates for item in same_name):
        return None
    candidates = _prefer_definitions(candidates, is_overloaded=bool(entry.overload))
    distinct_names = {_parameter_names(item) for item in candidates}
    return candidates[0].parameters if len(distinct_names) == 1 else None


def _prefer_definitions(declarations: list[Declaration], is_overloaded: bool) -> list[Declaration]:
    """Drop the prototype of each function whose definition is in the list, as it may name the parameters differently.

    If the name is not overloaded, the two count as the same function even if they spell the types differently.
    """

    def identity(item: Declaration) -> tuple[str, str]:
        return item.name, item.types if is_overloaded else ""

    defined = {identity(item) for item in declarations if item.defined}
    return [item for item in declarations if item.defined or identity(item) not in defined]


def _parameter_names(declaration: Declaration) -> tuple[str | None, ...]:
    return tuple(parameter.name for parameter in declaration.parameters)


def _is_spelled_as(declaration: Declaration, overload: str) -> bool:
    return declaration.types.replace(" ", "") == overload.replace(" ", "")


def _fits(written: Sequence[Parameter], types: Sequence[Type]) -> bool:
    """Say whether the written parameters could have these types. A typedef could stand for any type."""
    if len(written) != len(types):
        return False
    for parameter, type in zip(written, types, strict=True):
        words = set(re.findall(r"\w+|\S", parameter.type)) - {"const", "volatile"}
        if parameter.type.endswith("*") and type.kind in ("integer", "real", "complex", "record"):
            return False
        element = parameter.type.removeprefix("const ").removesuffix("*")
        if element in _PLAIN_SIZES and _PLAIN_SIZES[element] != type.size:
            return False
        if words and words <= {"float", "double"} and type.kind != "real":
            return False
        if words and words <= {"int", "unsigned", "signed", "short", "char", "bool"} and type.kind != "integer":
            return False
    return True
