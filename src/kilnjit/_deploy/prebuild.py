"""Prebuilds everything listed in a *record*, the log of builds that KILNJIT_RECORD writes. No device is needed."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from kilnjit import _toolchains
from kilnjit._build import bundle_writer, on_demand, scheduler
from kilnjit._build.obtain import obtain_unconditionally
from kilnjit._cache import choices
from kilnjit._deploy import deferred_kernels, record_reader
from kilnjit._model.formats.choice import Choice
from kilnjit._model.formats.record import RecordedKernel
from kilnjit._model.recipe import ON_DEMAND, Recipe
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
    package: str | Iterable[str] = (),
    arch: str | Iterable[str] = (),
    jobs: int | None = None,
    executor: Executor | None = None,
    bundle: StrPath | None = None,
) -> Prebuilt:
    """Build everything listed in one or more records, and cache it. If `bundle` is given, also write that file.

    `package` names installed packages, to compile all the kernels that they have left for their first use.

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
    packages = [package] if isinstance(package, str) else package

    recorded = _read_records(paths, arches, settings)
    for name in packages:
        recorded.recipes.extend(deferred_kernels.of_package(name, arches, settings))
    if output and not (recorded.recipes or recorded.failing_jobs or recorded.kernels):
        raise LoadError(f"there is nothing to bundle in {', '.join(paths)}. Run the program with KILNJIT_RECORD set.")
    for choice in recorded.choices:
        choices.write(settings, choice)

    builds = _Builds(settings, jobs, executor)
    builds.run(recorded.recipes, recorded.failing_jobs)
    if recorded.kernels:
        _build_kernels(recorded.kernels, arches, builds, settings)
    if output:
        bundle_writer.write(output, builds.recipes, recorded.choices, settings)
    cached = len(builds.recipes) - builds.built
    return Prebuilt(built=builds.built, cached=cached, choices=len(recorded.choices), seconds=time.monotonic() - start)


class _Recorded(NamedTuple):
    recipes: list[Recipe]
    kernels: list[tuple[RecordedKernel, str]]  # Each with the path of its binary.
    choices: list[Choice]
    # A job for each unusable recorded build. So the others are still built, and all failures are reported together.
    failing_jobs: list[scheduler.Job]


class _Builds:
    """Builds recipes in rounds, and remembers them all."""

    def __init__(self, settings: Settings, jobs: int | None, executor: Executor | None) -> None:
        self._settings = settings
        self._jobs = jobs
        self._executor = executor
        self.recipes: dict[Recipe, None] = {}
        self.built = 0

    def run(self, recipes: Iterable[Recipe], failing_jobs: Sequence[scheduler.Job] = ()) -> None:
        new = dict.fromkeys(recipe for recipe in recipes if recipe not in self.recipes)
        self.recipes |= new
        work = list(failing_jobs)
        for recipe in new:
            finish = functools.partial(_obtain, recipe, self._settings)
            work.append(scheduler.Job(recipe.label, finish, recipe, self._settings))
        outcomes = scheduler.run(work, self._jobs, self._executor)
        # If one compile built several template instances, their own jobs then saw cache hits. Count those as built.
        self.built += sum(built_in_batch or not was_cached for was_cached, built_in_batch in outcomes)


def _read_records(paths: Sequence[str], arches: Sequence[str], settings: Settings) -> _Recorded:
    recorded = _Recorded([], [], [], [])
    for path in paths:
        builds, kernels, tuned = record_reader.read(path)
        recorded.choices.extend(tuned)
        recorded.kernels.extend((kernel, record_reader.library_of(kernel, path)) for kernel in kernels)
        for build in builds:
            try:
                recipe = record_reader.recipe_of(build, path, settings)
            except Error as error:
                label = build.recipe.to_recipe().label
                recorded.failing_jobs.append(scheduler.Job(label, functools.partial(_raise, error)))
            else:
                recorded.recipes.extend(_for_each_target(recipe, arches))
    return recorded


def _build_kernels(
    kernels: Sequence[tuple[RecordedKernel, str]], arches: Sequence[str], builds: _Builds, settings: Settings
) -> None:
    """Build on-demand kernels. Some may be in the extensions that `builds` has just built."""
    extensions = [obtain_unconditionally(recipe, settings) for recipe in builds.recipes if ON_DEMAND in recipe.modes]
    finder = deferred_kernels.RecordedKernels(
        text for each in extensions for text in deferred_kernels.texts_in(each.binary)
    )
    recipes = [recipe for kernel, library in kernels for recipe in finder.recipes(kernel, library, arches)]
    builds.run(recipes)
    not_alone = [recipe for recipe in recipes if on_demand.needs_whole_source(obtain_unconditionally(recipe, settings))]
    builds.run(recipe._replace(entries=()) for recipe in not_alone)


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
