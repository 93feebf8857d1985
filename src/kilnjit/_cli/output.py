"""Prints tables for people and JSON for programs, and defines the flags that several subcommands share."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_PIPE_WIDTH = 10_000  # When output is piped, do not wrap rows, so that grep works.


def argument(help: str, show_default: bool | str = False) -> Any:
    return typer.Argument(help=help, show_default=show_default)


def repeatable(*flags: str, help: str, metavar: str = "TEXT", show_default: bool | str = False) -> Any:
    return typer.Option(*flags, help=f"{help} It can be repeated.", metavar=metavar, show_default=show_default)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as rendered:
        console.print(table)
    print("\n".join(line.rstrip() for line in rendered.get().splitlines()))


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _printable(cell: object) -> str:
    """Return a cell as text. Characters that UTF-8 cannot encode, as in a non-UTF-8 path, become `?`."""
    return str(cell).encode(errors="replace").decode()
