"""`scratch=` and `aligned()`, through each way of calling an operator."""

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op
from tests.helpers import served

SOURCE = """
#include <unistd.h>
template <int WAYS> void total(const float* x, float* sum, float* parts, int n) {
  usleep(WAYS == 1 ? 20000 : 0);
  for (int i = 0; i < n; ++i) parts[i % WAYS] += x[i];
  *sum = 0;
  for (int way = 0; way < WAYS; ++way) *sum += parts[way];
}
template <int WIDTH> void copy(const float* x, float* y, int n) {
  usleep(WIDTH == 1 ? 20000 : 0);
  if (((long)x | (long)y) % (4 * WIDTH)) __builtin_trap();
  while (n--) y[n] = x[n];
}
"""
X = np.arange(64, dtype="float32")
DECLARED = {"scratch": "parts[WAYS]", "zeroed": "parts"}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, name="scratch")


@pytest.fixture
def total(lib):
    return kj.op(lib.total, "x[n] -> sum[]", values={"WAYS": 4}, **DECLARED)


def test_a_scratch_array_is_cleared_for_each_call_and_each_run_of_a_step(total):
    step = total.bind(X)
    assert [total(X), total(X), step(), step()] == [X.sum()] * 4


def test_torch_does_not_see_a_scratch_array(total):
    registered = custom_op("scratch::total", total)
    assert str(torch.ops.scratch.total.default._schema) == "scratch::total(Tensor x) -> Tensor"
    compiled = torch.compile(lambda x: registered(x) + 1, fullgraph=True, backend="aot_eager")
    assert compiled(torch.from_numpy(X)) == X.sum() + 1


def test_jax_does_not_see_a_scratch_array(total):
    jax = pytest.importorskip("jax")
    rows = jax.numpy.asarray(X).reshape(2, 32)
    assert jax.jit(total)(rows[0]) == X[:32].sum()
    assert jax.vmap(total)(rows).tolist() == [X[:32].sum(), X[32:].sum()]


def test_a_check_guards_a_scratch_array(lib, total):
    assert kj.check(total, X)
    short = kj.op(lib.total, "x[n] -> sum[]", values={"WAYS": 4}, scratch="parts[WAYS - 1]", zeroed="parts")
    assert "past the end of 'parts'" in str(kj.check(short, X))


def test_candidates_may_leave_different_things_in_scratch_arrays_of_different_sizes(lib, cache):
    total = kj.op(lib.total, "x[n] -> sum[]", tune={"WAYS": [1, 8]}, **DECLARED)
    assert (total(X), served(total, X)) == (X.sum(), "total<8>")


def test_a_vectorised_candidate_gets_only_the_arrays_that_it_is_declared_for(lib, cache):
    where = ["aligned(x, 4 * WIDTH)", "aligned(y, 4 * WIDTH)"]
    copy = kj.op(lib.copy, "x[n] -> y[n]", tune={"WIDTH": [1, 4]}, where=where)
    out = np.empty(64, "float32")
    calls = [(X[:32], None), (X[1:33], None), (X[4:36], None), (X[:32], out[1:33])]
    assert [served(copy, x, y=y) for x, y in calls] == ["copy<4>", "copy<1>", "copy<4>", "copy<1>"]


@pytest.mark.parametrize("way", ["aligned", "tuned", "plain"])
def test_a_step_refuses_a_tensor_that_moves_to_another_alignment(lib, cache, way):
    whole, y = torch.arange(256.0), torch.empty(32)
    x = whole[:32].detach()
    if way == "plain":
        step = kj.tune(lib.copy, [{"template": 1}, {"template": 4}], x, y, 32, repeat=1, quiet=True).bind(x, y, 32)
    else:
        keywords = (
            {"tune": {"WIDTH": [1, 4]}} if way == "tuned" else {"values": {"WIDTH": "4 if aligned(x, 16) else 1"}}
        )
        step = kj.op(lib.copy, "x[n] -> y[n]", **keywords).bind(x, y=y)
    x.data = whole[64:96]
    step()
    assert y[0] == 64
    x.data = whole[1:33]
    with pytest.raises(kj.ArgumentError, match="memory"):
        step()


def test_aligned_can_choose_a_variant(lib):
    copy = kj.op(lib.copy, "x[n] -> y[n]", values={"WIDTH": "4 if aligned(x, 16) else 1"})
    assert [served(copy, x) for x in (X, X[1:], X[4:])] == ["copy<4>", "copy<1>", "copy<4>"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scratch": "x[n]"}, "declared twice"),
        ({"scratch": "parts"}, "needs only its sizes"),
        ({"scratch": "part[n]"}, "scratch= names"),
        ({"scratch": "parts[4]", "where": "numel(parts) > 0"}, "parts is a scratch array"),
        ({"scratch": "parts[n - 100]"}, "parts would have -36 elements"),
        ({"scratch": "parts[4]", "where": "aligned(x, 12)"}, "a power of two"),
    ],
)
def test_a_mistake_is_named(lib, keywords, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.op(lib.total, "x[n] -> sum[]", values={"WAYS": 4}, **keywords)(X)
