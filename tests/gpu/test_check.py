"""kj.check on a GPU."""

import shutil

import pytest
import torch

import kilnjit as kj
from examples import deep_gemm_bf16, rms_norm
from tests import workloads
from tests.helpers import cli, finish, start, write
from tests.sandbox.check import planted

pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void fill(float* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = 1;
}
struct Job { const float* in; float* out; int n; };
__global__ void copy(Job job) { if (threadIdx.x < job.n) job.out[threadIdx.x] = job.in[threadIdx.x]; }
void launch(float* out, int n, cudaStream_t stream) { fill<<<1, 128, 0, stream>>>(out, n); }
"""


def named(checked):
    return [(finding.kind, finding.parameter) for finding in checked.findings]


@pytest.fixture(scope="module")
def lib():
    lib = planted.library("cuda")
    planted.precompile(lib, "cuda")
    return lib


@pytest.mark.parametrize("case", planted.CASES, ids=lambda case: case.name)
def test_a_planted_fault_is_named_and_its_twin_has_no_finding(lib, case, monkeypatch):
    if case.name == "spins_for_ever":
        monkeypatch.setenv("KILNJIT_CHECK_TIMEOUT", "2")
    print(planted.assert_named(lib, case, "cuda"))
    assert torch.ones(1, device="cuda").item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_has_no_finding(dtype):
    x, dy = torch.randn(2, 99, 1001, device="cuda", dtype=dtype)
    w = x[0]
    for checked in (kj.check(rms_norm.forward, x, w), kj.check(rms_norm.backward, dy, x, w, rms_norm.forward(x, w)[1])):
        assert checked, checked


@pytest.mark.workload
def test_the_gemm_has_no_finding_and_one_for_too_few_rows_has():
    lib = deep_gemm_bf16.library(workloads.folder("deep_gemm"))
    a, b = (torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (500, 1024))
    checked = kj.check(deep_gemm_bf16.declare(lib), a, b)
    assert checked and not checked.unchecked, checked
    assert named(kj.check(deep_gemm_bf16.declare(lib, SHAPE_M=384), a, b)) == [("unwritten", "d")]


def test_structs_host_functions_raw_addresses_and_pinned_memory():
    lib = kj.inline(SOURCE, "cuda")
    x, out = torch.ones(10, device="cuda"), torch.zeros(20, device="cuda")
    launch = {"grid": 1, "block": 32}
    assert named(kj.check(lib.kernel("copy"), (x, out, 11), **launch)) == [("overrun", "job.in")]
    assert named(kj.check(lib.kernel("copy"), (kj.pointer(x.data_ptr()), out, 21), **launch)) == [
        ("overrun", "job.out")
    ]
    assert named(kj.check(lib.launch, out, 21)) == [("overrun", "out")]
    pinned = kj.check(lib.kernel("fill"), torch.zeros(5).pin_memory(), 6, **launch)
    assert named(pinned) == [("overrun", "out")]
    assert "no guard" in pinned.unchecked[0]
    assert not out.any()


def test_from_an_unmodified_program_to_the_source_line(project, tmp_path):
    program = """
        import torch
        kj.load(sys.argv[1]).kernel("fill")(torch.zeros(10, device="cuda"), 11, grid=1, block=32)
    """
    variables = {"KILNJIT_CHECK": "1", "KILNJIT_CAPTURE": tmp_path / "calls"}
    _, errors = finish(start(program, write(project, {"fill.cu": SOURCE}), env=variables), status=1)
    assert "fill wrote past the end of 'out' (10 elements), first at element 10" in errors
    if shutil.which("compute-sanitizer"):
        assert "fill.cu:3" in cli("check", tmp_path / "calls/0000-fill", "--sanitize", status=1)


TROUBLES = """
#include <cassert>
#include <cstdio>
__global__ void rows_of_four(int rows) { printf("rows is %d\\n", rows); assert(rows % 4 == 0); }
__global__ void copy4(const float* x, float* y, int n) {
  if (4 * threadIdx.x < n) ((float4*)y)[threadIdx.x] = ((const float4*)x)[threadIdx.x];
}
__global__ void one(float* y) { *y = 1; }
void forget(float* y) {
  cudaStream_t side;
  cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  one<<<1, 1, 0, side>>>(y);
  cudaStreamDestroy(side);
}
"""


def test_a_kernels_failed_assertion_is_quoted_and_printf_is_kept():
    checked = kj.check(kj.inline(TROUBLES, "cuda").kernel("rows_of_four"), 9, grid=1, block=1)
    assert "failed the assertion `rows % 4 == 0` at inline.cu:4" in checked.findings[0].message
    assert "rows is 9" in checked.log


def test_a_float4_tail_that_only_copies_is_found():
    x, y = torch.ones(101, device="cuda"), torch.ones(101, device="cuda")
    assert named(kj.check(kj.inline(TROUBLES, "cuda").kernel("copy4"), x, y, 101, grid=1, block=32)) == [
        ("overrun", "y")
    ]


def test_a_host_function_that_leaves_a_kernel_on_another_stream():
    (finding,) = kj.check(kj.inline(TROUBLES, "cuda").forget, torch.zeros(1, device="cuda")).findings
    assert (finding.kind, finding.kernel) == ("race", "one")


def test_a_kernel_is_compared_with_a_reference():
    fill, out = kj.inline(SOURCE, "cuda").kernel("fill"), torch.zeros(20, device="cuda")
    assert kj.check(fill, out, 20, grid=1, block=32, reference=lambda out, n: out.fill_(1))
    assert named(kj.check(fill, out, 20, grid=1, block=16, reference=lambda out, n: out + 1)) == [("mismatch", "out")]
    assert not out.any()
