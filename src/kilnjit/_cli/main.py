"""Assembles the `kilnjit` command. It exits with 0 on success, 1 on failure, and 2 on wrong usage."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from kilnjit._cli import build, cache, captures, deploy, doctor, inspect, packages, run
from kilnjit._cli.output import print_json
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
def _global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


app.command()(doctor.doctor)
app.command()(build.build)
app.command()(inspect.inspect)
# Parsing stops at the script's name, so that the options after it belong to the script.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command(context_settings={"ignore_unknown_options": True})(packages.install)
app.command(context_settings={"allow_interspersed_args": False})(packages.cc)
app.command()(deploy.prebuild)
app.command()(deploy.bundle)
app.command()(captures.check)
app.command()(captures.replay)
app.command()(captures.export)
app.command()(captures.tune)
app.add_typer(cache.app, name="cache")


def main() -> None:
    try:
        app(prog_name="kilnjit")
    except Error as error:
        print(f"kilnjit: {error}", file=sys.stderr)
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
        if "--json" in sys.argv[1:]:
            print_json({"ok": False, "error": type(error).__name__, "message": str(error)})
        is_wrong_usage = type(error) is ArgumentError  # Subclasses of ArgumentError count as failures.
        sys.exit(2 if is_wrong_usage else 1)
