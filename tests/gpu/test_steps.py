"""Steps on a real GPU: they follow moved memory or refuse, and torch learns of their writes."""

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit import _core
from kilnjit.torch import custom_op

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cuda.h>
struct Arrays { const float* x; float* y; };
__global__ void square(const float* x, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
}
__global__ void by_value(Arrays arrays) { arrays.y[threadIdx.x] = arrays.x[threadIdx.x]; }
__global__ void by_pointer(const Arrays* arrays) { arrays->y[threadIdx.x] = arrays->x[threadIdx.x]; }
__global__ void mapped(const __grid_constant__ CUtensorMap map) {}
struct Point { float x, y, z; };
__global__ void second_x(const Point* points, float* out) { *out = points[1].x; }
__global__ void second_lane(const float4* vectors, float* out) { *out = vectors->y; }
"""
N = 64
LAUNCH = {"grid": 1, "block": N}


def offload_and_restore(x):
    """Free the storage and give it back, as FSDP does. Another tensor takes the old memory meanwhile."""
    size = x.untyped_storage().nbytes()
    x.untyped_storage().resize_(0)
    other = torch.zeros(N, device="cuda")
    x.untyped_storage().resize_(size)
    return other


MOVES = {
    "data": lambda x: setattr(x, "data", x.clone()),
    "set_": lambda x: x.set_(torch.zeros(2 * N, device="cuda")[N:]),
    "storage": offload_and_restore,
}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, "cuda")


@pytest.fixture(scope="module")
def square(lib):
    return kj.op(lib.kernel("square"), "x[n] -> y[n]", **LAUNCH)


def full(value):
    return torch.full((N,), float(value), device="cuda")


def test_this_torch_is_read_directly(lib):
    lib.kernel("square")(full(1), full(0), N, **LAUNCH)
    assert _core.reads_torch_directly() == hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_step_follows_its_tensors(lib, move):
    x, y = full(2), full(0)
    step = lib.kernel("square").bind(x, y, N, **LAUNCH)
    step()
    others = [move(x), move(y), full(7), full(7)]  # The last two may get the memory that was left.
    x.fill_(3)
    step()
    assert y.tolist() == [9] * N
    assert [other.tolist() for other in others[2:]] == [[7] * N] * 2


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_an_operators_step_follows_its_input(square, move):
    x = full(2)
    step = square.bind(x)
    assert step().tolist() == [4] * N
    move(x)
    x.fill_(3)
    assert step().tolist() == [9] * N


def test_a_step_follows_a_field_unless_its_struct_is_on_the_device(lib):
    x, y = full(2), full(0)
    by_value, by_pointer = [lib.kernel(name).bind({"x": x, "y": y}, **LAUNCH) for name in ("by_value", "by_pointer")]
    by_pointer()
    assert y.tolist() == [2] * N
    x.data = full(3)
    by_value()
    assert y.tolist() == [3] * N
    with pytest.raises(kj.ArgumentError, match="changed its memory"):
        by_pointer()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.untyped_storage().resize_(0), "no memory"),
        (lambda x: x.resize_(2 * N), "shape or strides"),
        (lambda x: setattr(x, "data", x.half()), "dtype"),
        (lambda x: setattr(x, "data", x.cpu()), "device"),
    ],
)
def test_a_step_refuses_a_tensor_that_has_changed(lib, change, message):
    x = full(2)
    step = lib.kernel("square").bind(x, full(0), N, **LAUNCH)
    change(x)
    with pytest.raises(kj.ArgumentError, match=message):
        step()


def test_a_step_refuses_a_tensor_map_whose_tensor_has_moved(lib):
    x = full(2)
    step = lib.kernel("mapped").bind(kj.tensor_map(x, box=8), grid=1, block=1)
    step()
    x.data = full(3)
    with pytest.raises(kj.ArgumentError, match="changed its memory"):
        step()


def test_a_step_refuses_pinned_memory_that_has_moved(lib):
    x, y = torch.full((N,), 2.0).pin_memory(), full(0)
    step = lib.kernel("square").bind(x, y, N, **LAUNCH)
    step()
    assert y.tolist() == [4] * N
    x.data = torch.ones(N)
    with pytest.raises(kj.ArgumentError, match="changed its memory"):
        step()


def test_a_step_that_has_followed_a_tensor_can_be_captured_in_a_graph(lib):
    x, y = full(2), full(0)
    step = lib.kernel("square").bind(x, y, N, **LAUNCH)
    step()
    x.data = full(3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [16] * N


def test_a_step_keeps_the_value_of_a_jax_array_that_was_deleted(lib, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    x, y = jax.numpy.ones(N, "float32") * 3, full(0)
    step = lib.kernel("square").bind(x, y, N, **LAUNCH)
    x.delete()
    others = jax.block_until_ready([jax.numpy.ones(N, "float32") * 5 for _ in range(8)])
    step()
    assert (y.tolist(), float(others[0][0])) == ([9] * N, 5)


def test_backward_refuses_a_saved_tensor_that_a_step_has_written(lib):
    weight, y = full(1).requires_grad_(), full(0)
    step = lib.kernel("square").bind(full(2), y, N, **LAUNCH)
    loss = (weight * y).sum()
    step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_launch_refuses_to_lose_a_gradient_and_a_custom_op_keeps_it(lib, square):
    x = full(3).requires_grad_()
    with pytest.raises(kj.ArgumentError, match="needs a gradient"):
        lib.kernel("square")(x, full(0), N, **LAUNCH)
    operator = custom_op("test_steps::square", square)
    operator.register_autograd(
        lambda context, gradient: 2 * operator(context.saved_tensors[0]).sqrt() * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    operator(x).sum().backward()
    assert x.grad.tolist() == [6] * N


def test_device_arrays_are_compared_with_structs_and_vectors(lib):
    out = torch.zeros(1, device="cuda")
    numbers = torch.from_numpy(np.arange(12, dtype="float32")).cuda()
    for name, wanted in (("second_x", 3), ("second_lane", 1)):
        lib.kernel(name)(numbers, out, grid=1, block=1)
        assert out.item() == wanted
        with pytest.raises(kj.ArgumentError, match="but got float64 elements"):
            lib.kernel(name)(numbers.double(), out, grid=1, block=1)
