"""Candidates that are wrong only for some calls must never serve such a call, however the choice was come by.

`python -m tests.tune.test_planted 200` tries that many seeds.
"""

import os
import random
import sys
import tempfile
import warnings

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import served

# Each condition says when the quickest candidate adds 1000 to the last element of a row.
FAULTS = [
    "cols % 2",
    "cols % 16",
    "cols % 256",
    "cols % 4 == 2",
    "cols % 64 == 0",
    "cols % 3",
    "cols % 10",
    "cols > 400",
    "cols < 300",
    "cols > 600",
    "rows == 1",
    "rows % 2 && cols % 2 == 0",
    "rows > 20",
    "(size_t)x % 16",
    "(size_t)x % 16 == 8",
    "(size_t)y % 16",
    "(size_t)x % 16 && cols % 4 == 0",
    "x == y",
    "ld != cols",
    "ld % 4 && ld != cols",
    "negate",
    "!negate && cols % 2",
    "mode == kThird",
    "*style == 'b'",
    "shift == 5",
    "scale != 1",
    "scale == 0",
    "scale < 0",
    "scale > 2",
    "any(x, cols, [](float v) { return v < 0; })",
    "any(x, cols, [](float v) { return v == 0; })",
    "any(x, cols, [](float v) { return v > 100; })",
]
SOURCE = """
#include <algorithm>
enum Mode { kFirst = 101, kSecond = 103, kThird = 105 };
template <class Test> bool any(const float* x, int n, Test test) { return std::any_of(x, x + n, test); }
void f(const float* x, float* y, int rows, int cols, long ld, int fault, int way,
       float scale, bool negate, Mode mode, const char* style, int shift) {
  for (volatile int i = 0; i < (way == 0 ? 60000 : way == 1 ? 30000 : 0); i = i + 1) {}
  for (int row = 0; row < rows; ++row, x += ld, y += cols) {
    const bool is_wrong = way == 2 && (CONDITIONS);
    for (int col = 0; col < cols; ++col) y[col] = (negate ? -x[col] : x[col]) * scale + mode % 10 + *style % 4 + shift;
    y[cols - 1] += 1000 * is_wrong;
  }
}
""".replace("CONDITIONS", " || ".join(f"(fault == {index} && ({text}))" for index, text in enumerate(FAULTS)))
MODES = (101, 103, 105)


def declare(lib, fault):
    values = {"ld": "stride(x, 0)", "fault": fault}
    return kj.op(lib.f, "x[rows, cols] -> y[rows, cols]", values=values, tune={"way": [0, 1, 2]})


def placed(rng, rows, cols, gap):
    """Return an array that starts anywhere within 16 bytes."""
    skip = rng.choice([0, 0, 0, 1, 2])
    return np.empty(rows * (cols + gap) + skip, "float32")[skip:].reshape(rows, cols + gap)[:, :cols]


def random_call(rng):
    rows = rng.choice([1, 2, 3, 4, 4, 4, 17, 24, 30])
    cols = rng.choice([512, 512, 384, 480, 420, 258, 700, rng.randrange(257, 513), rng.randrange(257, 513)])
    x = placed(rng, rows, cols, gap=rng.choice([0, 0, 0, 3, 8]))
    generator = np.random.default_rng(rng.randrange(2**32))
    x[...] = rng.choice([0, 1, generator.random(x.shape) + 0.1, generator.normal(size=x.shape) * rng.choice([1, 200])])
    y = rng.choice([None, None, placed(rng, rows, cols, gap=0), x if x.flags.c_contiguous else None])
    others = [rng.choice([1.0, 1.0, 0.0, 0.5, 1.5, 3.0, -2.0]), rng.random() < 0.3, rng.choice(MODES)]
    return x, y, [*others, rng.choice("aab"), rng.choice([0, 0, 5, 7])]


def wrong_calls(call, rng, count):
    """Make random calls, and describe each that returned a wrong result."""
    found = []
    for _ in range(count):
        x, y, others = random_call(rng)
        scale, negate, mode, style, shift = others
        expected = (-x if negate else x) * np.float32(scale) + mode % 10 + ord(style) % 4 + shift
        if not np.allclose(call(x, y, others), expected, rtol=1e-4, atol=1e-3):
            found.append((x.shape, x.strides, x.ctypes.data % 16, others))
    return found


def try_operator(lib, fault, seed, set_variable):
    """Tune on a few calls, and go on with measuring, and then without, as a bundle does."""
    rng = random.Random(seed)
    op = declare(lib, fault)
    found = wrong_calls(lambda x, y, others: op(x, *others, y=y), rng, 4)
    set_variable("KILNJIT_TUNE", "off")
    deployed = declare(lib, fault)
    return found + wrong_calls(lambda x, y, others: deployed(x, *others, y=y), rng, 150)


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


@pytest.mark.filterwarnings("ignore:kilnjit")
@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=FAULTS)
def test_no_call_of_an_operator_returns_a_planted_result(lib, fault, cache, monkeypatch):
    assert try_operator(lib, fault, seed=fault, set_variable=monkeypatch.setenv) == []


@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=FAULTS)
def test_the_random_calls_meet_each_planted_fault(lib, fault):
    op = kj.op(lib.f, "x[rows, cols] -> y[rows, cols]", values={"ld": "stride(x, 0)", "fault": fault, "way": 2})
    assert wrong_calls(lambda x, y, others: op(x, *others, y=y), random.Random(fault), 150)


def test_a_right_candidate_serves_every_one_of_those_calls(lib, cache):
    op, rng = declare(lib, fault=-1), random.Random(0)
    calls = [random_call(rng) for _ in range(6)]
    assert [op.bind(x, *others, y=y)._describe()["arguments"][6][0] for x, y, others in calls] == [2] * 6


@pytest.mark.filterwarnings("ignore:kilnjit")
@pytest.mark.parametrize("fault", ["cols % 16", "cols % 3", "(size_t)x % 16", "negate", "mode == kThird", "scale < 0"])
def test_no_call_of_what_tune_returns_has_a_planted_result(fault, cache):
    source = SOURCE.replace("int fault, int way,", "").replace("void f(", "template <int fault, int way> void f(")
    candidates = [{"template": (FAULTS.index(fault), way)} for way in (0, 2)]

    def arguments(x, y, others):
        return kj.strided(x), y, *x.shape, x.strides[0] // 4, *others

    x = np.random.default_rng(0).random((4, 480), "float32")
    first = arguments(x, np.empty_like(x), [1.0, False, 101, "a", 0])
    best = kj.tune(kj.inline(source).f, candidates, *first, quiet=True)
    assert served(best, *first).endswith(", 2>")

    def call(x, y, others):
        y = np.empty(x.shape, "float32") if y is None else y
        best(*arguments(x, y, others))
        return y

    assert wrong_calls(call, random.Random(1), 20) == []


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    library = kj.inline(SOURCE)
    for seed in range(1000, 1000 + int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(KILNJIT_CACHE_DIR=folder, KILNJIT_TUNE="on")
            wrong = try_operator(library, seed % len(FAULTS), seed, os.environ.__setitem__)
        assert not wrong, (seed, FAULTS[seed % len(FAULTS)], wrong)
    print("no call returned a planted result")
