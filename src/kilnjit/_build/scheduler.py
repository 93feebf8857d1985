"""Runs many builds at once. Groups template variants into batches, and spreads them over threads and machines."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit import _toolchains
from kilnjit._build import distributed, job_limit, lookup
from kilnjit._build.batch import build_by_halves
from kilnjit._cache.store import Store
from kilnjit._model.recipe import Recipe
from kilnjit._system import parallel, progress
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._system.settings import read as read_settings
from kilnjit.errors import ArgumentError, CompileError, Error, InterruptedBuildError

if TYPE_CHECKING:
    from concurrent.futures import Executor

# A batch is one compile. Keep it small: its binary is cached once per variant, and one bad variant forces a retry.
MAX_BATCH = 8
DEFAULT_WORKERS = 32  # Assumed for an executor that does not say how many workers it has.
_MAX_FAILURES_SHOWN = 10


class Job(NamedTuple):
    subject: object  # A failure is reported under this name.
    finish: Callable[[], Any]  # Returns the job's result, building the recipe if no batch has built it.
    recipe: Recipe | None = None
    settings: Settings | None = None


def check_arguments(jobs: int | None, executor: Executor | None) -> None:
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, int) or jobs < 1):
        raise ArgumentError(f"jobs needs a positive whole number, but got {jobs!r}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentError(f"executor needs a concurrent.futures.Executor, but got {executor!r}.")


def run(work: Sequence[Job], jobs: int | None, executor: Executor | None) -> list[tuple[Any, bool]]:
    """Run all the jobs. For each job, return the result of `finish()` and whether a batch or worker did the build."""
    check_arguments(jobs, executor)
    outcomes: dict[int, Any] = {}  # The result or the error of each finished job, by the job's id.
    built: set[Recipe] = set()

    def send(dispatcher: distributed.Dispatcher, batch: Sequence[Job]) -> None:
        try:
            if (settings := batch[0].settings) and (recipes := _recipes_to_build(batch)):
                built.update(dispatcher.build(recipes, settings))
        except InterruptedBuildError:
            raise
        except Error as error:
            outcomes.update({id(job): error for job in batch})
        for _ in batch:
            advance()

    def finish(batch: Sequence[Job]) -> None:
        batch = [job for job in batch if id(job) not in outcomes]
        if len(batch) > 1 and (settings := batch[0].settings):
            built.update(build_by_halves(_recipes_to_build(batch), settings))
        for job in batch:
            try:
                outcomes[id(job)] = job.finish()
            except Error as error:
                outcomes[id(job)] = error
            advance()

    if executor is not None:
        workers = jobs or getattr(executor, "_max_workers", DEFAULT_WORKERS)
        with progress.showing("building on workers", len(work)) as advance:
            _run_batches(functools.partial(send, distributed.Dispatcher(executor)), work, workers)
    bytes_each = max((job_limit.bytes_for(job.recipe) for job in work if job.recipe), default=1)
    # With an executor, `jobs` counts the workers and not the local compilers.
    compilers = job_limit.max_compilers(read_settings(), bytes_each, None if executor else jobs)
    with progress.showing("precompiling", len(work)) as advance:
        _run_batches(finish, work, compilers)
    _raise_failures(work, outcomes)
    return [(outcomes[id(job)], job.recipe in built) for job in work]


def _raise_failures(work: Sequence[Job], outcomes: dict[int, Any]) -> None:
    failures = [(job.subject, outcomes[id(job)]) for job in work if isinstance(outcomes[id(job)], Error)]
    if not failures:
        return
    lines = [f"{len(failures)} of {len(work)} builds failed; the rest are done."]
    for subject, error in failures[:_MAX_FAILURES_SHOWN]:
        lines.append(f"{subject}: {str(error).splitlines()[0]}")
    if len(failures) > _MAX_FAILURES_SHOWN:
        lines.append("... and more, in this error's .failures")
    raise CompileError("\n  ".join(lines), failures=failures)


def _recipes_to_build(batch: Sequence[Job]) -> list[Recipe]:
    """Return the recipes whose binaries are neither prebuilt nor cached, if compiling is allowed."""
    settings_by_recipe = {job.recipe: job.settings for job in batch if job.recipe and job.settings}
    return [recipe for recipe, settings in settings_by_recipe.items() if _should_build(recipe, settings)]


def _should_build(recipe: Recipe, settings: Settings) -> bool:
    try:
        if settings.compile_policy != "allow":
            return False
        bundled, _ = lookup.in_bundles(recipe, settings)
        if bundled:
            return False
        store = Store(settings)
        keyed = lookup.key_recipe(recipe, store)
        return not (lookup.in_cache(keyed, store) or lookup.in_remote(keyed, store))
    except Error:  # The job's `finish` will hit the same error and report it.
        return False


def _make_batches(work: Sequence[Job], compilers: int) -> list[Sequence[Job]]:
    """Group the variants of each source into batches, sized so that all the compilers stay busy until the end."""
    groups: dict[object, list[Job]] = {}
    for job in work:
        groups.setdefault(_group_key(job), []).append(job)
    rounds = max(1, math.ceil(len(work) / (compilers * MAX_BATCH)))
    batch_size = max(1, math.ceil(len(work) / (compilers * rounds)))
    batches: list[Sequence[Job]] = []
    for group in groups.values():
        batches += [group[start : start + batch_size] for start in range(0, len(group), batch_size)]
    return batches


def _group_key(job: Job) -> object:
    """Return a value that is equal for jobs that can share one compile."""
    recipe = job.recipe
    if not recipe:
        return id(job)
    is_variant = recipe.entries and len(recipe.sources) == 1
    if is_variant and _toolchains.get(recipe.backend).can_batch(recipe) and job.settings:
        _environment, *other_settings = job.settings  # The environment is a dict, and cannot be hashed.
        return (recipe._replace(entries=()), *other_settings)
    return recipe


def _run_batches(run_batch: Callable[[Sequence[Job]], None], work: Sequence[Job], threads: int) -> None:
    """Run the jobs in parallel batches, splitting the work with any other process that has the same jobs.

    If another process (such as another training rank) has started a batch, do that batch last, when it may be cached.
    """
    batches = _make_batches(work, threads)

    def run_unless_taken(batch: Sequence[Job]) -> bool:
        first = batch[0]
        if not (first.recipe and first.settings) or len(batches) == 1:
            run_batch(batch)
            return True
        name = f"batch-{digest_of(first.recipe.facts())}"
        with Store(first.settings).claim(name, first.recipe.label, wait=False) as is_claimed:
            if is_claimed:
                run_batch(batch)
            return is_claimed

    has_run = parallel.in_parallel(run_unless_taken, batches, threads)
    skipped = [batch for batch, ran in zip(batches, has_run, strict=True) if not ran]
    parallel.in_parallel(run_batch, skipped, threads)
