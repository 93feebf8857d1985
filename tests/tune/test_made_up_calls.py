"""Calls for which tuning can make up only some of the arguments."""

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import served

SOURCE = """
#include <unistd.h>
#include <algorithm>
#include <cstdint>
#define SLOW_IF(condition) usleep(condition ? 5000 : 0)
template <int W> void total(const float* x, float* sum, int n) {
  SLOW_IF(W == 1);
  *sum = 0;
  for (int i = 0; i < n / W * W; ++i) *sum += x[i];
}
template <int W> void head(const float* x, float* sum, int k) { total<W>(x, sum, k); }
template <int W> void gather(const float* x, const int* at, float* sum, int n) {
  SLOW_IF(W == 1);
  *sum = 0;
  for (int i = 0; i < n / W * W; ++i) *sum += x[at[i]];
}
template <int V> void masked(const float* x, const bool* mask, float* y, int n) { SLOW_IF(!V); while (n--) y[n] = V || mask[n] ? x[n] : 0; }
template <int V> void count(int* counts, const int* x, int n) { SLOW_IF(!V); while (n--) counts[n] = x[n] + (V ? 0 : counts[n]); }
template <int V> void relu(const float* x, float* y, int n) { SLOW_IF(!V); while (n--) y[n] = V ? x[n] : std::max(x[n], 0.f); }
template <int V> void scale(const float* x, float* y, int n, float by) { SLOW_IF(!V); while (n--) y[n] = x[n] * (V ? int(by) : by); }
template <int V> void spoil(const float* x, float* y, int n) {
  SLOW_IF(!V);
  std::copy_n(x, n, y);
  if (V == 1) const_cast<float*>(x)[n - 1] = 0;
}
template <int V> int take(const float* x, const int* at, float* y, int m, int n) {
  SLOW_IF(!V);
  if (!V && *std::max_element(at, at + n) >= m) return 1;
  while (n--) y[n] = x[V ? at[n] % 8 : at[n]];
  return 0;
}
template <int V> void search(const float* edges, const float* x, int* y, int m, int n) {
  SLOW_IF(!V);
  const auto is_above = [&](float edge) { return edge >= x[n]; };
  while (n--) y[n] = (V ? std::lower_bound(edges, edges + m, x[n]) : std::find_if(edges, edges + m, is_above)) - edges;
}
"""
RANDOM = np.random.default_rng(0)
X = RANDOM.random(2048, "float32") + 1
AT = RANDOM.integers(0, 2048, 2048, "int32")
BOTH = {"V": [0, 1]}
pytestmark = pytest.mark.filterwarnings("ignore:kilnjit")


@pytest.fixture
def lib(cache):
    return kj.inline(SOURCE, name="made_up")


@pytest.mark.parametrize(
    ("name", "shapes", "keywords", "arguments"),
    [
        ("total", "x[n] -> sum[]", {}, lambda n: [X[:n]]),
        ("total", "x -> sum[]", {"values": {"n": "numel(x)"}}, lambda n: [X[:n]]),
        ("total", "x[n] -> sum[]", {"reference": np.sum}, lambda n: [X[:n]]),
        ("head", "x[n] -> sum[]", {}, lambda n: [X, n]),
        ("gather", "x[m], at[n] -> sum[]", {}, lambda n: [X[:1000], AT[:n] % 1000]),
    ],
)
def test_a_size_that_24_divides_vouches_for_no_other(lib, name, shapes, keywords, arguments):
    op = kj.op(lib[name], shapes, tune={"W": [1, 24]}, **keywords)
    op(*arguments(16 * 75))
    assert served(op, *arguments(16 * 71)) == f"{name}<1>"


@pytest.mark.parametrize("size", [1000, 1 << 19, 5 << 20])
def test_a_candidate_that_changes_a_const_input_is_not_used_and_blames_no_other(lib, size):
    op, x = kj.op(lib.spoil, "x[n] -> y[n]", tune={"V": [0, 1, 2, 3]}), RANDOM.random(size, "float32") + 1
    assert np.array_equal(op(x), x)
    assert x.min() >= 1
    problems = [trial.problem for trial in op.tunings[0].trials if trial.problem]
    assert len(problems) == 1
    assert "it writes to 'x', which is const" in problems[0]


def test_constant_integers_are_made_up_too(lib):
    masked = kj.op(lib.masked, "x[n], mask[n] -> y[n]", tune=BOTH)
    assert served(masked, X, np.ones(2048, bool)) == "masked<0>"
    count = kj.op(lib.count, "counts[n], x[n] ->", tune=BOTH)
    assert served(count, np.zeros_like(AT), AT) == "count<0>"


def test_a_reference_in_python_gets_other_reals_and_random_data_for_a_strided_input(lib):
    scale = kj.op(lib.scale, "x[n] -> y[n]", tune=BOTH, reference=lambda x, by: x * by)
    assert served(scale, X, 2.0) == "scale<0>"
    relu = kj.op(lib.relu, "x[n] -> y[n]", tune=BOTH, reference=lambda x: np.maximum(x, 0))
    assert served(relu, X[::2]) == "relu<0>"


def test_a_match_with_a_function_on_constant_integers_serves_no_later_call(lib, monkeypatch):
    monkeypatch.setattr("kilnjit._tune.tuner._MAX_ATTEMPTS", 2)
    count = kj.op(lib.count, "counts[n], x[n] ->", tune=BOTH, reference=lambda counts, x: np.add(counts, x, out=counts))
    counts, zeros = np.zeros_like(AT), np.zeros_like(AT)
    with pytest.raises(kj.ArgumentError, match="First make a call with real data"):
        count.bind(counts, zeros)
    for _ in range(4):
        count(counts, zeros)
    counts += 1
    count(counts, AT)
    assert (counts == AT + 1).all()


def test_a_reference_in_python_cannot_change_an_input(lib):
    x = X - 1.5
    relu = kj.op(lib.relu, "x[n] -> y[n]", tune=BOTH, reference=lambda x: np.maximum(x, 0, out=x))
    assert relu(x).min() == 0 and (x == X - 1.5).all()


def test_a_call_that_the_reference_fails_raises_its_error_and_changes_no_choice(lib):
    take = kj.op(lib.take, "x[m], at[n] -> y[n]", tune=BOTH)
    with pytest.raises(kj.LaunchError, match="returned 1"):
        take(X, AT + 2048)
    assert (take(X, AT) == X[AT]).all()


def test_a_call_that_a_given_reference_does_not_take_is_refused(lib):
    total = kj.op(lib.total, "x[n] -> sum[]", tune={"W": [24]}, reference={"W": 1}, where="W > 1 or n < 100")
    with pytest.raises(kj.ArgumentError, match="its reference does not take this call"):
        total(X)


@pytest.mark.parametrize("reference", [None, lambda edges, x: np.searchsorted(edges, x)])
def test_an_input_that_must_be_sorted_is_kept_as_given(lib, reference):
    edges = np.sort(X[:100])
    search = kj.op(lib.search, "edges[m], x[n] -> y[n]", tune=BOTH, reference=reference, as_given="edges")
    assert served(search, edges, X) == "search<1>"
    candidates, y = [{"template": 0}, {"template": 1}], np.zeros_like(AT)
    for as_given, winner in ((None, 0), ("edges", 1)):
        best = kj.tune(lib.search, candidates, edges, X, y, 100, len(X), as_given=as_given, repeat=1, quiet=True)
        assert best.candidate == candidates[winner]


def test_a_name_in_as_given_must_be_an_inputs(lib):
    with pytest.raises(kj.ArgumentError, match="Did you mean 'edges'"):
        kj.op(lib.search, "edges[m], x[n] -> y[n]", tune=BOTH, as_given="edge")
