"""Starting many variants from a bundle, each contender in a new process."""

from __future__ import annotations

import functools
import tempfile

from benchmarks.harness import Report, in_new_process, interleaved


def bundle(report: Report) -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        start = functools.partial(in_new_process, "variants")
        building = start(200, "one by one", small, cache=small)
        together = start(200, "record", small, cache=f"{small}/other")
        start(2000, "record", large, cache=large)
        runs = {
            "bundle": lambda: start(200, "bundle", small),
            "cache": lambda: start(200, "cached", small, cache=f"{small}/other"),
            "large": lambda: start(2000, "bundle", large),
        }
        times = interleaved(runs, 7)
    measure = "200 kernel variants from a bundle"
    report.speedup(measure, times["bundle"], "building each as it is asked for", building, 100)
    report.speedup(measure, times["bundle"], "`precompile`", together)
    report.ratio(measure, times["bundle"], "a warm cache", times["cache"], "ms", 1.5)
    report.ratio("Each of 2,000", times["large"] / 2000, "each of 200", times["bundle"] / 200, "us", 1)
