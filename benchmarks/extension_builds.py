"""Build times of unmodified torch extensions: kilnjit.torch against torch.utils.cpp_extension, on the same cores.

The cores are split into lanes, and a lane runs one build at a time. torch's builds all come first, and then kilnjit's.
These suites need a CUDA build of torch, but no GPU. If EXTENSION_BUILDS_DIR names a folder, the builds are kept there
for tests/gpu/test_extensions.py. Each suite first deletes its own earlier builds there.

`python -m benchmarks.extension_builds CASE...` times only kilnjit's builds of those cases, one after another.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import Report, Row
from tests.torch.extensions import cases, runner
from tests.torch.extensions.cases import Case
from tests.torch.extensions.real import REAL
from tests.torch.extensions.runner import Outcome

LANE_CORES = 3
# torch runs one compiler for each file. No case of `sources` has more than two, so a third core would stay idle.
TWO_FILE_LANE_CORES = 2
TYPOS = {"The error for a typo in a kernel": cases.KERNEL_TYPO, "The error for a typo in host code": cases.HOST_TYPO}


@dataclass(frozen=True)
class Pair:
    """torch's build and kilnjit's build of one source."""

    name: str
    theirs: Outcome
    ours: Outcome


def sources(report: Report) -> None:
    if not _can_build(report):
        return
    with _folder("sources") as folder, tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        with _lanes(TWO_FILE_LANE_CORES) as lanes:
            full_job = lanes.submit(runner.build, cases.TYPICAL, "kilnjit", scratch / "full", full_build=True)
            slowest_first = sorted(cases.CASES, key=lambda case: not case.needs_cuda)
            their_jobs = {case.name: lanes.submit(runner.build, case, "torch", folder) for case in slowest_first}
            for typo in TYPOS.values():
                their_jobs[typo.name] = lanes.submit(runner.build, typo, "torch", scratch / typo.name)
            theirs = {name: job.result() for name, job in their_jobs.items()}
            full = _must_build(cases.TYPICAL, full_job.result())

        with _lanes(LANE_CORES) as lanes:
            edits_job = lanes.submit(_build_and_edit, theirs, scratch / "edits")
            lanes.submit(_warm, folder).result()
            unfamiliar_jobs = [
                lanes.submit(_build_ours, case, theirs[case.name], _copy_of_cache(folder, scratch / case.name), novelty)
                for novelty, case in cases.UNFAMILIAR.items()
            ]
            later_jobs = [lanes.submit(_build_ours, case, theirs[case.name], folder) for case in cases.CASES]
            later = _built(report, [job.result() for job in later_jobs])
            unfamiliar = _built(report, [job.result() for job in unfamiliar_jobs])
            edits = edits_job.result()

    def chosen(is_wanted: Callable[[Case], bool]) -> list[Pair]:
        return [pair for pair in later if is_wanted(cases.BY_NAME[pair.name])]

    cuda = chosen(lambda case: case.needs_cuda)
    cpp = chosen(lambda case: not case.needs_cuda)
    model_style = chosen(lambda case: case in cases.MODEL_STYLE)
    empty_cache = edits[cases.TYPICAL.name]
    _speedup(report, f"Each later CUDA source, median of {len(cuda)}", cuda, 20)
    _speedup(
        report, f"A later source whose leading includes or flags are new, median of {len(unfamiliar)}", unfamiliar, 10
    )
    _speedup(report, f"A later `.cpp` source, median of {len(cpp)}", cpp, 8)
    _speedup(report, "An edit to a kernel's body, against torch's first build", [edits[cases.KERNEL_EDIT.name]], 60)
    _speedup(report, "A typical source, on an empty cache", [empty_cache], 6)
    _speedup(
        report, f"Sources in the style of models, in CPU time, median of {len(model_style)}", model_style, 20, _cpu
    )

    for pair in unfamiliar:
        _speedup(report, f"A later source that is the first with {pair.name}", [pair])
    _speedup(report, "The typical source, as a later source", chosen(lambda case: case is cases.TYPICAL))
    _speedup(report, "The same source under a new module name", [edits[cases.RENAMED.name]])
    _speedup(report, "An edit to host code, against torch's first build", [edits[cases.HOST_EDIT.name]])
    for measure, typo in TYPOS.items():
        _speedup(report, measure, [edits[typo.name]])
    report.ratio("A source that needs the full build", full.seconds, "torch", empty_cache.theirs.seconds, "s")
    _memory(report, "The compilers' peak memory, on an empty cache", [empty_cache])
    _memory(report, "The compilers' peak memory, over all later sources", later)


def real(report: Report) -> None:
    if not _can_build(report):
        return
    with _folder("real") as folder, _lanes(LANE_CORES) as lanes:
        warming = lanes.submit(_warm, folder)
        theirs = list(lanes.map(lambda case: runner.build(case, "torch", folder), REAL))
        warming.result()
        pairs = _built(report, list(lanes.map(lambda case, peer: _build_ours(case, peer, folder), REAL, theirs)))

    _speedup(report, f"The real extensions, median of {len(pairs)}", pairs)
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
def _lanes(lane_cores: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool in which each thread has cores of its own. The processes that a thread starts inherit them."""
    cores = sorted(os.sched_getaffinity(0))
    count = max(1, len(cores) // lane_cores)
    free: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for lane in range(count):
        free.put(cores[lane * lane_cores : (lane + 1) * lane_cores])
    pool = ThreadPoolExecutor(count, initializer=lambda: os.sched_setaffinity(0, free.get()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _warm(folder: Path) -> None:
    """Build a first CUDA source and a first C++ source, so that the cache holds what extensions share."""
    for case in (cases.CUDA_WARM_UP, cases.CPP_WARM_UP):
        _must_build(case, runner.build(case, "kilnjit", folder))


def _copy_of_cache(folder: Path, destination: Path) -> Path:
    name = runner.SUBFOLDERS["kilnjit"]
    shutil.copytree(folder / name, destination / name, symlinks=True)
    return destination


def _build_ours(case: Case, theirs: Outcome, folder: Path, label: str = "") -> Pair:
    """Build with kilnjit. Print both times and the route, because a whole suite takes minutes."""
    pair = Pair(label or case.name, theirs, runner.build(case, "kilnjit", folder))
    sys.stderr.write(f"{pair.name}: torch {_time(theirs)}, kilnjit {_time(pair.ours)}, {_route(pair.ours)}\n")
    sys.stderr.flush()
    return pair


def _build_and_edit(theirs: dict[str, Outcome], folder: Path) -> dict[str, Pair]:
    """Build the typical source on an empty cache, and edit it as its author would. Return the pairs by case."""
    first_build = _must_build(cases.TYPICAL, theirs[cases.TYPICAL.name])
    pairs = {}
    for case in (cases.TYPICAL, cases.RENAMED, cases.KERNEL_EDIT, cases.HOST_EDIT):
        pairs[case.name] = _build_ours(case, first_build, folder, "empty cache" if case is cases.TYPICAL else "")
        _must_build(case, pairs[case.name].ours)
    for case in TYPOS.values():
        pair = pairs[case.name] = _build_ours(case, theirs[case.name], folder)
        for outcome in (pair.theirs, pair.ours):
            if "misspelt" not in (outcome.error or ""):
                raise RuntimeError(f"{case.name} should give an error that names the typo, but gave {outcome.error}")
    return pairs


def _must_build(case: Case, outcome: Outcome) -> Outcome:
    if outcome.error:
        raise RuntimeError(f"{case.name} did not build:\n{outcome.error}")
    return outcome


def _route(ours: Outcome) -> str:
    if ours.took_short_route:
        return "short route"
    reasons = [f"{route.source}: {route.detail}" for route in ours.routes if not route.short]
    return f"full build ({'; '.join(reasons)})" if reasons else "no route reported"


def _time(outcome: Outcome) -> str:
    times = f"{outcome.seconds:.2f} s ({outcome.cpu_seconds:.1f} s of CPU)"
    return f"failed in {times}" if outcome.error else times


def _wall(outcome: Outcome) -> float:
    return outcome.seconds


def _cpu(outcome: Outcome) -> float:
    return outcome.cpu_seconds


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


def _speedup(
    report: Report,
    measure: str,
    pairs: Sequence[Pair],
    at_least: float | None = None,
    clock: Callable[[Outcome], float] = _wall,
) -> None:
    """Report the pair with the median ratio. Of an even number, that is the worse of the middle two."""
    ranked = sorted(pairs, key=lambda pair: clock(pair.theirs) / clock(pair.ours))
    middle = ranked[(len(ranked) - 1) // 2]
    report.speedup(measure, clock(middle.ours), "torch", clock(middle.theirs), at_least)


def _memory(report: Report, measure: str, pairs: Sequence[Pair]) -> None:
    ours = max(pair.ours.peak_bytes for pair in pairs)
    theirs = max(pair.theirs.peak_bytes for pair in pairs)
    report.ratio(measure, ours / 1e9, "torch", theirs / 1e9, "GB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time kilnjit's builds of some cases, in order, on all cores.")
    parser.add_argument("cases", nargs="+", choices=runner.ALL_CASES, metavar="CASE")
    parser.add_argument("--empty", action="store_true", help="start without the warm-ups, on an empty cache")
    parser.add_argument("--verbose", action="store_true", help="print the commands of each build")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.empty:
            _warm(Path(folder))
        for name in arguments.cases:
            ours = runner.build(runner.ALL_CASES[name], "kilnjit", folder)
            if arguments.verbose:
                print(ours.log, ours.error or "")
            print(f"{name}: {_time(ours)}, {_route(ours)}", flush=True)


if __name__ == "__main__":
    main()
