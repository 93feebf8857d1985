"""`kilnjit build`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

import typer

from kilnjit import outputs
from kilnjit.cli.building import with_build_options
from kilnjit.cli.output import AsJson, print_json
from kilnjit.recipe import KINDS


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
        command = outputs.compile_command(sources, kind, output, **options)
        return print_json(command) if as_json else print(shlex.join(command))
    built = outputs.build(sources, kind, output, **options)
    return print_json({**vars(built), "path": str(built.path)}) if as_json else print(built.path)
