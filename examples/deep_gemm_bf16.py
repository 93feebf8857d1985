"""DeepGEMM's bf16 GEMM, unmodified, with tensor maps and a cluster of 2. It needs a Hopper GPU.

python examples/deep_gemm_bf16.py PATH/TO/deep_gemm/include
"""

import sys

import kilnjit as kj

BLOCK_M, BLOCK_K = 128, 64
FLAGS = ["--expt-relaxed-constexpr", "--expt-extended-lambda", "--ptxas-options=--register-usage-level=10"]


def library(include, **options):
    source = "#include <deep_gemm/impls/sm90_bf16_gemm.cuh>\n"
    return kj.inline(source, "cuda", name="bf16_gemm", include_dirs=[include], std=20, flags=FLAGS, **options)


def template_arguments(n=4096, k=4096, block_n=256, stages=3, cluster=2, sms=132):
    layout = "cute::UMMA::Major::K", "cute::UMMA::Major::K"
    problem = 0, n, k, 1  # m is left to run time; one group.
    tiles = BLOCK_M, block_n, BLOCK_K, 128, 128, 128, stages  # Three swizzles, in bytes, follow the tile.
    threads = 128, 256, cluster, False, sms
    return *layout, *problem, *tiles, *threads, "deep_gemm::GemmType::Normal", False, "cutlass::bfloat16_t"


def variant(lib, **shape):
    return lib.kernel("deep_gemm::sm90_bf16_gemm_impl")[template_arguments(**shape)]


def gemm(kernel, a, b, d, sms=132):
    """d = a @ b.T, with a variant of the default tile and stages."""
    (m, k), n = a.shape, len(b)
    map_a = kj.tensor_map(a, box=(BLOCK_M, BLOCK_K), swizzle=128, l2_promotion=256)
    map_b = kj.tensor_map(b, box=(256, BLOCK_K), swizzle=128, l2_promotion=256)
    map_d = kj.tensor_map(d, box=(BLOCK_M, 64), swizzle=128, l2_promotion=256)
    kernel(None, m, n, k, map_a, map_b, map_d, grid=sms, block=384, cluster=2, smem=213_248)


def main(include):
    import torch

    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    d = torch.full_like(a, float("nan"))
    sms = torch.cuda.get_device_properties().multi_processor_count // 2 * 2
    kernel = variant(library(include), sms=sms)
    gemm(kernel, a, b, d, sms)
    torch.testing.assert_close(d, a @ b.T)
    print(f"matches a @ b.T; {kernel.compile().resources}")


if __name__ == "__main__":
    main(sys.argv[1])
