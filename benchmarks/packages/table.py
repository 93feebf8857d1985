"""Turns whatever results exist into the report's rows."""

from __future__ import annotations

from typing import Any

from benchmarks.harness import Report, Row
from benchmarks.packages.archives import CONV, FLASH, PACKAGES
from benchmarks.packages.work import Work

_KERNELS_TO_COMPARE = 20


def fill(report: Report, work: Work) -> None:
    for package in PACKAGES:
        results = work.results(package)
        _builds(report, package, results)
        _later(report, package, results)
        for name, what in (("check", "match the reference"), ("bundle", "match it from a bundle, with no compiling")):
            if cases := results.get(name):
                _count(report, f"{package}: cases that {what}", sum(c["passed"] for c in cases.values()), len(cases))
    compared = [results["sass"] for results in map(work.results, PACKAGES) if "sass" in results]
    if compared:
        same, different = (sum(len(each[name]) for each in compared) for name in ("same", "different"))
        _count(report, "Kernels with the ordinary build's SASS", same, max(same + different, _KERNELS_TO_COMPARE))


def _builds(report: Report, package: str, results: dict[str, Any]) -> None:
    ordinary = results.get("ordinary")
    finished = {name: values for name, values in results.items() if values.get("finished", True)}
    report.skipped += [f"{package}, {name} (out of time)" for name in results.keys() - finished.keys() - {"ordinary"}]

    def speedup(measure: str, ours: float, at_least: float | None, has_first_pass: bool = False) -> None:
        if not ordinary:
            report.amount(f"{package}: {measure}", ours, "s")
            return
        peer = "ordinary" + (", estimated" if ordinary["is_estimate"] else "")
        peer += "" if ordinary["finished"] else ", at least"
        theirs = ordinary["seconds"] + (ordinary.get("first_pass", 0) if has_first_pass else 0)
        report.speedup(f"{package}: {measure}", ours, peer, theirs, at_least)

    install, first = finished.get("install"), finished.get("first pass")
    if install and package in (FLASH, CONV):
        speedup("installing", install["seconds"], 15 if package == FLASH else None)
    if install and first:
        total = install["seconds"] + first["seconds"]
        speedup("to the first forward and backward pass", total, 6 if package == FLASH else 10, has_first_pass=True)
    if "all kernels" in finished:
        speedup("installing with all kernels", finished["all kernels"]["seconds"], 4)
    if "all targets" in finished:
        report.amount(f"{package}: installing for its own nine targets", finished["all targets"]["seconds"], "s")
    for name, measure in (("first pass", "on demand"), ("all kernels", "with all kernels")):
        if name in finished and ordinary and ordinary["peak"]["bytes"]:
            ours, theirs = (each["peak"]["bytes"] / 1e9 for each in (finished[name], ordinary))
            report.ratio(f"{package}: peak memory of one compiler, {measure}", ours, "ordinary", theirs, "GB", 1)


def _later(report: Report, package: str, results: dict[str, Any]) -> None:
    if launches := results.get("launches"):
        for name, measure in (("host", "a later launch"), ("device", "a kernel's device time")):
            report.ratio(
                f"{package}: {measure}", launches[name]["ours"], "ordinary", launches[name]["theirs"], "us", 1.02
            )
    if warm := results.get("warm"):
        for name, start in (("seconds", "its start"), ("after_torch", "when torch is ready")):
            extra = warm[name]["ours"] - warm[name]["theirs"]
            report.amount(f"{package}: a warm process's extra time to a result, from {start}", extra, "s", 0.1)
    elif "warm pass" in results:
        report.amount(f"{package}: a warm process, from when torch is ready", results["warm pass"]["after_torch"], "s")


def _count(report: Report, measure: str, good: int, wanted: int) -> None:
    report.add(Row(measure, good, f"of {wanted}", "", 0, good, "all", good == wanted))
