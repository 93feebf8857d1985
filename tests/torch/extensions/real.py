"""Other projects' extensions, loaded unmodified from pinned wheels with the names and flags that their projects use."""

import os

import torch

from tests import workloads
from tests.torch.extensions.cases import Case, attempt, checked, observer, randint, randn


def _paths(folder, *names):
    return [str(folder / name) for name in names]


def _load_transformers_rwkv(loader):
    sources = _paths(workloads.folder("transformers") / "rwkv", "wkv_op.cpp", "wkv_cuda.cu", "wkv_cuda_bf16.cu")
    flags = ["-res-usage", "--maxrregcount 60", "--use_fast_math", "-O3", "-Xptxas -O3"]
    flags += ["--extra-device-vectorization", "-DTmax=1024"]
    return loader.load(name="wkv_1024", sources=sources, extra_cuda_cflags=flags)


def _wkv(decay, bonus, keys, values):
    """Return RWKV's weighted mean of the values so far. Keys and values have the shape (batch, time, channel)."""
    numerator = denominator = torch.zeros_like(keys[:, 0])
    steps = []
    for key, value in zip(keys.unbind(1), values.unbind(1), strict=True):
        current = (bonus + key).exp()
        steps.append((numerator + current * value) / (denominator + current))
        numerator = decay.exp() * numerator + key.exp() * value
        denominator = decay.exp() * denominator + key.exp()
    return torch.stack(steps, 1)


def _use_transformers_rwkv(module):
    decay, bonus = -randn(64).exp(), randn(64)
    keys, values, incoming = randn(3, 2, 16, 64)
    out = torch.empty_like(keys)
    module.forward(decay, bonus, keys, values, out)
    gradients = [*torch.empty(2, 2, 64, device="cuda"), torch.empty_like(keys), torch.empty_like(keys)]
    torch.ops.wkv.backward(decay, bonus, keys, values, out, incoming, *gradients)
    halved = torch.empty_like(keys, dtype=torch.bfloat16)
    module.forward_bf16(decay, bonus.bfloat16(), keys.bfloat16(), values.bfloat16(), halved)
    return {
        "forward": checked(out, _wkv(decay, bonus, keys, values), 1e-3),
        "gradients": gradients,
        "bfloat16": halved,
        "wrong dtype": attempt(module.forward_bf16, decay, bonus, keys, values, out),
    }


def _load_mra(loader):
    folder = workloads.folder("transformers") / "mra"
    return loader.load("cuda_kernel", _paths(folder, "cuda_kernel.cu", "cuda_launch.cu", "torch_extension.cpp"))


def _use_mra(module):
    # Sums of small whole numbers are exact, so the order of the atomics does not matter.
    left, right = randint(-2, 3, 2, 1, 2, 64, 32, dtype=torch.float32)
    blocks = torch.arange(4, dtype=torch.int32, device="cuda")[None]
    products = module.mm_to_sparse(left, right, blocks)
    return {
        "mm_to_sparse": products,
        "sparse_dense_mm": module.sparse_dense_mm(products, blocks, right, 2),
        "reduce_sum": module.reduce_sum(products, blocks, 2, 2),
        "index_max": module.index_max(randn(1, 32, 8), blocks.repeat(1, 2), 2, 2),  # It needs a multiple of 8 blocks.
        "scatter": module.scatter(randn(1, 2, 32), blocks, 2),
        "wrong dtype": attempt(module.mm_to_sparse, left, right, blocks.long()),
    }


def _load_yoso(loader):
    names = ["fast_lsh_cumulation_torch.cpp", "fast_lsh_cumulation.cu", "fast_lsh_cumulation_cuda.cu"]
    return loader.load("fast_lsh_cumulation", _paths(workloads.folder("transformers") / "yoso", *names))


def _use_yoso(module):
    mask = torch.ones(2, 32, dtype=torch.int32, device="cuda")
    queries, keys = randn(2, 2, 32, 64)
    query_codes, key_codes = module.fast_hash(mask, queries, mask, keys, 8, 8, True, 1)
    # Sums of small whole numbers are exact, so the order of the atomics does not matter.
    values = randint(-3, 4, 2, 32, 32, dtype=torch.float32)
    sums = module.lsh_cumulation(mask, query_codes, mask, key_codes, values, 256, True, 1)
    collisions = (query_codes[:, :, None] == key_codes[:, None]).float().mean(-1)
    return {"codes": (query_codes, key_codes), "sums": checked(sums, collisions @ values, 1e-4)}


def _load_deformable_detr(loader):
    folder = workloads.folder("transformers") / "deformable_detr"
    return loader.load(
        "MultiScaleDeformableAttention",
        _paths(folder, "vision.cpp", "cpu/ms_deform_attn_cpu.cpp", "cuda/ms_deform_attn_cuda.cu"),
        with_cuda=True,
        extra_include_paths=[str(folder)],
        extra_cflags=["-DWITH_CUDA=1"],
        extra_cuda_cflags=[
            "-DCUDA_HAS_FP16=1",
            "-D__CUDA_NO_HALF_OPERATORS__",
            "-D__CUDA_NO_HALF_CONVERSIONS__",
            "-D__CUDA_NO_HALF2_OPERATORS__",
        ],
    )


def _use_deformable_detr(module):
    shapes = torch.tensor([[4, 4], [2, 2]], device="cuda")
    starts = torch.tensor([0, 16], device="cuda")
    values, places, weights = randn(2, 20, 2, 8), randn(2, 5, 2, 2, 3, 2).sigmoid(), randn(2, 5, 2, 2, 3)
    return {
        "forward": module.ms_deform_attn_forward(values, shapes, starts, places, weights, 2),
        "on the CPU": attempt(module.ms_deform_attn_forward, values.cpu(), shapes, starts, places, weights, 2),
    }


def _load_rwkv(loader):
    return loader.load(
        name="wkv_cuda",
        sources=_paths(workloads.folder("rwkv"), "wrapper.cpp", "operators.cu", "gemm_fp16_cublas.cpp"),
        extra_ldflags=[""],
        extra_cuda_cflags=["--use_fast_math", "-O3", "--extra-device-vectorization"],
        is_python_module=False,
    )


def _use_rwkv(_):
    decay, bonus = -randn(64).exp(), randn(64)
    keys, values = randn(2, 1, 16, 64)
    out = torch.empty_like(keys)
    state = torch.zeros(3, 64, device="cuda")
    state[2] = -1e30
    torch.ops.rwkv.wkv_forward(1, 16, 64, decay, bonus, keys, values, out, *state)
    a, b = randn(8, 32, dtype=torch.float16), randn(32, 16, dtype=torch.float16)
    product = torch.empty(8, 16, device="cuda")
    torch.ops.rwkv.gemm_fp16_cublas(a, b, product)
    return {
        "wkv": checked(out, _wkv(decay, bonus, keys, values), 1e-3),
        "state": state,
        "product": checked(product, a.float() @ b.float(), 1e-2),
        "schema": str(torch.ops.rwkv.mm8_seq.default._schema),
    }


def _load_quanto_cpp(loader):
    sources = _paths(workloads.folder("quanto") / "cpp", "unpack.cpp", "pybind_module.cpp")
    return loader.load(name="quanto_cpp", sources=sources, extra_cflags=["-O3"])


def _use_unpack(module, device):
    packed = torch.randint(256, (10, 30), dtype=torch.uint8).to(device)
    seen = {}
    for bits in (2, 4):
        parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        seen[f"{bits} bits"] = checked(module.unpack(packed, bits), torch.cat(parts))
    seen["3 bits"] = attempt(module.unpack, packed, 3)
    seen["wrong dtype"] = attempt(module.unpack, packed.int(), 4)
    return seen


def _use_quanto_cpp(module):
    return _use_unpack(module, "cpu")


def _load_quanto_cuda(loader):
    names = ["unpack.cu", "awq/v2/gemm_cuda.cu", "awq/v2/gemv_cuda.cu", "marlin/fp8_marlin.cu"]
    names += ["marlin/gptq_marlin_repack.cu", "marlin/marlin_cuda.cpp", "marlin/marlin_cuda_kernel.cu"]
    names += ["pybind_module.cpp"]
    arch = os.environ["TORCH_CUDA_ARCH_LIST"].replace(".", "")  # The runner sets it to one version, such as 9.0.
    return loader.load(
        name="quanto_cuda",
        sources=_paths(workloads.folder("quanto") / "cuda", *names),
        extra_cflags=["-g", "-O3"],
        extra_cuda_cflags=["--expt-extended-lambda", "--use_fast_math", f"-DQUANTO_CUDA_ARCH={arch}0"],
    )


def _use_quanto_cuda(module):
    seen = _use_unpack(module, "cuda")
    weights = randint(0, 2**31 - 1, 32, 64)
    no_permutation = torch.empty(0, dtype=torch.int32, device="cuda")
    seen["repacked"] = module.gptq_marlin_repack(weights, no_permutation, 128, 64, 8)
    seen["wrong size"] = attempt(module.gptq_marlin_repack, weights, no_permutation, 100, 64, 8)
    return seen


def _load_count_cumsum(loader):
    folder = workloads.folder("sonicmoe")
    return loader.load(
        "sonicmoe_count_cumsum",
        sources=_paths(folder, "count_cumsum/kernel.cu"),
        with_cuda=True,
        extra_cflags=["-O3", "-Wall", "-shared", "-fPIC", "-fdiagnostics-color"],
        extra_cuda_cflags=["-O3", "-lineinfo"],
        extra_include_paths=[str(folder), *_paths(folder.parent, "cutlass/include", "cutlass/tools/util/include")],
    )


def _use_count_cumsum(module):
    stream = torch.cuda.current_stream().cuda_stream
    seen = {}
    for dtype in (torch.int32, torch.int64):
        x = randint(0, 128, 100_000, dtype=dtype)
        expected = torch.bincount(x, minlength=128).int()
        counts, totals, counts_alone = torch.empty(3, 128, dtype=torch.int32, device="cuda")
        module.count_cumsum_cuda(x, counts, totals, stream)
        module.count_cumsum_cuda(x=x, count_output=counts_alone, cumsum_output=None, stream=stream)
        seen[str(dtype)] = checked([counts, totals, counts_alone], [expected, expected.cumsum(0).int(), expected])
    seen["on the CPU"] = attempt(module.count_cumsum_cuda, x.cpu(), counts, None, stream)
    seen["float32"] = attempt(module.count_cumsum_cuda, x.float(), counts, None, stream)
    return seen


# The slowest to build come first, because the benchmark starts them in this order.
REAL = [
    Case("quanto_cuda", True, _load_quanto_cuda, observer(_use_quanto_cuda)),
    Case("sonicmoe_count_cumsum", True, _load_count_cumsum, observer(_use_count_cumsum)),
    Case("transformers_mra", True, _load_mra, observer(_use_mra)),
    Case("transformers_yoso", True, _load_yoso, observer(_use_yoso)),
    Case("transformers_deformable_detr", True, _load_deformable_detr, observer(_use_deformable_detr)),
    Case("transformers_rwkv", True, _load_transformers_rwkv, observer(_use_transformers_rwkv)),
    Case("rwkv", True, _load_rwkv, observer(_use_rwkv)),
    Case("quanto_cpp", False, _load_quanto_cpp, observer(_use_quanto_cpp)),
]
