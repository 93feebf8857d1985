"""Build times of unmodified torch extensions: kilnjit.torch against torch.utils.cpp_extension, on the same cores.

The cores are split into lanes. A lane runs one build at a time, and both builds of one source run on the same lane.
These suites need a CUDA build of torch, but no GPU. If EXTENSION_BUILDS_DIR names a folder, the builds are kept there
for tests/gpu/test_extensions.py. Each suite first deletes its own earlier builds there.
"""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import Report, Row
from tests.torch.extensions import cases, runner
from tests.torch.extensions.cases import Case
from tests.torch.extensions.real import REAL
from tests.torch.extensions.runner import Outcome

LANE_CORES = 3


@dataclass(frozen=True)
class Pair:
    """torch's build and kilnjit's build of one source."""

    name: str
    theirs: Outcome
    ours: Outcome


@dataclass(frozen=True)
class Typical:
    """The builds of the typical source and of its edits."""

    later: Pair
    empty_cache: Pair
    kernel_edit: Pair
    host_edit: Pair
    kernel_typo: Pair
    host_typo: Pair
    full_build: Pair


def sources(report: Report) -> None:
    if not _can_build(report):
        return
    with _folder("sources") as folder, _lanes() as lanes:
        warmed = lanes.submit(_warm, folder)
        typical_job = lanes.submit(_build_typical, folder, warmed)
        others = [case for case in cases.CASES if case is not cases.TYPICAL]
        cuda_jobs = [lanes.submit(_build_both, case, folder, warmed) for case in others if case.needs_cuda]
        cpp_jobs = [lanes.submit(_build_both, case, folder, warmed) for case in others if not case.needs_cuda]
        typical = typical_job.result()
        cuda = _built(report, [typical.later, *(job.result() for job in cuda_jobs)])
        cpp = _built(report, [job.result() for job in cpp_jobs])

    _speedup(report, "A typical `load_inline` CUDA source, on an empty cache", [typical.empty_cache], 5)
    _speedup(report, "The typical source, as a later source", [typical.later])
    _speedup(report, f"Each later CUDA source, median of {len(cuda)}", cuda, 15)
    _speedup(report, f"A `.cpp` extension after the first, median of {len(cpp)}", cpp, 10)
    _speedup(report, "The error for a typo in a kernel", [typical.kernel_typo], 10)
    _speedup(report, "The error for a typo in host code", [typical.host_typo], 10)
    _speedup(report, "An edit to a kernel's body", [typical.kernel_edit])
    _speedup(report, "An edit to host code", [typical.host_edit])
    full = typical.full_build
    report.ratio("A source that needs the full build", full.ours.seconds, "torch", full.theirs.seconds, "s", 1.15)
    _memory(report, "The compilers' peak memory, on an empty cache", [typical.empty_cache])
    _memory(report, "The compilers' peak memory, over all later sources", [*cuda, *cpp])


def real(report: Report) -> None:
    if not _can_build(report):
        return
    with _folder("real") as folder, _lanes() as lanes:
        warmed = lanes.submit(_warm, folder)
        jobs = [lanes.submit(_build_both, case, folder, warmed) for case in REAL]
        pairs = _built(report, [job.result() for job in jobs])

    _speedup(report, f"The real extensions, median of {len(pairs)}", pairs, 5)
    share = 100 * statistics.mean(pair.ours.took_short_route for pair in pairs)
    measure = "The real extensions with every source on the short route"
    report.add(Row(measure, share, "%", "", 0, share, "at least 75 %", share >= 75))


def _can_build(report: Report) -> bool:
    if not torch.version.cuda:
        report.skipped.append("extension_builds (torch is not built for CUDA)")
        return False
    return report.has("ninja")


@contextlib.contextmanager
def _folder(group: str) -> Iterator[Path]:
    """Yield the folder for the builds, which holds none from an earlier run."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = runner.builds_folder(group, temporary)
        for name in runner.SUBFOLDERS.values():
            shutil.rmtree(folder / name, ignore_errors=True)
        yield folder


@contextlib.contextmanager
def _lanes() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool in which each thread has cores of its own. The processes that a thread starts inherit them."""
    cores = sorted(os.sched_getaffinity(0))
    count = max(1, len(cores) // LANE_CORES)
    free: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for lane in range(count):
        free.put(cores[lane * LANE_CORES : (lane + 1) * LANE_CORES])
    pool = ThreadPoolExecutor(count, initializer=lambda: os.sched_setaffinity(0, free.get()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _warm(folder: Path) -> None:
    """Build a first CUDA source and a first C++ source, so that the cache holds what extensions share."""
    for case in (cases.CUDA_WARM_UP, cases.CPP_WARM_UP):
        _must_build(case, runner.build(case, "kilnjit", folder))


def _build_both(case: Case, folder: Path, warmed: Future[None]) -> Pair:
    theirs = runner.build(case, "torch", folder)
    warmed.result()
    return _announced(case.name, theirs, runner.build(case, "kilnjit", folder))


def _build_typical(folder: Path, warmed: Future[None]) -> Typical:
    """Build the typical source, and then edit it as its author would. One build by torch is the peer for all edits."""
    later = _build_both(cases.TYPICAL, folder, warmed)
    theirs = _must_build(cases.TYPICAL, later.theirs)

    def against_theirs(label: str, case: Case, cache: str, full_build: bool = False) -> Pair:
        ours = runner.build(case, "kilnjit", cache, full_build=full_build)
        return _announced(label, theirs, _must_build(case, ours))

    with tempfile.TemporaryDirectory() as edited, tempfile.TemporaryDirectory() as empty:
        return Typical(
            later=later,
            empty_cache=against_theirs("empty cache", cases.TYPICAL, edited),
            kernel_edit=against_theirs("kernel edit", cases.KERNEL_EDIT, edited),
            host_edit=against_theirs("host edit", cases.HOST_EDIT, edited),
            kernel_typo=_build_typo(cases.KERNEL_TYPO, edited),
            host_typo=_build_typo(cases.HOST_TYPO, edited),
            full_build=against_theirs("full build", cases.TYPICAL, empty, full_build=True),
        )


def _build_typo(case: Case, folder: str) -> Pair:
    theirs = runner.build(case, "torch", folder)
    ours = runner.build(case, "kilnjit", folder)
    for outcome in (theirs, ours):
        if "misspelt" not in (outcome.error or ""):
            raise RuntimeError(f"{case.name} should fail with an error that names the typo, but gave {outcome.error}")
    return _announced(case.name, theirs, ours)


def _must_build(case: Case, outcome: Outcome) -> Outcome:
    if outcome.error:
        raise RuntimeError(f"{case.name} did not build:\n{outcome.error}")
    return outcome


def _announced(label: str, theirs: Outcome, ours: Outcome) -> Pair:
    """Print the two times and the route, because a whole suite takes minutes."""
    reasons = [f"{route.source}: {route.detail}" for route in ours.routes if not route.short]
    route = "no route reported"
    if ours.took_short_route:
        route = "short route"
    elif reasons:
        route = f"full build ({'; '.join(reasons)})"
    sys.stderr.write(f"{label}: torch {_time(theirs)}, kilnjit {_time(ours)}, {route}\n")
    sys.stderr.flush()
    return Pair(label, theirs, ours)


def _time(outcome: Outcome) -> str:
    return f"failed in {outcome.seconds:.1f} s" if outcome.error else f"{outcome.seconds:.1f} s"


def _built(report: Report, pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs that both loaders built, and report the others. To refuse what torch builds misses a target."""
    built = []
    for pair in pairs:
        if pair.theirs.error:
            report.skipped.append(f"{pair.name} (torch cannot build it)")
        elif pair.ours.error:
            print(pair.ours.error, file=sys.stderr)
            report.amount(f"kilnjit refused {pair.name}, which torch builds", 1, "sources", at_most=0)
        else:
            built.append(pair)
    return built


def _speedup(report: Report, measure: str, pairs: Sequence[Pair], at_least: float | None = None) -> None:
    """Report the pair with the median ratio. Of an even number, that is the worse of the middle two."""
    ranked = sorted(pairs, key=lambda pair: pair.theirs.seconds / pair.ours.seconds)
    middle = ranked[(len(ranked) - 1) // 2]
    report.speedup(measure, middle.ours.seconds, "torch", middle.theirs.seconds, at_least)


def _memory(report: Report, measure: str, pairs: Sequence[Pair]) -> None:
    ours = max(pair.ours.peak_bytes for pair in pairs)
    theirs = max(pair.theirs.peak_bytes for pair in pairs)
    report.ratio(measure, ours / 1e9, "torch", theirs / 1e9, "GB", 1)
