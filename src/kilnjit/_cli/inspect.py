"""`kilnjit inspect`."""

from __future__ import annotations

import dataclasses
import os
from typing import Annotated, Any

import typer

from kilnjit._api import library
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.compiled import Compiled
from kilnjit._api.program import Program
from kilnjit._bindings import scan
from kilnjit._cli import captures
from kilnjit._cli.build_options import with_build_options
from kilnjit._cli.output import AsJson, print_json, print_table
from kilnjit._recipe import template_args
from kilnjit.errors import ArgumentError, UnboundError


@with_build_options
def inspect(
    options: dict[str, Any],
    source: Annotated[str, typer.Argument(help="A source file, or a capture's folder.", show_default=False)],
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Functions or kernels, such as 'add<float, 256>'.", show_default="all plain ones"),
    ] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Show the PTX too.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Show the machine code too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a source's signatures and resources, or a capture's call.

    A source needs no GPU with --arch, and a capture needs no device.
    """
    if os.path.isdir(source):
        return captures.show(source, as_json)
    program = library.load(source, **options).kernel()._program
    reports = []
    for name, on_device in [(name, None) for name in names or ()] or _plain_entries(program):
        if on_device is None:
            on_device = _is_kernel(program, name)
        try:
            built = (Kernel if on_device else Function)(program, name).compile()
        except (ArgumentError, UnboundError) as error:
            if names:
                raise
            reports.append({"name": name, "problem": str(error)})
        else:
            reports.append(_report(built, on_device, ptx, sass))
    if as_json:
        return print_json(reports)
    for report in reports:
        _show(report)
    if not reports:
        print(f"{source} has nothing to show without template arguments. Name a variant, as in 'add<float, 256>'.")


def _plain_entries(program: Program) -> list[tuple[str, bool | None]]:
    (text,), has_kernels = program.sources.read(), program.backend.has_kernels
    has_host_code = any(item.defined and item.space == "host" and not item.template for item in scan.declarations(text))
    sides = [True] * has_kernels + [False] * (not has_kernels or (has_host_code and not scan.instantiations(text)))
    return [
        (template_args.join_name(entry.name, "", entry.overload), side)
        for side in sides
        for entry in program.binary(side, 0, (), None, lambda: None).artifact.report.entries
    ]


def _is_kernel(program: Program, name: str) -> bool:
    """In CUDA source, whatever the scan does not show to be a host function."""
    base, (text,) = template_args.split_name(name)[0], program.sources.read()
    spaces = {item.space for item in scan.declarations(text) if item.name == base}
    return program.backend.has_kernels and spaces != {"host"}


def _report(built: Compiled, on_device: bool, ptx: bool, sass: bool) -> dict[str, Any]:
    return {
        **dataclasses.asdict(built.signature),
        "kind": "kernel" if on_device else "function",
        "signature": str(built.signature),
        "resources": built.resources and dataclasses.asdict(built.resources),
        "path": str(built.path),
        "cached": built.cached,
        **({"ptx": built.ptx} if ptx else {}),
        **({"sass": built.sass} if sass else {}),
    }


def _show(report: dict[str, Any]) -> None:
    if "problem" in report:
        return print(f"{report['problem']}\n")
    print(f"{report['kind']} {report['name']}, returns {report['result']}\n{report['path']}\n")
    if parameters := report["parameters"]:
        print_table(("parameter", "type"), ((item["name"] or "-", item["type"]) for item in parameters))
        print()
    if resources := report["resources"]:
        print_table([name.replace("_", " ") for name in resources], [list(resources.values())])
        print()
    for listing in filter(None, (report.get("ptx"), report.get("sass"))):
        print(listing)
