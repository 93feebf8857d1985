"""Describes a function or a kernel for `help` and `inspect.signature`.

Many tools ask every callable for these, so they come from the scan of the source, and nothing is compiled for them.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import keyword
import re
from typing import NamedTuple

from kilnjit._api.program import Program
from kilnjit._bindings import defaults, include_scan
from kilnjit._bindings.declaration import Declaration
from kilnjit._bindings.glue import Request
from kilnjit._build import make_recipe
from kilnjit._recipe import template_args
from kilnjit._system import settings
from kilnjit.errors import Error

_Parameter = inspect.Parameter
_REQUIRED = _Parameter.empty
_LAUNCH_KEYWORDS = {
    "grid": _REQUIRED,
    "block": _REQUIRED,
    "smem": 0,
    "stream": None,
    "cluster": None,
    "cooperative": False,
    "pdl": False,
}
_CPP_LITERALS = {"true": True, "false": False, "nullptr": None, "NULL": None}
_NUMBER_WITH_SUFFIX = r"(-?[\d.]+(?:e[-+]?\d+)?)[fFuUlL]*"  # This matches "1e-6f", and captures "1e-6".


class _Cpp(str):
    """C++ text, which a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


class _Declared(NamedTuple):
    declaration: Declaration
    defaults: dict[int, str]


def signature(program: Program, name: str | None, on_device: bool) -> inspect.Signature:
    """Return the signature. If the scan cannot tell which declaration is meant, it takes any arguments."""
    found = _find(program, name)
    if len(found) == 1:
        parameters = _parameters(found[0], on_device)
    else:
        parameters = [_Parameter("args", _Parameter.VAR_POSITIONAL)]
    if on_device:
        keywords = _LAUNCH_KEYWORDS.items()
        parameters += [_Parameter(name, _Parameter.KEYWORD_ONLY, default=default) for name, default in keywords]
    if len(found) != 1:
        parameters.append(_Parameter("kwargs", _Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def docstring(program: Program, name: str | None, on_device: bool) -> str:
    lines = []
    for declaration, written_defaults in _find(program, name):
        parameters = []
        for position, parameter in enumerate(declaration.parameters):
            default = f" = {written_defaults[position]}" if position in written_defaults else ""
            parameters.append(f"{parameter.type} {parameter.name or ''}".rstrip() + default)
        lines.append(f"{declaration.result} {declaration.name}({', '.join(parameters)})")
    if on_device:
        usage = "Call it with its arguments, grid= and block=. The other launch keywords are optional."
    else:
        usage = "Call it with its arguments, by position or by name."
    kind = "kernel" if on_device else "function"
    return "\n".join([*lines, "", f"This is a {kind} of {program.sources.label}.", usage]).lstrip()


def _find(program: Program, name: str | None) -> list[_Declared]:
    """Return one declaration for each overload that the name may mean."""
    try:
        base, arguments, overload = template_args.split_name(name or program.only_template())
        texts = _nearest_texts(program)
    except Error:
        return []
    found = [item for _, item in defaults.declarations_of(base, texts)]
    found = [item for item in found if item.template or not arguments]
    if overload is not None:
        found = [item for item in found if item.types.replace(" ", "") == overload.replace(" ", "")]
    # A definition names the parameters, so it wins over a prototype with the same types.
    by_types = {item.types: item for item in sorted(found, key=lambda item: item.defined)}
    definitions = [item for item in by_types.values() if item.defined]
    described = []
    for item in definitions or by_types.values():
        request = Request(base + "<>" * item.template, item.types)
        written = {default.position: default.text for default in defaults.of_request(request, texts)}
        described.append(_Declared(item, written))
    return described


def _nearest_texts(program: Program) -> list[bytes]:
    sources = program.sources
    environment = settings.read()
    options = program.options.under(environment)._replace(lineinfo=False, debug=False)
    recipe = make_recipe.from_sources("object", sources.origins, sources.peek(), options, environment, ())
    return [text for source in recipe.sources for text in include_scan.nearest_texts(recipe, source)]


def _parameters(declared: _Declared, on_device: bool) -> list[inspect.Parameter]:
    cpp_parameters = declared.declaration.parameters
    names = [parameter.name or f"arg{position}" for position, parameter in enumerate(cpp_parameters)]
    is_taken = [keyword.iskeyword(name) or (on_device and name in _LAUNCH_KEYWORDS) for name in names]
    # A parameter with no name that Python can use is passed by position, and so are all those before it.
    unnamed = [
        position for position, parameter in enumerate(cpp_parameters) if is_taken[position] or not parameter.name
    ]
    parameters: list[inspect.Parameter] = []
    may_be_left_out = True
    for position in reversed(range(len(names))):
        type = cpp_parameters[position].type
        default: object = _REQUIRED
        if may_be_left_out and re.search(r"\b(cudaStream_t|CUstream)$", type):
            default = None
        elif may_be_left_out and position in declared.defaults:
            default = _python_value(declared.defaults[position])
        may_be_left_out = default is not _REQUIRED
        is_positional = position <= max(unnamed, default=-1)
        kind = _Parameter.POSITIONAL_ONLY if is_positional else _Parameter.POSITIONAL_OR_KEYWORD
        name = names[position] + "_" * is_taken[position]
        parameters.insert(0, _Parameter(name, kind, default=default, annotation=_Cpp(type)))
    return parameters


def _python_value(text: str) -> object:
    """Return a literal's value, and any other expression as its text."""
    if text in _CPP_LITERALS:
        return _CPP_LITERALS[text]
    if number := re.fullmatch(_NUMBER_WITH_SUFFIX, text):
        with contextlib.suppress(SyntaxError):
            return ast.literal_eval(number[1])
    return _Cpp(text)
