"""Implements `kilnjit inspect`, which shows the entry points of a source, the call in a capture, or a bundle."""

from __future__ import annotations

import dataclasses
import os
import zipfile
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from kilnjit._api import library
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.compiled import Compiled
from kilnjit._api.program import Program
from kilnjit._cli import captures, deploy
from kilnjit._cli.build import with_build_options
from kilnjit._cli.output import AsJson, argument, print_json, print_table
from kilnjit._cpp import scan
from kilnjit._model import template_args
from kilnjit.errors import ArgumentError, UnboundError


@with_build_options
def inspect(
    options: dict[str, Any],
    source: Annotated[str, argument("A source file, a capture's folder, or a bundle.")],
    names: Annotated[
        list[str] | None, argument("Functions or kernels, such as 'add<float, 256>'.", show_default="all non-templates")
    ] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Show the PTX too.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Show the machine code too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a source file's signatures and kernel resource usage, a captured call, or the binaries in a bundle.

    With --arch, inspecting a source file needs no GPU. For a bundle, --arch lists the binaries that the given
    architecture cannot run, and exits with 1 if there are any.
    """
    if os.path.isdir(source):
        captures.show(source, as_json)
        return
    if zipfile.is_zipfile(source) or source.endswith(".kjb"):
        deploy.show(source, options.get("arch", []), as_json)
        return
    program = library.load(source, **options).kernel()._program
    entries = _named_entries(program, names) if names else _plain_entries(program)
    reports = []
    for name, on_device in entries:
        callable_class = Kernel if on_device else Function
        try:
            built = callable_class(program, name).compile()
        except (ArgumentError, UnboundError) as error:
            if names:
                raise
            reports.append({"name": name, "problem": str(error)})
        else:
            reports.append(_report(built, on_device, ptx, sass))
    if as_json:
        print_json(reports)
        return
    for report in reports:
        _print_report(report)
    if not reports:
        print(f"{source} has nothing to show without template arguments. Give some, as in 'add<float, 256>'.")


def _named_entries(program: Program, names: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each name, and whether it is a kernel.

    In a language that has kernels, a name counts as a kernel unless the source's text declares it as a host function.
    """
    (text,) = program.sources.read()
    for name in names:
        base_name, _, _ = template_args.split_name(name)
        spaces = {item.space for item in scan.declarations(text) if item.name == base_name}
        yield name, program.backend.has_kernels and spaces != {"host"}


def _plain_entries(program: Program) -> list[tuple[str, bool]]:
    """Return the name of each entry point that needs no template arguments, and whether it is a kernel."""
    (text,) = program.sources.read()
    if not program.backend.has_kernels:
        return _entries_of_build(program, on_device=False)
    entries = _entries_of_build(program, on_device=True)
    has_host_code = any(item.defined and item.space == "host" and not item.template for item in scan.declarations(text))
    if has_host_code and not scan.instantiations(text):
        entries += _entries_of_build(program, on_device=False)
    return entries


def _entries_of_build(program: Program, on_device: bool) -> list[tuple[str, bool]]:
    entries = program.binary(on_device, 0, (), None).artifact.report.entries
    return [(template_args.join_name(entry.name, "", entry.overload), on_device) for entry in entries]


def _report(built: Compiled, on_device: bool, ptx: bool, sass: bool) -> dict[str, Any]:
    report = {
        **dataclasses.asdict(built.signature),
        "kind": "kernel" if on_device else "function",
        "signature": str(built.signature),
        "resources": dataclasses.asdict(built.resources) if built.resources else None,
        "path": str(built.path),
        "cached": built.cached,
    }
    if ptx:
        report["ptx"] = built.ptx
    if sass:
        report["sass"] = built.sass
    return report


def _print_report(report: dict[str, Any]) -> None:
    if "problem" in report:
        print(f"{report['problem']}\n")
        return
    print(f"{report['kind']} {report['name']}, returns {report['result']}\n{report['path']}\n")
    if parameters := report["parameters"]:
        print_table(("parameter", "type"), ((item["name"] or "-", item["type"]) for item in parameters))
        print()
    if resources := report["resources"]:
        print_table([name.replace("_", " ") for name in resources], [list(resources.values())])
        print()
    for key in ("ptx", "sass"):
        if listing := report.get(key):
            print(listing)
