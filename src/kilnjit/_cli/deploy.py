"""`kilnjit prebuild` and `kilnjit bundle`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from kilnjit._cli.output import AsJson, print_json, repeatable, size_text
from kilnjit._deploy import ray_executor
from kilnjit._deploy.prebuild import prebuild as prebuild_records

Records = Annotated[list[str], typer.Argument(help="Files that KILNJIT_RECORD wrote.", show_default=False)]
Arches = Annotated[
    list[str] | None,
    repeatable("--arch", help="A target to build for.", show_default="as recorded"),
]
Jobs = Annotated[int | None, typer.Option("-j", "--jobs", help="The most builds at once.", min=1, show_default=False)]
Ray = Annotated[str | None, typer.Option("--ray", help="Build on the Ray cluster at this address.", metavar="ADDRESS")]


def prebuild(
    records: Records, arch: Arches = None, jobs: Jobs = None, ray: Ray = None, as_json: AsJson = False
) -> None:
    """Build into the cache all that a run has recorded. It needs no GPU."""
    _run(records, arch, jobs, ray, None, as_json)


def bundle(
    records: Records,
    output: Annotated[str, typer.Option("-o", "--output", help="The file to write, such as kernels.kjb.")],
    arch: Arches = None,
    jobs: Jobs = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Prebuild, and write one archive. It serves a machine that has no compiler."""
    _run(records, arch, jobs, ray, output, as_json)


@contextlib.contextmanager
def _chatter_to_errors() -> Iterator[None]:
    """Ray reports on the standard output, from C++ too, where it would spoil --json."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _run(
    records: list[str], arch: list[str] | None, jobs: int | None, ray: str | None, output: str | None, as_json: bool
) -> None:
    with _chatter_to_errors(), ray_executor.RayExecutor(ray) if ray else contextlib.nullcontext() as executor:
        done = prebuild_records(records, arch=arch or (), jobs=jobs, executor=executor, bundle=output)
    if as_json:
        return print_json(dataclasses.asdict(done) | ({"path": os.path.abspath(output)} if output else {}))
    tuned = f", with {done.choices} tuning choices" if done.choices else ""
    print(f"{done.built} built and {done.cached} already cached{tuned}, in {done.seconds:.1f} s")
    if output:
        print(f"wrote {output}, {size_text(os.path.getsize(output))}")
