"""Defines `precompile`, which builds many functions and kernels at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._api.compiled import Compiled
from kilnjit._build.scheduler import Job, run
from kilnjit._recipe import template_args
from kilnjit.errors import ArgumentError, Error

if TYPE_CHECKING:
    from concurrent.futures import Executor


def precompile(
    callables: Iterable[Function | Kernel], *, jobs: int | None = None, executor: Executor | None = None
) -> list[Compiled]:
    """Build all the callables, several at a time, and return what each one's `compile()` returns.

    With an `executor`, its workers do the builds, and they need no shared disk. Every job is finished before a failure
    is raised. The CompileError's `failures` has each callable that failed, with its error.
    """
    given: list[Any] = list(callables) if isinstance(callables, Iterable) else [callables]
    if invalid := [item for item in given if not isinstance(item, Function | Kernel)]:
        raise ArgumentError(f"precompile needs functions and kernels, but got {invalid[0]!r}.")
    distinct = dict.fromkeys(given)
    work = [_make_job(item) for item in distinct]
    outcomes = dict(zip(distinct, run(work, jobs, executor), strict=True))
    results = []
    for item in given:
        compiled, built_by_batch_or_worker = outcomes[item]
        if built_by_batch_or_worker:  # compile() then found the binary in the cache, although it is new.
            compiled = dataclasses.replace(compiled, cached=False)
        results.append(compiled)
    return results


def _make_job(item: Function | Kernel) -> Job:
    """Return the job that builds a callable. The job has a recipe if it is clear in advance which binary is needed."""
    program = item._program
    on_device = isinstance(item, Kernel)
    try:
        base, arguments, _ = template_args.split_name(item._name) if item._name else ("", "", None)
        candidate_sources = program.candidate_sources(base, on_device)
        is_plain_host_function = not on_device and not arguments
        if len(candidate_sources) == 1 or (candidate_sources and is_plain_host_function):
            entries = (item._name,) if item._name and arguments else ()
            entry_source = candidate_sources[0] if entries or on_device else 0
            recipe, _, settings = program.recipe(on_device, entry_source, entries, None, program.sources.read())
            return Job(item, item.compile, recipe, settings)
    except Error:  # compile() will report what is wrong.
        pass
    return Job(item, item.compile)
