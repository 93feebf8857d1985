"""Implements the subcommands for a capture, which is a saved call: `check`, `replay`, `export`, `tune`, `inspect`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import statistics
import sys
from typing import Annotated, Any

import typer

from kilnjit._cli.output import AsJson, argument, print_json, print_table, repeatable, size_text
from kilnjit._model import template_args
from kilnjit._model.formats import json_data
from kilnjit._model.formats.capture import Manifest
from kilnjit._model.formats.text_files import read_text
from kilnjit._sandbox import rebuild
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.check import sanitizer
from kilnjit._sandbox.check.check import check_capture
from kilnjit._sandbox.replay.export import export as export_capture
from kilnjit._sandbox.replay.replay import Replayed
from kilnjit._sandbox.replay.replay import replay as replay_capture
from kilnjit._tune.tune import tune as tune_capture
from kilnjit.errors import ArgumentError

Folder = Annotated[str, argument("The folder of a capture (a saved call).")]
Device = Annotated[int, typer.Option(help="The index of the device to run on.", min=0)]


def check(
    folder: Folder,
    device: Device = 0,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Also have compute-sanitizer name the source line. This needs a GPU.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds after which the call counts as hung.", show_default="10", min=0.001)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a captured call with memory checks, and say which argument it misuses. Exits with 1 on any finding."""
    folder = os.path.abspath(folder)
    checked = check_capture(folder, device, timeout)
    report = sanitizer.run(folder, capture_folder.read(folder), device, checked) if sanitize else None
    if as_json:
        print_json({**json.loads(checked.json()), "sanitizer": report})
    elif report is None:
        print(checked)
    else:
        print(dataclasses.replace(checked, advice=""), report, sep="\n\n")
    if not checked:
        raise typer.Exit(1)


def replay(
    folder: Folder,
    device: Device = 0,
    rtol: Annotated[float, typer.Option(help="The relative tolerance for floats.", min=0)] = 0.0,
    atol: Annotated[
        float, typer.Option(help="The absolute tolerance. If --rtol and --atol are 0, the bits must match.", min=0)
    ] = 0.0,
    repeat: Annotated[int, typer.Option(help="Time this many calls, each from the same inputs.", min=0)] = 0,
    output: Annotated[str | None, typer.Option(help="A folder in which to write the outputs.")] = None,
    source: Annotated[str | None, typer.Option(help="An edited source file to run on the captured data.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which the call is stopped.")] = 3600.0,
    as_json: AsJson = False,
) -> None:
    """Rerun a captured call, and compare with its saved outputs. Exits with 1 on a mismatch, failed launch or crash."""
    replayed = replay_capture(
        folder, device=device, rtol=rtol, atol=atol, repeat=repeat, output=output, source=source, timeout=timeout
    )
    if as_json:
        output_folder = str(replayed.output) if replayed.output else None
        print_json({**dataclasses.asdict(replayed), "ok": replayed.ok, "output": output_folder})
    else:
        _print_replay(replayed)
    if not replayed.ok:
        raise typer.Exit(1)


def export(
    folder: Folder,
    output: Annotated[str, argument("The folder to create for the program.")],
    as_json: AsJson = False,
) -> None:
    """Write a capture as a C++ program with a Makefile. The program runs and checks the call without Python."""
    output_path = os.path.abspath(output)
    export_capture(os.path.abspath(folder), output_path)
    if as_json:
        print_json({"path": output_path})
    else:
        print(f"In {output}, `make run` builds and runs ./replay.")


def tune(
    folder: Folder,
    candidates: Annotated[str | None, argument("A JSON file with a list of candidates, as kilnjit.tune takes.")] = None,
    template: Annotated[list[str] | None, repeatable(help="Template arguments to try, such as 'float, 128'.")] = None,
    define: Annotated[list[str] | None, repeatable("-D", "--define", help="Values to try, as NAME=1,2,4.")] = None,
    block: Annotated[list[int] | None, repeatable(help="A block size to try.", metavar="N")] = None,
    grid: Annotated[list[int] | None, repeatable(help="A grid size to try.", metavar="N")] = None,
    source: Annotated[str | None, typer.Option(help="An edited source, in place of the captured one.")] = None,
    device: Device = 0,
    rtol: Annotated[float | None, typer.Option(help="The relative tolerance.", show_default="by dtype")] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute tolerance.", show_default="by dtype")] = None,
    trust_first: Annotated[
        bool, typer.Option("--trust-first", help="Treat the first candidate as correct, even if all others disagree.")
    ] = False,
    repeat: Annotated[int, typer.Option(help="Timed calls for each candidate.", min=1)] = 10,
    again: Annotated[bool, typer.Option("--again", help="Measure again, even if a winner is cached.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time every combination of the given values on a captured call. Drops any whose outputs differ from the first."""
    folder = os.path.abspath(folder)
    manifest = capture_folder.read(folder)
    axes = [_read_candidates(candidates)] if candidates else []
    axes += _axes_from_flags(template, block, grid, define)
    if not axes:
        raise ArgumentError("there is nothing to try. Give a file of candidates, or --template, -D, --block or --grid.")
    combinations = [_merge_candidates(parts) for parts in itertools.product(*axes)]

    base_name, template_text, overload = template_args.split_name(manifest.name)
    if any("template" in candidate for candidate in combinations):
        # Template arguments are being tuned. A candidate that specifies none uses the captured arguments.
        captured_arguments = template_text[1:-1]  # Without the angle brackets.
        combinations = [{"template": captured_arguments, **candidate} for candidate in combinations]
        template_text = ""
    name = template_args.join_name(base_name, template_text, overload)

    # Device code that was captured on the host ran in a CPU simulator, so build the candidates for that simulator too.
    arch = ";".join(manifest.recipe.target) if manifest.recipe and manifest.platform == "host" else ""
    edited_source = os.path.abspath(source) if source else None
    function = rebuild.load_callable(folder, manifest, arch, edited_source, name)
    tuned = tune_capture(
        function,
        combinations,
        capture=folder,
        reference=combinations[0] if trust_first else None,
        rtol=rtol,
        atol=atol,
        repeat=repeat,
        device=device,
        quiet=True,
        again=again,
    )
    if as_json:
        trials = [dataclasses.asdict(trial) for trial in tuned.trials]
        print_json({"winner": tuned.candidate, "cached": tuned.cached, "trials": trials})
        return
    print(tuned)
    if tuned.cached:
        print("This choice was stored earlier: nothing was measured. Pass --again to measure again.")


def show(folder: str, as_json: bool) -> None:
    """Print a capture's call, for `kilnjit inspect`."""
    manifest = capture_folder.read(folder)
    if as_json:
        print_json(json_data.of(manifest))
        return
    size = size_text(sum(blob.size for blob in manifest.blobs()))
    print(manifest.signature)
    if manifest.is_foreign:
        print(f"captured from Triton-Ascend, {manifest.device}; {size}")
    else:
        print(f"captured on {manifest.device}; {size}")
        outcome = "the call never returned" if manifest.outcome == "unfinished" else f"it {manifest.outcome}"
        print(f"{outcome}: {manifest.returned}" if manifest.returned else outcome)
    if manifest.launch:
        print(", ".join(f"{name} {value}" for name, value in manifest.launch._asdict().items() if value))
    print()
    print_table(("argument", "type", "value"), _argument_rows(manifest))
    for note in manifest.notes:
        print(f"note: {note}")


def _argument_rows(manifest: Manifest) -> list[tuple[str, str, str]]:
    arrays = {}
    for view in manifest.views:
        layout = f"{view.dtype} {list(view.shape)}, strides {list(view.strides)}"
        arrays[view.name] = f"{layout}, at {view.offset} in region {view.region}"
    items = [item for argument in manifest.arguments for item in (argument, *argument.fields)]
    return [(item.name, item.type, arrays.get(item.name, item.shown)) for item in items if item.name]


def _print_replay(replayed: Replayed) -> None:
    print(replayed.log, end="", file=sys.stderr)
    print(f"{replayed.signature}, built again" if replayed.rebuilt else replayed.signature)
    for note in replayed.notes:
        print(f"note: {note}")
    if times := [seconds * 1e6 for seconds in replayed.seconds]:
        median = statistics.median(times)
        print(f"{len(times)} calls: median {median:.1f} us, from {min(times):.1f} us to {max(times):.1f} us")
    if replayed.output and not replayed.error:
        print(f"the outputs are in {replayed.output}")
    for difference in replayed.differences:
        print(difference)
    if replayed.error:
        print(f"FAILED: {replayed.error}")
    elif replayed.differences:
        print("MISMATCH")
    elif replayed.compared:
        print("OK: all outputs match")
    else:
        print("OK: it ran, but no outputs were recorded")


def _read_candidates(path: str) -> list[dict[str, Any]]:
    try:
        candidates = json.loads(read_text(path))
    except ValueError as error:
        raise ArgumentError(f"{path} is not JSON: {error}.") from None
    if not (isinstance(candidates, list) and candidates and all(isinstance(item, dict) for item in candidates)):
        raise ArgumentError(f'{path} must hold a list of candidates, such as [{{"template": [128], "block": 128}}].')
    return candidates


def _axes_from_flags(
    templates: list[str] | None, blocks: list[int] | None, grids: list[int] | None, defines: list[str] | None
) -> list[list[dict[str, Any]]]:
    """Return the axes of the search. Each axis is a list of partial candidates, one per value of a setting."""
    axes: list[list[dict[str, Any]]] = []
    for name, values in (("template", templates), ("block", blocks), ("grid", grids)):
        if values:
            axes.append([{name: value} for value in values])
    for define in defines or ():
        macro, equals, texts = define.partition("=")
        macro_values = texts.split(",") if equals else [None]
        axes.append([{"defines": {macro: value}} for value in macro_values])
    return axes


def _merge_candidates(parts: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    """Merge partial candidates into one. A later value replaces an earlier one, but `defines` accumulate."""
    merged: dict[str, Any] = {}
    defines: dict[str, Any] = {}
    for part in parts:
        merged.update(part)
        defines.update(part.get("defines", {}).items())
    if defines:
        merged["defines"] = defines
    return merged
