"""Gives `kilnjit build` and `kilnjit inspect` command-line flags for the options of `load`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from kilnjit._cli.output import repeatable
from kilnjit._model import languages


class _Option(NamedTuple):
    name: str  # The keyword of `load`.
    type: Any
    flags: tuple[str, ...]  # If there are none, Typer derives a flag from the name.
    help: str


_OPTIONS = [
    _Option("lang", str | None, (), f"{languages.listed()}, where the suffix does not say."),
    _Option("arch", list[str] | None, (), "A device to build for, such as 90, 9.0+PTX, dav-2201 or sim."),
    _Option("compiler", str | None, (), "auto, nvrtc, nvcc, or a compiler's path."),
    _Option("std", str | None, (), "The language standard, such as 20."),
    _Option("include_dirs", list[str] | None, ("-I", "--include-dir"), "A folder of headers."),
    _Option("defines", list[str] | None, ("-D", "--define"), "A macro, as NAME or NAME=VALUE."),
    _Option("libraries", list[str] | None, ("-l", "--library"), "A library to link, by name or path."),
    _Option("flags", list[str] | None, ("--flag",), "A flag for the compiler, as --flag=-O2."),
    _Option("host_flags", list[str] | None, ("--host-flag",), "A flag for nvcc's host compiler."),
    _Option("link_flags", list[str] | None, ("--link-flag",), "A flag for the link."),
    _Option("cutlass", bool, ("--cutlass",), "Add CUTLASS's headers and defines."),
    _Option("nccl", bool, ("--nccl",), "Add NCCL's headers."),
    _Option("fast_math", bool, ("--fast-math",), "Trade accuracy for speed."),
    _Option("lineinfo", bool, ("--lineinfo",), "Add line information for profilers."),
    _Option("debug", bool, ("--debug",), "Add debug information."),
    _Option("lto", bool, ("--lto",), "Optimise at link time."),
    _Option("forbid_spills", bool, ("--forbid-spills",), "Fail if a kernel spills registers."),
    _Option("forbid_local_memory", bool, ("--forbid-local-memory",), "Fail if a kernel uses local memory."),
    _Option("keep", str | None, (), "A folder in which to keep the intermediate files."),
    _Option("timeout", float | None, (), "Seconds after which a compiler is stopped."),
    _Option("env_prefix", str | None, (), "Also read variables such as PREFIX_CACHE_DIR."),
]


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags above to a command. It receives those that were used in its `options` parameter, as a dict."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        options = {}
        for option in _OPTIONS:
            value = values.pop(option.name)
            if value not in (None, False, []):
                options[option.name] = value
        if "defines" in options:
            options["defines"] = dict(map(_parse_define, options["defines"]))
        command(options=options, **values)

    # Typer learns a command's flags from its signature and annotations.
    own_parameters = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [parameter for parameter in own_parameters if parameter.name != "options"]
    parameters += map(_parameter_for, _OPTIONS)
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parse_define(text: str) -> tuple[str, str | None]:
    """Split NAME=VALUE. A bare NAME has the value None."""
    name, equals, value = text.partition("=")
    return name, (value if equals else None)


def _parameter_for(option: _Option) -> inspect.Parameter:
    is_repeatable = option.type == (list[str] | None)
    if is_repeatable:
        typer_option = repeatable(*option.flags, help=option.help)
    else:
        typer_option = typer.Option(*option.flags, help=option.help, show_default=False)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if option.type is bool else None,
        annotation=Annotated[option.type, typer_option],
    )
