"""Prebuilds everything listed in a *record*, the log of builds that KILNJIT_RECORD writes. No device is needed."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from kilnjit import _toolchains
from kilnjit._build import bundle_writer, scheduler
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache import choices
from kilnjit._deploy import record_reader
from kilnjit._model.formats.choice import Choice
from kilnjit._model.recipe import Recipe
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._system.settings import Settings
from kilnjit._system.settings import read as read_settings
from kilnjit.errors import ArgumentError, Error, LoadError


@dataclass(frozen=True)
class Prebuilt:
    built: int
    cached: int  # Already in the cache, or built by another process in the meantime.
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
    """Build everything listed in one or more records, and cache it. If `bundle` is given, also write that file.

    If `arch` is given, build for each of its targets instead of the recorded target. `jobs` and `executor` work as in
    `precompile`. Processes that call this at the same time share the work.
    """
    start = time.monotonic()
    # A prebuild must be free to compile, so ignore settings that forbid or bypass that. Do not record its builds.
    settings = read_settings().without("KILNJIT_COMPILE", "KILNJIT_BUNDLE", "KILNJIT_RECORD")
    records = [record] if isinstance(record, str | os.PathLike) else record
    paths = [absolute_path("a record", path) for path in records]
    output = None if bundle is None else absolute_path("the bundle", bundle)
    if output and (os.path.isdir(output) or os.path.realpath(output) in map(os.path.realpath, paths)):
        raise ArgumentError(f"the bundle cannot be written to {output}, which is a folder or an input record file.")
    arches = [str(arch)] if isinstance(arch, str | int) else [str(name) for name in arch]

    recipes, tuned, work = _read_records(paths, arches, settings)
    for recipe in recipes:
        work.append(scheduler.Job(recipe.label, functools.partial(_obtain, recipe, settings), recipe, settings))
    if output and not work:
        raise LoadError(f"there is nothing to bundle in {', '.join(paths)}. Run the program with KILNJIT_RECORD set.")
    for choice in tuned:
        choices.write(settings, choice)
    outcomes = scheduler.run(work, jobs, executor)
    if output:
        bundle_writer.write(output, recipes, tuned, settings)
    # If one compile built several template instances, their own jobs then saw cache hits. Count those as built.
    built = sum(built_in_batch or not was_cached for was_cached, built_in_batch in outcomes)
    return Prebuilt(built=built, cached=len(outcomes) - built, choices=len(tuned), seconds=time.monotonic() - start)


def _read_records(
    paths: Sequence[str], arches: Sequence[str], settings: Settings
) -> tuple[list[Recipe], list[Choice], list[scheduler.Job]]:
    """Return the distinct recipes (builds), the tuning choices, and a failing job for each unusable recorded build.

    The errors are wrapped as jobs so that the other recipes are still built, and all failures are reported together.
    """
    recipes: list[Recipe] = []
    tuned: list[Choice] = []
    failing_jobs = []
    for path in paths:
        builds, recorded_choices = record_reader.read(path)
        tuned += recorded_choices
        for build in builds:
            try:
                recipe = record_reader.recipe_of(build, path, settings)
            except Error as error:
                failing_jobs.append(scheduler.Job(build.recipe.to_recipe().label, functools.partial(_raise, error)))
            else:
                recipes += _for_each_target(recipe, arches)
    return list(dict.fromkeys(recipes)), tuned, failing_jobs


def _raise(error: Error) -> None:
    raise error


def _obtain(recipe: Recipe, settings: Settings) -> bool:
    """Build the recipe unless it is cached. Return whether it was cached."""
    return obtain_unconditionally(recipe, settings).cached


def _for_each_target(recipe: Recipe, arches: Sequence[str]) -> list[Recipe]:
    """Return a copy of the recipe for each of `arches` that suits its back end. If none does, return the recipe."""
    copies = []
    for arch in arches:
        backend, target = _toolchains.parse_target(arch, "arch")
        if backend.name == recipe.backend and recipe.target:
            copies.append(recipe._replace(target=target))
    return copies or [recipe]
