"""Implements the subcommands of `kilnjit cache`, which list, explain, verify and remove cache entries."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from kilnjit._cache import inventory
from kilnjit._cache.roots import Roots
from kilnjit._cli.output import AsJson, argument, print_json, print_table, size_text
from kilnjit._model.formats import report as report_format
from kilnjit._model.recipe import STAGE
from kilnjit._system import settings

app = typer.Typer(help="Look into the cache, or tidy it.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, argument("Show only entries whose source name, function name or path contains this text.")]


@app.command("list")
def list_entries(name: Name = "", as_json: AsJson = False) -> None:
    """List the entries in all cache folders, starting with the most recently used."""
    entries = sorted(_matching_entries(name), key=lambda entry: entry.used, reverse=True)
    listed = [_describe(entry) for entry in entries]
    if as_json:
        print_json(listed)
        return
    if listed:
        print_table(("used", "size", "target", "what", "where"), (_row(**item) for item in listed))
    total_size = sum(entry.size for entry in entries)
    print(f"{len(entries)} entries, {size_text(total_size)}")


@app.command()
def why(
    name: Name = "",
    limit: Annotated[int, typer.Option(min=1, help="How many builds to explain.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Say why the latest builds happened, and name any input file that has changed since the build."""
    infos = [entry.info for entry in _matching_entries(name) if entry.info]
    infos = [info for info in infos if not info.facts["kind"].endswith(STAGE)]
    infos.sort(key=lambda info: info.built, reverse=True)
    builds: list[dict[str, Any]] = [
        {
            "label": info.label,
            "built": info.built,
            "seconds": info.seconds,
            "reason": info.reason,
            "since": inventory.change_since(info),
            "routes": report_format.from_json(info.report).describe_routes(),
        }
        for info in infos[:limit]
    ]
    if as_json:
        print_json(builds)
        return
    for build in builds:
        print(build["label"])
        print(f"  built {_time_text(build['built'])} in {build['seconds']:.2f} s: {build['reason']}")
        for route in build["routes"]:
            print(f"  {route}")
        if build["since"]:
            print(f"  since then: {build['since']}")
    if not builds:
        print(f"no build of {name} is in the cache" if name else "the cache is empty")


@app.command()
def verify(as_json: AsJson = False) -> None:
    """Check every entry's checksums. Exits with 1 if one is damaged; such an entry is rebuilt when next used."""
    entries = list(inventory.listing(settings.read(), verify=True))
    damaged = {entry.path: entry.problem for entry in entries if entry.problem}
    foreign_count = sum(entry.foreign for entry in entries)
    if as_json:
        print_json({"entries": len(entries), "other_format": foreign_count, "damaged": damaged})
    else:
        for path, problem in damaged.items():
            print(f"{path}: {problem}")
        print(f"{len(entries)} entries, {len(damaged)} damaged, {foreign_count} from another kilnjit version")
    if damaged:
        raise typer.Exit(1)


@app.command()
def prune(
    size: Annotated[
        str, typer.Option(help="The size to shrink to, such as 2G.", show_default="KILNJIT_CACHE_SIZE")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Shrink the writable cache folder. Evicts the least recently used entries, and cleans up after killed builds."""
    environment = settings.read()
    max_bytes = settings.parse_size(size, "--size") if size else environment.cache_bytes
    _prune(max_bytes, environment.cache_files, as_json)


@app.command()
def clear(as_json: AsJson = False) -> None:
    """Empty the writable cache folder. Keeps tuning results, and anything that this kilnjit version did not write."""
    _prune(max_bytes=0, max_files=0, as_json=as_json)


def _prune(max_bytes: int, max_files: int, as_json: bool) -> None:
    environment = settings.read()
    root = Roots(environment).first
    if root and os.path.exists(root) and not os.access(root, os.W_OK):
        typer.echo(f"kilnjit: {root} is read-only", err=True)
        raise typer.Exit(1)
    pruned = inventory.prune(environment, max_bytes, max_files)
    if as_json:
        print_json(pruned._asdict())
        return
    size = size_text(pruned.size)
    print(f"removed {pruned.entries} entries, {size}, and {pruned.leftovers} leftovers of killed builds")


def _matching_entries(name: str) -> Iterator[inventory.Listed]:
    for entry in inventory.listing(settings.read()):
        if name in entry.path or (entry.info and os.path.basename(name) in entry.info.label):
            yield entry


def _describe(entry: inventory.Listed) -> dict[str, Any]:
    label = "(from another kilnjit version)" if entry.foreign else "(damaged)"
    target = []
    if entry.info:
        label = entry.info.label
        target = entry.info.facts["target"].split()
    return {"label": label, "target": target, "size": entry.size, "used": entry.used, "path": entry.path}


def _row(label: str, target: list[str], size: int, used: float, path: str) -> tuple[str, ...]:
    return _time_text(used), size_text(size), " ".join(target) or "host", label, path


def _time_text(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
