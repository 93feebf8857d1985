"""Runs many builds at once. It groups variants into batches, and shares them among threads, ranks and workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit import _backends
from kilnjit._build import distributed, lookup
from kilnjit._build import job_limit as job_limits
from kilnjit._build.batch import build_by_halves
from kilnjit._cache.store import Store
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import parallel, progress
from kilnjit._system import settings as environment
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError, CompileError, Error, InterruptedBuildError

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Each variant of a batch stores the whole batch's binary, and a broken one costs the batch a retry.
MAX_BATCH = 8
UNKNOWN_WORKERS = 32


class Job(NamedTuple):
    subject: object  # What a failure is reported for.
    finish: Callable[[], Any]  # Finds what the batches have built, and builds or reports what they have not.
    recipe: Recipe | None = None
    settings: Settings | None = None


def run(work: Sequence[Job], jobs: int | None, executor: Executor | None) -> list[tuple[Any, bool]]:
    """What each job's `finish` returns, and whether a batch built it."""
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, int) or jobs < 1):
        raise ArgumentError(f"jobs needs a positive whole number, but got {jobs!r}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(f"executor needs a concurrent.futures.Executor, but got {executor!r}.")
    outcomes: dict[int, Any] = {}
    built: set[Recipe] = set()
    if executor is not None:
        _run_elsewhere(work, jobs or getattr(executor, "_max_workers", UNKNOWN_WORKERS), executor, built, outcomes)
    need = max((job_limits.bytes_for(job.recipe) for job in work if job.recipe), default=1)
    count = job_limits.limit(environment.read(), need, None if executor else jobs)

    with progress.showing("precompiling", len(work)) as advance:

        def finish(batch: Sequence[Job]) -> None:
            batch = [job for job in batch if id(job) not in outcomes]
            if len(batch) > 1 and (settings := batch[0].settings):
                built.update(build_by_halves(_to_build(batch), settings))
            for job in batch:
                try:
                    outcomes[id(job)] = job.finish()
                except Error as error:
                    outcomes[id(job)] = error
                advance()

        _share_out(finish, _batches(work, count), count)

    if failures := [(job.subject, error) for job in work if isinstance(error := outcomes[id(job)], Error)]:
        lines = [f"{subject}: {str(error).splitlines()[0]}" for subject, error in failures[:10]]
        lines += ["... and more, in this error's .failures"] * (len(failures) > len(lines))
        summary = f"{len(failures)} of {len(work)} builds failed; the rest are done."
        raise CompileError("\n  ".join([summary, *lines]), failures=failures)
    return [(outcomes[id(job)], job.recipe in built) for job in work]


def _run_elsewhere(
    work: Sequence[Job], count: int, executor: Executor, built: set[Recipe], outcomes: dict[int, Any]
) -> None:
    dispatcher = distributed.Dispatcher(executor)
    with progress.showing("building on workers", len(work)) as advance:

        def send(batch: Sequence[Job]) -> None:
            try:
                if (settings := batch[0].settings) and (recipes := _to_build(batch)):
                    built.update(dispatcher.build(recipes, settings))
            except InterruptedBuildError:
                raise
            except Error as error:
                outcomes.update(dict.fromkeys(map(id, batch), error))
            for _ in batch:
                advance()

        _share_out(send, _batches(work, count), count)


def _to_build(batch: Sequence[Job]) -> list[Recipe]:
    """Those that nothing can supply, and that may be built without a word."""

    def is_wanted(recipe: Recipe, settings: Settings) -> bool:
        try:
            if settings.compile_policy != "allow" or lookup.in_bundles(recipe, settings)[0]:
                return False
            store = Store(settings)
            keyed = lookup.key_recipe(recipe, store)
            return not (lookup.in_cache(keyed, store) or lookup.in_remote(keyed, store))
        except Error:  # Its own `finish` will meet that again.
            return False

    recipes = {job.recipe: job.settings for job in batch if job.recipe and job.settings}
    return [recipe for recipe, settings in recipes.items() if is_wanted(recipe, settings)]


def _batches(work: Sequence[Job], count: int) -> list[Sequence[Job]]:
    """Variants of one source share a compile, in batches that keep all `count` compilers busy to the end."""
    groups: dict[object, list[Job]] = {}
    for job in work:
        recipe, settings = job.recipe, job.settings
        shares = (
            recipe and recipe.entries and len(recipe.sources) == 1 and _backends.get(recipe.backend).can_batch(recipe)
        )
        key = (recipe._replace(entries=()), *settings[1:]) if shares and recipe and settings else recipe or id(job)
        groups.setdefault(key, []).append(job)
    size = math.ceil(len(work) / (count * math.ceil(len(work) / (count * MAX_BATCH) or 1))) or 1
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


def _share_out(work: Callable[[Sequence[Job]], None], batches: list[Sequence[Job]], count: int) -> None:
    """Ranks with the same list each pass over the batches that another has started, and come back to them last."""

    def work_unless_taken(batch: Sequence[Job]) -> bool:
        if not (batch[0].recipe and batch[0].settings) or len(batches) == 1:
            work(batch)
            return True
        name = f"batch-{digest_of(batch[0].recipe.facts())}"
        with Store(batch[0].settings).claim_if_free(name) as mine:
            if mine:
                work(batch)
            return mine

    done = parallel.in_parallel(work_unless_taken, batches, count)
    parallel.in_parallel(work, [batch for batch, mine in zip(batches, done, strict=True) if not mine], count)
