"""The numbers that an operator is given, and the result that it returns, under JAX on a real GPU."""

import os

import numpy as np
import pytest

import kilnjit as kj

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU's memory.
jax = pytest.importorskip("jax")
pytestmark = pytest.mark.gpu

SOURCE = """
__global__ void scale(const float* x, float* y, float by, int count) { y[blockIdx.x] = by * x[blockIdx.x]; }
int scale_all(const float* x, float* y, int n, float by, cudaStream_t stream) {
  scale<<<n, 1, 0, stream>>>(x, y, by, n);
  return by < 0 ? -1 : n;
}
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, "cuda")


@pytest.fixture
def x():
    return jax.device_put(np.ones(16, "float32"), jax.devices("gpu")[0])


def test_each_call_gets_its_own_numbers_and_grid(lib, x):
    scale = kj.op(lib.kernel("scale"), "x[n] -> y[n]", zeroed="y", grid="count", block=1)
    eager = [scale(x, count / 2, count) for count in range(1, 17)]
    jitted = jax.jit(lambda x: [scale(x, count / 2, count) for count in range(1, 17)])(x)
    wanted = [[count / 2] * count + [0] * (16 - count) for count in range(1, 17)]
    assert [y.tolist() for y in eager] == wanted
    assert [y.tolist() for y in jitted] == wanted


def test_a_host_functions_result_reaches_the_device_or_is_checked(lib, x):
    y, count = kj.op(lib.scale_all, "x[n] -> y[n]", result="return")(x, 2.0)
    assert (y.tolist(), count.item()) == ([2] * 16, 16)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="returned -1, but 16 means success"):
        kj.op(lib.scale_all, "x[n] -> y[n]", result=16)(x, -1.0).block_until_ready()
