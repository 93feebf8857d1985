"""torch extensions and operators on a real GPU."""

import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op
from tests import workloads
from tests.helpers import ROOT, run

pytestmark = pytest.mark.gpu

# The package's own __init__ needs more libraries, so a bare one stands in for it.
SONIC_MOE = """
    import types, torch
    for name in ("sonicmoe", "sonicmoe.jit"):
        sys.modules[name] = types.ModuleType(name)
    sys.modules["sonicmoe"].__path__ = [sys.argv[1]]
    sys.modules["sonicmoe.jit"].cpp_jit = kj.cpp_jit
    from sonicmoe.count_cumsum import count_cumsum

    # torch 2.11 cannot trace `current_stream().cuda_stream`, whoever built the operator. This does what 2.13 does.
    from torch._dynamo.variables import ConstantVariable, streams
    if not hasattr(streams, "CudaStreamVariable"):
        inherited = streams.StreamVariable.var_getattr
        streams.StreamVariable.var_getattr = lambda self, tx, name: (
            ConstantVariable.create(torch.cuda.current_stream().cuda_stream) if name == "cuda_stream" else inherited(self, tx, name)
        )

    x = torch.randint(128, (100_000,), device="cuda")
    expected = torch.bincount(x, minlength=128)
    for function in (torch.compile(count_cumsum, fullgraph=True), count_cumsum):
        count, total = function(x, 128)
        print(count.tolist() == expected.tolist(), total.tolist() == expected.cumsum(0).tolist())
"""


@pytest.mark.workload
def test_sonicmoes_count_cumsum_matches_bincount():
    assert run(SONIC_MOE, workloads.folder("sonicmoe")).split() == ["True"] * 4


@pytest.fixture(scope="module")
def add():
    kernel = kj.load(ROOT / "examples/add.cu").kernel("add")[torch.float32, 256]
    outputs, computed = {"out": lambda x: torch.empty_like(x)}, {"n": lambda x: x.numel()}
    shape = {"grid": lambda n: (n + 255) // 256, "block": 256}
    op = custom_op("kilnjit_gpu::add", kernel, outputs=outputs, computed=computed, **shape)
    op.register_autograd(lambda ctx, grad: (grad, grad))
    return op, custom_op("kilnjit_gpu::add_into", kernel, **shape)


def test_opcheck_passes_for_cuda_operators(add):
    x, y, out = (torch.rand(1000, device="cuda") for _ in range(3))
    assert set(torch.library.opcheck(add[1], (x, y, out, 1000)).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(add[0], (x.requires_grad_(), y)).values()) == {"SUCCESS"}


def test_an_operator_runs_in_compiled_cuda_graphs(add):
    model = torch.compile(lambda x, y: add[0](x * 2, y) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x, y = torch.rand(1000, device="cuda"), torch.rand(1000, device="cuda")
        torch.testing.assert_close(model(x, y), x * 2 + y + 1)
