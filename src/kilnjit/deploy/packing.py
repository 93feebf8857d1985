"""Writes a bundle. The same binaries always give the same bytes: it holds no time, command or log."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Iterator

from kilnjit import builder, inputs, parcels, scratch
from kilnjit.cache import choices
from kilnjit.cache.choices import Choice
from kilnjit.cache.store import Store
from kilnjit.deploy import bundle_inputs, bundles
from kilnjit.deploy.bundles import Stored
from kilnjit.errors import LoadError
from kilnjit.recipe import Recipe, digest
from kilnjit.settings import Settings


def write(path: str, recipes: Iterable[Recipe], tuned: Iterable[Choice], settings: Settings) -> None:
    written: set[str] = set()
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with scratch.drafting(path) as draft:
            with zipfile.ZipFile(draft, "x") as archive:
                for name, data in _members(recipes, tuned, settings):
                    if name not in written:
                        written.add(name)
                        archive.writestr(zipfile.ZipInfo(name), data)
            bundles.Bundle(draft)  # One that is past the limits is refused now, not in production.
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}.") from None


def _text(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _members(recipes: Iterable[Recipe], tuned: Iterable[Choice], settings: Settings) -> Iterator[tuple[str, bytes]]:
    yield bundles.HEAD, _text({"format": bundles.FORMAT})
    for recipe in sorted(recipes, key=lambda recipe: (bundles.folder_of(recipe), recipe.target, recipe.roots)):
        artifact = builder.obtain(recipe, settings)
        if artifact.doubt:
            raise LoadError(f"{recipe.label} cannot be bundled, since {artifact.doubt}.")
        identity = builder.locate(recipe, Store(settings)).toolchain.identity
        own = bundle_inputs.users_headers(recipe, artifact, settings)
        read = {path: state for path, state in artifact.inputs.items() if inputs.is_content(state)}
        system = {
            path: state for path, state in read.items() if not parcels.is_users(path, recipe, settings.header_path)
        }
        tools = {name: fact for name, fact in identity.items() if name.endswith(("compiler", "kilnjit"))}
        surroundings = {
            "toolchain": tools,
            "inputs": system,
            "sought": bundle_inputs.sought_names(artifact),
            "flags in variables": bundle_inputs.flags_in_variables(settings),
        }
        blobs = artifact.binary, _text(own), _text(surroundings)
        report = list(artifact.report._replace(command=(), log=""))
        origin = (
            recipe.label,
            bundles.facts_of(recipe),
            [*recipe.target],
            identity["machine"],
            identity.get("processor", ""),
        )
        entry = _text(Stored(*origin, [*recipe.run_paths], artifact.suffix, report, *map(digest, blobs))._asdict())
        yield from ((f"blobs/{digest(blob)}", blob) for blob in blobs)
        yield f"{bundles.folder_of(recipe)}/{digest(entry)}.json", entry
    for _, choice in sorted({choice.key + choice.headers: choice for choice in tuned}.items()):  # The last of each.
        yield f"choices/{choice.key}/{choice.headers}.json", _text(choices.to_json(choice))
