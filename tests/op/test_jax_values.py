"""The numbers, text and structs that an operator is given under JAX."""

import gc

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._jax import ffi

jax = pytest.importorskip("jax")
jnp = jax.numpy

SOURCE = """
#include <cstring>
#include <span>
#include <vector>
struct Line { float slope; const char* name; };
void mix(const float* x, float* y, float a, long k, Line line, const Line& other, std::vector<float> list,
         std::span<const int> span, const char* text, float last = 1 + 1) {
  const float seen[] = {a, float(k), line.slope, other.slope, list[0], float(span[1]), float(std::strlen(text)), last,
                        float(std::strlen(line.name))};
  std::memcpy(y, seen, sizeof seen);
}
void scale(const float* x, float* y, int n, float by) { while (n--) y[n] = by * x[n]; }
template <int WAY> void twice(const float* x, float* y, int n) { while (n--) y[n] = 2 * x[n]; }
"""


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, std=20)


def compiles_in(caplog):
    return [record for record in caplog.records if "Compiling" in record.getMessage()]


def kept_steps():
    gc.collect()
    return sum(type(item) is kj.Step for item in gc.get_objects())


def test_further_values_compile_nothing_and_keep_nothing(lib, caplog):
    mix, x = kj.op(lib.mix, "x[] -> y[9]"), jnp.ones(())

    def call(i):
        line, text = {"slope": i + 0.5, "name": "abc"}, f"{i:05}"
        y = mix(x, i / 4, -i, line, {**line, "slope": i + 1.5}, [i + 2.0], [0, i + 3], text)
        assert np.asarray(y).tolist() == [i / 4, -i, i + 0.5, i + 1.5, i + 2, i + 3, 5, 2, 3]

    for i in range(10):
        call(i)
    before = kept_steps()
    with jax.log_compiles():
        for i in range(10, 200):
            call(i)
    assert compiles_in(caplog) == []
    assert kept_steps() == before


def test_vmap_outside_jit_compiles_nothing_for_further_values(lib, caplog):
    scale, x = kj.op(lib.scale, "x[n] -> y[n]"), jnp.ones((2, 1))
    for by in range(20):
        with jax.log_compiles(by >= 10):
            assert jax.vmap(lambda x, by=by: scale(x, by))(x).tolist() == [[by], [by]]
    assert compiles_in(caplog) == []


def test_dropped_programs_keep_nothing_for_their_numbers_or_shapes(lib):
    scale = kj.op(lib.scale, "x[n] -> y[n]")
    counts = []
    for size in range(1, 4):
        for by in range(6):
            y = jax.jit(lambda x, by=by: scale(x, by))(np.ones(size, "float32"))
            assert y.tolist() == [by] * size
        counts.append(kept_steps())
    assert len(set(counts)) == 1


def test_a_function_computes_with_denormals_as_it_does_for_numpy(lib):
    scale, x = kj.op(lib.scale, "x[n] -> y[n]"), np.float32([1e-40, 1e-37])
    wanted = x * np.float32(0.01)
    assert wanted.all()
    assert np.asarray(jax.jit(lambda x: scale(x, 0.01))(x)).tobytes() == wanted.tobytes()


def test_tuning_and_checks_take_jaxs_read_only_arrays(lib, cache):
    tuned, x = kj.op(lib.twice, "x[n] -> y[n]", tune={"WAY": [1, 2]}), jnp.ones(3)
    assert tuned(x).tolist() == [2, 2, 2]
    assert [tuning.origin for tuning in tuned.tunings] == ["measured"]
    assert kj.check(tuned, x)


def test_loading_a_source_again_registers_no_further_call():
    source = "void again(const float* x, float* y, int n) { while (n--) y[n] = 3 * x[n]; }"

    def call():
        return kj.op(kj.inline(source).again, "x[n] -> y[n]")(jnp.ones(2)).tolist()

    call()
    before = len(ffi._keys)
    assert [call() for _ in range(3)] == [[3, 3]] * 3
    assert len(ffi._keys) == before
