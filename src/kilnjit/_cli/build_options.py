"""The flags that `kilnjit build` and `kilnjit inspect` share with the options of `load`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from kilnjit._cli.output import repeatable
from kilnjit._recipe import languages

# Each option, its type, its flags and its help.
_OPTIONS: list[tuple[str, Any, tuple[str, ...], str]] = [
    ("lang", str | None, (), f"{languages.listed()}, where the suffix does not say."),
    ("arch", list[str] | None, (), "A device to build for, such as 90, 9.0+PTX, dav-2201 or sim."),
    ("compiler", str | None, (), "auto, nvrtc, nvcc, or a compiler's path."),
    ("std", str | None, (), "The language standard, such as 20."),
    ("include_dirs", list[str] | None, ("-I", "--include-dir"), "A folder of headers."),
    ("defines", list[str] | None, ("-D", "--define"), "A macro, as NAME or NAME=VALUE."),
    ("libraries", list[str] | None, ("-l", "--library"), "A library to link, by name or path."),
    ("flags", list[str] | None, ("--flag",), "A flag for the compiler, as --flag=-O2."),
    ("host_flags", list[str] | None, ("--host-flag",), "A flag for nvcc's host compiler."),
    ("link_flags", list[str] | None, ("--link-flag",), "A flag for the link."),
    ("cutlass", bool, ("--cutlass",), "Add CUTLASS's headers and defines."),
    ("nccl", bool, ("--nccl",), "Add NCCL's headers."),
    ("fast_math", bool, ("--fast-math",), "Trade accuracy for speed."),
    ("lineinfo", bool, ("--lineinfo",), "Add line information for profilers."),
    ("debug", bool, ("--debug",), "Add debug information."),
    ("lto", bool, ("--lto",), "Optimise at link time."),
    ("forbid_spills", bool, ("--forbid-spills",), "Fail if a kernel spills registers."),
    ("forbid_local_memory", bool, ("--forbid-local-memory",), "Fail if a kernel uses local memory."),
    ("keep", str | None, (), "A folder in which to keep the intermediate files."),
    ("timeout", float | None, (), "Seconds after which a compiler is stopped."),
    ("env_prefix", str | None, (), "Also read variables such as PREFIX_CACHE_DIR."),
]


def _option(kind: Any, flags: tuple[str, ...], text: str) -> Any:
    if kind == list[str] | None:
        return repeatable(*flags, help=text)
    return typer.Option(*flags, help=text, show_default=False)


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags above. Those that were used reach it as its `options`."""

    @functools.wraps(command)
    def run(**values: Any) -> None:
        options = {name: value for name, *_ in _OPTIONS if (value := values.pop(name)) not in (None, False, [])}
        if "defines" in options:
            pairs = (text.partition("=") for text in options["defines"])
            options["defines"] = {name: value if equals else None for name, equals, value in pairs}
        command(options=options, **values)

    own = [item for item in inspect.signature(command, eval_str=True).parameters.values() if item.name != "options"]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if kind is bool else None,
            annotation=Annotated[kind, _option(kind, flags, text)],
        )
        for name, kind, flags, text in _OPTIONS
    ]
    run.__dict__["__signature__"] = inspect.Signature([*own, *added])
    run.__annotations__ = {item.name: item.annotation for item in (*own, *added)}
    return run
