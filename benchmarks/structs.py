"""The cost of a call whose one argument is a struct of 16 fields, three of which are tensors."""

from __future__ import annotations

import ctypes
import itertools
import time
from typing import Any

import torch

import kilnjit as kj
from benchmarks.calls import ROUNDS, N, bare_library, checked
from benchmarks.harness import Report, interleaved, loop

POINTERS = ("x", "y", "out")
INTEGERS = ("n", "batch", "heads", "rows", "cols", "x_stride", "y_stride", "out_stride", "window", "offset")
REALS = ("scale", "bias", "eps")
STRUCT = f"""
struct Params {{
  const float *x, *y;
  float* out;
  int {", ".join(INTEGERS)};
  float {", ".join(REALS)};
}};
"""
HOST = "void add(Params p) { for (int i = 0; i < p.n; ++i) p.out[i] = p.scale * (p.x[i] + p.y[i]); }"
KERNEL = """
extern "C" __global__ void add(Params p) {
  const int i = threadIdx.x;
  if (i < p.n) p.out[i] = p.scale * (p.x[i] + p.y[i]);
}
"""
# The ctypes structure is filled by position, which is the quickest way.
NUMBERS = ", ".join((*INTEGERS, *REALS))
FILLED = f"Params(x.data_ptr(), y.data_ptr(), out.data_ptr(), {NUMBERS})"


class Params(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in POINTERS),
        *((name, ctypes.c_int) for name in INTEGERS),
        *((name, ctypes.c_float) for name in REALS),
    )


def _fields(device: str) -> dict[str, Any]:
    tensors = dict(zip(POINTERS, torch.randn(3, N, device=device), strict=True))
    return tensors | dict.fromkeys(INTEGERS, N) | dict.fromkeys(REALS, 1.0)


def _times(runs: dict[str, Any], fields: dict[str, Any], rounds: int) -> dict[str, float]:
    tensors = [fields[name] for name in POINTERS]
    return interleaved({name: checked(name, run, *tensors) for name, run in runs.items()}, rounds)


def host(report: Report) -> None:
    fields = _fields("cpu")
    names = {"f": kj.inline(STRUCT + HOST).add, "fields": fields, "Params": Params, **fields}
    runs = {"dict": loop("f(fields)", names, 20_000), "ctypes": loop(f"f({FILLED})", names, 20_000)}
    times = _times(runs, fields, ROUNDS)
    report.ratio("Host call, 16 fields from a dict", times["dict"], "filling a ctypes structure", times["ctypes"], "us")


def _first_use(field_count: int, serial: int) -> float:
    """Return the seconds of a new struct's first call by its fields. The function itself is built beforehand."""
    fields = "".join(f"int a{index};" for index in range(field_count))
    function = kj.inline(f"struct S {{ {fields} }}; int f(S s) {{ return s.a1 + {serial}; }}").f
    function.compile()
    start = time.perf_counter()
    if function(tuple(range(field_count))) != 1 + serial:
        raise RuntimeError("the struct was packed wrongly")
    return time.perf_counter() - start


def growth(report: Report) -> None:
    serials = itertools.count()
    runs = {"many": lambda: _first_use(10_000, next(serials)), "few": lambda: _first_use(1_000, next(serials))}
    times = interleaved(runs, 3)
    report.ratio("First use of a struct of 10,000 fields", times["many"], "1,000 fields", times["few"], "ms", 12)


def launch(report: Report) -> None:
    count = 500
    fields = _fields("cuda")
    kernel, bare = kj.inline(STRUCT + KERNEL, "cuda").kernel(), bare_library()
    function = bare.load_kernel(kernel.compile().path.read_bytes(), "add")
    packed = Params(*(value.data_ptr() if name in POINTERS else value for name, value in fields.items()))
    names = {"f": kernel, "fields": fields, "Params": Params, **fields}
    runs = {
        "dict": loop("f(fields, grid=1, block=256)", names, count),
        "filling a ctypes structure": loop(f"f({FILLED}, grid=1, block=256)", names, count),
        "cuLaunchKernelEx from C": lambda: bare.struct_launches(function, packed, count),
    }
    times = _times(runs, fields, 3 * ROUNDS)
    for peer, target in (("cuLaunchKernelEx from C", 1.25), ("filling a ctypes structure", 0.5)):
        report.ratio("Launch, 16 fields from a dict", times["dict"], peer, times[peer], "us", target)
