"""How soon a kernel is ready when its file also has standard headers, host code and a `main`."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import Report, in_new_process, interleaved, timed
from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolkits

ROUNDS = 3
KERNEL = """
__global__ void row_sums(const float* x, float* sums, int cols) {
  __shared__ float partial[8];
  float sum = 0;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += expf(x[blockIdx.x * cols + col]);
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < 8; ++warp) sum += partial[warp];
  sums[blockIdx.x] = sum;
}
"""
MAIN = """
int main() {
  float *x, *sums;
  cudaMallocManaged(&x, 4096 * sizeof(float));
  cudaMallocManaged(&sums, 4 * sizeof(float));
  row_sums<<<4, 256>>>(x, sums, 1024);
  cudaDeviceSynchronize();
  %s
}
"""
# Each file has these headers, and reports its result with this statement.
FILES = (
    ("stdio.h stdlib.h time.h", 'printf("%f %ld", sums[0], time(nullptr));'),
    ("iostream vector", "std::vector<float> all(sums, sums + 4); std::cout << all[0];"),
    ("algorithm fstream string", 'std::sort(sums, sums + 4); std::ofstream(std::string("out")) << sums[0];'),
    ("chrono iostream random", "std::mt19937 random; std::cout << sums[random() % 4];"),
    ("cuda_fp16.h iomanip map sstream", "std::map<int, float> all{{0, *sums}}; std::ostringstream() << all[0];"),
)


def first_kernel(report: Report) -> None:
    nvcc = next(toolkit.nvcc for toolkit in toolkits.search(settings.read()) if toolkit.nvcc)
    with tempfile.TemporaryDirectory() as folder:
        per_file = [_times(nvcc, Path(folder), headers, statement) for headers, statement in FILES]
    for peer, target in (("nvcc -c", 1 / 3), ("nvcc -cubin", None)):
        ratios = [times["kilnjit"] / times[peer] for times in per_file]
        middle = per_file[ratios.index(statistics.median(ratios))]
        report.ratio("A kernel of an ordinary file", middle["kilnjit"], peer, middle[peer], "s", target)


def _times(nvcc: tuple[str, ...], folder: Path, headers: str, statement: str) -> dict[str, float]:
    path = folder / "program.cu"
    path.write_text("".join(f"#include <{name}>\n" for name in headers.split()) + KERNEL + MAIN % statement)

    def by_nvcc(mode: str) -> float:
        command = [*nvcc, "-arch=sm_90a", "-O3", mode, str(path), "-o", str(folder / "output")]
        return timed(lambda: subprocess.run(command, check=True))

    contenders = {
        "kilnjit": lambda: in_new_process("ordinary_file", path),
        "nvcc -c": lambda: by_nvcc("-c"),
        "nvcc -cubin": lambda: by_nvcc("-cubin"),
    }
    return interleaved(contenders, ROUNDS)
