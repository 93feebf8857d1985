"""Defines `precompile`, which builds many functions and kernels at once."""

from __future__ import annotations

import contextvars
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Literal, overload

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.compiled import Compiled
from kilnjit._build import bundle_writer
from kilnjit._build.scheduler import Job, check_arguments, run
from kilnjit._model import template_args
from kilnjit._system import progress, settings, threads
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit.errors import ArgumentError, Error


@overload
def precompile(
    callables: Iterable[Function | Kernel],
    *,
    jobs: int | None = ...,
    executor: Executor | None = ...,
    bundle: StrPath | None = ...,
    wait: Literal[True] = ...,
) -> list[Compiled]: ...
@overload
def precompile(
    callables: Iterable[Function | Kernel],
    *,
    jobs: int | None = ...,
    executor: Executor | None = ...,
    bundle: StrPath | None = ...,
    wait: Literal[False],
) -> Future[list[Compiled]]: ...
def precompile(
    callables: Iterable[Function | Kernel],
    *,
    jobs: int | None = None,
    executor: Executor | None = None,
    bundle: StrPath | None = None,
    wait: bool = True,
) -> list[Compiled] | Future[list[Compiled]]:
    """Build the callables in parallel, and return the result of each callable's `compile()`.

    With an `executor`, the builds run on its workers, which need no shared disk. If any build fails, the others still
    finish, and then a CompileError is raised whose `failures` lists (callable, error) pairs.

    `bundle` is a file to write the binaries to. With `wait=False`, this builds in the background and returns a Future.
    """
    given: list[Any] = list(callables) if isinstance(callables, Iterable) else [callables]
    if invalid := [item for item in given if not isinstance(item, Function | Kernel)]:
        advice = " Pass the operator's variants() instead." if isinstance(invalid[0], _core.Operator) else ""
        raise ArgumentError(f"precompile needs functions and kernels, but got {invalid[0]!r}.{advice}")
    check_arguments(jobs, executor)
    path = None if bundle is None else absolute_path("the bundle", bundle)
    if path and os.path.isdir(path):
        raise ArgumentError(f"the bundle cannot be written to {path}, which is a folder.")
    if path and not given:
        raise ArgumentError("there is nothing to bundle, since precompile got no callables.")
    # Create the jobs in the calling thread, because that thread's current device decides the GPU architecture.
    work = {item: _make_job(item) for item in dict.fromkeys(given)}

    def build() -> list[Compiled]:
        outcomes = dict(zip(work, run(list(work.values()), jobs, executor), strict=True))
        if path:
            _write_bundle(path, list(work))
        # If a batched compile or a worker has just built the binary, compile() saw a cache hit. Reset `cached` then.
        results = (outcomes[item] for item in given)
        return [dataclasses.replace(compiled, cached=False) if is_new else compiled for compiled, is_new in results]

    return build() if wait else _in_background(build)


def _in_background(build: Callable[[], list[Compiled]]) -> Future[list[Compiled]]:
    future: Future[list[Compiled]] = Future()
    future.set_running_or_notify_cancel()

    def finish() -> None:
        progress.hide()
        try:
            future.set_result(build())
        except Exception as error:
            future.set_exception(error)

    if not threads.start(finish, "precompile"):
        contextvars.copy_context().run(finish)
    return future


def _write_bundle(path: str, callables: Sequence[Function | Kernel]) -> None:
    recipes = []
    for item in callables:
        binary, _ = item._program.resolve(item._name, item._on_device)
        recipes.append(binary.recipe)
    programs = dict.fromkeys(item._program for item in callables)
    recipes += [recipe for program in programs for recipe in program.shared_recipes()]
    choices = [choice for program in programs for choice in program.choices.copy().values()]
    options = callables[0]._program.options
    environment = settings.read()
    bundle_writer.write(path, dict.fromkeys(recipes), choices, options.under(environment).applied_to(environment))


def _make_job(item: Function | Kernel) -> Job:
    """Return the job that builds a callable. It has a recipe (a build's inputs) if the binary is known in advance."""
    program = item._program
    on_device = item._on_device
    try:
        base, arguments, _ = template_args.split_name(item._name) if item._name else ("", "", None)
        candidate_sources = program.candidate_sources(base, on_device)
        is_plain_host_function = not on_device and not arguments
        if len(candidate_sources) == 1 or (candidate_sources and is_plain_host_function):
            entries = (item._name,) if item._name and arguments else ()
            entry_source = candidate_sources[0] if entries or on_device else 0
            recipe, _, environment = program.recipe(on_device, entry_source, entries, None, program.sources.read())
            return Job(item, item.compile, recipe, environment)
    except Error:  # compile() will report what is wrong.
        pass
    return Job(item, item.compile)
