"""The time and memory of kj.check, and what it catches beside compute-sanitizer."""

from __future__ import annotations

import re
import shutil
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

import kilnjit as kj
from benchmarks import contenders
from benchmarks.harness import ROOT, Report, timed, timed_with_peak
from kilnjit._system import settings
from tests.sandbox.check import planted

ELEMENTS = 87_500  # Three float32 arrays of this length take 1 MB, and none ends on a multiple of 256 bytes.
LARGE_ELEMENTS = 1 << 25
SIX_ARRAYS = """
__global__ void six(float* out, const float* a, const float* b, const float* c, const float* d, const float* e, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i] + c[i] + d[i] + e[i + 1];
}
"""
# This calls each planted kernel but the one that hangs, and prints the name of each that is stopped.
PROGRAM = """
import sys, torch, kilnjit
from tests.sandbox.check import planted
lib = planted.library("cuda")
for case in planted.CASES:
    if case.name != "spins_for_ever":
        try:
            planted.operator(lib, case, "cuda", sys.argv[1] == "faulty")(*planted.inputs(case, "cuda"))
            torch.cuda.synchronize()
        except kilnjit.CheckError:
            print("at", case.name + "<")
"""


def _passes(*call: Any, **keywords: Any) -> None:
    if not (checked := kj.check(*call, **keywords)):
        raise RuntimeError(f"a right call has findings: {checked}")


def _right_call(report: Report, where: str, function: Any, device: str) -> None:
    def check(count: int) -> None:
        launch = {"grid": -(-count // 256), "block": 256} if device == "cuda" else {}
        _passes(function, *arrays, count, **launch)

    arrays = [torch.randn(ELEMENTS, device=device) for _ in range(3)]
    seconds = statistics.median(timed(lambda: check(ELEMENTS)) for _ in range(21))
    report.amount(f"Checking a right call on 1 MB, {where}", seconds, "ms", 0.05)
    if device == "cpu":
        arrays = [torch.randn(LARGE_ELEMENTS) for _ in range(3)]
        _, peak = timed_with_peak(lambda: check(LARGE_ELEMENTS))
        size = sum(array.nbytes for array in arrays) / 1e6
        report.ratio("Peak memory of the sandbox", peak, "the arrays", size, "MB", 3)


def host(report: Report) -> None:
    _right_call(report, "on the host", contenders.kilnjit_host(), "cpu")


def on_device(report: Report) -> None:
    _right_call(report, "on a GPU", contenders.kilnjit_kernel(), "cuda")
    kernel = kj.inline(SIX_ARRAYS, "cuda").kernel()
    arrays = [torch.randn(1000, device="cuda") for _ in range(6)]

    def name_the_array() -> None:
        if [finding.parameter for finding in kj.check(kernel, *arrays, 1000, grid=4, block=256).findings] != ["e"]:
            raise RuntimeError("the wrong array was named")

    seconds = statistics.median(timed(name_the_array) for _ in range(3))
    report.amount("Naming the last of six arrays after a GPU's fault", seconds, "s", 5)


def sanitizer(report: Report) -> None:
    if not shutil.which("compute-sanitizer"):
        report.skipped.append("compute-sanitizer (not installed)")
        return
    planted.precompile(planted.library("cuda"), "cuda")
    wrapper = [
        "compute-sanitizer",
        "--destroy-on-device-error",
        "kernel",
        "--print-limit",
        "0",
        "--show-backtrace",
        "no",
    ]

    def run(kind: str, prefix: list[str], **variables: str) -> tuple[float, int]:
        start = time.perf_counter()
        command = [*prefix, sys.executable, "-c", PROGRAM, kind]
        printed = subprocess.run(
            command, env={**settings.read().env, **variables}, cwd=ROOT, stdout=subprocess.PIPE, text=True
        ).stdout
        return time.perf_counter() - start, len(set(re.findall(r"at (?:void )?(\w+)<", printed)))

    for kind in ("right", "faulty"):
        our_seconds, our_count = run(kind, [], KILNJIT_CHECK="1")
        their_seconds, their_count = run(kind, wrapper)
        report.ratio(
            f"A torch program of {len(planted.CASES) - 1} {kind} kernels",
            our_seconds,
            "compute-sanitizer",
            their_seconds,
            "s",
        )
        report.amount(f"Kernels reported among the {kind} (compute-sanitizer: {their_count})", our_count, "kernels")
