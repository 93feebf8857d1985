"""A tensor in one of torch_npu's private formats is refused."""

import sys
import types

import pytest
import torch

import kilnjit as kj
from kilnjit.ascend import jit_compile
from tests.helpers import write
from tests.toolchains.ascend.test_calls import ARCH, KERNEL, USUAL, tensors

pytestmark = pytest.mark.usefixtures("toolkit", "torch_npu")

ND, FRACTAL_NZ = 2, 29


@pytest.mark.parametrize("way", ["drop-in", "library", "operator"])
def test_a_tensor_in_a_private_format_is_refused(project, monkeypatch, way):
    module = types.SimpleNamespace(get_npu_format=lambda tensor: getattr(tensor, "npu_format", ND))
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    source = write(project, {"k.cpp": KERNEL + USUAL})
    entry = kj.load(source, lang="ascend", **ARCH).call_kernel
    operator = kj.op(entry, "x[N], y[N] -> z[N]", values={"blockDim": 20, "z": torch.int64})
    call = {
        "drop-in": jit_compile(source, **ARCH),
        "library": lambda x, y, z: entry(20, kj.CURRENT_STREAM, x, y, z, 6),
        "operator": lambda x, y, z: operator(x, y, z=z),
    }[way]
    x, y, z = tensors()
    call(x, y, z)
    assert z[0] == 20
    y.npu_format = FRACTAL_NZ
    with pytest.raises(kj.ArgumentError, match=r"'y'.*private format FRACTAL_NZ.*npu_format_cast"):
        call(x, y, z)
