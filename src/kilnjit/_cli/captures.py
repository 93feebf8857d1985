"""`kilnjit replay`, `export` and `tune`, and `kilnjit inspect` for a capture."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import statistics
import sys
from typing import Annotated, Any

import typer

from kilnjit._capture import folder as capture_folder
from kilnjit._cli.output import AsJson, print_json, print_table, repeatable, size_text
from kilnjit._formats import json_codec
from kilnjit._formats.capture import Manifest
from kilnjit._formats.text_files import read_text
from kilnjit._recipe import template_args
from kilnjit._replay import rebuild
from kilnjit._replay.export import export as export_capture
from kilnjit._replay.replay import replay as replay_capture
from kilnjit._tune.tune import tune as tune_capture
from kilnjit.errors import ArgumentError

Folder = Annotated[str, typer.Argument(help="A capture's folder.", show_default=False)]
Device = Annotated[int, typer.Option(help="The index of the device to run on.", min=0)]


def replay(
    folder: Folder,
    device: Device = 0,
    rtol: Annotated[float, typer.Option(help="The relative tolerance for floats.", min=0)] = 0.0,
    atol: Annotated[
        float, typer.Option(help="The absolute tolerance. With neither, the bits must match.", min=0)
    ] = 0.0,
    repeat: Annotated[int, typer.Option(help="Time this many calls, each from the same inputs.", min=0)] = 0,
    output: Annotated[str | None, typer.Option(help="A folder in which to write the outputs.")] = None,
    source: Annotated[str | None, typer.Option(help="An edited source to try on the same data.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which it is stopped.")] = 3600.0,
    as_json: AsJson = False,
) -> None:
    """Make a captured call again, and compare its outputs. A mismatch, a failed launch or a crash exits with 1."""
    numbers = {"device": device, "rtol": rtol, "atol": atol, "repeat": repeat, "timeout": timeout}
    found = replay_capture(folder, output=output, source=source, **numbers)  # type: ignore[arg-type]
    if as_json:
        print_json({**dataclasses.asdict(found), "ok": found.ok, "output": found.output and str(found.output)})
        raise typer.Exit(not found)
    print(found.log, end="", file=sys.stderr)
    print(
        found.signature + (", built again" if found.rebuilt else ""),
        *(f"note: {note}" for note in found.notes),
        sep="\n",
    )
    if found.seconds:
        times = (f"{value(found.seconds) * 1e6:.1f} us" for value in (statistics.median, min, max))
        print("{} calls: median {}, from {} to {}".format(len(found.seconds), *times))
    if found.output and not found.error:
        print(f"the outputs are in {found.output}")
    passed = "OK: all outputs match" if found.compared else "OK: it ran, but no outputs were recorded"
    print(
        *found.differences,
        f"FAILED: {found.error}" if found.error else "MISMATCH" if found.differences else passed,
        sep="\n",
    )
    raise typer.Exit(not found)


def export(
    folder: Folder,
    output: Annotated[str, typer.Argument(help="A new folder.", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Write a capture as a C++ program with a Makefile. It runs and checks the call with no Python."""
    export_capture(os.path.abspath(folder), path := os.path.abspath(output))
    print_json({"path": path}) if as_json else print(f"In {output}, `make run` builds and runs ./replay.")


def tune(
    folder: Folder,
    candidates: Annotated[
        str | None,
        typer.Argument(help="A JSON file with a list of candidates, as kilnjit.tune takes.", show_default=False),
    ] = None,
    template: Annotated[list[str] | None, repeatable(help="Template arguments to try, such as 'float, 128'.")] = None,
    define: Annotated[list[str] | None, repeatable("-D", "--define", help="Values to try, as NAME=1,2,4.")] = None,
    block: Annotated[list[int] | None, repeatable(help="A block size to try.", metavar="N")] = None,
    grid: Annotated[list[int] | None, repeatable(help="A grid size to try.", metavar="N")] = None,
    source: Annotated[str | None, typer.Option(help="An edited source, in place of the captured one.")] = None,
    device: Device = 0,
    rtol: Annotated[float | None, typer.Option(help="The relative tolerance.", show_default="by dtype")] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute tolerance.", show_default="by dtype")] = None,
    repeat: Annotated[int, typer.Option(help="Timed calls for each candidate.", min=1)] = 10,
    again: Annotated[bool, typer.Option("--again", help="Measure, even if a choice is stored.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rank candidates on a capture. Those that disagree with the first are dropped. Options combine in every way."""
    manifest = capture_folder.read(folder := os.path.abspath(folder))
    axes: list[list[dict[str, Any]]] = [
        [{name: value} for value in values]
        for name, values in (("template", template), ("block", block), ("grid", grid))
        if values
    ]
    for name, equals, values in (text.partition("=") for text in define or ()):
        axes.append([{"defines": {name: value if equals else None}} for value in values.split(",")])
    if candidates:
        axes.insert(0, _read_candidates(candidates))
    if not axes:
        raise ArgumentError("there is nothing to try. Give a file of candidates, or --template, -D, --block or --grid.")
    entrants = [_merged(parts) for parts in itertools.product(*axes)]
    base, arguments, overload = template_args.split_name(manifest.name)
    if any("template" in item for item in entrants):
        entrants = [{"template": arguments[1:-1], **item} for item in entrants]
        arguments = ""
    # A call that has a target and yet ran on the host was simulated, so its candidates must be too.
    arch = ";".join(manifest.recipe.target) if manifest.recipe and manifest.target == "host" else ""
    function = rebuild.callable_of(
        folder, manifest, arch, source and os.path.abspath(source), template_args.join_name(base, arguments, overload)
    )
    tuned = tune_capture(
        function, entrants, capture=folder, rtol=rtol, atol=atol, repeat=repeat, device=device, quiet=True, again=again
    )
    if as_json:
        return print_json(
            {"winner": tuned.candidate, "cached": tuned.cached, "trials": [*map(dataclasses.asdict, tuned.trials)]}
        )
    print(tuned, *["This choice was stored earlier: nothing was measured. --again measures."] * tuned.cached, sep="\n")


def _read_candidates(path: str) -> list[dict[str, Any]]:
    try:
        found = json.loads(read_text(path))
    except ValueError as error:
        raise ArgumentError(f"{path} is not JSON: {error}.") from None
    if not (isinstance(found, list) and found and all(isinstance(item, dict) for item in found)):
        raise ArgumentError(f'{path} must hold a list of candidates, such as [{{"template": [128], "block": 128}}].')
    return found


def _merged(parts: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    defines = {name: value for part in parts for name, value in part.get("defines", {}).items()}
    return {name: value for part in parts for name, value in part.items()} | ({"defines": defines} if defines else {})


def show(folder: str, as_json: bool) -> None:
    manifest = capture_folder.read(folder)
    if as_json:
        return print_json(json_codec.dump(manifest))
    origin = f"from Triton-Ascend, {manifest.device}" if manifest.target == "triton" else f"on {manifest.device}"
    print(f"{manifest.signature}\ncaptured {origin}; {size_text(sum(blob.size for blob in manifest.blobs()))}")
    if manifest.target != "triton":
        print(
            {"unfinished": "the call never returned"}.get(manifest.outcome, f"it {manifest.outcome}")
            + (f": {manifest.returned}" if manifest.returned else "")
        )
    if manifest.launch:
        print(", ".join(f"{name} {value}" for name, value in manifest.launch._asdict().items() if value))
    print()
    print_table(("argument", "type", "value"), _rows(manifest))
    print(*(f"note: {note}\n" for note in manifest.notes), sep="", end="")


def _rows(manifest: Manifest) -> list[tuple[str, str, str]]:
    arrays = {
        view.name: f"{view.dtype} {[*view.shape]}, strides {[*view.strides]}, at {view.offset} in region {view.region}"
        for view in manifest.views
    }
    return [(item.name, item.type, arrays.get(item.name, item.shown)) for item in manifest.arguments if item.name]
