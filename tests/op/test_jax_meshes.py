"""An operator on a mesh of JAX's devices. test_gradients.py has random compositions with shard_map."""

import numpy as np
import pytest

from tests.helpers import run
from tests.op.test_gradients import operators, plain

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec

X, W = np.arange(32.0).reshape(4, 4, 2), np.array([1.0, 2.0])
ROWS = P("a")
FOUR_DEVICES = {"JAX_NUM_CPU_DEVICES": 4, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": 1}


def put(array, *axes):
    return jax.device_put(array, P(*axes))


def mapped(f, spec=ROWS, **keywords):
    return jax.shard_map(f, in_specs=(spec, P()), out_specs=spec, **keywords)


def outside_jit(f, _):
    return mapped(f)(put(X, "a"), put(W))


def with_nested_maps(f, _):
    inner = mapped(f, P(None, "b"), axis_names={"b"})
    return jax.jit(mapped(inner, axis_names={"a"}))(put(X, "a", "b"), put(W))


def with_an_empty_carry(f, _):
    def twice(x, w):
        return jax.lax.scan(lambda y, _: (f(y, w), None), x, length=2)[0]

    return jax.jit(lambda x, w: mapped(twice)(x, w).sum())(put(X[:, :0], "a"), put(W))


def with_sharded_inputs(f, _):
    return jax.jit(f)(put(X, "a"), put(W, "b"))


def with_a_sharded_batch(f, is_explicit):
    batched = jax.vmap(mapped(lambda x, w: w * f(x, x[0])), (0, None), spmd_axis_name=None if is_explicit else "b")
    return jax.jit(jax.grad(lambda w: batched(put(X, "b", "a"), w).sum()))(put(W))


def with_a_sharded_carry(f, _, x=X):
    return jax.lax.scan(lambda y, _: (f(y, put(W)), None), put(x, "a", None, "b"), length=2)[0]


def with_an_empty_sharded_carry(f, _):
    return jax.jit(lambda: with_a_sharded_carry(f, _, X[:, :0]).sum())()


def with_a_sharded_carry_in_a_batch(f, _):
    def twice(x):
        return jax.lax.scan(lambda y, _: (f(y, put(W)), None), x, length=2)[0]

    return jax.vmap(twice)(put(X, "a", "b"))


def with_a_sharded_carry_in_a_map(f, _):
    def twice(x, w):
        return jax.lax.scan(lambda y, _: (f(y, w), None), x, length=2)[0]

    return jax.jit(mapped(twice, axis_names={"a"}))(put(X, "a", "b"), put(W))


def with_a_sharded_gradient(f, _):
    w = put(W)
    square = jax.custom_vjp(lambda x: f(x, w))
    square.defvjp(lambda x: (f(x, w), x), lambda x, dy: (f(dy, w),))
    return jax.grad(lambda x: (square(x) * x).sum())(put(X, ("a", "b")))


CASES = [
    outside_jit,
    with_nested_maps,
    with_an_empty_carry,
    with_sharded_inputs,
    with_a_sharded_batch,
    with_a_sharded_carry,
    with_an_empty_sharded_carry,
    with_a_sharded_carry_in_a_batch,
    with_a_sharded_carry_in_a_map,
    with_a_sharded_gradient,
]


def compare_all():
    forward, _ = operators()
    for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type, axis_type))):
            for case in CASES:
                got, wanted = (case(f, axis_type == jax.sharding.AxisType.Explicit) for f in (forward, plain))
                np.testing.assert_array_equal(got, wanted, f"{case.__name__}, {axis_type}")
    return len(CASES)


def test_on_a_mesh_an_operator_acts_as_a_plain_function():
    code = "from tests.op.test_jax_meshes import compare_all; print(compare_all())"
    assert run(code, env=FOUR_DEVICES) == "10"


def check_shardings():
    """No mesh is set here, so the arrays alone have it."""
    forward, _ = operators()
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    for f in (forward, jax.jit(forward)):
        for specs, wanted in [
            ((P("a"), P("b")), P("a", None, "b")),
            ((P("a"), P("a")), P("a", None, None)),
            ((P(), P()), P(None, None, None)),
        ]:
            y = f(*jax.device_put((X, W), tuple(jax.NamedSharding(mesh, spec) for spec in specs)))
            assert jax.typeof(y).sharding.spec == wanted
            np.testing.assert_array_equal(y, plain(X, W))


def test_an_output_is_sharded_as_the_inputs_that_have_its_dimensions():
    run("from tests.op.test_jax_meshes import check_shardings; check_shardings()", env=FOUR_DEVICES)
