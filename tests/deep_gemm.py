"""Variants of DeepGEMM's bf16 GEMM as plain kernels, for the tests and benchmarks that are not about operators."""

import kilnjit as kj
from examples.deep_gemm_bf16 import FLAGS, library

__all__ = ["FLAGS", "gemm", "library", "template_arguments", "variant"]

BLOCK_M, BLOCK_K = 128, 64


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
    (m, k), n = a.shape, b.shape[0]
    map_a = kj.tensor_map(a, box=(BLOCK_M, BLOCK_K), swizzle=128, l2_promotion=256)
    map_b = kj.tensor_map(b, box=(256, BLOCK_K), swizzle=128, l2_promotion=256)
    map_d = kj.tensor_map(d, box=(BLOCK_M, 64), swizzle=128, l2_promotion=256)
    kernel(None, m, n, k, map_a, map_b, map_d, grid=sms, block=384, cluster=2, smem=213_248)
