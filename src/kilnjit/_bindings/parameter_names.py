"""The names of a bound function's parameters. The compiler gives only their types, so they come from the scan.

A wrong name would send a keyword argument to the wrong parameter. So names are given only if no other declaration
could be the function's.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kilnjit._bindings import scan
from kilnjit._bindings.user_code import UserCode
from kilnjit._call.signature import Type
from kilnjit._recipe.artifact import EntryPoint

_FEW_NAMES = 16
_PLAIN_SIZES = {"short": 2, "int": 4, "unsigned": 4, "long": 8, "long long": 8, "float": 4, "double": 8}


class Found(NamedTuple):
    """All that the user's files say about one function name, without its namespaces."""

    declarations: list[scan.Declaration]
    is_macro: bool = False
    is_unread: bool = False  # It also occurs where the scan cannot tell whether a function is declared.
    other_scopes: frozenset[str] = frozenset()  # The classes and namespace aliases of the files that mention it.


def _last_name(name: str) -> str:
    return name.partition("<")[0].rpartition("::")[2]


def search(entries: Collection[EntryPoint], texts: UserCode, asked: bool) -> dict[str, Found]:
    """`asked` says that these functions were not among the plain ones of the source, and are bound by request."""
    return _search(frozenset(_last_name(entry.name) for entry in entries), texts, asked)


# Cached: every variant of a source gives the same result, and reading CUTLASS is slow.
@functools.lru_cache(maxsize=8)
def _search(names: frozenset[str], texts: UserCode, asked: bool) -> dict[str, Found]:
    declarations: dict[str, list[scan.Declaration]] = {name: [] for name in names}
    macros: set[str] = set()
    unread: set[str] = set()
    scopes: set[str] = set()
    for index, text in enumerate(texts.read()):
        if len(names) <= _FEW_NAMES and not any(_mentions(text, name) for name in names):
            continue
        outline = scan.outline(text)
        macros |= outline.macros & names
        unread |= outline.unread & names
        scopes |= outline.other_scopes
        for item in outline.declarations:
            # Plain functions are bound under their own #if lines, so the compiler has shown that this one is left out.
            is_dead = asked and index < len(texts.sources) and item.defined and not (item.template or item.certain)
            if not is_dead and _last_name(item.name) in names:
                declarations[_last_name(item.name)].append(item)
    other_scopes = frozenset(scopes)
    return {name: Found(declarations[name], name in macros, name in unread, other_scopes) for name in names}


def _mentions(text: bytes, name: str) -> bool:
    word = name.encode()
    return word in text and bool(re.search(rb"\b%s\b" % re.escape(word), text))


def parameters(entry: EntryPoint, types: Sequence[Type], found: dict[str, Found]) -> Sequence[scan.Parameter] | None:
    """As the source declares them, or None if that is in doubt. `types` are the compiler's."""
    name, mentions = entry.name.partition("<")[0].removeprefix("::"), found[_last_name(entry.name)]
    if mentions.is_macro:
        return None
    namesakes = [item for item in mentions.declarations if f"::{item.name}".endswith(f"::{name}")]
    # If S is a class or a namespace alias, a declaration of outer::S::f says nothing about S::f.
    if "::" in name and name.partition("::")[0] in mentions.other_scopes:
        namesakes = [item for item in namesakes if item.name == name]
    is_variant = "<" in entry.name
    fitting = [item for item in namesakes if item.template == is_variant and _fits(item.parameters, types)]
    if entry.overload is not None:
        fitting = [item for item in fitting if _spells(item, entry.overload)] or fitting

    # A declaration that no #if can leave out, with this very name and these very types, is the function's.
    exact = [item for item in fitting if item.name == name]
    is_sure = any(item.certain and (entry.overload is None or _spells(item, entry.overload)) for item in exact)
    if is_sure:
        fitting = exact
    elif mentions.is_unread or any(item.has_directive and item not in fitting for item in namesakes):
        return None
    # A prototype may name the parameters otherwise than its definition. Where a name is not overloaded, they may
    # spell their types otherwise too.
    defined = {(item.name, entry.overload and item.types) for item in fitting if item.defined}
    fitting = [item for item in fitting if item.defined or (item.name, entry.overload and item.types) not in defined]
    namings = {tuple(parameter.name for parameter in item.parameters) for item in fitting}
    return fitting[0].parameters if len(namings) == 1 else None


def _spells(declaration: scan.Declaration, overload: str) -> bool:
    return declaration.types.replace(" ", "") == overload.replace(" ", "")


def _fits(written: Sequence[scan.Parameter], types: Sequence[Type]) -> bool:
    """Whether parameters that are written so could have these types. A typedef could stand for anything."""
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
