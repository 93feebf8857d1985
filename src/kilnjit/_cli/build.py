"""Implements `kilnjit build`, which compiles sources into a file for other programs."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

import typer

from kilnjit._api import build_files
from kilnjit._cli.build_options import with_build_options
from kilnjit._cli.output import AsJson, print_json
from kilnjit._model.recipe import KINDS


@with_build_options
def build(
    options: dict[str, Any],
    sources: Annotated[list[str], typer.Argument(help="The source files.", show_default=False)],
    output: Annotated[str | None, typer.Option("-o", "--output", help="The file to write.", show_default=False)] = None,
    kind: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(KINDS)}.", show_default="by the output's suffix")
    ] = None,
    print_command: Annotated[
        bool, typer.Option("--print-command", help="Print the command and build nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Build a file for other programs. It may be an object, shared library, executable, cubin or PTX."""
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
