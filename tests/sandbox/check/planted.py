"""Kernels with one planted fault each, and their right twins. The same body is built for a GPU and for the host.

In a body, `t` is the thread, `b` the block and `i` the thread's index in the grid. `BUG` turns the fault on.
"""

from typing import NamedTuple

import numpy as np
import torch

import kilnjit as kj

N, ROWS, COLS, BLOCK = 1001, 24, 40, 128
GRID = -(-N // BLOCK)
VECTORS = "const float* x, const float* y, float* out, int n"
MATRICES = "const float* x, float* out, int rows, int cols"


class Case(NamedTuple):
    name: str
    kind: str
    parameter: str | None
    body: str
    parameters: str = VECTORS
    shapes: str = "x[n], y[n] -> out[n]"
    inputs: str = "vectors"
    grid: int = GRID
    zeroed: str | None = None
    host_body: str = ""  # This replaces the whole of a kernel that needs threads which really run at once.


def matrix(name, kind, parameter, body, shapes="x[rows, cols] -> out[rows, cols]", **keywords):
    return Case(name, kind, parameter, body, MATRICES, shapes, "matrix", **keywords)


def indexed(name, kind, parameter, body, shapes="x[m], at[n] -> out[n]", **keywords):
    return Case(
        name,
        kind,
        parameter,
        body,
        "const float* x, const int* at, float* out, int n, int m",
        shapes,
        "indices",
        **keywords,
    )


# The threads of these read a total, yield, and write it back. The lock stands for the barrier.
HOST_RACE = """
  std::mutex lock;
  float total = 0;
  std::vector<std::thread> threads;
  for (int part = 0; part < 8; ++part) threads.emplace_back([&, part] {
    std::random_device random;
    for (int i = part; i < n; i += 8) {
      std::unique_lock held(lock, std::defer_lock);
      if (!BUG) held.lock();
      const float before = *(volatile float*)&total;
      if (random() % 4 == 0) usleep(1);
      *(volatile float*)&total = before + x[i];
    }
  });
  for (auto& thread : threads) thread.join();
  for (int i = 0; i < n; ++i) out[i] = total;
"""

CASES = [
    Case("no_bounds_test", "overrun", "out", "if (BUG || i < n) out[i] = x[i < n ? i : 0];"),
    Case(
        "no_test_on_loads",
        "overrun",
        "y",
        "const float v = BUG || i < n ? *(volatile const float*)(y + i) : 0; if (i < n) out[i] = v;",
    ),
    Case("at_most_for_less", "overrun", "out", "if (BUG ? i <= n : i < n) out[i] = 1;"),
    Case("next_neighbour", "overrun", "x", "if (i < n) out[i] = (BUG || i + 1 < n ? x[i + 1] : 0) - x[i];"),
    Case("previous_neighbour", "underrun", "x", "if (i < n) out[i] = x[i] - (BUG || i > 0 ? x[i - 1] : 0);"),
    Case("reversed_off_by_one", "underrun", "out", "if (i < n) out[n - 1 - i - BUG] = x[i];"),
    Case(
        "vector_store_tail",
        "overrun",
        "out",
        """if (BUG ? 4 * i < n : 4 * i + 4 <= n) ((float4*)out)[i] = {1, 2, 3, 4};
           else for (int j = 4 * i; j < n; ++j) out[j] = 1;""",
    ),
    Case(
        "vector_load_tail",
        "overrun",
        "x",
        """float4 v = {0, 0, 0, 0};
           if (BUG ? 4 * i < n : 4 * i + 4 <= n) v = ((const float4*)x)[i];
           if (i < n) out[i] = v.x + v.y + v.z + v.w;""",
    ),
    Case("grid_too_small", "unwritten", "out", "for (int j = i; j < n; j += BUG ? n : 7 * 128) out[j] = x[j];", grid=7),
    Case("tail_forgotten", "unwritten", "out", "if (i < (BUG ? n / 4 * 4 : n)) out[i] = x[i];"),
    Case("branch_without_store", "unwritten", "out", "if (i < n && (!BUG || x[i] > 0.5f)) out[i] = x[i];"),
    Case("accumulates_into_garbage", "unwritten", "out", "if (i < n) out[i] = (BUG ? out[i] : 0) + x[i];"),
    Case("input_as_scratch", "const_written", "y", "if (i < n) { if (BUG) ((float*)y)[i] *= 2; out[i] = y[i]; }"),
    Case(
        "same_value_stored",
        "const_written",
        "x",
        "if (i < n) { if (BUG) ((volatile float*)x)[i] = x[i]; out[i] = x[i]; }",
    ),
    Case(
        "int_overflow",
        "underrun",
        "y",
        """const unsigned big = 1u << 31;  // A batch's offset, which the twin takes off again in 64 bits.
           if (i < n) out[i] = BUG ? y[int(big + i)] : y[long(big) + i - big];""",
    ),
    Case("unsigned_wraps", "overrun", "out", "if (i < n) out[BUG ? unsigned(i) - 1 : unsigned(i)] = x[i];"),
    Case(
        "null_optional",
        "fault",
        None,
        "const float* volatile bias = nullptr; if (i < n) out[i] = BUG || bias ? *bias : 0;",
    ),
    Case("spins_for_ever", "fault", None, "while (BUG && *(volatile const float*)x >= 0) {} if (i < n) out[i] = 0;"),
    matrix(
        "wrong_row_stride", "overrun", "x", "if (i < rows * cols) out[i] = x[i / cols * (cols + 8 * BUG) + i % cols];"
    ),
    matrix(
        "transposed_stride",
        "overrun",
        "out",
        "if (i < rows * cols) out[i % cols * (BUG ? cols : rows) + i / cols] = x[i];",
        "x[rows, cols] -> out[cols, rows]",
    ),
    matrix(
        "stride_in_bytes",
        "overrun",
        "x",
        "if (i < rows * cols) out[i] = x[i / cols * cols * (BUG ? 4 : 1) + i % cols];",
    ),
    indexed("padding_index", "underrun", "x", "if (i < n) out[i] = BUG || at[i] >= 0 ? x[at[i]] : 0;"),
    indexed(
        "index_list_overread",
        "overrun",
        "at",
        "if (i < n) { const int k = i + 1 < n + BUG ? at[i + 1] : 0; out[i] = x[k < 0 ? 0 : k]; }",
    ),
    indexed(
        "histogram_top_bin",
        "overrun",
        "out",
        "if (i < n) atomicAdd(out + (at[i] + 1) % (m + BUG), x[0] * i);",
        "x[m], at[n] -> out[m]",
        zeroed="out",
    ),
    Case(
        "missing_barrier",
        "nondeterministic",
        "out",
        """__shared__ float tile[128];
           for (int pause = 0; pause < t / 32; ++pause) __nanosleep(500);  // Warps seldom arrive together.
           tile[t] = i < n ? x[i] : 0;
           if (!BUG) __syncthreads();
           if (i < n) out[i] = tile[127 - t];""",
        host_body=HOST_RACE,
    ),
    Case(
        "reduction_without_barriers",
        "nondeterministic",
        "out",
        """__shared__ volatile float partial[128];
           float sum = 0;
           for (int j = t; j < n; j += 1 + 127 * (t < 96)) sum += x[j];
           partial[t] = sum;
           for (int half = 64; half > 0; half /= 2) {
             if (!BUG) __syncthreads();
             if (t < half) partial[t] += partial[t + half];
           }
           __syncthreads();
           if (i < n) out[i] = partial[0];""",
        host_body=HOST_RACE,
    ),
]

HOST_PRELUDE = """
#include <unistd.h>
#include <mutex>
#include <random>
#include <thread>
#include <vector>
struct alignas(16) float4 { float x, y, z, w; };
static void atomicAdd(float* at, float value) { *at += value; }
"""


def source(case, device, name):
    if device == "cuda":
        indices = "const int t = threadIdx.x, b = blockIdx.x, i = b * blockDim.x + t;"
        return f"template <bool BUG> __global__ void {name}({case.parameters}) {{\n{indices}\n{case.body}\n}}"
    loops = f"for (int b = 0; b < {case.grid}; ++b) for (int t = 0, i = b * {BLOCK}; t < {BLOCK}; ++t, ++i)"
    body = case.host_body or f"{loops} {{\n{case.body}\n}}"
    return f"template <bool BUG> void {name}({case.parameters}) {{\n{body}\n}}"


def library(device):
    text = "\n".join(source(case, device, case.name) for case in CASES)
    if device == "cuda":
        return kj.inline(text, "cuda", name="planted")
    return kj.inline(HOST_PRELUDE + text, name="planted")


def operator(lib, case, device, is_faulty):
    entry, launch = (
        (lib.kernel(case.name), {"grid": case.grid, "block": BLOCK}) if device == "cuda" else (lib[case.name], {})
    )
    return kj.op(entry, case.shapes, values={"BUG": is_faulty}, zeroed=case.zeroed, **launch)


def inputs(case, device):
    generator = np.random.default_rng(0)
    arrays = {
        "vectors": [generator.random(N, "float32"), generator.random(N, "float32")],
        "matrix": [generator.random((ROWS, COLS), "float32")],
        "indices": [generator.random(50, "float32"), generator.integers(-1, 50, N, "int32")],
    }
    return [torch.tensor(array, device=device) for array in arrays[case.inputs]]


def precompile(lib, device):
    kj.precompile(
        variant for case in CASES for bug in (True, False) for variant in operator(lib, case, device, bug).variants()
    )


def assert_named(lib, case, device):
    checked = kj.check(operator(lib, case, device, True), *inputs(case, device))
    assert [(finding.kind, finding.parameter) for finding in checked.findings] == [(case.kind, case.parameter)], checked
    twin = kj.check(operator(lib, case, device, False), *inputs(case, device))
    assert twin, twin
    return checked
