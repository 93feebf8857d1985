"""Structs, defaults, device links and shared variables, on a GPU."""

import subprocess

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.call import test_random_structs as random_structs
from tests.helpers import CUDA_COMPILERS, write
from tests.toolchains.cuda.test_kernel_route import ORDINARY
from tests.toolchains.cuda.test_linking import TWO_FILES

pytestmark = pytest.mark.gpu


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_kernel_receives_each_field_of_random_structs(compiler):
    generator = random_structs.generate(3, 12)
    kernels = generator.reporters().replace("void report_", "__global__ void report_")
    lib = kj.inline(generator.text + kernels, "cuda", compiler=compiler)
    for struct in generator.structs:
        expected = []
        given = generator.value(struct, expected)
        received = torch.zeros(len(expected), dtype=torch.int64, device="cuda")
        lib.kernel(f"report_{struct.name}")(given, received, grid=1, block=1)
        assert received.cpu().numpy().view("uint64").tolist() == [number % 2**64 for number in expected]


STRUCTS = """
struct Job { const int* in; int* out; int add; __host__ __device__ Job(const Job& other) : in(other.in), out(other.out), add(other.add) {} Job() = default; };
__global__ void by_value(Job job, int times = 2) { *job.out = *job.in * times + job.add; }
__global__ void by_pointer(const Job* job, int times = 2) { *job->out = *job->in * times + job->add; }
"""


@pytest.mark.parametrize("name", ["by_value", "by_pointer"])
def test_a_struct_of_tensors_works_in_a_launch_a_graph_and_many_launches(name):
    kernel = kj.inline(STRUCTS, "cuda").kernel(name)
    source, outs = ints(1), torch.zeros(200, dtype=torch.int32, device="cuda")
    for index in range(200):
        kernel({"in": source, "out": outs[index:], "add": index}, grid=1, block=1)
    assert outs.tolist() == list(range(2, 202))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel({"in": source, "out": outs, "add": 10}, grid=1, block=1)
    kernel({"in": source, "out": outs, "add": 0}, grid=1, block=1)
    source.fill_(5)
    graph.replay()
    assert outs[0] == 20


def test_a_struct_of_tensors_is_captured_and_replayed(tmp_path):
    with kj.capture(tmp_path) as captures:
        kj.inline(STRUCTS, "cuda").kernel("by_value")((ints(3), ints(0), 10), grid=1, block=1)
    replayed = kj.replay(captures.folders[0])
    assert replayed and replayed.compared


@pytest.mark.parametrize("options", [{}, {"flags": ["-rdc=true"], "compiler": "nvrtc"}, {"arch": "80;90"}])
def test_kernels_call_the_device_functions_of_other_files(project, options):
    write(project, TWO_FILES)
    lib = kj.load([project / "a.cu", project / "b.cu"], **options)
    out = ints(4, 0, 0)
    lib.kernel("first")(out, grid=1, block=1)
    lib.kernel("second")(out[1:], grid=1, block=1)
    lib.kernel("scaled")[3](out[2:], grid=1, block=1)
    assert out.tolist() == [13, 2, 6]


def test_device_code_comes_from_a_static_library(project):
    kj.build(write(project, {"b.cu": TWO_FILES["b.cu"]}), kind="object", output=project / "b.o", flags=["-rdc=true"])
    subprocess.run(["ar", "rcs", project / "libtwice.a", project / "b.o"], check=True)
    out = ints(4)
    kj.inline(TWO_FILES["a.cu"], "cuda", libraries=[project / "libtwice.a"]).kernel("first")(out, grid=1, block=1)
    assert out.item() == 13


def test_a_kernel_launches_a_kernel():
    source = "__global__ void child(int* o) { *o = 7; }\n__global__ void parent(int* o) { child<<<1, 1>>>(o); }"
    out = ints(0)
    kj.inline(source, "cuda").kernel("parent")(out, grid=1, block=1)
    assert out.item() == 7


def test_cublas_links_by_its_plain_name():
    source = """
        #include <cublas_v2.h>
        float norm(const float* x, int n) {
          cublasHandle_t handle;
          float result = 0;
          cublasCreate(&handle);
          cublasSnrm2(handle, n, x, 1, &result);
          cublasDestroy(handle);
          return result;
        }
    """
    assert kj.inline(source, "cuda", libraries=["cublas"]).norm(torch.ones(9, device="cuda"), 9) == 3


def test_the_only_kernel_is_not_one_of_cubs():
    out = ints(0)
    kj.inline("#include <cub/cub.cuh>\n__global__ void mine(int* o) { *o = 1; }", "cuda").kernel()(out, grid=1, block=1)
    assert out.item() == 1


SHARED = """
static __constant__ int gain;
__device__ int launches;
namespace { __global__ void amplify(int* x) { *x *= gain; ++launches; } }
cudaError_t set_gain(int value) { return cudaMemcpyToSymbol(gain, &value, sizeof value); }
int count() { int n; cudaMemcpyFromSymbol(&n, launches, sizeof n); return n; }
int absent();
int main() { return absent(); }
"""


@pytest.mark.parametrize("starts_with_kernel", [False, True])
def test_host_functions_and_kernels_share_their_variables(starts_with_kernel):
    lib = kj.inline(SHARED, "cuda")
    kernel, x = lib.kernel("amplify"), ints(2)
    if starts_with_kernel:
        kernel(ints(0), grid=1, block=1)
    lib.set_gain(3)
    kernel(x, grid=1, block=1)
    assert x.item() == 6
    assert lib.count() == 1 + starts_with_kernel
    assert kernel.symbol("gain").read() == np.int32(3).tobytes()


def test_a_kernel_that_was_built_without_its_host_code_runs():
    x = torch.arange(7.0, device="cuda")
    kj.inline(ORDINARY, "cuda").kernel("k")(x, 1, grid=1, block=1)
    assert x[0] == 1 + 2 + 1 + (6 << 5) + 7 + 2 + 4
