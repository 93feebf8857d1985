"""Runs some steps of the packages' benchmark, and prints the table of all the results that the work folder holds."""

from __future__ import annotations

import argparse
import compileall
import contextlib
import io
import os
import sys
import time
from pathlib import Path

import kilnjit
from benchmarks.harness import Report
from benchmarks.packages import steps, table
from benchmarks.packages.archives import PACKAGES
from benchmarks.packages.work import Work


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packages", description=__doc__)
    parser.add_argument("folder", type=Path, help="the work folder, which keeps the builds and results.json")
    parser.add_argument("steps", nargs="*", metavar="STEP[:PACKAGE,...]", help=f"any of {', '.join(steps.STEPS)}")
    parser.add_argument("--seconds", type=float, default=steps.DEFAULT_SECONDS, help="stop all work after this long")
    arguments = parser.parse_args()
    chosen = [word.replace(":", ",").split(",") for word in arguments.steps]
    for name, *packages in chosen:
        if name not in steps.STEPS or not set(packages).issubset(PACKAGES):
            parser.error(f"the steps are {', '.join(steps.STEPS)}, and the packages are {', '.join(PACKAGES)}")

    work = Work(arguments.folder.resolve(), time.monotonic() + arguments.seconds)
    work.folder.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(Path(kilnjit.__file__).parent, quiet=1)  # As pip does.
    os.environ["PATH"] += f":{Path(sys.executable).parent}"  # torch looks for ninja there.
    outcomes = [steps.run(work, name, packages) for name, *packages in chosen]
    report = Report()
    with contextlib.redirect_stderr(io.StringIO()):  # A report also prints each row as it gets it.
        table.fill(report, work)
    print(report.markdown())
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
