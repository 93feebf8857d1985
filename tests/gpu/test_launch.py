"""Launches on a real GPU."""

import ctypes
import gc
import subprocess
import threading
import weakref

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, ROOT, cli, run, wait_for

pytestmark = pytest.mark.gpu

SOURCE = r"""
#include <cooperative_groups.h>
#include <kilnjit/tensor.h>

__global__ void scale(const float* x, float* y, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i];
}
__global__ void reverse(int* x, int n) {
  extern __shared__ int copy[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) copy[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = copy[n - 1 - i];
}
__global__ void row_sums(kilnjit::Tensor<const float, 2> x, float* out) {
  out[threadIdx.x] = 0;
  for (int j = 0; j < x.size(1); ++j) out[threadIdx.x] += x(threadIdx.x, j);
}
struct Line { char tag; double slope; float offsets[3]; };
__global__ void evaluate(char pad, Line line, double* out) { *out = pad + line.tag + line.slope * line.offsets[2]; }

__constant__ float weights[2];
namespace counts { __device__ int calls; }
__global__ void weigh(float* out) { *out = weights[0] - weights[1]; ++counts::calls; }
__global__ void read_calls(int* out) { *out = counts::calls; }

__global__ void cluster_ranks(int* out) { out[blockIdx.x] = cooperative_groups::this_cluster().block_rank(); }
__global__ void whole_grid(int* counter, int* out) {
  atomicAdd(counter, 1);
  cooperative_groups::this_grid().sync();
  out[blockIdx.x] = *counter;
}
__global__ void dependent(int* x) { cudaGridDependencySynchronize(); *x = *x * 2 + 1; }
"""
HOST = r"""
__global__ void fill(float* x, float value) { x[threadIdx.x] = value; }
cudaError_t launch_fill(float* x, float value, int threads, cudaStream_t stream) {
  fill<<<1, threads, 0, stream>>>(x, value);
  return cudaGetLastError();
}
"""


@pytest.fixture(scope="module", params=CUDA_COMPILERS)
def lib(request):
    return kj.inline(SOURCE, "cuda", compiler=request.param)


def busy_stream():
    """A side stream with slow work queued, so that a launch on any other stream would overtake it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
    return stream


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_a_template_kernel_adds_torch_tensors(compiler, dtype):
    x, y = (torch.randn(2, 1000, device="cuda") * 50).to(dtype)
    out = torch.zeros_like(x)
    kj.load(ROOT / "examples/add.cu", compiler=compiler).kernel()[dtype, 256](x, y, out, 1000, grid=4, block=256)
    assert torch.equal(out, x + y)


def test_torchs_current_stream_is_read_at_every_launch(lib):
    x, y, z = torch.zeros(3, 64, device="cuda")
    step = lib.kernel("scale").bind(x, z, 3.0, 64, grid=1, block=64)
    with torch.cuda.stream(busy_stream()):
        x.fill_(1)
        lib.kernel("scale")(x, y, 2.0, 64, grid=1, block=64)
        step()
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 64 and z.tolist() == [3] * 64


def test_raw_addresses_follow_torchs_stream_or_the_one_given(lib):
    x, y, z = torch.zeros(3, 64, device="cuda")
    lib.kernel("scale")(x, y, 2.0, 64, grid=1, block=64)
    stream = busy_stream()
    with torch.cuda.stream(stream):
        x.fill_(1)
        lib.kernel("scale")(kj.pointer(x.data_ptr()), kj.pointer(y.data_ptr()), 2.0, 64, grid=1, block=64)
    lib.kernel("scale")(x, z, 3.0, 64, grid=1, block=64, stream=stream)
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 64 and z.tolist() == [3] * 64


def test_the_first_launch_may_be_in_a_graph_capture():
    kernel = kj.inline("__global__ void bump(int* x) { *x += 7; }", "cuda").kernel()
    x = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x, grid=1, block=1)
    assert x.item() == 0
    graph.replay()
    graph.replay()
    assert x.item() == 14


def test_a_new_thread_can_launch(lib):
    x, y = torch.ones(2, 64, device="cuda")
    thread = threading.Thread(target=lambda: lib.kernel("scale")(x, y, 5.0, 64, grid=1, block=64))
    thread.start()
    thread.join()
    assert y.tolist() == [5] * 64


def test_cupy_arrays_use_cupys_current_stream(lib):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.zeros((2, 64), "float32")
    x.fill(0)
    lib.kernel("scale")(x, y, 2.0, 64, grid=1, block=64)
    stream = busy_stream()
    with cupy.cuda.Stream.from_external(stream):
        x.fill(1)
        lib.kernel("scale")(x, y, 2.0, 64, grid=1, block=64)
        with pytest.raises(kj.ArgumentError, match="current streams differ"):
            lib.kernel("scale")(x, torch.zeros(64, device="cuda"), 2.0, 64, grid=1, block=64)
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 64
    lib.kernel("scale")(x, y, 4.0, 64, grid=1, block=64, stream=cupy.cuda.Stream.null)
    assert y.tolist() == [4] * 64
    with pytest.raises(kj.ArgumentError, match="C-contiguous"):
        lib.kernel("scale")(x[::-1], y, 2.0, 64, grid=1, block=64)


def test_jax_arrays_are_read_only_inputs(lib, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x, y = jnp.arange(64, dtype="float32") + 1, torch.zeros(64, device="cuda")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            lib.kernel("scale")(x, y.zero_(), 2.0, 64, grid=1, block=64)
            assert y.tolist() == list(range(2, 130, 2))
    with pytest.raises(kj.ArgumentError, match="read-only"):
        lib.kernel("scale")(y, x, 2.0, 64, grid=1, block=64)
    out = jnp.zeros(64, "float32")
    lib.kernel("scale")(x, kj.pointer(out), 3.0, 64, grid=1, block=64)
    torch.cuda.synchronize()
    assert float(out.sum()) == 3 * 64 * 65 / 2


def test_only_pinned_host_memory_reaches_a_kernel(lib):
    x, y = torch.ones(64).pin_memory(), torch.zeros(64).pin_memory()
    lib.kernel("scale")(x, y.numpy(), 2.0, 64, grid=1, block=64)
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 64
    for pageable in (torch.ones(64), np.ones(64, "float32")):
        with pytest.raises(kj.ArgumentError, match="ordinary host memory"):
            lib.kernel("scale")(pageable, y, 2.0, 64, grid=1, block=64)


def test_plain_cpp_refuses_device_memory():
    with pytest.raises(kj.ArgumentError, match="needs host memory"):
        kj.load(ROOT / "examples/saxpy.cpp").saxpy(1, torch.ones(1, device="cuda"), torch.ones(1), 1)


def test_shared_memory_above_48_kb_needs_no_step(lib):
    x = torch.arange(50_000, dtype=torch.int32, device="cuda")
    lib.kernel("reverse")(x, 50_000, grid=1, block=256, smem=200_000)
    assert x.tolist() == list(reversed(range(50_000)))
    with pytest.raises(kj.LaunchError, match=r"at most \d+ bytes for smem"):
        lib.kernel("reverse")(x, 50_000, grid=1, block=256, smem=1 << 20)


def test_tensors_and_structs_arrive_by_value(lib):
    x = torch.randn(7, 5, device="cuda").T
    out = torch.empty(5, device="cuda")
    lib.kernel("row_sums")(x, out, grid=1, block=5)
    torch.testing.assert_close(out, x.sum(1))

    class Line(ctypes.Structure):
        _fields_ = (("tag", ctypes.c_int8), ("slope", ctypes.c_double), ("offsets", ctypes.c_float * 3))

    value = torch.zeros(1, dtype=torch.float64, device="cuda")
    lib.kernel("evaluate")(100, Line(3, 0.5, (0, 0, 8)), value, grid=1, block=1)
    assert value.item() == 107


def test_symbols_are_shared_by_the_plain_kernels(lib):
    weigh, out = lib.kernel("weigh"), torch.zeros(1, device="cuda")
    weigh.symbol("weights").write(np.array([5, 2], "float32"))
    weigh.symbol("counts::calls").write(np.int32(40))
    weigh(out, grid=1, block=1)
    calls = torch.zeros(1, dtype=torch.int32, device="cuda")
    lib.kernel("read_calls")(calls, grid=1, block=1)
    assert (out.item(), calls.item()) == (3, 41)
    assert np.frombuffer(weigh.symbol("counts::calls").read(), "int32") == [41]


def test_clusters_cooperative_and_dependent_launches(lib):
    out = torch.zeros(16, dtype=torch.int32, device="cuda")
    for size in (4, 16):
        lib.kernel("cluster_ranks")(out, grid=16, block=1, cluster=size)
        assert out.tolist() == [rank % size for rank in range(16)]
    x = torch.zeros(1, dtype=torch.int32, device="cuda")
    lib.kernel("whole_grid")(x, out, grid=16, block=32, cooperative=True)
    assert out.tolist() == [512] * 16
    x.zero_()
    for _ in range(20):
        lib.kernel("dependent")(x, grid=1, block=1, pdl=True)
    assert x.item() == 2**20 - 1


def test_a_host_function_launches_on_the_current_stream():
    lib, x = kj.inline(HOST, "cuda"), torch.zeros(32, device="cuda")
    assert lib.launch_fill(x, 1.0, 32) == 0
    with torch.cuda.stream(busy_stream()):
        x.fill_(5)
        lib.launch_fill(x, 2.0, 32)
    torch.cuda.synchronize()
    assert x.tolist() == [2] * 32
    with pytest.raises(kj.LaunchError, match="cudaErrorInvalid"):
        lib.launch_fill(x, 2.0, 5000)


@pytest.mark.parametrize("arch", ["8.0;9.0", "8.0+PTX", "sm_90"])
def test_other_targets_run_here(arch):
    x = torch.ones(4, device="cuda")
    kj.load(ROOT / "examples/add.cu", arch=arch).kernel()[torch.float32, 32](x, x, x, 4, grid=1, block=32)
    assert x.tolist() == [2] * 4


def test_a_binary_for_another_gpu_is_explained():
    x = torch.ones(4, device="cuda")
    with pytest.raises(kj.LoadError, match=r"built for sm_75.*The device is sm_"):
        kj.load(ROOT / "examples/add.cu", arch="75").kernel()[torch.float32, 32](x, x, x, 4, grid=1, block=32)


def test_compiling_then_forking_leaves_the_child_a_driver(cache):
    code = """
        import torch
        kernel = kj.inline("__global__ void k(int* x) { *x = 9; }", "cuda", arch="7.5+PTX").kernel()
        kernel.compile()
        kernel.with_options(arch=90).compile()
        if os.fork() == 0:
            x = torch.zeros(1, dtype=torch.int32, device="cuda")
            kernel(x, grid=1, block=1)
            print(x.item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(code) == "9"


def test_a_tensor_map_whose_tensor_has_moved_is_refused():
    kernel = kj.inline(
        "#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap map) {}", "cuda"
    ).kernel()
    x = torch.zeros(64, device="cuda")
    tensor_map = kj.tensor_map(x, box=8)
    kernel(tensor_map, grid=1, block=1)
    x.data = torch.zeros(64, device="cuda")
    with pytest.raises(kj.ArgumentError, match="given other memory"):
        kernel(tensor_map, grid=1, block=1)


def test_a_pinned_temporary_lives_until_its_kernel_has_run():
    scale = kj.inline(SOURCE, "cuda").kernel("scale")
    outputs = torch.zeros(4, 256, device="cuda")
    scale(torch.zeros(256).pin_memory(), outputs[0], 1, 256, grid=1, block=256)
    [torch.zeros(256).pin_memory() for _ in range(8)]  # Allocating pinned memory later would wait for the device.
    torch.cuda._sleep(500_000_000)
    for value, out in enumerate(outputs):
        scale(torch.full((256,), float(value)).pin_memory(), out, 1, 256, grid=1, block=256)
    assert outputs[:, 0].tolist() == [0, 1, 2, 3]


def test_a_temporary_lives_until_its_kernel_has_run_on_another_stream():
    scale, side = kj.inline(SOURCE, "cuda").kernel("scale"), torch.cuda.Stream()
    x, out = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
    scale(x, out, 0, 256, grid=1, block=256)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
    scale(x, out, 1, 256, grid=1, block=256, stream=side)
    del x
    others = [torch.full((256,), 7.0, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    assert (out[0].item(), len(others)) == (1, 16)


def test_other_producers_and_pinned_memory_can_be_captured_in_a_graph():
    class Producer:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack__(self, **keywords):
            return self.tensor.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

    scale, graph = kj.inline(SOURCE, "cuda").kernel("scale"), torch.cuda.CUDAGraph()
    inputs = [Producer(torch.ones(1, device="cuda")), torch.full((1,), 2.0).pin_memory()]
    outputs = torch.zeros(2, 1, device="cuda")
    scale(inputs[1], outputs[1], 0, 1, grid=1, block=1)
    with torch.cuda.graph(graph):
        scale(inputs[0], outputs[0], 1, 1, grid=1, block=1, stream=torch.accelerator.current_stream())
        scale(inputs[1], outputs[1], 1, 1, grid=1, block=1)
        gc.collect()
    producer = weakref.ref(inputs[0])
    inputs.clear()
    gc.collect()
    graph.replay()
    assert (outputs.flatten().tolist(), producer() is not None) == ([1, 2], True)
    del graph
    torch.cuda.synchronize()
    wait_for(lambda: (gc.collect(), producer() is None)[1], 10)


def test_plain_cpp_reads_managed_memory_after_the_work_that_writes_it():
    cupy = pytest.importorskip("cupy")
    late = kj.inline(
        "__global__ void k(float* x) { for (long t = clock64(); clock64() - t < 300000000;) {} *x = 5; }", "cuda"
    )
    first = kj.inline("float first(const float* x) { return *x; }").first
    x = cupy.ndarray(1, "float32", cupy.cuda.malloc_managed(4))
    first(x)
    with cupy.cuda.Stream(non_blocking=True):
        late.kernel()(x, grid=1, block=1)
        assert first(x) == 5


@pytest.mark.parametrize("attribute", ["__cluster_dims__(16)", "__block_size__((32, 1, 1), (2, 1, 1))"])
def test_the_grid_counts_blocks_whatever_cluster_the_source_asks_for(attribute, tmp_path):
    count = torch.zeros(1, dtype=torch.int32, device="cuda")
    source = f"__global__ void {attribute} k(int* n) {{ if (!threadIdx.x) atomicAdd(n, 1); }}"
    with kj.capture(tmp_path / "captures"):
        kj.inline(source, "cuda").kernel()(count, grid=16, block=32)
    assert count.item() == 16
    cli("replay", tmp_path / "captures/0000-k")
    cli("export", tmp_path / "captures/0000-k", tmp_path / "out")
    subprocess.run(["make", "-C", tmp_path / "out", "run"], check=True)
