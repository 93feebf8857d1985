"""`precompile`: many variants at once."""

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
        base, arguments, _ = template_args.split_name(item._name) if item._name else ("", "", None)
        candidate_sources = program.candidate_sources(base, on_device)
        if len(candidate_sources) == 1 or (candidate_sources and not on_device and not arguments):
            entries = (item._name,) if item._name and arguments else ()
            recipe, _, settings = program.recipe(
                on_device, candidate_sources[0] if entries or on_device else 0, entries, None, program.sources.read()
            )
            return Job(item, item.compile, recipe, settings)
    except Error:  # compile() will say why.
        pass
    return Job(item, item.compile)
