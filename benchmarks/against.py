"""This tree against another commit, in one run: calls, launches, operators and warm starts.

Both are installed afresh, in the same way. Each is then timed in processes of its own, which take turns.
"""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import ROOT, Report, has_gpu, interleaved

baseline = "HEAD~1"  # A commit, or a folder with the sources. --against sets it.
TARGET = 1.05
PROCESSES = 5  # A call's time depends on where a process has its code and data.
ROUNDS = 9


def _install(source: Path, target: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run(command, check=True)


def _baseline_sources(folder: Path) -> Path:
    if Path(baseline).is_dir():
        return Path(baseline).resolve()
    subprocess.run(["git", "archive", baseline, "-o", folder / "baseline.tar"], cwd=ROOT, check=True)
    (folder / "sources").mkdir()
    subprocess.run(["tar", "xf", "../baseline.tar"], cwd=folder / "sources", check=True)
    return folder / "sources"


def _environment(install: Path) -> dict[str, str]:
    path = f"{install}:{sysconfig.get_path('purelib')}"
    return {**os.environ, "PYTHONPATH": path, "KILNJIT_CACHE_DIR": f"{install}-cache"}


def _command(*arguments: str) -> list[str | Path]:
    return [sys.executable, "-S", ROOT / "benchmarks/against_worker.py", *arguments]  # -S hides an editable install.


@contextmanager
def _worker(install: Path, device: str) -> Iterator[subprocess.Popen[str]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(_command("calls", device), env=_environment(install), text=True, **pipes) as worker:
        yield worker


def _ask(worker: subprocess.Popen[str], measure: str) -> float:
    print(measure, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def _calls(report: Report, installs: dict[str, Path], device: str) -> None:
    samples: dict[str, list[dict[str, float]]] = {}
    for _ in range(PROCESSES):
        with _worker(installs["ours"], device) as ours, _worker(installs["theirs"], device) as theirs:
            measures, _ = (worker.stdout.readline().strip().split("|") for worker in (ours, theirs))
            for measure in measures:
                runs = {"ours": functools.partial(_ask, ours, measure)}
                runs["theirs"] = functools.partial(_ask, theirs, measure)
                samples.setdefault(measure, []).append(interleaved(runs, ROUNDS))
    for measure, pairs in samples.items():
        median = sorted(pairs, key=lambda pair: pair["ours"] / pair["theirs"])[len(pairs) // 2]
        report.ratio(measure, median["ours"], "the baseline", median["theirs"], "us", TARGET)


def _start(install: Path, program: str) -> float:
    return float(subprocess.check_output(_command("start", program), env=_environment(install)))


def _warm_starts(report: Report, installs: dict[str, Path]) -> None:
    for program in ("a function", "a function with a variable", "an operator"):
        runs = {name: functools.partial(_start, install, program) for name, install in installs.items()}
        interleaved(runs, 2)  # These fill the caches.
        rounds = [interleaved(runs, 2) for _ in range(15)]
        ours, theirs = (statistics.median(times[name] for times in rounds) for name in installs)
        report.ratio(f"Warm start of {program}", ours, "the baseline", theirs, "ms", TARGET)


def previous(report: Report) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        installs = {"ours": folder / "ours", "theirs": folder / "theirs"}
        _install(ROOT, installs["ours"])
        _install(_baseline_sources(folder), installs["theirs"])
        _calls(report, installs, "cpu")
        if has_gpu():
            _calls(report, installs, "cuda")
        _warm_starts(report, installs)
