"""Other projects' kernels, unmodified, on a real Hopper GPU."""

import pytest
import torch

import kilnjit as kj
from examples import deep_gemm_bf16
from tests import workloads
from tests.helpers import CUDA_COMPILERS

pytestmark = [pytest.mark.gpu, pytest.mark.workload]


def deep_gemm(header, **options):
    include = workloads.folder("deep_gemm")
    source = f"#include <deep_gemm/impls/{header}.cuh>"
    return kj.inline(source, "cuda", include_dirs=[include], std=20, flags=deep_gemm_bf16.FLAGS, **options)


def test_deep_gemms_transpose():
    kernel = deep_gemm("smxx_layout").kernel("deep_gemm::transpose_fp32")[512, 64, 56, 128]
    x = torch.randn(3, 1000, 56, device="cuda")
    out = torch.full((3, 56, 1000), float("nan"), device="cuda")
    kernel(sf=x, out=out, mn=1000, grid=(16, 3), block=512, smem=64 * 57 * 4)
    assert torch.equal(out, x.transpose(1, 2))


def test_cutlasss_basic_gemm_as_a_host_function():
    root = workloads.folder("cutlass")
    lib = kj.load(root / "examples/00_basic_gemm/basic_gemm.cu", cutlass=root, include_dirs=[root / "examples/common"])
    m, n, k = 300, 200, 100
    a, b, c = (torch.randn(shape, device="cuda") for shape in ((k, m), (n, k), (n, m)))  # Column-major.
    expected = 2 * (b.double() @ a.double()) + 0.5 * c
    lib.CutlassSgemmNN(m, n, k, 2.0, a, m, b, k, 0.5, c, ldc=m)
    torch.testing.assert_close(c, expected.float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_deep_gemms_bf16_gemm(compiler):
    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    lib = deep_gemm_bf16.library(workloads.folder("deep_gemm"), compiler=compiler)
    for sms in (128, 132):  # The second comes through the precompiled header.
        d = torch.full_like(a, float("nan"))
        deep_gemm_bf16.gemm(deep_gemm_bf16.variant(lib, sms=sms), a, b, d, sms)
        torch.testing.assert_close(d, a @ b.T)


def test_the_gemm_example_runs(capsys):
    deep_gemm_bf16.main(workloads.folder("deep_gemm"))
    assert "matches a @ b.T" in capsys.readouterr().out


def test_deep_gemms_fp8_gemm():
    m, n, k = 1024, 2048, 1024
    tiles = 128, 128, 128, 128, 128, 128, 4
    arguments = "cute::UMMA::Major::K", 0, n, k, 1, *tiles, 128, 256, 1, False, 132, "deep_gemm::GemmType::Normal"
    kernel = deep_gemm("sm90_fp8_gemm_1d2d").kernel("deep_gemm::sm90_fp8_gemm_1d2d_impl")[
        *arguments, "cutlass::bfloat16_t"
    ]
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    a_scales = torch.rand(k // 128, m, device="cuda") + 0.5  # One for each 128 columns of a row.
    b_scales = torch.rand(n // 128, k // 128, device="cuda") + 0.5  # One for each 128 x 128 block.
    d = torch.full((m, n), float("nan"), device="cuda", dtype=torch.bfloat16)
    maps = [kj.tensor_map(x, box=(128, 128 // x.element_size()), swizzle=128, l2_promotion=256) for x in (a, b, d)]
    kernel(b_scales, None, m, n, k, *maps, kj.tensor_map(a_scales, box=(1, 128)), grid=132, block=384, smem=200_000)
    scaled_a = a.double() * a_scales.T.repeat_interleave(128, 1)
    scaled_b = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = scaled_a @ scaled_b.T
    assert (d - expected).norm() / expected.norm() < 5e-3
