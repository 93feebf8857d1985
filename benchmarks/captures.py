"""Capturing and replaying 2 GB: one array that is read, and one that is written."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch

import kilnjit as kj
from benchmarks.harness import Report, interleaved, timed

N = 250_000_000
SOURCES = {
    "cpu": "void f(const float* x, float* y, long n) { y[0] = x[0], y[n - 1] = x[n - 1]; }",
    "cuda": "__global__ void f(const float* x, float* y, long n) { y[0] = x[0], y[n - 1] = x[n - 1]; }",
}


def _anonymous_mb(pid: object) -> float:
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return 0.0
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def _peak_mb(work: Callable[[], object], processes: Callable[[], list[str]]) -> float:
    over, samples = threading.Event(), [0.0]

    def watch() -> None:
        while not over.wait(0.005):
            samples.append(sum(map(_anonymous_mb, processes())))

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        over.set()
        watcher.join()
    return max(samples)


def _descendants(parent: str = "") -> list[str]:
    parent = parent or str(os.getpid())
    try:
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    except OSError:
        return []
    return [process for child in children for process in (child, *_descendants(child))]


def _measure(report: Report, device: str) -> None:
    x, y = torch.rand(2, N, device=device)
    on_gpu = device == "cuda"
    lib = kj.inline(SOURCES[device], "cuda" if on_gpu else "c++")
    step = lib.kernel().bind(x, y, N, grid=1, block=1) if on_gpu else lib.f.bind(x, y, N)
    staging = torch.empty(1 << 22)

    def copy(folder: str) -> None:
        """The bytes that a capture writes: both inputs, and the output."""
        for number, tensor in enumerate((x, y, y)):
            with open(f"{folder}/{number}", "wb") as file:
                for part in tensor.split(len(staging)):
                    file.write((staging[: len(part)].copy_(part) if on_gpu else part).numpy())

    def capture(folder: str) -> Path:
        with kj.capture(folder) as captures:
            step()
        return captures.folders[0]

    def replay(folder: Path) -> None:
        if not (found := kj.replay(folder)).compared or not found:
            raise RuntimeError(f"the replay failed: {found}")

    def in_new_folder(work: Callable[[str], object]) -> Callable[[], float]:
        def once() -> float:
            with tempfile.TemporaryDirectory() as folder:
                return timed(lambda: work(folder))

        return once

    where = "a kernel's" if on_gpu else "a host function's"
    with tempfile.TemporaryDirectory() as kept:
        before = _anonymous_mb("self")
        report.amount(
            f"Extra host memory to capture {where} 2 GB",
            _peak_mb(lambda: capture(kept), lambda: ["self"]) - before,
            "MB",
            256,
        )
        folder = next(Path(kept).iterdir())
        if on_gpu:  # On the host, the arrays themselves are host memory.
            report.amount("Host memory of its replay", _peak_mb(lambda: replay(folder), _descendants), "MB", 256)
        runs = {
            "copy": in_new_folder(copy),
            "capture": in_new_folder(capture),
            "replay": lambda: timed(lambda: replay(folder)),
        }
        times = interleaved(runs, 9)
    for name in ("capture", "replay"):
        report.ratio(f"To {name} {where} 2 GB", times[name], "copying them to disk", times["copy"], "s", 2)


def host(report: Report) -> None:
    _measure(report, "cpu")


def on_device(report: Report) -> None:
    _measure(report, "cuda")
