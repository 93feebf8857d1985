"""Writes a bundle, a zip file of prebuilt binaries. To be reproducible, it omits times, commands and logs."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Iterator

from kilnjit._build import bundle_inputs, bundle_reader, bundle_wrappers, clock_macros, lookup
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache.store import Store
from kilnjit._cpp import include_scan
from kilnjit._model import relocation
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import bundle
from kilnjit._model.formats import choice as choice_format
from kilnjit._model.formats import report as report_format
from kilnjit._model.formats.bundle import BundleEntry
from kilnjit._model.formats.choice import Choice
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, scratch, trust
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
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
            trust.keep_from_public(draft)
            # Open the bundle to validate it, so that an oversized bundle fails now rather than in production.
            bundle_reader.Bundle(draft)
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}.") from None


def _members(recipes: Iterable[Recipe], tuned: Iterable[Choice], settings: Settings) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each zip member, in a fixed order. The same member may be yielded repeatedly."""
    yield bundle.HEAD, _json_bytes({"format": bundle.FORMAT})
    for recipe in sorted(recipes, key=lambda recipe: (bundle.folder_of(recipe), recipe.target, recipe.roots)):
        yield from _members_for_recipe(recipe, settings)
    # A later autotuning result replaces an earlier one that has the same key and headers.
    latest_choices = {choice.key + choice.headers: choice for choice in tuned}
    for _, choice in sorted(latest_choices.items()):
        yield f"choices/{choice.key}/{choice.headers}.json", _json_bytes(choice_format.to_json(choice))


def _members_for_recipe(recipe: Recipe, settings: Settings) -> Iterator[tuple[str, bytes]]:
    artifact = obtain_unconditionally(recipe, settings)
    if artifact.why_uncacheable and not clock_macros.is_the_reason(artifact.why_uncacheable):
        raise LoadError(f"{recipe.label} cannot be bundled, since {artifact.why_uncacheable}.")
    identity = lookup.key_as_built(recipe, Store(settings)).toolchain.identity
    user_headers = bundle_inputs.user_headers(recipe, artifact, settings)
    headers = _json_bytes(user_headers | _probed_by_absolute_path(recipe, artifact, user_headers, settings))
    system = _json_bytes(_describe_system(recipe, artifact, identity, settings))
    entry = BundleEntry(
        label=recipe.label,
        facts=bundle.facts_of(recipe),
        target=list(recipe.target),
        machine=identity["machine"],
        processor=identity.get("processor", ""),
        run_paths=list(recipe.run_paths),
        suffix=artifact.suffix,
        report=report_format.to_json(artifact.report._replace(command=(), log="")),
        binary=digest(artifact.binary),
        headers=digest(headers),
        system=digest(system),
    )
    entry_json = _json_bytes(entry._asdict())
    yield f"blobs/{entry.binary}", artifact.binary
    yield f"blobs/{entry.headers}", headers
    yield f"blobs/{entry.system}", system
    yield f"{bundle.folder_of(recipe)}/{digest(entry_json)}.json", entry_json


def _probed_by_absolute_path(
    recipe: Recipe, artifact: Artifact, headers: dict[str, str], settings: Settings
) -> dict[str, str]:
    """Return the missing files that the user's code tests by absolute path, as in __has_include("/etc/config.h")."""
    links = bundle_inputs.links_of(recipe, settings)
    texts = [source.text for source in recipe.sources]
    texts += [include_scan.content(resolve(path, links)) for path in headers if file_state.is_content(headers[path])]
    names = {name for text in texts for name, _ in include_scan.included_names(text) if name.startswith("/")}
    absent = [path for path, state in artifact.inputs.items() if state == file_state.ABSENT and path.startswith("/")]
    # If a folder is missing, `inputs` lists only the folder, so count every path inside that folder as missing.
    return {name: file_state.ABSENT for name in names if any(f"{name}/".startswith(f"{path}/") for path in absent)}


def _describe_system(
    recipe: Recipe, artifact: Artifact, identity: dict[str, str], settings: Settings
) -> dict[str, object]:
    """Return an entry's `system` blob: the toolchain, the system's headers and the environment of the build."""
    system_files = {
        path: state
        for path, state in artifact.inputs.items()
        if file_state.is_content(state) and not relocation.is_user_file(path, recipe, settings.header_path)
    }
    return {
        "toolchain": {name: fact for name, fact in identity.items() if name.endswith(("compiler", "kilnjit"))},
        "inputs": system_files,
        "sought": bundle_inputs.sought_names(artifact),
        "flags in variables": bundle_inputs.flags_in_variables(settings),
        "wrappers": bundle_wrappers.describe(recipe, artifact, settings),
    }


def _json_bytes(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
