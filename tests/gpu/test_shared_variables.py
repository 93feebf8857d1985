"""The binaries of one library share their device variables, on a real GPU."""

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, write

pytestmark = pytest.mark.gpu
ONE = {"grid": 1, "block": 1}

KERNELS = """
__constant__ float gain;
__device__ int counter;
static __device__ int history[4];
__device__ int* slot = history + 2;
template <class T> __global__ void scale(T* x) { *x *= gain; }
template <int N> __global__ void count() { atomicAdd(&counter, N); *slot += N; }
template <int N> __global__ void look(int* out) { out[0] = counter; out[1] = history[2]; }
"""
WITH_HOST_CODE = f"""{KERNELS}
__global__ void plain_count() {{ atomicAdd(&counter, 100); }}
cudaError_t set_gain(float value) {{ return cudaMemcpyToSymbol(gain, &value, sizeof value); }}
int get_counter() {{ int value; cudaMemcpyFromSymbol(&value, counter, sizeof value); return value; }}
template <class T> cudaError_t launch_scale(T* x, cudaStream_t stream) {{
  scale<<<1, 1, 0, stream>>>(x);
  return cudaGetLastError();
}}
__global__ void add(int n) {{ counter += n; }}
template <int N> cudaError_t launch_add() {{ add<<<1, 1>>>(N); return cudaGetLastError(); }}
float* gain_address() {{ void* address; cudaGetSymbolAddress(&address, gain); return (float*)address; }}
"""


def scaled(function, dtype, **launch):
    x = torch.ones(1, dtype=dtype, device="cuda")
    function(x, **launch)
    return x.item()


@pytest.mark.parametrize("options", [*({"compiler": name} for name in CUDA_COMPILERS), {"arch": "80;90"}], ids=str)
def test_variants_add_to_one_device_variable(options):
    lib = kj.inline(KERNELS, "cuda", **options)
    for n in (1, 2, 4):
        lib.kernel("count")[n](grid=8, block=32)
    lib.kernel("count")[1].symbol("counter").write(np.int32(0))
    lib.kernel("count")[2](**ONE)
    lib.kernel("count")[4](**ONE)
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    lib.kernel("look")[0](out, **ONE)
    assert out[0].item() == 6
    assert out[1].item() >= 7 + 6


def test_a_template_kernel_reads_a_constant_that_a_host_function_has_set():
    lib = kj.inline(WITH_HOST_CODE, "cuda")
    lib.set_gain(3)
    assert scaled(lib.kernel("scale"), torch.float32, **ONE) == 3
    lib.set_gain(5)
    assert [scaled(lib.kernel("scale"), dtype, **ONE) for dtype in (torch.float32, torch.float64)] == [5, 5]


def test_a_constant_that_is_set_after_the_first_launch_reaches_a_graph():
    lib = kj.inline(WITH_HOST_CODE, "cuda")
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    kernel = lib.kernel("scale")[torch.float32]
    kernel.compile()
    lib.set_gain(2)
    with torch.cuda.graph(graph):
        kernel(x, **ONE)
    graph.replay()
    lib.set_gain(5)
    graph.replay()
    assert x.item() == 10


def test_template_launchers_read_a_constant_that_a_plain_function_has_set():
    lib = kj.inline(WITH_HOST_CODE, "cuda")
    assert scaled(lib.launch_scale, torch.float32) == 0
    lib.set_gain(3)
    assert [scaled(lib.launch_scale, dtype) for dtype in (torch.float32, torch.float64)] == [3, 3]


@pytest.mark.parametrize("is_variant_first", [False, True])
def test_kernels_launchers_and_host_functions_count_together(is_variant_first):
    lib = kj.inline(WITH_HOST_CODE, "cuda")
    steps = [lambda: lib.kernel("plain_count")(**ONE), lambda: lib.kernel("add")(1, **ONE)]
    steps += [lib.launch_add[10], lib.launch_add[20], lambda: lib.kernel("add")(2, **ONE)]
    variant = lib.kernel("count")[1000]
    steps.insert(0 if is_variant_first else len(steps), lambda: variant(**ONE))
    for step in steps:
        step()
    assert lib.get_counter() == 1133


def test_a_constant_whose_address_was_taken_is_refused_to_a_variant():
    lib = kj.inline(WITH_HOST_CODE, "cuda")
    lib.gain_address()
    with pytest.raises(kj.LoadError, match="variable gain"):
        scaled(lib.kernel("scale"), torch.float32, **ONE)


def test_a_kernel_that_one_variant_has_set_up_is_set_up_for_the_others():
    source = """
        template <class T> __global__ void k(T* x, int n) { extern __shared__ int s[]; s[20000] = n; *x += s[20000]; }
        template <class T> void set_up() {
          static auto done = cudaFuncSetAttribute(k<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000);
        }
        template <class T, int N> cudaError_t add(T* x) {
          set_up<T>();
          k<<<1, 1, 100000>>>(x, N);
          return cudaGetLastError();
        }"""
    lib, x = kj.inline(source, "cuda"), torch.zeros(1, device="cuda")
    lib.add[torch.float32, 1](x)
    lib.add[torch.float32, 10](x)
    assert x.item() == 11


def test_variants_of_linked_files_share_a_variable(project):
    files = {
        "a.cu": "extern __device__ int total; template <int N> __global__ void add() { total += N; }",
        "b.cu": "__device__ int total; __global__ void look(int* out) { *out = total; }",
    }
    write(project, files)
    lib = kj.load([project / name for name in files], flags=["-rdc=true"])
    lib.kernel("add")[1](**ONE)
    lib.kernel("add")[2](**ONE)
    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    lib.kernel("look")(out, **ONE)
    assert out.item() == 3


def test_a_capture_of_a_variant_has_the_shared_value(tmp_path):
    lib = kj.inline(KERNELS, "cuda")
    lib.kernel("count")[5](**ONE)
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    with kj.capture(tmp_path) as captures:
        lib.kernel("look")[0](out, **ONE)
    assert out.tolist() == [5, 5]
    assert kj.replay(captures.folders[0])
