"""Implements `kilnjit prebuild` and `kilnjit bundle`, which build what a program has logged to KILNJIT_RECORD."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from kilnjit._build.bundle_reader import Bundle
from kilnjit._cli.output import AsJson, argument, print_json, print_table, repeatable, size_text
from kilnjit._deploy import coverage, ray_executor
from kilnjit._deploy.prebuild import prebuild as prebuild_records
from kilnjit.errors import ArgumentError

_STDOUT = 1
_STDERR = 2

Packages = Annotated[
    list[str] | None, repeatable("--package", help="A package from `kilnjit install`, to build all its kernels.")
]
Records = Annotated[list[str] | None, argument("Build logs, written by running a program with KILNJIT_RECORD=FILE.")]
Arches = Annotated[list[str] | None, repeatable("--arch", help="An arch to build for.", show_default="as recorded")]
Jobs = Annotated[int | None, typer.Option("-j", "--jobs", help="The most builds at once.", min=1, show_default=False)]
Ray = Annotated[str | None, typer.Option("--ray", help="Build on the Ray cluster at this address.", metavar="ADDRESS")]


def prebuild(
    records: Records = None,
    package: Packages = None,
    arch: Arches = None,
    jobs: Jobs = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Build and cache everything that a program logged to KILNJIT_RECORD, or a package's kernels. No GPU is needed."""
    _prebuild_and_report(records, package, arch, jobs, ray, output=None, as_json=as_json)


def bundle(
    output: Annotated[str, typer.Option("-o", "--output", help="The file to write, such as kernels.kjb.")],
    records: Records = None,
    package: Packages = None,
    arch: Arches = None,
    jobs: Jobs = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Do what `prebuild` does, and also write the binaries to one archive, for machines that have no compiler."""
    _prebuild_and_report(records, package, arch, jobs, ray, output=output, as_json=as_json)


def _prebuild_and_report(
    records: Records, packages: Packages, arch: Arches, jobs: Jobs, ray: Ray, output: str | None, as_json: bool
) -> None:
    if not (records or packages):
        raise ArgumentError("there is nothing to build. Give a record file, or --package NAME.")
    with _stdout_to_stderr(), contextlib.ExitStack() as stack:
        executor = stack.enter_context(ray_executor.RayExecutor(ray)) if ray else None
        prebuilt = prebuild_records(
            records or (), package=packages or (), arch=arch or (), jobs=jobs, executor=executor, bundle=output
        )
    if as_json:
        path = {"path": os.path.abspath(output)} if output else {}
        print_json({**dataclasses.asdict(prebuilt), **path})
        return
    choices = f", with {prebuilt.choices} tuning choices" if prebuilt.choices else ""
    print(f"{prebuilt.built} built and {prebuilt.cached} already cached{choices}, in {prebuilt.seconds:.1f} s")
    if output:
        print(f"wrote {output}, {size_text(os.path.getsize(output))}")
        if devices := coverage.summary(coverage.gaps(Bundle(output))):
            print(devices)


def show(path: str, arches: list[str], as_json: bool) -> None:
    """Print a bundle's contents. Exit with 1 if the bundle lacks code for one of `arches`."""
    opened = Bundle(path)
    rows = sorted((entry.label, list(entry.target)) for entries in opened.contents() for entry in entries)
    choice_count = len(opened.choice_keys(""))
    gaps = coverage.gaps(opened, arches)
    if as_json:
        entries = [{"label": label, "target": target} for label, target in rows]
        print_json({"entries": entries, "choices": choice_count, "missing": gaps})
    elif arches:
        print(coverage.summary(gaps))
        for device, labels in gaps.items():
            for label in labels:
                print(f"{device} cannot run {label}")
    else:
        print_table(("target", "binary"), ((", ".join(target) or "host", label) for label, target in rows))
        print(f"tuning choices: {choice_count}")
        print(coverage.summary(gaps))
    if arches and any(gaps.values()):
        raise typer.Exit(1)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, because Ray's messages would corrupt the output of --json.

    Ray also prints from C++, so the file descriptor itself is redirected.
    """
    saved_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, _STDOUT)
        os.close(saved_stdout)
