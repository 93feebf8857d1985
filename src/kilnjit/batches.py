"""`precompile`: many variants at once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit import builder, log, processes, supply, templates
from kilnjit import jobs as job_limits
from kilnjit import settings as environment
from kilnjit.cache.store import Store
from kilnjit.callables import Function, Kernel
from kilnjit.errors import ArgumentError, CompileError, Error, InterruptedBuildError
from kilnjit.recipe import Recipe, digest_of
from kilnjit.results import Compiled
from kilnjit.settings import Settings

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


def precompile(
    callables: Iterable[Function | Kernel], *, jobs: int | None = None, executor: Executor | None = None
) -> list[Compiled]:
    """Build them all, several at a time, and return what each one's `compile()` does.

    With an `executor`, its workers build, and need no shared disk. Every job is finished before a failure is raised.
    The CompileError's `failures` has each callable and its error.
    """
    given: list[Any] = list(callables) if isinstance(callables, Iterable) else [callables]
    if strange := [item for item in given if not isinstance(item, Function | Kernel)]:
        raise ArgumentError(f"precompile needs functions and kernels, but got {strange[0]!r}.")
    outcomes = dict(zip(distinct := dict.fromkeys(given), run([*map(_job, distinct)], jobs, executor), strict=True))
    return [
        dataclasses.replace(built, cached=False) if fresh else built
        for built, fresh in map(outcomes.__getitem__, given)
    ]


def _job(item: Function | Kernel) -> Job:
    program, on_device = item._program, isinstance(item, Kernel)
    try:
        base, arguments, _ = templates.split_name(item._name) if item._name else ("", "", None)
        homes = program.homes(base, on_device)
        if len(homes) == 1 or (homes and not on_device and not arguments):
            entries = (item._name,) if item._name and arguments else ()
            recipe, _, settings = program.recipe(
                on_device, homes[0] if entries or on_device else 0, entries, None, program.sources.read()
            )
            return Job(item, item.compile, recipe, settings)
    except Error:  # compile() will say why.
        pass
    return Job(item, item.compile)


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

    with log.progress("precompiling", len(work)) as advance:

        def finish(batch: Sequence[Job]) -> None:
            batch = [job for job in batch if id(job) not in outcomes]
            if len(batch) > 1 and (settings := batch[0].settings):
                built.update(builder.build_in_halves(_to_build(batch), settings))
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
    from kilnjit.deploy import workers

    dispatcher = workers.Dispatcher(executor)
    with log.progress("building on workers", len(work)) as advance:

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
            allowed = settings.compile_policy == "allow" and not supply.from_bundles(recipe, settings)[0]
            return allowed and not builder.find(recipe, Store(settings))
        except Error:  # Its own `finish` will meet that again.
            return False

    recipes = {job.recipe: job.settings for job in batch if job.recipe and job.settings}
    return [recipe for recipe, settings in recipes.items() if is_wanted(recipe, settings)]


def _batches(work: Sequence[Job], count: int) -> list[Sequence[Job]]:
    """Variants of one source share a compile, in batches that keep all `count` compilers busy to the end."""
    groups: dict[object, list[Job]] = {}
    for job in work:
        recipe, settings = job.recipe, job.settings
        # The resources of a .cu file's host function are those of all the kernels beside it, so it is built alone.
        shares = (
            recipe
            and recipe.entries
            and len(recipe.sources) == 1
            and (recipe.backend, recipe.kind) != ("cuda", "shared")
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

    done = processes.in_parallel(work_unless_taken, batches, count)
    processes.in_parallel(work, [batch for batch, mine in zip(batches, done, strict=True) if not mine], count)
