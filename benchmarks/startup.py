"""Cold and warm starts, and memory, each in new processes."""

from __future__ import annotations

import functools
import tempfile

from benchmarks.harness import Report, in_new_process, interleaved

ROUNDS = 5


def _cold(report: Report, measure: str, ours: str, arrays: str, peers: dict[str, tuple[str, str, float]]) -> None:
    """A torch extension takes half a minute, so it is built once."""
    peers = {name: peer for name, peer in peers.items() if report.has(peer[0])}
    runs = {
        name: functools.partial(in_new_process, "cold", function, arrays) for name, (_, function, _) in peers.items()
    }
    slow = {"load_inline": runs.pop("load_inline")()} if "load_inline" in runs else {}
    times = interleaved({"kilnjit": functools.partial(in_new_process, "cold", ours, arrays), **runs}, ROUNDS) | slow
    for name, (_, _, target) in peers.items():
        report.speedup(measure, times["kilnjit"], name, times[name], target)


def cold_host(report: Report) -> None:
    peers = {"tvm-ffi": ("tvm_ffi", "tvm_ffi_host", 8.0), "load_inline": ("ninja", "torch_host", 50.0)}
    _cold(report, "Cold C++ function", "kilnjit_host", "cpu", peers)


def cold_kernel(report: Report) -> None:
    peers = {"cuda.core": ("cuda.core", "cuda_core_kernel", 1.0), "load_inline": ("ninja", "torch_kernel", 60.0)}
    _cold(report, "Cold CUDA kernel", "kilnjit_kernel", "cuda", peers)


def warm(report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        start = functools.partial(in_new_process, cache=cache)
        start("warm")
        start("warm", "strict")
        times = interleaved({"ours": lambda: start("warm"), "numpy": lambda: start("import_numpy")}, 21)
        report.ratio("Warm new process", times["ours"], "`import numpy`", times["numpy"], "ms", 0.5)
        report.amount("Memory of a warm start", start("warm_memory"), "MB", 15)
        report.amount("Growth over a million calls and a million refusals", start("growth"), "MB", 0.1)
