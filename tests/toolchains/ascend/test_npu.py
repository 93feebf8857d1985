"""On a real NPU: `make test-npu`."""

import threading

import pytest
import torch

import kilnjit as kj
from kilnjit.ascend import compile_cpp, core_counts, jit_compile, load_lib
from tests.helpers import ROOT

pytestmark = pytest.mark.npu

ADD, MATMUL = (ROOT / "examples/ascend" / name for name in ("add.cpp", "matmul.cpp"))


@pytest.fixture(autouse=True)
def _torch_npu():
    import torch_npu  # noqa: F401  It must be there: a skip would pass for a result.


def check(add, device=0):
    x, y = (torch.randn(50_000, dtype=torch.float16).npu(device) for _ in range(2))
    z = torch.zeros_like(x)
    for _ in range(20):  # Each launch must follow the queued work before it.
        x.add_(1)
        add(x, y, z)
    return torch.equal(z.cpu(), (x + y).cpu())


def test_the_add_follows_torchs_queue_on_any_stream_device_and_thread():
    add = jit_compile(ADD)
    assert check(add) and check(load_lib(compile_cpp(ADD))) and check(add, torch.npu.device_count() - 1)
    with torch.npu.stream(torch.npu.Stream()):
        assert check(add)
    results = []
    thread = threading.Thread(target=lambda: results.append(check(add)))
    thread.start()
    thread.join()
    assert results == [True]


def test_the_matrix_product():
    a, b = torch.randn(96, 128, dtype=torch.float16), torch.randn(128, 64, dtype=torch.float16)
    c = torch.zeros(96, 64).npu()
    jit_compile(MATMUL)(a.npu(), b.npu(), c, 96, 64, 128)
    torch.testing.assert_close(c.cpu(), a.float() @ b.float(), rtol=1e-3, atol=1e-3)


def test_the_core_counts_and_the_refusal_of_host_memory():
    assert core_counts().vector >= core_counts().cube > 0
    with pytest.raises(kj.ArgumentError, match="needs NPU memory"):
        jit_compile(ADD)(*torch.zeros(3, 16, dtype=torch.float16))
