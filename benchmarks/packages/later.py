"""What on-demand kernels cost once they are compiled. This needs both builds of a package."""

from __future__ import annotations

import statistics

from benchmarks.packages import on_demand
from benchmarks.packages.work import ORDINARY, Build, Work

_WARM_ROUNDS = 3


def launches(work: Work, package: str) -> None:
    builds = _builds(work, package)
    libraries = [build.library() for build in builds.values()]
    work.save(package, "launches", **builds["ours"].ask("launches", *libraries))


def warm(work: Work, package: str) -> None:
    """Time new processes to their first result. The two builds take turns."""
    builds = _builds(work, package)
    case = on_demand.CASES[package][0]
    if not builds["ours"].record.exists():  # It was installed again, so its kernels are not compiled yet.
        builds["ours"].ask("first_pass", case)
    answers: dict[str, list[dict[str, float]]] = {name: [] for name in builds}
    for turn in range(_WARM_ROUNDS):
        for name in sorted(builds, reverse=turn % 2 == 1):
            answers[name].append(builds[name].ask("first_pass", case))
    medians = {
        clock: {name: statistics.median(answer[clock] for answer in answers[name]) for name in builds}
        for clock in ("seconds", "after_torch")
    }
    work.save(package, "warm", **medians)


def _builds(work: Work, package: str) -> dict[str, Build]:
    theirs = Build(work, package, ORDINARY)
    if not theirs.library():
        raise RuntimeError(f"{theirs.folder} holds no finished build. Run the step `ordinary` first.")
    return {"ours": on_demand.installed(work, package), "theirs": theirs}
