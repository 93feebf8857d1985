"""Generates the glue: the C++ that is appended to a user's source so that Python can call its functions.

The glue is a few macro calls per function. The macros are defined in include/kilnjit/detail, and export symbols named
`kilnjit_*`, which `symbols.py` reads from the binary. A *tag* in each symbol's name identifies the function.
"""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit._cpp import glue_c, scan, tokens
from kilnjit._cpp.declaration import Declaration
from kilnjit._cpp.glue_text import BINDING, END, in_namespace, literal, under_conditions
from kilnjit._model import template_args
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.languages import LANGUAGES, is_host
from kilnjit._model.queries import LAYOUT, Query
from kilnjit._model.recipe import Recipe, Source
from kilnjit._system.hashing import digest

if TYPE_CHECKING:
    from kilnjit._system.elf import Elf, ElfSymbol

_IGNORED_WARNINGS = ("deprecated-declarations", "pedantic", "attributes", "ignored-attributes", "ignored-qualifiers")


class Binding(NamedTuple):
    """A request to bind one function."""

    name: str  # The name includes the template arguments, if there are any.
    overload: str | None = None  # The parameter types, if the name is overloaded.
    hint: Declaration | None = None
    problem: str = ""  # Why the function cannot be bound. The glue then records only its name and this text.

    @property
    def word(self) -> str:
        return tokens.base_name(self.name)

    @property
    def conditions(self) -> tuple[str, ...]:
        """Return the #if lines that enclose the function's definition."""
        return self.hint.conditions if self.hint else ()


class GlueSymbols(dict[str, "ElfSymbol"]):
    """The symbols that the glue has put in a binary, by name."""

    def __init__(self, binary: Elf) -> None:
        super().__init__((symbol.name, symbol) for symbol in binary.symbols if symbol.name.startswith("kilnjit_"))
        self.binary = binary

    def value(self, name: str) -> bytes:
        return self.binary.value(self[name])

    def is_set(self, name: str) -> bool:
        return name in self and any(self.value(name))

    def parsed(self, name: str) -> Any:
        """Return the JSON that KILNJIT_TEXT has stored."""
        return json.loads(self.value(name).rstrip(b"\0"))

    def tags(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self if name.startswith(prefix)]


def plain_requests(source: Source, kernels: bool, text: bytes | None = None) -> list[Binding]:
    """Return a Binding for each function that the source seems to define and that needs no template arguments.

    If `text` is given, it is scanned in place of the source's own text.
    """
    defined = [item for item in scan.declarations(text or source.text) if item.defined and not item.member]
    overload_counts = collections.Counter((item.name, item.conditions) for item in defined)
    space = "kernel" if kernels else "host"
    suggestions = [item for item in defined if is_host(source.lang) or item.space.startswith(space)]
    if kernels and not suggestions:
        return [Binding(name) for name in scan.instantiations(source.text)]
    requests = []
    for item in suggestions:
        if item.template or item.name == "main":
            continue
        is_overloaded = overload_counts[item.name, item.conditions] > 1
        requests.append(Binding(item.name, item.types if is_overloaded else None, item))
    return requests


def asked_request(entry: str, source: Source) -> Binding:
    """Return the Binding for a function that the user asked for by name, such as "f<float>(int)"."""
    name, arguments, overload = template_args.split_name(entry)
    hint = next((item for item in scan.declarations(source.text) if item.name == name), None)
    if hint:
        hint = hint._replace(conditions=())
    return Binding(name + arguments, overload, hint)


def symbol_prefix(source: Source) -> str:
    """Return a prefix for this source's glue symbols, so that they cannot clash with another source's."""
    return "s" + digest(os.fsencode(source.path) + source.text)[:8]


def source_of(entry: EntryPoint, recipe: Recipe) -> int:
    """Return the index in `recipe.sources` of the source that defines `entry`."""
    own = (index for index, source in enumerate(recipe.sources) if symbol_prefix(source) in entry.tag)
    return next(own, recipe.entry_source)


def head(source: Source, path: str, requests: Sequence[Binding], kernels: bool) -> str:
    """Return only the glue's #include lines, so that builds with different bindings can share a precompiled header."""
    if source.lang == "c":
        return f'#include "{path}"\n#include <kilnjit/detail/bind_c.h>\n'
    lines = []
    if kernels:
        lines.append("#define KILNJIT_KERNELS")
    lines += ["#include <kilnjit/detail/bind.h>", f'#include "{path}"']
    variants = " ".join(f"{request.name} {request.overload}" for request in requests if "<" in request.name)
    for pattern, header in template_args.HEADERS.items():
        if re.search(pattern, variants):
            lines.append(f"#include <{header}>")
    if "_Float16" in variants:
        lines.append("#include <kilnjit/detail/float16.h>")
    return "".join(f"{line}\n" for line in lines)


def bindings(source: Source, requests: Sequence[Binding], recipe: Recipe | None = None) -> str:
    """Return the lines that follow those of `head` and bind the requested functions."""
    # The end marker is always valid, so a compile error in it means that the source left something open, like a brace.
    if source.lang == "c":
        end_marker = "static inline __attribute__((unused)) void kilnjit_end(void) {}"
    else:
        end_marker = "namespace kilnjit_bind {}"
    lines = [f'#line 1 "{END}"', end_marker]
    if LANGUAGES[source.lang].takes_gcc_pragmas:  # The user's -Werror is meant for the user's code, not for the glue.
        lines += (f'#pragma GCC diagnostic ignored "-W{name}"' for name in _IGNORED_WARNINGS)
    if source.lang != "c":  # Without __GLIBCXX__ or _LIBCPP_VERSION, no standard container has been included.
        lines.append("#if !defined(KILNJIT_KERNELS) && (defined(__GLIBCXX__) || defined(_LIBCPP_VERSION))")
        lines += ["#include <kilnjit/detail/bind_std.h>", "#endif"]
    for_pybind = {request for request in requests if recipe and is_for_pybind(request, recipe)}
    if for_pybind:
        lines.append("#include <kilnjit/detail/bind_torch.h>")
    prefix = symbol_prefix(source)
    for number, request in enumerate(requests):
        tag = f"{prefix}_{number}"
        label = json.dumps([request.name, request.overload, request.problem])  # `symbols.entries` reads it back.
        own_lines = [f'#line 1 "{BINDING}{number}"', f"KILNJIT_TEXT(label_{tag}, {literal(label)})"]
        if not request.problem:
            if request in for_pybind:
                own_lines.append(f"KILNJIT_BIND_TORCH({tag}, ::{request.name})")
            elif source.lang == "c":
                own_lines += glue_c.bind(tag, request.name, request.hint)
            else:
                own_lines += _bind_cpp(tag, request)
        lines += under_conditions(request.conditions, own_lines)
    return "".join(f"{line}\n" for line in lines)


def question(source: Source, query: Query) -> str:
    """Return the lines that follow those of `head` and put the answer to a query into the binary."""
    macro = "KILNJIT_ASK_LAYOUT" if query.kind == LAYOUT else "KILNJIT_ASK_CONSTANT"
    lines = ["#include <kilnjit/detail/query.h>", f'#line 1 "{BINDING}0"', f"{macro}({query.subject})"]
    return bindings(source, []) + "".join(f"{line}\n" for line in lines)


def is_for_pybind(request: Binding, recipe: Recipe) -> bool:
    return bool(recipe.framework and request.hint and request.hint.uses_torch and not request.overload)


def _bind_cpp(tag: str, request: Binding) -> list[str]:
    # `::` selects the user's function, such as `fill`, even after `using namespace std` makes `std::fill` visible.
    name = f"::{request.name}" if request.hint else request.name
    if request.overload is None:
        return [f"KILNJIT_BIND({tag}, {name})"]
    # Repeat the parameter types inside the function's namespace, so that their names resolve as in the source.
    scope = request.hint.scope if request.hint else ()
    alias = f"kilnjit_shape_{tag}"
    qualified_alias = "::".join((*scope, alias))
    return [
        in_namespace(scope, f"using {alias} = void({request.overload});"),
        f"KILNJIT_BIND_OVERLOAD({tag}, {qualified_alias}, {name})",
    ]
