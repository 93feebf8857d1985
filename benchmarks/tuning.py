"""Tuning inside an operator's call: how long it takes, how good its choice is, and what later calls cost."""

from __future__ import annotations

import functools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

import kilnjit as kj
from benchmarks import contenders
from benchmarks.calls import N
from benchmarks.harness import Report, in_new_process, interleaved, loop, timed
from benchmarks.operators import SHAPES, call_times

ROWS = (128, 512, 1024, 2048, 4096, 8192)
_LONG_SEARCH_SECONDS = 0.1  # This is five times as long as tuning takes for each candidate.


def cold(report: Report) -> None:
    if not report.has("triton"):
        return
    ours, theirs = (
        statistics.median(in_new_process("cold_tuning", name) for _ in range(2)) for name in ("kilnjit", "Triton")
    )
    report.ratio("Tuning 12 candidates, cold, to the first result", ours, "Triton's `autotune`", theirs, "s", 0.5)


def later_calls(report: Report) -> None:
    kernel = kj.inline(contenders.TUNABLE, "cuda").kernel("add_kernel")
    declare = functools.partial(kj.op, kernel, SHAPES, grid="cdiv(n, BLOCK * ITEMS)", block="BLOCK")
    tensors = torch.randn(2, N, device="cuda")
    tuned = declare(values={"n": "numel(x)"}, tune=contenders.CANDIDATES)
    tuned(*tensors)
    untuned = declare(values={"n": "numel(x)", **tuned.tunings[0].trials[0].candidate})
    times = call_times({"tuned": tuned, "untuned": untuned}, *tensors, 500, torch.cuda.synchronize)
    report.ratio("A tuned op's call", times["tuned"], "the same op untuned", times["untuned"], "us", 1.03)


def gemm(report: Report) -> None:
    from examples import deep_gemm_bf16 as example
    from tests import workloads

    lib = example.library(workloads.folder("deep_gemm"))
    tuned, fixed = example.declare(lib, example.TILES), example.declare(lib)
    b = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    winners_and_bests = []
    for rows in ROWS:
        a = torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16)
        d = tuned(a, b)
        torch.testing.assert_close(d, a @ b.T, rtol=2e-2, atol=1e-2)
        print(tuned.tunings[-1], file=sys.stderr)
        calls: dict[Any, Any] = {"fixed": fixed.bind(a, b, d=d), "cuBLAS": functools.partial(torch.mm, a, b.T, out=d)}
        for rank, trial in enumerate(tuned.tunings[-1].trials):
            if trial.seconds:
                calls[rank] = example.declare(lib, **trial.candidate).bind(a, b, d=d)
        times = {
            name: timing.median for name, timing in kj.bench(calls, seconds=_LONG_SEARCH_SECONDS, device=0).items()
        }
        report.ratio(f"Tuned GEMM, {rows:,} rows", times[0], "the fixed tiles", times.pop("fixed"), "us")
        report.ratio(f"Tuned GEMM, {rows:,} rows", times[0], "cuBLAS", times.pop("cuBLAS"), "us")
        winners_and_bests.append((times[0], min(times.values())))
    worst = max(winners_and_bests, key=lambda pair: pair[0] / pair[1])
    report.ratio("The winner, at its worst size", worst[0], "the best of a long search", worst[1], "us", 1.03)


_SCALE = """
template <int WAYS> void scale(const float* x, float* y, int n) {
  if (WAYS == 1) for (volatile int i = 0; i < n; i = i + 1) y[i] = 2 * x[i];
  else for (int i = 0; i < n; ++i) y[i] = 2 * x[i];
}
template <int WAYS> void head(const float* x, float* y, long n) { for (int i = 0; i < 256; ++i) y[i] = x[i] + 1; }
template <int WAYS> void bump(float* x, long n) { for (int i = 0; i < 256; ++i) x[i] += 1; }
"""
_FIRST_KILOBYTE = """
__global__ void head(const float* x, float* y, long n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i] + 1;
}
__global__ void bump(float* x, long n) { x[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
"""
_CALL_COUNT = 200
_LARGE_COUNT = 1 << 29  # This many floats take 2 GB.


def sizes_on_host(report: Report) -> None:
    scale = kj.op(kj.inline(_SCALE).scale, "x[n] -> y[n]", tune={"WAYS": [1, 2, 4, 8]})
    _varied_sizes(report, "host", scale, lambda n: [torch.rand(n)], 1 << 16)
    untuned = kj.op(kj.inline(_SCALE).scale, "x[n] -> y[n]", values={"WAYS": 2})
    x = torch.rand(N)
    scale(x)
    calls = {name: loop("op(x)", {"op": op, "x": x}, 20_000) for name, op in (("tuned", scale), ("untuned", untuned))}
    times = interleaved(calls, 31)
    report.ratio("A tuned op's call, host", times["tuned"], "the same op untuned", times["untuned"], "us", 1.03)


def sizes_on_device(report: Report) -> None:
    kernel = kj.inline(contenders.TUNABLE + "// Its binaries are not in the cache yet.", "cuda").kernel("add_kernel")
    add = kj.op(
        kernel, "x[n], y[n] -> out[n]", tune=contenders.CANDIDATES, grid="cdiv(n, BLOCK * ITEMS)", block="BLOCK"
    )
    _varied_sizes(report, "GPU", add, lambda n: [torch.rand(n, device="cuda") for _ in range(2)], 1 << 20)


def _varied_sizes(report: Report, place: str, op: Any, inputs: Callable[[int], list[Any]], bucket: int) -> None:
    arrays = inputs(bucket)
    first = timed(lambda: op(*arrays))
    winner = op.bind(*arrays)._describe()["callable"]
    sizes = random.Random(0).choices(range(bucket // 2 + 1, bucket + 1), k=_CALL_COUNT)
    calls = [[array[:size] for array in arrays] for size in sizes]
    later = timed(lambda: [op.bind(*call) for call in calls])
    others = sum(op.bind(*call)._describe()["callable"]._name != winner._name for call in calls)
    report.amount(f"Of {_CALL_COUNT} calls of varied sizes, {place}, those that miss the winner", others, "calls", 10)
    report.ratio(f"Choosing for those calls, {place}", later, "the first tuning", first, "s", 1)


def large_on_host(report: Report) -> None:
    lib, ways = kj.inline(_SCALE), {"WAYS": [1, 2, 4, 8]}
    ops = {"reads": kj.op(lib.head, "x[n] -> y[256]", tune=ways), "writes": kj.op(lib.bump, "x[n]", tune=ways)}
    _large_array(report, "host", ops, torch.rand(_LARGE_COUNT))


def large_on_device(report: Report) -> None:
    lib = kj.inline(_FIRST_KILOBYTE, "cuda")
    declare = functools.partial(kj.op, tune={"threads": [32, 64, 128, 256]}, grid="256 // threads", block="threads")
    ops = {"reads": declare(lib.kernel("head"), "x[n] -> y[256]"), "writes": declare(lib.kernel("bump"), "x[n]")}
    _large_array(report, "GPU", ops, torch.rand(_LARGE_COUNT, device="cuda"))


def _large_array(report: Report, place: str, ops: Mapping[str, Any], x: torch.Tensor) -> None:
    def write() -> None:
        with tempfile.TemporaryFile() as file:
            file.write(x.cpu().numpy().data)

    for verb, op in ops.items():
        kj.precompile(op.variants())
        writing = statistics.median(timed(write) for _ in range(3))
        tuning = timed(functools.partial(op, x))
        report.ratio(
            f"Tuning a call that {verb} 1 KB of 2 GB, {place}", tuning, "writing it to a file", writing, "s", 3
        )
