"""`precompile`: many variants at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kilnjit import builder, log, processes, templates
from kilnjit import jobs as job_limits
from kilnjit import settings as environment
from kilnjit.callables import Function, Kernel
from kilnjit.errors import ArgumentError, CompileError, Error, InterruptedBuildError
from kilnjit.recipe import Recipe
from kilnjit.results import Compiled
from kilnjit.settings import Settings

# Each variant of a batch stores the whole batch's binary, and a broken one costs the batch a retry.
MAX_BATCH = 8


class _Job(NamedTuple):
    callable: Function | Kernel
    recipe: Recipe | None = None  # None if it has none: compile() will say why.
    settings: Settings | None = None
    batchable: bool = False


def precompile(callables: Iterable[Function | Kernel], *, jobs: int | None = None) -> list[Compiled]:
    """Build them all, several at a time, and return what each one's `compile()` does.

    Every job is finished before a failure is raised. The CompileError's `failures` has each callable and its error.
    """
    given = [callables] if isinstance(callables, Function | Kernel) else list(callables)
    if strange := [item for item in given if not isinstance(item, Function | Kernel)]:
        raise ArgumentError(f"precompile needs functions and kernels, but got {strange[0]!r}.")
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, int) or jobs < 1):
        raise ArgumentError(f"jobs needs a positive whole number, but got {jobs!r}.")
    work = [_job(item) for item in dict.fromkeys(given)]
    need = max((job_limits.bytes_for(job.recipe) for job in work if job.recipe), default=1)
    count = job_limits.limit(environment.read(), need, jobs)
    outcomes: dict[Function | Kernel, Compiled | Error] = {}

    with log.progress("precompiling", len(work)) as advance:

        def run(batch: Sequence[_Job]) -> None:
            built = _build_together(batch)
            if built is None:  # One of them is broken. Halving finds it.
                run(batch[: len(batch) // 2])
                run(batch[len(batch) // 2 :])
                return
            for job in batch:
                try:
                    compiled = job.callable.compile()
                    outcomes[job.callable] = (
                        dataclasses.replace(compiled, cached=False) if job.recipe in built else compiled
                    )
                except Error as error:
                    outcomes[job.callable] = error
                advance()

        processes.in_parallel(run, _batches(work, count), count)

    if failures := [(job.callable, error) for job in work if isinstance(error := outcomes[job.callable], Error)]:
        lines = [f"{item!r}: {str(error).splitlines()[0]}" for item, error in failures[:10]]
        summary = f"{len(failures)} of {len(work)} builds failed; the rest are done. This error's .failures has each."
        raise CompileError("\n  ".join([summary, *lines]), failures=failures)
    return [outcome for item in given if isinstance(outcome := outcomes[item], Compiled)]


def _job(item: Function | Kernel) -> _Job:
    program, on_device = item._program, isinstance(item, Kernel)
    try:
        base, arguments, _ = templates.split_name(item._name) if item._name else ("", "", None)
        homes = program.homes(base, on_device)
        if not homes:
            return _Job(item)
        entries = (item._name,) if item._name and arguments else ()
        recipe, _, settings = program.recipe(on_device, homes[0], entries, None, program.sources.read())
    except Error:
        return _Job(item)
    # The resources of a .cu file's host function are those of all the kernels beside it, so it is built alone.
    alone = len(recipe.sources) > 1 or len(homes) > 1 or (recipe.backend == "cuda" and not on_device)
    return _Job(item, recipe, settings, bool(entries) and not alone)


def _batches(work: Sequence[_Job], count: int) -> list[Sequence[_Job]]:
    """Variants of one source share a compile, in batches that keep all `count` compilers busy to the end."""
    groups: dict[object, list[_Job]] = {}
    for job in work:
        groups.setdefault(
            (job.callable._program, job.recipe._replace(entries=())) if job.recipe and job.batchable else job.callable,
            [],
        ).append(job)
    size = math.ceil(len(work) / (count * math.ceil(len(work) / (count * MAX_BATCH) or 1))) or 1
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


def _build_together(batch: Sequence[_Job]) -> list[Recipe] | None:
    """The recipes that it built, or None if they failed together."""
    recipes, settings = list(dict.fromkeys(job.recipe for job in batch if job.recipe)), batch[0].settings
    if len(recipes) < 2 or settings is None:
        return []
    try:
        built = builder.build_together(recipes, settings)
    except InterruptedBuildError:
        processes.check_cancelled()
        return None
    except CompileError:
        return None
    except Error:  # compile() will meet it again, for each of them.
        return []
    return [recipe for recipe in recipes if recipe.entries in built]
