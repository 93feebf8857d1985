"""`kilnjit cache ...`."""

from __future__ import annotations

import os
import time
from typing import Annotated, Any

import typer

from kilnjit._cache import inventory
from kilnjit._cache.roots import Roots
from kilnjit._cli.output import AsJson, print_json, print_table, size_text
from kilnjit._system import settings

app = typer.Typer(help="Look into the cache, or tidy it.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[
    str, typer.Argument(help="Only entries whose source, function or path has this in it.", show_default=False)
]


def _matching(name: str) -> list[inventory.Listed]:
    def matches(item: inventory.Listed) -> bool:
        return name in item.path or bool(item.manifest and os.path.basename(name) in item.manifest.label)

    return [item for item in inventory.listing(settings.read()) if matches(item)]


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


@app.command("list")
def list_entries(name: Name = "", as_json: AsJson = False) -> None:
    """List the entries of every root, the last used first."""
    rows: list[dict[str, Any]] = [
        {
            "label": item.manifest.label if item.manifest else "(another format)" if item.foreign else "(damaged)",
            "target": item.manifest.facts["target"].split() if item.manifest else [],
            "size": item.size,
            "used": item.used,
            "path": item.path,
        }
        for item in sorted(_matching(name), key=lambda item: -item.used)
    ]
    if as_json:
        return print_json(rows)
    table = [
        (_when(row["used"]), size_text(row["size"]), " ".join(row["target"]) or "host", row["label"], row["path"])
        for row in rows
    ]
    if table:
        print_table(("used", "size", "target", "what", "where"), table)
    print(f"{len(rows)} entries, {size_text(sum(row['size'] for row in rows))}")


@app.command()
def why(
    name: Name = "",
    limit: Annotated[int, typer.Option(min=1, help="How many builds to explain.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Say why the latest builds happened. It also names a file that has changed since."""
    manifests = sorted((item.manifest for item in _matching(name) if item.manifest), key=lambda found: -found.built)
    explained = [(manifest, inventory.change_since(manifest)) for manifest in manifests[:limit]]
    if as_json:
        return print_json(
            [
                {
                    "label": item.label,
                    "built": item.built,
                    "seconds": item.seconds,
                    "reason": item.reason,
                    "since": since,
                }
                for item, since in explained
            ]
        )
    for item, since in explained:
        print(f"{item.label}\n  built {_when(item.built)} in {item.seconds:.2f} s: {item.reason}")
        if since:
            print(f"  since then: {since}")
    if not explained:
        print(f"no build of {name} is in the cache" if name else "the cache is empty")


@app.command()
def verify(as_json: AsJson = False) -> None:
    """Check every entry's checksums. Exits with 1 if one is damaged; such an entry is rebuilt when next used."""
    items = list(inventory.listing(settings.read(), verify=True))
    damaged = {item.path: item.problem for item in items if item.problem}
    foreign = sum(item.foreign for item in items)
    if as_json:
        print_json({"entries": len(items), "other_format": foreign, "damaged": damaged})
    else:
        print(*(f"{path}: {problem}\n" for path, problem in damaged.items()), sep="", end="")
        print(f"{len(items)} entries, {len(damaged)} damaged, {foreign} of another format")
    raise typer.Exit(bool(damaged))


def _prune(max_bytes: int, max_files: int, as_json: bool) -> None:
    environment = settings.read()
    first = Roots(environment).first
    if first and os.path.exists(first) and not os.access(first, os.W_OK):
        typer.echo(f"kilnjit: {first} is read-only", err=True)
        raise typer.Exit(1)
    pruned = inventory.prune(environment, max_bytes, max_files)
    if as_json:
        return print_json(pruned._asdict())
    print(
        f"removed {pruned.entries} entries, {size_text(pruned.size)}, and {pruned.leftovers} leftovers of killed builds"
    )


@app.command()
def prune(
    size: Annotated[
        str, typer.Option(help="The size to keep within, such as 2G.", show_default="KILNJIT_CACHE_SIZE")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Shrink the written root. It evicts the least recently used entries, and sweeps up after killed builds."""
    environment = settings.read()
    _prune(settings.parse_size(size, "--size") if size else environment.cache_bytes, environment.cache_files, as_json)


@app.command()
def clear(as_json: AsJson = False) -> None:
    """Empty the written root. Tuning choices stay, as does all that this version of kilnjit did not write."""
    _prune(0, 0, as_json)
