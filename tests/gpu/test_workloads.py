"""Other projects' kernels, unmodified, on a real Hopper GPU."""

import ctypes
import subprocess

import pytest
import torch

import kilnjit as kj
from examples import deep_gemm_bf16
from tests import deep_gemm as plain_gemm
from tests import docs, inductor, workloads
from tests.helpers import CUDA_COMPILERS, finish, start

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
        plain_gemm.gemm(plain_gemm.variant(lib, sms=sms), a, b, d, sms)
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


def test_cutlasss_hopper_example_as_a_program(tmp_path, curand):
    root = workloads.folder("cutlass")
    source = root / "examples/48_hopper_warp_specialized_gemm/48_hopper_warp_specialized_gemm.cu"
    built = kj.build(
        source, kind="executable", output=tmp_path / "gemm", cutlass=root, include_dirs=[root / "examples/common"]
    )
    said = subprocess.run(
        [built, "--m=1024", "--n=1024", "--k=512", "--iterations=2"], capture_output=True, text=True, check=True
    )
    assert "Disposition: Passed" in said.stdout


def test_a_gemm_that_inductor_generated_is_called_and_runs_alone(tmp_path, curand, monkeypatch):
    name = inductor.write_source(tmp_path / "gemm.cu")
    gemm = kj.load(tmp_path / "gemm.cu", cutlass=workloads.folder("cutlass"))[name]
    m, n, k = inductor.M, inductor.N, inductor.K
    a, b, d = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((m, k), (k, n), (m, n)))
    sizes, (_, calling, building) = (m, n, k, 1, k, n, 0, n, 0, 0, 0, 1), docs.python("migrating")
    exec(calling, {"ctypes": ctypes, "torch": torch, "gemm": gemm, "sizes": sizes, "a": a, "b": b, "d": d})
    torch.testing.assert_close(d, a @ b, rtol=1e-2, atol=1e-2)

    monkeypatch.chdir(tmp_path)
    exec(building, {"kj": kj, "compiled_model": lambda _: gemm.compile(), "x": None})
    said = subprocess.run(["./runner"], capture_output=True, text=True, check=True)
    assert "Calling Kernel" in said.stdout and not said.stderr


def test_torch_compile_builds_its_cutlass_gemm_through_kilnjit(tmp_path, curand):
    code = """
        import torch
        from torch._inductor import config
        from tests import docs, inductor
        exec(docs.python("migrating")[0])
        a, b = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((256, 128), (128, 512)))
        only_cutlass = {"max_autotune": True, "max_autotune_gemm_backends": "CUTLASS", "compile_threads": 1}
        with config.patch({**inductor.settings(), **only_cutlass}), kj.capture_sources() as collected:
            d = torch.compile(lambda a, b: a @ b)(a, b)
        torch.testing.assert_close(d, a @ b, rtol=1e-2, atol=1e-2)
        print("PT_EXPORT" in collected.sources[0])
    """
    # Inductor asks for several builds of the GEMM, one after another, and each takes a minute or more.
    out, _ = finish(start(code, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path}), timeout=900)
    assert out.endswith("True")


def test_tensor_maps_of_every_rank_copy_the_right_tile():
    source = r"""
        #include <cuda.h>
        template <int Rank>
        __global__ void tile(const __grid_constant__ CUtensorMap map, float* out, unsigned count) {
          extern __shared__ __align__(128) float box[];
          __shared__ unsigned long long barrier;
          const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
          asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" ::"r"(done));
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(done), "r"(count * 4));
        #define COPY(rank, at) if (Rank == rank) asm volatile("cp.async.bulk.tensor." #rank \
            "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" at "}], [%2];" \
            ::"r"(to), "l"(&map), "r"(done), "r"(4), "r"(1) : "memory");
          COPY(1, "%3") COPY(2, "%3,%4") COPY(3, "%3,%4,%4") COPY(4, "%3,%4,%4,%4") COPY(5, "%3,%4,%4,%4,%4")
          asm volatile("{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra WAIT; }" ::"r"(done) : "memory");
          for (unsigned i = 0; i < count; ++i) out[i] = box[i];
        }
    """
    kernel = kj.inline(source, "cuda").kernel()
    for rank in range(1, 6):
        x = torch.randn(*(7, 6, 5, 4, 32)[-rank:], device="cuda")[
            ..., :10
        ]  # Strided, and shorter than the box reaches.
        box = (2, 3, 2, 3, 8)[-rank:]
        for fill in (0.0, float("nan")):
            out = torch.ones(box, device="cuda")
            tensor_map = kj.tensor_map(x, box=box, oob_fill="nan" if fill else "zero")
            kernel[rank](tensor_map, out, out.numel(), grid=1, block=1, smem=out.numel() * 4)
            expected = torch.nn.functional.pad(x[*(slice(1, 1 + size) for size in box[:-1]), 4:], (0, 2), value=fill)
            torch.testing.assert_close(out, expected, equal_nan=True)
