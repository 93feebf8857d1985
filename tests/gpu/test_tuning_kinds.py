"""Tuning on a GPU with scratch arrays, tables of addresses, slices and other streams."""

import os

import pytest
import torch

import kilnjit as kj
from tests.helpers import run, served

pytestmark = pytest.mark.gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SPLIT_K = """
__global__ void multiply(const float* a, const float* b, float* partial, int m, int n, int k) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x, share = (k + gridDim.y - 1) / gridDim.y;
  if (at >= m * n) return;
  float sum = 0;
  for (int i = blockIdx.y * share; i < min(k, int(blockIdx.y + 1) * share); ++i) sum += a[at / n * k + i] * b[i * n + at % n];
  partial[blockIdx.y * m * n + at] = sum;
}
__global__ void reduce(const float* partial, float* c, int count, int splits) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  float sum = 0;
  for (int split = 0; split < splits; ++split) sum += partial[split * count + at];
  c[at] = sum;
}
void gemm(const float* a, const float* b, float* c, float* partial, int m, int n, int k, int splits, cudaStream_t stream) {
  const int blocks = (m * n + 127) / 128;
  multiply<<<dim3(blocks, splits), 128, 0, stream>>>(a, b, partial, m, n, k);
  reduce<<<blocks, 128, 0, stream>>>(partial, c, m * n, splits);
}
"""
GROUPED = """
template <int WAY> __global__ void grouped(const float* const* as, const float* const* bs, float* const* cs, const int* rows, int n, int k) {
  const float *a = as[blockIdx.y], *b = bs[blockIdx.y];
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < rows[blockIdx.y] * n; at += gridDim.x * blockDim.x) {
    float sum = 0;
    for (int i = 0; i < k - (WAY == 2); ++i) {
      const int j = WAY == 1 ? k - 1 - i : i;
      sum += a[at / n * k + j] * b[j * n + at % n];
    }
    cs[blockIdx.y][at] = sum;
  }
}
"""
COPY = """
template <class V> __global__ void copy(const float* x, float* y, int n) {
  constexpr int kWidth = sizeof(V) / sizeof(float);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n / kWidth; i += gridDim.x * blockDim.x) ((V*)y)[i] = ((const V*)x)[i];
  if (blockIdx.x == 0 && threadIdx.x < n % kWidth) y[n - 1 - threadIdx.x] = x[n - 1 - threadIdx.x];
}
"""
STATE = """
__constant__ float gain = 1;
void set_gain(float value) { cudaMemcpyToSymbol(gain, &value, sizeof value); }
__global__ void scale(const float* x, float* y, int n, bool forgets) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = x[i] * (forgets ? 1 : gain);
}
void apply(const float* x, float* y, int n, int way, cudaStream_t stream) { scale<<<way ? 256 : 1, 256, 0, stream>>>(x, y, n, way == 1); }
"""
SPIN = "__global__ void spin(long cycles) { for (const long end = clock64() + cycles; clock64() < end;) {} }"


def split_k():
    shapes = "a[m, k], b[k, n] -> c[m, n]"
    return kj.op(kj.inline(SPLIT_K, "cuda").gemm, shapes, scratch="partial[splits, m, n]", tune={"splits": [1, 8, 64]})


def test_a_split_k_gemm_is_tuned_with_its_workspace(cache):
    gemm = split_k()
    for k in (16384, 16001):
        a, b = torch.randn(24, k, device="cuda"), torch.randn(k, 40, device="cuda")
        torch.testing.assert_close(gemm(a, b), (a.double() @ b.double()).float(), rtol=1e-4, atol=1e-2)
        assert gemm.bind(a, b)._describe()["arguments"][7][0] == 64
    assert [trial.problem for trial in gemm.tunings[0].trials] == [""] * 3


def test_a_split_k_gemm_is_tuned_under_jit(cache):
    jax = pytest.importorskip("jax")
    gemm = split_k()
    assert (jax.jit(gemm)(jax.numpy.ones((24, 16384)), jax.numpy.ones((16384, 40))) == 16384).all()
    assert gemm.tunings[0].trials[0].candidate == {"splits": 64}


def test_a_reference_in_python_is_run_on_the_gpu(cache):
    gemm = kj.op(
        kj.inline(SPLIT_K, "cuda").gemm,
        "a[m, k], b[k, n] -> c[m, n]",
        scratch="partial[splits, m, n]",
        tune={"splits": [1, 64]},
        reference=lambda a, b: a.double() @ b.double(),
    )
    a, b = torch.zeros(24, 16384, device="cuda"), torch.zeros(16384, 40, device="cuda")
    assert not gemm(a, b).any()
    assert gemm.bind(a, b)._describe()["arguments"][7][0] == 64


def test_a_grouped_gemm_is_tuned_through_its_tables_of_addresses(cache):
    counts = [300, 77, 1024]
    groups = [[torch.randn(*shape, device="cuda") for shape in ((m, 256), (256, 96), (m, 96))] for m in counts]
    tables = [torch.tensor([group[index].data_ptr() for group in groups], device="cuda") for index in range(3)]
    grouped = kj.op(
        kj.inline(GROUPED, "cuda").kernel("grouped"),
        "as[groups], bs[groups], cs[groups], rows[groups]",
        tune=[{"WAY": 0, "BLOCKS": 1}, {"WAY": 1, "BLOCKS": 128}, {"WAY": 2, "BLOCKS": 256}],
        grid="(BLOCKS, groups)",
        block=256,
    )
    arguments = (*tables, torch.tensor(counts, dtype=torch.int32, device="cuda"), 96, 256)
    with pytest.warns(RuntimeWarning, match="dropped BLOCKS=256, WAY=2: it disagrees"):
        grouped(*arguments)
    for a, b, c in groups:
        torch.testing.assert_close(c, (a.double() @ b.double()).float(), rtol=1e-4, atol=1e-3)
    assert served(grouped, *arguments) == "grouped<1>"


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.filterwarnings("ignore:.*keeps V=float4.* from such calls")
def test_a_vectorised_copy_meets_a_slice(cache, is_declared):
    where = "V_BYTES == 4 or (aligned(x, 16) and aligned(y, 16))" if is_declared else "V_BYTES > 0"
    tune = [{"V": "float", "V_BYTES": 4}, {"V": "float4", "V_BYTES": 16}]
    copy = kj.op(kj.inline(COPY, "cuda").kernel("copy"), "x[n] -> y[n]", tune=tune, where=where, grid=132, block=256)
    x = torch.randn(1 << 24, device="cuda")
    for view, vector in ((x, "float4"), (x[1:], "float"), (x[4:-3], "float4"), (x[2:], "float")):
        assert torch.equal(copy(view), view)
        assert served(copy, view) == f"copy<{vector}>"


@pytest.mark.parametrize("size", [1000, 1 << 22])
def test_a_candidate_that_changes_a_const_input_is_dropped(cache, size):
    source = """
    template <int WAY> __global__ void twice(const float* x, float* y, int n) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) y[i] = 2 * x[i];
      if (WAY == 1 && i == n - 1) const_cast<float*>(x)[i] = 0;
    }"""
    twice = kj.op(
        kj.inline(source, "cuda").kernel(), "x[n] -> y[n]", tune={"WAY": [0, 1, 2]}, grid=size // 250, block=256
    )
    x = torch.rand(size, device="cuda") + 1
    with pytest.warns(RuntimeWarning, match="WAY=1: it writes to 'x', which is const"):
        assert torch.equal(twice(x), 2 * x)
    assert [trial.candidate["WAY"] for trial in twice.tunings[0].trials if trial.problem] == [1]


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_constant_that_a_host_function_sets_counts(cache, is_set_first):
    lib = kj.inline(STATE, "cuda")
    apply, x = kj.op(lib.apply, "x[n] -> y[n]", tune={"way": [0, 1, 2]}), torch.randn(1 << 18, device="cuda")
    lib.set_gain(3 if is_set_first else 1)
    with pytest.warns(RuntimeWarning, match="dropped way=1"):
        apply(x)
    lib.set_gain(3)
    assert torch.equal(apply(x), 3 * x)
    assert apply.tunings[0].trials[0].candidate == {"way": 2}


def test_the_sandbox_finds_a_gpu_that_was_hidden_later(cache):
    program = f"""
        import os, torch
        x = torch.ones(4096, device="cuda")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        copy = kj.op(kj.inline({COPY!r}, "cuda").kernel("copy"), "x[n] -> y[n]", tune={{"V": ["float", "float4"]}}, where="aligned(x, 16)", grid=1, block=64)
        print(copy(x).sum().item(), copy.tunings[0].origin)
    """
    assert run(program) == "4096.0 measured"


@pytest.mark.parametrize("cycles", [200_000, 10_000_000])
def test_bench_counts_the_work_of_other_streams(cycles):
    spin, side = kj.inline(SPIN, "cuda").kernel("spin"), torch.cuda.Stream()

    def on_both(waits=False):
        spin(0, grid=1, block=1)
        spin(cycles, grid=1, block=1, stream=side)
        if waits:
            side.synchronize()

    contenders = {"current": spin.bind(cycles, grid=1, block=1), "both": on_both, "waits": lambda: on_both(True)}
    timings = kj.bench({**contenders, "side": spin.bind(cycles, grid=1, block=1, stream=side)}, seconds=0.05)
    print(timings)
    assert min(timing.median for timing in timings.values()) > 0.8 * timings["current"].median
