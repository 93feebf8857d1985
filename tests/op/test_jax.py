"""An Op under JAX on the CPU, and its GPU handler against stand-ins for XLA and the driver."""

import ctypes
import gc
import struct

import numpy as np
import pytest

import kilnjit as kj
from kilnjit import _core
from tests.helpers import ROOT, run, write

jax = pytest.importorskip("jax")
jnp = jax.numpy

CUDA = """
#include <cuda.h>
__global__ void k(const float* x, float* y, int n, const __grid_constant__ CUtensorMap map, float alpha = 0.5f) {}
void on_stream(const float* x, float* y, cudaStream_t stream) { *y = long(stream); }
void on_no_stream(const float* x, float* y) {}
"""


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def reference(x, w):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_call_gives_jax_arrays(add, transform, dtype):
    x = jnp.arange(6, dtype=dtype).reshape(2, 3)
    out = transform(add)(x.T, y=x.T)
    assert isinstance(out, jax.Array)
    assert (out.dtype, out.tolist()) == (dtype, (2 * x.T).tolist())


def test_a_numpy_array_can_go_with_a_traced_one(add):
    assert jax.jit(lambda y: add(np.ones(2, "float32"), y))(jnp.ones(2)).tolist() == [2, 2]


def test_each_set_of_numbers_has_its_own_call(scale):
    both = jax.jit(lambda x: (scale(x), scale(x, 3.0), scale(x, negate=True), scale(x[:1], 3.0)))
    assert [item.tolist() for item in both(jnp.ones(2))] == [[2, 2], [3, 3], [-2, -2], [3]]


def test_calls_that_differ_only_in_what_they_leave_out_stay_apart(lib):
    affine, x = kj.op(lib.affine, "x[n] -> y[n]"), jnp.ones(1)
    assert [affine(x, None, 5.0).item(), affine(x, 5.0, None).item()] == [6, 5]
    scale = kj.op(lib.scale, "x[n], bias[n]? -> y[n]")
    assert [jax.jit(scale)(x, bias).item() for bias in (None, x)] == [2, 3]
    assert kj.op(lib.careless, "const x[n], const y[n] -> out[n]")(x, x).item() == 2


def test_equal_calls_share_one_key_and_keep_nothing_more():
    source = """
        #include <span>
        #include <string>
        struct P { int a; };
        void f(const float* x, int* y, std::string s, const P& p, std::span<const int> v) { *y = s.size() + p.a + v[0]; }
    """
    op, x = kj.op(kj.inline(source, std=20).f, "x[] -> y[]"), jnp.ones(())
    arguments = [
        ("ab", {"a": 10}, [100]),
        ("abc", {"a": 10}, [100]),
        ("ab", {"a": 20}, [100]),
        ("ab", {"a": 10}, [200]),
    ]
    steps = []
    for _ in range(2):
        assert [op(x, *each).item() for each in arguments] == [112, 113, 122, 212]
        gc.collect()
        steps.append(sum(type(item) is kj.Step for item in gc.get_objects()))
    assert steps[0] == steps[1]


def test_structs_enums_and_text_are_packed_when_the_call_is_traced(lib, x64):
    described = kj.op(lib.described, "x[N] -> out[6]", values={"MODE": "Mode::plain", "size": "N"})
    call = jax.jit(lambda x: described(x, "doubled", {"offset": 9, "factor": 1.0}, "abc" + str(12)))
    assert call(jnp.ones(4)).tolist() == [4, 0, 4, 1, 9, 5]


def test_vmap_takes_batched_and_unbatched_inputs(rms, x64):
    x, w = jax.random.normal(jax.random.key(0), (2, 5, 3, 4)), jnp.arange(4.0)
    np.testing.assert_allclose(jax.vmap(lambda x: rms(x, w)[0], in_axes=1, out_axes=1)(x), reference(x, w))
    np.testing.assert_allclose(
        jax.jit(jax.vmap(rms, (None, 0)))(x[0, 0], x[0, 0])[0][1], reference(x[0, 0], x[0, 0, 1])
    )


def test_custom_vjp_gives_the_gradients(rms, rms_backward, x64):
    @jax.custom_vjp
    def norm(x, w):
        return rms(x, w)[0]

    def forward(x, w):
        y, rstd = rms(x, w)
        return y, (x, w, rstd)

    norm.defvjp(forward, lambda saved, dy: rms_backward(dy, *saved))
    x, w = jax.random.normal(jax.random.key(0), (3, 4)), jnp.arange(4.0)
    gradients = jax.jit(jax.grad(lambda x, w: jnp.sum(norm(x, w) ** 2), (0, 1)))
    wanted = jax.grad(lambda x, w: jnp.sum(reference(x, w) ** 2), (0, 1))(x, w)
    for _ in range(2):  # The second call shows that dw is cleared each time.
        np.testing.assert_allclose(np.vstack(gradients(x, w)), np.vstack(wanted))
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: rms(x, w)[0].sum())(x)


def test_empty_arrays_give_empty_outputs(scale):
    assert jax.jit(lambda x: scale(x, -1.0))(jnp.ones(0)).shape == (0,)


def test_what_jax_cannot_do_is_refused_with_advice(lib, add, axpy, scale, rms):
    x = jnp.ones(2)
    in_place = "dy[cols], x[cols], w[cols], dw[cols] -> dx[cols]"
    for call, message in (
        (lambda: axpy(x, x, 1.0), "cannot be changed in place"),
        (
            lambda: jax.jit(kj.op(lib.rms_backward, in_place, values={"rows": 1, "rstd": None}))(x, x, x, x),
            "may write to its input dw",
        ),
        (lambda: add(x, x, out=x), "JAX makes every output itself"),
        (lambda: add.bind(x, x), "Call it under jax.jit"),
        (lambda: jax.jit(scale)(x, 2.0), "'factor' is being traced"),
        (lambda: jax.jit(add)(x, jnp.ones(3)), r"y has the leading dimensions \(3,\), but ... is \(2,\), from x"),
        (lambda: kj.op(lib.scale, "x[n] -> y[n]")(x), "'bias' is missing"),
        (lambda: kj.op(lib.scale, "x[n] -> y[n]")(x, x), "JAX can only pass if the shapes name it"),
        (lambda: scale(x, "two"), "'factor' needs a real number"),
        (lambda: rms(x, x), "rstd is float64, which JAX has only if jax_enable_x64 is set"),
    ):
        with pytest.raises(kj.ArgumentError, match=message):
            call()


def test_a_failure_at_run_time_is_an_error_of_jax(scale, add):
    x = jnp.ones(2)
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"scale\(x\[n\] -> y\[n\]\) threw std::domain_error: a negative"
    ):
        jax.jit(lambda x: scale(x, -1.0))(x).block_until_ready()
    result = jax.ShapeDtypeStruct((3,), "float32")
    traced_key, values = call_of(add, x, x)
    for key, message in ((traced_key, "another shape or dtype"), (5, "has not traced")):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.ffi.ffi_call("kilnjit_function", result)(x, x, key=key, values=bytes(values)).block_until_ready()


def test_two_loads_of_one_source_keep_their_own_globals():
    source = "int calls; void count(const float* x, int* out) { *out = ++calls; }"
    first, second = (kj.op(kj.inline(source).count, "x[] -> out[]") for _ in range(2))
    assert [op(jnp.ones(())).item() for op in (first, first, second)] == [1, 2, 1]


def test_changed_source_never_meets_an_old_entry_of_jaxs_cache(project, tmp_path):
    code = """
        import jax
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        op = kj.op(kj.load(sys.argv[1]).f, "x[] -> y[]")
        print(jax.jit(op)(jax.numpy.float32(1)), len([name for name in os.listdir(sys.argv[2]) if name.startswith("jit_f")]))
    """
    folder = tmp_path / "jax"
    said = []
    for factor in (2, 2, 3):
        path = write(
            project, {"f.cpp": '#include "f.h"', "f.h": f"void f(const float* x, float* y) {{ *y = {factor} * *x; }}"}
        )
        said.append(run(code, path, folder, env={"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PLATFORMS": "cpu"}))
    assert said == ["2.0 1", "2.0 1", "3.0 2"]


def test_sharded_arrays_run_on_each_device():
    code = """
        import jax, jax.numpy as jnp
        from jax.sharding import PartitionSpec
        total = kj.op(kj.inline("void f(const float* x, float* y, int n) { while (n--) *y += x[n]; }").f, "x[n] -> y[1]", zeroed="y")
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        print(jax.jit(jax.shard_map(total, mesh=mesh, in_specs=PartitionSpec("d"), out_specs=PartitionSpec("d")))(jnp.arange(4.0)))
    """
    assert run(code, env={"JAX_NUM_CPU_DEVICES": 2, "JAX_PLATFORMS": "cpu"}) == "[1. 5.]"


def test_jax_is_imported_only_for_its_own_arrays():
    code = """
        import numpy as np
        kj.op(kj.inline("void f(const double* x, double* y) {}").f, "x[] -> y[]")(np.ones(()))
        print("jax" in sys.modules, "torch" in sys.modules)
    """
    assert run(code) == "False False"


def call_of(op, *args):
    (equation,) = jax.make_jaxpr(op)(*args).eqns
    attributes = dict(equation.params["attributes"])
    return attributes["key"], list(attributes["values"])


@pytest.fixture(scope="module")
def xla():
    return kj.load(ROOT / "tests/fakes/xla.cpp", include_dirs=[jax.ffi.include_dir()])


def handler(name):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return kj.pointer(get(_core.xla_handlers()[name], None))


def test_only_the_kernels_handler_may_be_recorded_in_a_command_buffer(xla):
    assert [xla.traits_of(handler(name)) for name in ("recordable", "gpu", "cpu")] == [1, 0, 0]


def test_a_kernel_is_launched_on_xlas_device_and_stream(xla, driver):
    maps = {"map": {"of": "x", "box": 4}}
    op = kj.op(kj.inline(CUDA, "cuda").kernel(), "x[n] -> y[n]", tensor_maps=maps, zeroed="y", grid="n // 4", block=4)
    call = call_of(op, jnp.ones(8))
    for device, as_operand in ((0, False), (2, True)):
        x, y = np.ones((2, 8), "float32")
        assert xla.execute(handler("recordable"), *call, as_operand, [8], x, y, device, 0x70) == ""
        launch = driver.launch()
        assert (launch["device"], launch["stream"], launch["grid"]) == (device, 0x70, [2, 1, 1])
        x_address, y_address, n, tensor_map, alpha = launch["arguments"]
        assert (x_address, y_address) == (struct.pack("P", x.ctypes.data), struct.pack("P", y.ctypes.data))
        assert (n, tensor_map[:8], alpha) == (struct.pack("i", 8), x_address, struct.pack("f", 0.5))
        assert not y.any()
    assert "multiple of 16" in xla.execute(handler("recordable"), *call, False, [8], np.ones(9, "float32")[1:], y, 0, 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="is a kernel, but JAX runs it on the CPU"):
        jax.jit(op)(jnp.ones(8)).block_until_ready()


def test_a_failed_launch_is_an_error(xla, driver):
    op = kj.op(
        kj.inline("__global__ void k(const float* x, float* y) {}", "cuda").kernel(), "x[n] -> y[n]", grid=1, block=1024
    )
    x = np.ones(2, "float32")
    assert "could not be launched: CUDA_ERROR" in xla.execute(
        handler("recordable"), *call_of(op, x), False, [2], x, x, 0, 0
    )


def test_a_host_function_on_the_gpu_needs_a_stream(xla, driver, scale):
    lib = kj.inline(CUDA, "cuda")
    x, y = np.ones((2, 1), "float32")

    def execute(op):
        return xla.execute(handler("gpu"), *call_of(op, x), False, [1], x, y, 0, 0x70)

    assert (execute(kj.op(lib.on_stream, "x[n] -> y[n]")), y[0]) == ("", 0x70)
    assert "takes no stream" in execute(kj.op(lib.on_no_stream, "x[n] -> y[n]"))
    assert "is host code, but JAX runs it on a GPU" in execute(scale)
