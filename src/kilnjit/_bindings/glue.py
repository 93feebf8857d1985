"""The few generated lines that follow a user's source and bind its functions. The C++ is in kilnjit/detail."""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit._bindings import scan
from kilnjit._recipe import template_args
from kilnjit._recipe.languages import LANGUAGES, is_host
from kilnjit._recipe.recipe import Source
from kilnjit._system.hashing import digest

BINDING = "kilnjit binding "  # With a request's number, the file that its errors are reported in.
END = "end of source"


class Request(NamedTuple):
    """One function to bind."""

    name: str  # With template arguments, if any.
    overload: str | None = None  # Parameter types, where they must pick it from several.
    hint: scan.Declaration | None = None
    problem: str = ""  # Why it is only labelled, not bound.


def wanted(declaration: scan.Declaration, source: Source, kernels: bool) -> bool:
    return is_host(source.lang) or declaration.space.startswith("kernel" if kernels else "host")


def plain_requests(source: Source, kernels: bool, text: bytes | None = None) -> list[Request]:
    """Every function that the source seems to define, and that needs no template arguments."""
    found = [item for item in scan.declarations(text or source.text) if item.defined and not item.member]
    same_name = collections.Counter((item.name, item.conditions) for item in found)
    requests = [
        Request(item.name, item.types if same_name[item.name, item.conditions] > 1 else None, item)
        for item in found
        if not item.template and item.name != "main" and wanted(item, source, kernels)
    ]
    if kernels and not any(wanted(item, source, kernels) for item in found):
        requests += map(Request, scan.instantiations(source.text))
    return requests


def asked_request(entry: str, source: Source) -> Request:
    name, arguments, overload = template_args.split_name(entry)
    hint = next((item for item in scan.declarations(source.text) if item.name == name), None)
    return Request(name + arguments, overload, hint and hint._replace(conditions=()))


def symbol_prefix(source: Source) -> str:
    """Keeps the symbols of one library's objects apart."""
    return "s" + digest(os.fsencode(source.path) + source.text)[:8]


def head(source: Source, path: str, requests: Sequence[Request], kernels: bool) -> str:
    """The includes, which a precompiled header can hold for every variant."""
    if source.lang == "c":
        return f'#include "{path}"\n#include <kilnjit/detail/bind_c.h>\n'
    names = " ".join(f"{request.name} {request.overload}" for request in requests if "<" in request.name)
    headers = [header for pattern, header in template_args.HEADERS.items() if re.search(pattern, names)]
    lines = ["#define KILNJIT_KERNELS"] * kernels + ["#include <kilnjit/detail/bind.h>", f'#include "{path}"']
    return "".join(f"{line}\n" for line in [*lines, *(f"#include <{header}>" for header in headers)])


def bindings(source: Source, requests: Sequence[Request], with_torch: bool = False) -> str:
    # An error on this line means that the source left something open.
    end = (
        "static inline __attribute__((unused)) void kilnjit_end(void) {}"
        if source.lang == "c"
        else "namespace kilnjit_bind {}"
    )
    lines = [f'#line 1 "{END}"', end]
    if LANGUAGES[source.lang].takes_gcc_pragmas:  # The user's -Werror is for the user's code.
        lines += (f'#pragma GCC diagnostic ignored "-W{name}"' for name in ("deprecated-declarations", "pedantic"))
    for_pybind = {item for item in requests if with_torch and item.hint and item.hint.uses_torch and not item.overload}
    lines += ["#include <kilnjit/detail/bind_torch.h>"] * bool(for_pybind)
    prefix = symbol_prefix(source)
    for number, request in enumerate(requests):
        tag, conditions = f"{prefix}_{number}", request.hint.conditions if request.hint else ()
        # kilnjit.ascend.load_lib has only the library to take the parameters' names from.
        names = []
        if request.hint and LANGUAGES[source.lang].embeds_parameter_names:
            names = [item.name for item in request.hint.parameters]
        label = json.dumps([request.name, request.overload, request.problem, *names])
        lines += [*conditions, f'#line 1 "{BINDING}{number}"', f"KILNJIT_LABEL({tag}, {literal(label)})"]
        if request in for_pybind and not request.problem:
            lines.append(f"KILNJIT_BIND_TORCH({tag}, ::{request.name})")
        elif not request.problem:
            lines += _bind_c(tag, request) if source.lang == "c" else _bind(tag, request)
        lines += ["#endif" for line in conditions if line.startswith("#if")]
    return "".join(f"{line}\n" for line in lines)


def literal(text: str) -> str:
    """Any text as a C string."""
    return (
        '"'
        + re.sub(r'[^ -~]|["\\?]', lambda char: "".join(f"\\{byte:03o}" for byte in os.fsencode(char[0])), text)
        + '"'
    )


def _bind(tag: str, request: Request) -> Iterable[str]:
    # `::` keeps the user's `fill` apart from one that `using namespace std` brings in.
    name = f"::{request.name}" if request.hint else request.name
    if request.overload is None:
        return [f"KILNJIT_BIND({tag}, {name})"]
    scope = request.hint.scope if request.hint else ()
    alias = f"using kilnjit_shape_{tag} = void({request.overload});"
    declared = "".join(f"namespace {part} {{ " for part in scope) + alias + " }" * len(scope)
    return [declared, f"KILNJIT_BIND_OVERLOAD({tag}, {'::'.join((*scope, f'kilnjit_shape_{tag}'))}, {name})"]


def _bind_c(tag: str, request: Request) -> Iterable[str]:
    parameters = request.hint.parameters if request.hint else ()
    types = [f"kilnjit_{tag}_{index}" for index in range(len(parameters))]
    # The first bound of an array parameter means nothing, and may name another parameter.
    written = [re.sub(r"^([^\[(]*)\[[^\]]*\]", r"\1[]", parameter.type) for parameter in parameters]
    arguments = ", ".join(f"*({type}*)kj_args[{index}]" for index, type in enumerate(types))
    records = ", ".join(
        f"KILNJIT_RECORD({type}_flat, 0, {literal('=' + text)})" for type, text in zip(types, written, strict=True)
    )
    # A pointer to arrays is checked as a pointer to their elements.
    flat = [re.sub(r"(\(\*[\w ]*\)|\[\])(\[[^\]]*\])+$", "*", text) for text in written]
    result = literal("=" + (request.hint.result if request.hint else ""))
    return [
        *(f"typedef KILNJIT_DECAY({text}) {type};" for type, text in zip(types, written, strict=True)),
        *(f"typedef KILNJIT_DECAY({text}) {type}_flat;" for type, text in zip(types, flat, strict=True)),
        # The compiler would put its own built-in function in place of one of that name, unless a pointer hides it.
        f"#if KILNJIT_HAS_BUILTIN(__builtin_{request.name})",
        f"static __typeof__({request.name})* volatile kilnjit_callee_{tag} = {request.name};",
        "#else",
        f"#define kilnjit_callee_{tag} {request.name}",
        "#endif",
        f"KILNJIT_BIND({tag}, {request.name}, {result}, ({', '.join(types) or 'void'}), ({arguments}), {records})",
    ]
