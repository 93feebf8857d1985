"""kj.check with reference=, for functions and operators on the host."""

import numpy as np
import pytest
import torch

import kilnjit as kj

SOURCE = """
#include <unistd.h>
template <int BY> void scale(const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] = BY * x[i]; }
void clobber(float* y, float* x, int n) { for (int i = 0; i < n; ++i) y[i] = x[i] *= 2; }
void out_first(float* y, float* x, int n) { for (int i = 0; i < n; ++i) y[i] = 2 * x[i]; }
float total(const float* x, int n) { float sum = 0; while (n--) sum += x[n]; return sum; }
int wait(int timeout) { return usleep(timeout); }
void hang() { pause(); }
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, name="compared")


@pytest.fixture
def x():
    return np.arange(1, 5, dtype="float32")


def doubles_in_place(x, y, n):
    y[:] = 2 * x


def test_a_reference_may_write_its_outputs_or_return_them(lib, x):
    y = np.zeros(4, "float32")
    assert kj.check(lib.scale[2], x, y, 4, reference=doubles_in_place)
    assert kj.check(lib.scale[2], x, y, n=4, reference=lambda x, y, n: 2.0 * x.astype("float64"))
    assert kj.check(lib.out_first, y, x, 4, reference=lambda y, x, n: 2 * x)
    assert kj.check(lib.scale[2].bind(x, y, 4), reference=doubles_in_place)
    assert not y.any()


def test_a_mismatch_has_the_place_and_both_values(lib, x):
    (finding,) = kj.check(lib.scale[3], x, x * 0, 4, reference=doubles_in_place).findings
    assert (
        str(finding)
        == "mismatch: 'y' (4 elements) differs from the reference's in 4 of its elements: element 0 is 3.0, not 2.0"
    )


def test_an_input_that_only_the_call_changes(lib, x):
    (finding,) = kj.check(lib.clobber, x * 0, x, 4, reference=lambda y, x, n: doubles_in_place(x, y, n)).findings
    assert (finding.kind, finding.parameter) == ("const_written", "x")


def test_a_returned_number(lib, x):
    assert kj.check(lib.total, x, 4, reference=lambda x, n: x.sum())
    (finding,) = kj.check(lib.total, x, 3, reference=lambda x, n: x.sum()).findings
    assert finding.message == "the result is 6.0, but the reference gives 10.0"


def test_each_candidate_of_an_operator_is_compared(lib):
    op = kj.op(lib.scale, "x[n] -> y[n]", tune={"BY": [2, 3]})
    (finding,) = kj.check(op, torch.arange(1.0, 9)[::2], reference=lambda x: 2 * x).findings
    assert finding.message.startswith("with BY=3, 'y' (4 elements) differs")


def test_a_timeout_bounds_a_hang_unless_it_is_a_parameter(lib):
    assert "had not finished after 0.1 s" in kj.check(lib.hang, timeout=0.1).findings[0].message
    assert kj.check(lib.wait, timeout=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": 3}, "needs a Python function"),
        ({"rtol": 0.1}, "only together with reference="),
        ({"reference": print, "atol": -1}, "not negative"),
        ({"timeout": 0}, "positive"),
        ({"timeout": "1"}, "needs a number"),
    ],
)
def test_a_bad_option_is_refused(lib, x, options, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.check(lib.total, x, 4, **options)


def test_a_reference_leaves_the_callers_tensors_their_shape_history_and_version(lib):
    x, y = torch.ones(4), torch.zeros(4)

    def reference(x, y, n):
        y.copy_(x * torch.full((), 2.0, requires_grad=True)).unsqueeze_(0)

    assert kj.check(lib.scale[2], x, y, 4, reference=reference)
    assert (y.shape, y.grad_fn, y._version) == ((4,), None, 0)


@pytest.mark.parametrize("value", [0.5, 400, 1j])
def test_a_reference_is_not_cut_down_to_the_outputs_dtype(value):
    zero = kj.inline("void zero(unsigned char* y) { *y = 0; }").zero
    with pytest.raises(kj.ArgumentError, match="the reference returns"):
        kj.check(zero, np.ones(1, "uint8"), reference=lambda y: np.array([value]))


def test_a_reference_that_returns_nothing_vouches_for_no_result(lib, x):
    with pytest.raises(kj.ArgumentError, match="must return a number"):
        kj.check(lib.total, x, 4, reference=lambda x, n: None)


def test_a_doubt_about_which_array_the_reference_means_is_listed(lib, x):
    assert "whether 'y' is where" in kj.check(lib.out_first, x * 0, x, 4, reference=lambda y, x, n: 2 * x).unchecked[0]
