"""The schema of a bundle, a file of prebuilt binaries and tuning choices that can be shipped to other machines.

A bundle is an uncompressed zip file with these members:

    bundle.json                              the format's version
    entries/<request>/<recipe>/<digest>.json one BundleEntry
    choices/<key>/<digest>.json              one tuning choice
    blobs/<digest>                           a binary or a list of headers; several entries may share one blob
"""

import os
from typing import Any, NamedTuple

from kilnjit._model.recipe import Recipe, request_digest
from kilnjit._system.hashing import digest_of

FORMAT = 2
READABLE_FORMATS = (1, 2)
HEAD = "bundle.json"


class BundleEntry(NamedTuple):
    """One binary in a bundle. `binary`, `headers` and `system` are digests that name files in blobs/."""

    label: str
    facts: dict[str, str]
    target: list[str]
    machine: str
    processor: str  # Empty unless the binary was built for a specific CPU, as with -march=native.
    run_paths: list[str]
    suffix: str
    report: dict[str, Any]  # See report.py.
    binary: str
    headers: str  # This blob records which version of each user header the build depended on.
    system: str  # The blob describes the toolchain, the system's headers and the build machine's environment.


def entry_from_json(data: dict[str, Any], version: int) -> BundleEntry:
    entry = BundleEntry(**{name: data[name] for name in BundleEntry._fields})
    if version == 1:
        return entry._replace(report=_report_from_version_1(data["report"]))
    return entry


def facts_of(recipe: Recipe) -> dict[str, str]:
    """Return the facts (named parts of the cache key) under which a recipe is looked up in a bundle.

    The target architecture is omitted and matched separately, because one binary may run on several architectures.
    """
    facts = recipe._replace(target=()).portable_facts()
    if recipe.compiler != "auto":
        facts["compiler"] = os.path.basename(recipe.compiler)
    return facts


def folder_of(recipe: Recipe) -> str:
    """Return the folder of the zip file that holds a recipe's entries."""
    return f"entries/{request_digest(recipe)}/{digest_of(facts_of(recipe))}"


def _report_from_version_1(report: list[Any]) -> dict[str, Any]:
    """Convert a report from version 1, which stored each object as a list of its fields, without their names."""
    entries, variables, kernels, command, log = report
    return {
        "entries": [_entry_from_version_1(entry) for entry in entries],
        "variables": [dict(zip(("name", "symbol", "is_state"), variable, strict=True)) for variable in variables],
        "kernels": kernels,
        "command": command,
        "log": log,
    }


def _entry_from_version_1(entry: list[Any]) -> dict[str, Any]:
    name, overload, symbol, signature, problem = entry
    if signature:
        signature_name, result, types, names = signature
        parameters = [
            {"name": parameter, "type": _type_from_version_1(type)}
            for parameter, type in zip(names, types, strict=True)
        ]
        signature = {"name": signature_name, "result": _type_from_version_1(result), "parameters": parameters}
    return {"name": name, "overload": overload, "symbol": symbol, "signature": signature, "problem": problem}


def _type_from_version_1(type: list[Any]) -> dict[str, Any]:
    return dict(zip(("kind", "text", "dtype", "size", "align", "const", "rank"), type, strict=True))
