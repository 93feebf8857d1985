"""Describes a function or a kernel for `help` and `inspect.signature`.

Tools such as IDEs inspect every callable, so this module never runs the compiler. It scans the source's tokens instead.
"""

from __future__ import annotations

import inspect
import keyword

from kilnjit._api import prototypes
from kilnjit._api.program import Program
from kilnjit._api.prototypes import CppText, Prototype
from kilnjit._model.signature import is_stream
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


def signature(program: Program, name: str | None, on_device: bool) -> inspect.Signature:
    """Return the signature. If the scan does not find exactly one declaration, fall back to `*args, **kwargs`."""
    found = _find(program, name)
    keywords = _LAUNCH_KEYWORDS if on_device else {}
    launch = [_Parameter(name, _Parameter.KEYWORD_ONLY, default=default) for name, default in keywords.items()]
    if len(found) == 1:
        return inspect.Signature([*_parameters(found[0], on_device), *launch])
    args = _Parameter("args", _Parameter.VAR_POSITIONAL)
    kwargs = _Parameter("kwargs", _Parameter.VAR_KEYWORD)
    return inspect.Signature([args, *launch, kwargs])


def docstring(program: Program, name: str | None, on_device: bool) -> str:
    lines = []
    for prototype in _find(program, name):
        parameters = []
        for position, parameter in enumerate(prototype.parameters):
            default = f" = {prototype.defaults[position]}" if position in prototype.defaults else ""
            parameters.append(f"{parameter.type} {parameter.name or ''}".rstrip() + default)
        lines.append(f"{prototype.result} {prototype.name}({', '.join(parameters)})")
    if on_device:
        usage = "Call it with its arguments, plus grid= and block=. The other launch keywords are optional."
    else:
        usage = "Call it with its arguments, by position or by name."
    kind = "kernel" if on_device else "function"
    return "\n".join([*lines, "", f"This is a {kind} of {program.sources.label}.", usage]).lstrip()


def _find(program: Program, name: str | None) -> list[Prototype]:
    try:
        return prototypes.find(program.sources, program.options, name or program.only_template())
    except Error:
        return []


def _parameters(prototype: Prototype, on_device: bool) -> list[inspect.Parameter]:
    cpp_parameters = prototype.parameters
    names = [parameter.name or f"arg{position}" for position, parameter in enumerate(cpp_parameters)]
    is_taken = [keyword.iskeyword(name) or (on_device and name in _LAUNCH_KEYWORDS) for name in names]
    # A parameter that is unnamed, or has a reserved name, is positional-only. So every earlier parameter must be too.
    unnamed = [
        position for position, parameter in enumerate(cpp_parameters) if is_taken[position] or not parameter.name
    ]
    parameters: list[inspect.Parameter] = []
    may_be_left_out = True
    for position in reversed(range(len(names))):
        type = cpp_parameters[position].type
        default: object = _REQUIRED
        if may_be_left_out and is_stream(type, None):
            default = None
        elif may_be_left_out and position in prototype.defaults:
            default = prototypes.python_value(prototype.defaults[position])
        may_be_left_out = default is not _REQUIRED
        is_positional = position <= max(unnamed, default=-1)
        kind = _Parameter.POSITIONAL_ONLY if is_positional else _Parameter.POSITIONAL_OR_KEYWORD
        name = names[position] + "_" * is_taken[position]
        parameters.insert(0, _Parameter(name, kind, default=default, annotation=CppText(type)))
    return parameters
