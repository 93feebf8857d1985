"""Compares an operator with a plain function, and their gradients, under random compositions of transformations.

The function is `x * x * w`, for `x[..., n]` and `w[n]`. Each transformation keeps that signature.
"""

import random
from typing import NamedTuple

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import run

SOURCE = """
void forward(const double* x, const double* w, double* y, long size, int n) {
  for (long i = 0; i < size; ++i) y[i] = x[i] * x[i] * w[i % n];
}
void backward(const double* dy, const double* x, const double* w, double* dx, double* dw, long size, int n) {
  for (long i = 0; i < size; ++i) {
    dx[i] = 2 * dy[i] * x[i] * w[i % n];
    dw[i % n] += dy[i] * x[i] * x[i];
  }
}
"""


class Layout(NamedTuple):
    """How shard_map splits the arrays over a mesh of two axes."""

    rows: object
    columns: object
    check_vma: bool
    is_explicit: bool


def operators():
    lib, values = kj.inline(SOURCE), {"size": "numel(x)"}
    forward = kj.op(lib.forward, "x[..., n], w[n] -> y[..., n]", values=values)
    backward = kj.op(lib.backward, "dy[..., n], x[..., n], w[n] -> dx[..., n], dw[n]", values=values, zeroed="dw")
    return forward, backward


def plain(x, w):
    return x * x * w


def jax_function():
    """Return the operator with a derivative, written as the manual says."""
    import jax

    forward, backward = operators()
    differentiable = jax.custom_vjp(lambda x, w: forward(x, w))
    differentiable.defvjp(lambda x, w: (forward(x, w), (x, w)), lambda saved, dy: backward(dy, *saved))

    def function(x, w):
        def varied(array, other):
            axes = jax.typeof(other).manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
            return jax.lax.pcast(array, tuple(axes), to="varying") if axes else array

        return differentiable(varied(x, w), varied(w, x))

    return function


def jax_transformed(f, name, layout):
    import jax
    from jax.sharding import PartitionSpec as P

    match name:
        case "jit":
            return jax.jit(f)
        case "checkpoint":
            return jax.checkpoint(f)
        case "vmap":
            return jax.vmap(f, (0, None))
        case "vmap over weights":
            return lambda x, w: jax.vmap(f, (None, 0))(x, jax.numpy.stack([w, 1 - w])).mean(0)
        case "scan":
            return lambda x, w: jax.lax.scan(lambda y, _: (f(y, w), None), x + 0 * w, length=2)[0]

    def sharded(x, w):
        spec = P(layout.rows, *[None] * (x.ndim - 2), layout.columns)
        specs = (spec, P(layout.columns))
        mapped = jax.shard_map(f, in_specs=specs, out_specs=spec, check_vma=layout.check_vma)
        if not layout.is_explicit:
            return mapped(x, w)
        return jax.sharding.reshard(mapped(*jax.sharding.reshard((x, w), specs)), P())

    return sharded


def compare_under_jax(seeds):
    import jax

    function = jax_function()
    for seed in seeds:
        chooser, rng = random.Random(seed), np.random.default_rng(seed)
        names = [*chooser.sample(["jit", "checkpoint", "vmap", "vmap over weights", "scan"], 3), "shard_map"]
        chooser.shuffle(names)
        axes = chooser.choice([("a", None), (None, "b"), ("a", "b"), (("a", "b"), None)])
        layout = Layout(*axes, check_vma=chooser.random() < 0.75, is_explicit=chooser.random() < 0.5)
        axis_type = jax.sharding.AxisType.Explicit if layout.is_explicit else jax.sharding.AxisType.Auto
        x, w, weights = rng.random((4, 4, 4)), rng.random(4), rng.random((4, 4, 4))
        results = []
        for f in (function, plain):
            for name in names:
                f = jax_transformed(f, name, layout)
            loss = jax.value_and_grad(lambda x, w, f=f, weights=weights: (f(x, w) * weights).sum(), (0, 1))
            with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type, axis_type))):
                results.append(jax.tree.leaves(jax.jit(loss)(x, w)))
        for got, wanted in zip(*results, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-9, err_msg=f"seed {seed}: {names}, {layout}")
    return len(seeds)


def test_gradients_under_jax_are_those_of_a_plain_function():
    pytest.importorskip("jax")
    code = "from tests.op.test_gradients import compare_under_jax; print(compare_under_jax(range(16)))"
    assert run(code, env={"JAX_NUM_CPU_DEVICES": 4, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": 1}) == "16"


def torch_transformed(f, name):
    import torch

    match name:
        case "compile":
            return torch.compile(f, backend="aot_eager")
        case "compile with dynamic shapes":
            return torch.compile(f, backend="aot_eager", dynamic=True)
        case "vmap":
            return torch.vmap(f, (0, None))
        case "transpose":
            return lambda x, w: f(x.transpose(0, 1), w).transpose(0, 1)
    return lambda x, w: f(f(x, w), w)


@pytest.fixture(scope="module")
def torch_function():
    from kilnjit.torch import custom_op

    forward, backward = map(custom_op, ("kilnjit_gradients::forward", "kilnjit_gradients::backward"), operators())
    forward.register_autograd(
        lambda ctx, dy: backward(dy, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return lambda x, w: forward(x, w)


@pytest.mark.parametrize("seed", range(10))
def test_gradients_under_torch_are_those_of_a_plain_function(torch_function, seed):
    import torch

    chooser, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    names = chooser.sample(["vmap", "transpose", "repeat"], 2)
    names.insert(
        chooser.randint(names.index("vmap") + 1 if "vmap" in names else 0, 2),
        chooser.choice(["compile", "compile with dynamic shapes"]),
    )
    x, w, weights = (
        torch.rand(shape, generator=generator, dtype=torch.float64) for shape in ((2, 3, 4, 5), 5, (2, 3, 4, 5))
    )
    results = []
    for f in (torch_function, plain):
        torch._dynamo.reset()
        for name in names:
            f = torch_transformed(f, name)
        y = f(x.requires_grad_(), w.requires_grad_())
        results.append((y, *torch.autograd.grad(y, (x, w), weights)))
    torch.testing.assert_close(*results)
