"""Memory after work that is repeated with something new each time."""

from __future__ import annotations

import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import kilnjit as kj
from benchmarks.harness import Report

BOUND = 20  # Megabytes.


def _megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def _growth(work: Callable[[int], bool], count: int) -> float:
    """Return the growth over `count` rounds, after a hundred. `work` says whether its result is right."""
    before = 0.0
    for turn in range(-100, count):
        if turn == 0:
            before = _megabytes()
        if not work(turn):
            raise RuntimeError(f"round {turn} gave a wrong result")
    return _megabytes() - before


def loads(report: Report) -> None:
    sources = {
        "a source": "int one() { return 1; }",
        "a source with a variable": "int one() { static int calls; return ++calls; }",
    }
    for name, source in sources.items():
        growth = _growth(lambda _, source=source: kj.inline(source).one() == 1, 100_000)
        report.amount(f"Growth over 100,000 loads of {name}", growth, "MB", BOUND)


def callbacks(report: Report) -> None:
    call = kj.inline("double call(double (*f)(int)) { return f(0); }").call

    def with_new_lambda(turn: int) -> bool:
        batch = np.full(10_000, turn, "float64")
        return call(lambda index: batch[index]) == turn

    report.amount("Growth over 10,000 callbacks that each hold 80 KB", _growth(with_new_lambda, 10_000), "MB", BOUND)


def jax_floats(report: Report) -> None:
    if not report.has("jax"):
        return
    import jax

    lib = kj.inline("void scale(const float* x, float* y, int n, float by) { while (n--) y[n] = by * x[n]; }")
    scale = kj.op(lib.scale, "x[n] -> y[n]")
    x = jax.device_put(np.ones(4, "float32"), jax.devices("cpu")[0])
    growth = _growth(lambda turn: np.asarray(scale(x, turn + 0.5))[0] == turn + 0.5, 10_000)
    report.amount("Growth over 10,000 float values through a JAX operator", growth, "MB", BOUND)
