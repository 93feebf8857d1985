"""`prebuild`: builds all that a record lists, with no device."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from kilnjit import backends, batches, builder
from kilnjit import settings as environment
from kilnjit.cache import choices
from kilnjit.cache.choices import Choice
from kilnjit.deploy import packing, records
from kilnjit.errors import ArgumentError, Error, LoadError
from kilnjit.library import StrPath
from kilnjit.options import absolute_path
from kilnjit.recipe import Recipe
from kilnjit.settings import Settings


@dataclass(frozen=True)
class Prebuilt:
    built: int
    cached: int  # Found, or built meanwhile by another process.
    choices: int
    seconds: float


def prebuild(
    record: StrPath | Iterable[StrPath],
    *,
    arch: str | Iterable[str] = (),
    jobs: int | None = None,
    executor: Executor | None = None,
    bundle: StrPath | None = None,
) -> Prebuilt:
    """Build into the cache what one or more records list, as `precompile` does, and write a bundle of it if asked.

    Each `arch` is built for in place of the recorded target. Ranks that call this together share the work.
    """
    start, settings = time.monotonic(), environment.read()
    # This is what compiles are for, and what it builds is no part of a run.
    unset = ("KILNJIT_COMPILE", "KILNJIT_BUNDLE", "KILNJIT_RECORD")
    settings = settings._replace(env={name: value for name, value in settings.env.items() if name not in unset})
    paths = [
        absolute_path("a record", path) for path in ([record] if isinstance(record, str | os.PathLike) else record)
    ]
    output = None if bundle is None else absolute_path("the bundle", bundle)
    if output and (os.path.isdir(output) or os.path.realpath(output) in map(os.path.realpath, paths)):
        raise ArgumentError(f"the bundle cannot be written to {output}, which is a folder or the record.")
    arches = [str(name) for name in ([arch] if isinstance(arch, str | int) else arch)]
    recipes: dict[Recipe, None] = {}
    tuned: list[Choice] = []
    work: list[batches.Job] = []
    for path in paths:
        items, found = records.read(path)
        tuned += found
        for item in items:
            try:
                recipe = records.recipe_of(item, path, settings)
            except Error as error:
                work.append(batches.Job(item.recipe.label, functools.partial(_raise, error)))
            else:
                recipes |= dict.fromkeys(_for_each_target(recipe, arches))
    work += (
        batches.Job(recipe.label, functools.partial(_is_cached, recipe, settings), recipe, settings)
        for recipe in recipes
    )
    if output and not work:
        raise LoadError(f"there is nothing to bundle in {', '.join(paths)}. Run the program with KILNJIT_RECORD set.")
    for choice in tuned:
        choices.write(settings, choice)
    outcomes = batches.run(work, jobs, executor)
    if output:
        packing.write(output, recipes, tuned, settings)
    built = sum(fresh or not cached for cached, fresh in outcomes)
    return Prebuilt(built, len(outcomes) - built, len(tuned), time.monotonic() - start)


def _raise(error: Error) -> None:
    raise error


def _is_cached(recipe: Recipe, settings: Settings) -> bool:
    return builder.obtain(recipe, settings).cached


def _for_each_target(recipe: Recipe, arches: Sequence[str]) -> Iterator[Recipe]:
    """CUDA's targets apply to CUDA source, and Ascend's to Ascend's."""
    parsed = (backends.parse_target(arch, "arch") for arch in arches)
    chosen = [target for backend, target in parsed if backend == recipe.backend and recipe.target]
    return (recipe._replace(target=target) for target in chosen or [recipe.target])
