"""`prebuild`: builds all that a record lists, with no device."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from kilnjit import _backends
from kilnjit._build import scheduler
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache import choices
from kilnjit._deploy import bundle_writer, record_reader
from kilnjit._formats.choice import Choice
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import settings as environment
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError, Error, LoadError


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
    settings = settings.without("KILNJIT_COMPILE", "KILNJIT_BUNDLE", "KILNJIT_RECORD")
    paths = [
        absolute_path("a record", path) for path in ([record] if isinstance(record, str | os.PathLike) else record)
    ]
    output = None if bundle is None else absolute_path("the bundle", bundle)
    if output and (os.path.isdir(output) or os.path.realpath(output) in map(os.path.realpath, paths)):
        raise ArgumentError(f"the bundle cannot be written to {output}, which is a folder or the record.")
    arches = [str(name) for name in ([arch] if isinstance(arch, str | int) else arch)]
    recipes: dict[Recipe, None] = {}
    tuned: list[Choice] = []
    work: list[scheduler.Job] = []
    for path in paths:
        items, found = record_reader.read(path)
        tuned += found
        for item in items:
            try:
                recipe = record_reader.recipe_of(item, path, settings)
            except Error as error:
                work.append(scheduler.Job(item.recipe.to_recipe().label, functools.partial(_raise, error)))
            else:
                recipes |= dict.fromkeys(_for_each_target(recipe, arches))
    work += (
        scheduler.Job(recipe.label, functools.partial(_is_cached, recipe, settings), recipe, settings)
        for recipe in recipes
    )
    if output and not work:
        raise LoadError(f"there is nothing to bundle in {', '.join(paths)}. Run the program with KILNJIT_RECORD set.")
    for choice in tuned:
        choices.write(settings, choice)
    outcomes = scheduler.run(work, jobs, executor)
    if output:
        bundle_writer.write(output, recipes, tuned, settings)
    built = sum(fresh or not cached for cached, fresh in outcomes)
    return Prebuilt(built, len(outcomes) - built, len(tuned), time.monotonic() - start)


def _raise(error: Error) -> None:
    raise error


def _is_cached(recipe: Recipe, settings: Settings) -> bool:
    return obtain_unconditionally(recipe, settings).cached


def _for_each_target(recipe: Recipe, arches: Sequence[str]) -> Iterator[Recipe]:
    """CUDA's targets apply to CUDA source, and Ascend's to Ascend's."""
    parsed = (_backends.parse_target(arch, "arch") for arch in arches)
    chosen = [target for backend, target in parsed if backend.name == recipe.backend and recipe.target]
    return (recipe._replace(target=target) for target in chosen or [recipe.target])
