"""An operator's arrays that share memory, with each other or with themselves."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import kilnjit as kj
from kilnjit.torch import custom_op

SOURCE = """
#include <kilnjit/tensor.h>
using kilnjit::Tensor;
void twice(const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] = 2 * x[i]; }
void stepped(const float* x, float* y, int n, long step) { for (int i = 0; i < n; ++i) y[i] = 2 * x[i * step]; }
void copy(Tensor<const float, 2> x, Tensor<float, 2> y) {
  for (int i = 0; i < x.size(0); ++i)
    for (int j = 0; j < x.size(1); ++j) y(i, j) = x(i, j);
}
void both(Tensor<float, 3> a, Tensor<float, 3> b) {}
void pair(float* a, float* b) {}
void gather(const float* x, float* y, int rows, int cols, long step) {
  for (int i = 0; i < rows * cols; ++i) y[i] = x[i * step];
}
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


def is_refused(op, *args):
    try:
        op(*args)
    except kj.ArgumentError:
        return True
    return False


@pytest.mark.parametrize("arange", [lambda n: np.arange(n, dtype="float32"), lambda n: torch.arange(float(n))])
def test_an_input_is_read_before_an_output_that_overlaps_it_is_written(lib, arange):
    twice = kj.op(lib.twice, "x[n] -> y[n]")
    a = arange(5)
    twice(a[:-1], y=a[1:])
    assert a.tolist() == [0, 0, 2, 4, 6]
    step = twice.bind(a[:-1], y=a[1:])
    step(), step()
    assert a.tolist() == [0, 0, 0, 0, 8]
    square = arange(4).reshape(2, 2)
    kj.op(lib.copy, "x[m, n], y[m, n]")(square.T, square)
    assert square.tolist() == [[0, 2], [1, 3]]


def test_the_function_is_told_the_strides_of_the_copy(lib):
    a = np.arange(6, dtype="float32")
    kj.op(lib.stepped, "x[n] -> y[n]", values={"step": "stride(x, 0)"})(a[::2], y=a[2:5])
    assert a.tolist() == [0, 1, 0, 4, 8, 5]


def test_an_output_that_is_an_input_is_passed_as_it_is():
    same = kj.op(kj.inline("void f(const float* x, float* y) { *y = x == y; }").f, "x[1] -> y[1]")
    x = np.zeros(1, "float32")
    assert same(x, y=x).tolist() == [1]


def test_an_array_that_the_shapes_do_not_name_must_not_overlap_in_part(lib):
    a = np.zeros(5, "float32")
    with pytest.raises(kj.ArgumentError, match="'y' may share memory with x"):
        kj.op(lib.twice, "x[n]")(a[:-1], a[1:])
    with pytest.raises(kj.ArgumentError, match="'x' may share memory with y"):
        kj.op(lib.twice, "y[n]")(a[1:], a[:-1])
    assert not is_refused(kj.op(lib.twice, "x[n]"), a, a)


def test_written_views_are_refused_exactly_if_they_overlap_in_part(lib):
    rng = np.random.default_rng(5)
    both, memory = kj.op(lib.both, "a, b"), np.zeros((6, 7, 8), "float32")

    def view():
        cuts = tuple(slice(rng.integers(size), None, rng.choice([-2, 1, 2, 3])) for size in memory.shape)
        return memory[cuts][: rng.integers(1, 5), : rng.integers(1, 5), : rng.integers(1, 5)].transpose(
            rng.permutation(3)
        )

    outcomes = []
    for _ in range(2000):
        a, b = view(), view()
        is_same = a.shape == b.shape and a.ctypes.data == b.ctypes.data
        if not is_same:
            outcomes.append(is_refused(both, a, b))
            assert outcomes[-1] == np.shares_memory(a, b)
    assert 100 < sum(outcomes) < 1900


def test_a_written_view_is_refused_exactly_if_it_repeats_elements(lib):
    rng = np.random.default_rng(6)
    both, memory, other = kj.op(lib.both, "a, b"), np.arange(400, dtype="float32"), np.zeros((1, 1, 1), "float32")
    outcomes = []
    for _ in range(2000):
        a = as_strided(memory[200:], rng.integers(1, 5, 3), 4 * rng.integers(-12, 13, 3))
        outcomes.append(is_refused(both, a, other))
        assert outcomes[-1] == (np.unique(a).size < a.size)
    assert 100 < sum(outcomes) < 1900


def test_large_interleaved_views_can_both_be_written(lib):
    both, heads = kj.op(lib.both, "a, b"), np.empty((200_000, 4, 4), "float32")
    assert not is_refused(both, heads[:, :2, :2], heads[:, 2:, :2])
    assert not is_refused(both, heads[::2], heads[1::4])


def test_a_torch_operator_of_a_function_treats_overlaps_as_an_op_does(lib):
    a = torch.arange(5.0)
    custom_op("kilnjit_overlaps::twice", lib.twice)(a[:-1], a[1:], 4)
    assert a.tolist() == [0, 0, 2, 4, 6]
    with pytest.raises(kj.ArgumentError, match="both are written"):
        custom_op("kilnjit_overlaps::pair", lib.pair)(a[:-1], a[1:])


def test_gaps_along_an_axis_whose_stride_the_function_lacks_are_closed(lib):
    gather = kj.op(lib.gather, "x[rows, cols] -> y[rows, cols]", values={"step": "stride(x, -1)"})
    wide = np.arange(12, dtype="float32").reshape(2, 6)
    for x in (wide[:, :2], wide[:, ::2], wide[:, :4:2]):
        assert gather(x).tolist() == x.tolist()
