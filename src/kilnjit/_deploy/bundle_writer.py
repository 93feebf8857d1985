"""Writes a bundle. The same binaries always give the same bytes: it holds no time, command or log."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Iterator

from kilnjit._build import bundle_inputs, bundle_reader, lookup
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache.store import Store
from kilnjit._formats import bundle
from kilnjit._formats import choice as choice_format
from kilnjit._formats import report as report_format
from kilnjit._formats.bundle import BundleEntry
from kilnjit._formats.choice import Choice
from kilnjit._recipe import relocation
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state, scratch
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError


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
            bundle_reader.Bundle(draft)  # One that is past the limits is refused now, not in production.
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}.") from None


def _text(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _members(recipes: Iterable[Recipe], tuned: Iterable[Choice], settings: Settings) -> Iterator[tuple[str, bytes]]:
    yield bundle.HEAD, _text({"format": bundle.FORMAT})
    for recipe in sorted(recipes, key=lambda recipe: (bundle.folder_of(recipe), recipe.target, recipe.roots)):
        artifact = obtain_unconditionally(recipe, settings)
        if artifact.why_uncacheable:
            raise LoadError(f"{recipe.label} cannot be bundled, since {artifact.why_uncacheable}.")
        identity = lookup.key_as_built(recipe, Store(settings)).toolchain.identity
        own = bundle_inputs.user_headers(recipe, artifact, settings)
        read = {path: state for path, state in artifact.inputs.items() if file_state.is_content(state)}
        system = {
            path: state
            for path, state in read.items()
            if not relocation.is_user_file(path, recipe, settings.header_path)
        }
        tools = {name: fact for name, fact in identity.items() if name.endswith(("compiler", "kilnjit"))}
        surroundings = {
            "toolchain": tools,
            "inputs": system,
            "sought": bundle_inputs.sought_names(artifact),
            "flags in variables": bundle_inputs.flags_in_variables(settings),
        }
        blobs = artifact.binary, _text(own), _text(surroundings)
        binary_digest, headers_digest, system_digest = map(digest, blobs)
        stored = BundleEntry(
            label=recipe.label,
            facts=bundle.facts_of(recipe),
            target=list(recipe.target),
            machine=identity["machine"],
            processor=identity.get("processor", ""),
            run_paths=list(recipe.run_paths),
            suffix=artifact.suffix,
            report=report_format.to_json(artifact.report._replace(command=(), log="")),
            binary=binary_digest,
            headers=headers_digest,
            system=system_digest,
        )
        entry = _text(stored._asdict())
        yield from ((f"blobs/{digest(blob)}", blob) for blob in blobs)
        yield f"{bundle.folder_of(recipe)}/{digest(entry)}.json", entry
    for _, choice in sorted({choice.key + choice.headers: choice for choice in tuned}.items()):  # The last of each.
        yield f"choices/{choice.key}/{choice.headers}.json", _text(choice_format.to_json(choice))
