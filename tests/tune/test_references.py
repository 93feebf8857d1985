"""What tuning compares with, and what it does when that cannot be trusted."""

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import served

SOURCE = """
#include <unistd.h>
#include <random>
#ifndef BIAS
#define BIAS 0
#endif
enum Way { RIGHT, CLAMPS, IDLE, NOISY };
template <int DELAY, int WAY = RIGHT> void twice(const float* x, float* y, int n) {
  usleep(1000 * DELAY);
  for (int i = 0; i < (WAY == IDLE ? 0 : n); ++i) y[i] = 2 * (WAY == CLAMPS && x[i] < 0 ? 0 : x[i]) + BIAS;
  if (WAY == NOISY) *y = std::random_device()();
}
"""
SLOW, QUICK = {"DELAY": 20}, {"DELAY": 0}
BIASED = {"DELAY": 0, "defines": {"BIAS": 1}}
X = np.arange(-16, 16, dtype="float32")
pytestmark = pytest.mark.filterwarnings("ignore:kilnjit.*dropped")


@pytest.fixture
def declare(cache):
    twice = kj.inline(SOURCE, name="references").twice
    return lambda tune, **keywords: kj.op(twice, "x[n] -> y[n]", tune=tune, **keywords)


@pytest.mark.parametrize("reference", [{"DELAY": 30}, lambda x: 2 * x.astype("float64")])
def test_a_reference_overrules_the_first_candidate(declare, reference):
    twice = declare([BIASED, SLOW], reference=reference)
    assert (twice(X) == 2 * X).all() and twice.tunings[0].trials[0].candidate == SLOW


def test_a_reference_in_python_also_judges_a_traced_call(declare):
    jax = pytest.importorskip("jax")
    twice = declare([BIASED, SLOW], reference=lambda x: 2 * x)
    assert (jax.jit(twice)(jax.numpy.asarray(X)) == 2 * X).all()


def test_a_dict_of_lists_also_combines_defines(declare):
    twice = declare({"DELAY": [20, 0], "defines": {"BIAS": [0, 1, 2]}}, reference=SLOW)
    assert (twice(X) == 2 * X).all()
    kept = [trial.candidate for trial in twice.tunings[0].trials if trial.seconds]
    assert kept == [{"DELAY": delay, "defines": {"BIAS": 0}} for delay in (0, 20)]


def test_two_candidates_that_agree_against_the_first_are_an_error_unless_it_is_the_reference(declare):
    with pytest.raises(kj.LaunchError, match="agree against it"):
        declare([BIASED, SLOW, QUICK])(X)
    assert (declare([BIASED, SLOW, QUICK], reference=BIASED)(X) == 2 * X + 1).all()


@pytest.mark.parametrize("wrong", [{"DELAY": 0, "WAY": 1}, {"DELAY": 0, "WAY": 2}])
def test_a_warm_up_on_zeros_vouches_for_no_wrong_candidate(declare, wrong):
    twice = declare([SLOW, wrong])
    twice(np.zeros_like(X))
    assert (twice(X) == 2 * X).all()


def test_a_warm_up_on_zeros_still_finds_a_right_winner(declare):
    assert served(declare([SLOW, QUICK]), np.zeros_like(X)) == "twice<0>"


def test_a_reference_that_is_never_the_same_twice_serves(declare):
    with pytest.warns(RuntimeWarning, match="other outputs in each run"):
        assert served(declare([{"DELAY": 20, "WAY": 3}, QUICK]), X) == "twice<20, 3>"


def test_nothing_is_timed_in_torchs_deterministic_mode(declare):
    torch = pytest.importorskip("torch")
    declare([SLOW, QUICK])(X)
    torch.use_deterministic_algorithms(True)
    try:
        twice = declare([SLOW, QUICK])
        assert [served(twice, x) for x in (X, X.repeat(64))] == ["twice<0>", "twice<20>"]
    finally:
        torch.use_deterministic_algorithms(False)
