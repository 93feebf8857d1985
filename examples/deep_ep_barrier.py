"""DeepEP's JIT compiler, replaced: its generated unit, flags and EP_JIT_* variables, unchanged.

python examples/deep_ep_barrier.py PATH/TO/deep_ep/include
"""

import os
import sys

import kilnjit as kj

UNIT = """
#include <deep_ep/impls/barrier.cuh>

using namespace deep_ep::elastic;

static void __instantiate_kernel() {
    auto ptr = reinterpret_cast<void*>(&barrier_impl<true, 1, 512, 1, 8, 1000000000, true>);
}
"""
FLAGS = [
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
    "--ptxas-options=--register-usage-level=10",
    "--diag-suppress=39,161,174,177,186,940,3012",
]


def barrier(include, nccl=True, **options):
    defines = {}
    if bits := os.environ.get("EP_NUM_TOPK_IDX_BITS"):
        defines["EP_NUM_TOPK_IDX_BITS"] = bits
    if os.environ.get("EP_GIN_GDAKI_DEBUG", "0") != "0":
        defines["NCCL_DEVICE_GIN_GDAKI_ENABLE_DEBUG"] = 1
    options |= {"include_dirs": [include], "defines": defines, "flags": FLAGS, "host_flags": ["-fconcepts"]}
    return kj.inline(UNIT, "cuda", name="barrier", nccl=nccl, env_prefix="EP_JIT", **options).kernel()


if __name__ == "__main__":
    built = barrier(sys.argv[1]).compile()
    print(built.signature, built.resources, sep="\n")
