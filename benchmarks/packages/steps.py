"""Lists the steps, and runs them."""

from __future__ import annotations

import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Report
from benchmarks.packages import later, on_demand, ordinary, sass, table
from benchmarks.packages.archives import CONV, FLASH, PACKAGES
from benchmarks.packages.work import Work

DEFAULT_SECONDS = 3 * 3600


class Step(NamedTuple):
    function: Callable[[Work, str], None]
    packages: Sequence[str]
    is_side_by_side: bool = False


STEPS = {
    "ordinary": Step(ordinary.build, PACKAGES, is_side_by_side=True),
    "install": Step(on_demand.install, PACKAGES),
    "check": Step(on_demand.check, PACKAGES, is_side_by_side=True),
    "bundle": Step(on_demand.bundle, [FLASH]),
    "sass": Step(sass.of_package, PACKAGES, is_side_by_side=True),
    "launches": Step(later.launches, [CONV]),
    "warm": Step(later.warm, [CONV]),
    "all-kernels": Step(on_demand.all_kernels, [CONV]),
    "all-targets": Step(on_demand.all_targets, [CONV]),
}


def run(work: Work, name: str, packages: Sequence[str] = ()) -> bool:
    """Run a step for some packages, or for its usual ones. Return whether all went well; a failure stops no other."""
    step = STEPS[name]

    def attempt(package: str) -> bool:
        try:
            if time.monotonic() > work.deadline:
                raise TimeoutError("no time is left")
            step.function(work, package)
        except Exception as error:
            is_expected = isinstance(error, RuntimeError | TimeoutError)
            print(f"FAILED {name}:{package}: {error if is_expected else traceback.format_exc()}", file=sys.stderr)
            return False
        return True

    with ThreadPoolExecutor(len(PACKAGES) if step.is_side_by_side else 1) as pool:
        outcomes = list(pool.map(attempt, packages or step.packages))
    return all(outcomes)


def everything(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Work(Path(folder), time.monotonic() + DEFAULT_SECONDS)
        for name in STEPS:
            if not run(work, name):
                report.skipped.append(f"part of the packages' step {name} (it failed)")
        table.fill(report, work)
