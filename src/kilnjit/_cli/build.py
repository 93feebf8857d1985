"""Implements `kilnjit build`. Also defines the flags for `kilnjit.load`'s options, shared with `kilnjit inspect`."""

from __future__ import annotations

import functools
import inspect
import shlex
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kilnjit._api import build_files
from kilnjit._cli.output import AsJson, argument, print_json, repeatable
from kilnjit._model import languages
from kilnjit._model.recipe import KINDS


def _single(help: str, type: Any = str) -> Any:
    return Annotated[type | None, typer.Option(help=help, show_default=False)]


def _several(*flags: str, help: str) -> Any:
    return Annotated[list[str] | None, repeatable(*flags, help=help)]


def _switch(flag: str, help: str) -> Any:
    return Annotated[bool | None, typer.Option(flag, help=help, show_default=False)]


# Maps each keyword argument of `load` to the annotation that Typer turns into a flag. Every default is None.
_OPTIONS = {
    "lang": _single(f"The language, if the file extension does not show it: {languages.listed()}."),
    "arch": _several(help="An architecture to build for, such as 90, 9.0+PTX, dav-2201 or sim."),
    "compiler": _single("auto, nvrtc, nvcc, or a compiler's path."),
    "std": _single("The language standard, such as 20."),
    "include_dirs": _several("-I", "--include-dir", help="A folder of headers."),
    "defines": _several("-D", "--define", help="A macro, as NAME or NAME=VALUE."),
    "libraries": _several("-l", "--library", help="A library to link, by name or path."),
    "flags": _several("--flag", help="A flag for the compiler, as --flag=-O2."),
    "host_flags": _several("--host-flag", help="A flag for nvcc's host compiler."),
    "link_flags": _several("--link-flag", help="A flag for the linker."),
    "cutlass": _switch("--cutlass", "Add CUTLASS's headers and defines."),
    "nccl": _switch("--nccl", "Add NCCL's headers."),
    "fast_math": _switch("--fast-math", "Trade accuracy for speed."),
    "lineinfo": _switch("--lineinfo", "Add line information for profilers."),
    "debug": _switch("--debug", "Add debug information."),
    "lto": _switch("--lto", "Optimise at link time."),
    "forbid_spills": _switch("--forbid-spills", "Fail if a kernel spills registers."),
    "forbid_local_memory": _switch("--forbid-local-memory", "Fail if a kernel uses local memory."),
    "keep": _single("A folder in which to keep the intermediate files."),
    "timeout": _single("Seconds after which a compiler is stopped.", float),
    "env_prefix": _single("A prefix of more environment variables to read. With DG_JIT, DG_JIT_CACHE_DIR is read."),
}


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags in `_OPTIONS` to a command. The flags that the user gave are passed as the dict `options`."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        given = {name: values.pop(name) for name in _OPTIONS}
        options = {name: value for name, value in given.items() if value not in (None, False, [])}
        if "defines" in options:
            options["defines"] = dict(map(_parse_define, options["defines"]))
        command(options=options, **values)

    # Typer learns a command's flags from its signature and annotations.
    own_parameters = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [parameter for parameter in own_parameters if parameter.name != "options"]
    for name, annotation in _OPTIONS.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parse_define(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    return name, (value if equals else None)


@with_build_options
def build(
    options: dict[str, Any],
    sources: Annotated[list[str], argument("The source files.")],
    output: Annotated[str | None, typer.Option("-o", "--output", help="The file to write.", show_default=False)] = None,
    kind: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(KINDS)}.", show_default="by the output's extension")
    ] = None,
    print_command: Annotated[
        bool, typer.Option("--print-command", help="Print the compiler command and build nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Build a file for other programs to use: an object file, shared library, executable, cubin or PTX."""
    if print_command:
        command = build_files.compile_command(sources, kind, output, **options)
        if as_json:
            print_json(command)
        else:
            print(shlex.join(command))
        return
    built = build_files.build(sources, kind, output, **options)
    if as_json:
        print_json({**vars(built), "path": str(built.path)})
    else:
        print(built.path)
