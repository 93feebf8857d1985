"""The `kilnjit` command. Exit status: 0 done, 1 failed, 2 wrong usage."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from kilnjit._cli import build, cache, captures, deploy, doctor, inspect
from kilnjit._system import package
from kilnjit.errors import ArgumentError, Error

app = typer.Typer(
    name="kilnjit",
    help="Build, cache, replay and ship C++, CUDA and Ascend kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kilnjit {package.VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


app.command()(doctor.doctor)
app.command()(build.build)
app.command()(inspect.inspect)
app.command()(deploy.prebuild)
app.command()(deploy.bundle)
app.command()(captures.replay)
app.command()(captures.export)
app.command()(captures.tune)
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="kilnjit")
    except Error as error:
        print(f"kilnjit: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if type(error) is ArgumentError else 1)
