"""Operators with tune=. A candidate's speed is set by how long it sleeps, with wide gaps."""

import json

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op
from tests.fakes.cuda import on_device
from tests.helpers import cli, finish, run, served, start, write

SOURCE = """
#include <unistd.h>
enum Way { RIGHT, WRONG, CRASH, HANG, IDLE, BROKEN };
template <int DELAY> constexpr int kTile = DELAY;
template <class T, int DELAY, int WAY = 0>
void twice(const T* x, T* y, int* used, int n) {
  static_assert(WAY != BROKEN, "this way is broken");
  if (WAY == CRASH) *(volatile int*)nullptr = 0;
  while (WAY == HANG) sleep(1);
  usleep(1000 * DELAY);
  for (int i = 0; i < n - (WAY == IDLE ? n : 0); ++i) y[i] = 2 * x[i] + (WAY == WRONG && i == 3);
  *used = 0;
}
template <int DELAY> void bump(float* x, int n) { usleep(1000 * DELAY); while (n--) x[n] += 1; }
template <int WAYS> void total(const float* x, float* sum, int n) {
  float partial[WAYS] = {};
  for (int i = 0; i < n; ++i) partial[i % WAYS] += x[i];
  for (float part : partial) *sum += part;
}
template <int DELAY> void gather(const float* x, const int* at, float* y, int n) { while (n--) y[n] = x[(at[n] - 7L) << 40]; }
"""
SHAPES = "x[n] -> y[n], used[]"
SLOW, QUICK = {"DELAY": 20}, {"DELAY": 0}
X = np.arange(8, dtype="float32")


@pytest.fixture
def lib(cache):
    return kj.inline(SOURCE, name="tuned")


def winners(op):
    return [tuning.trials[0].candidate for tuning in op.tunings]


def measuring(call):
    """Return how many candidates a call measures."""
    before = kj.stats().measurements
    call()
    return kj.stats().measurements - before


def test_the_quickest_candidate_serves_the_call(lib):
    twice = kj.op(lib.twice, SHAPES, tune={"DELAY": [20, 0, 40]})
    assert (twice(X)[0] == 2 * X).all()
    assert served(twice, X) == "twice<float, 0, 0>"
    (tuning,) = twice.tunings
    assert (tuning.key, tuning.dtypes, tuning.origin) == ({"bucket(n)": 8}, ("float32",), "measured")
    assert [trial.candidate["DELAY"] for trial in tuning.trials] == [0, 20, 40]
    assert "DELAY=20" in str(twice.tunings)


def test_bad_candidates_are_dropped_with_their_reasons(lib):
    ways = [{"DELAY": 0, "WAY": index} for index in range(1, 6)]
    twice = kj.op(lib.twice, SHAPES, where="DELAY < 50", tune=[SLOW, ways[1], *ways[::2], ways[3], {"DELAY": 50}])
    with pytest.warns(RuntimeWarning, match="dropped DELAY=0, WAY=2: the call crashed.* 3 more"):
        y, _ = twice(X)
    assert (y == 2 * X).all()
    best, *dropped = twice.tunings[0].trials
    assert best.candidate == SLOW
    reasons = [
        "SIGSEGV",
        "y[3] is 7.0, not 6.0",
        "had not finished",
        "this way is broken",
        "and was not written",
        "DELAY < 50",
    ]
    assert [reason in trial.problem for trial, reason in zip(dropped, reasons, strict=True)] == [True] * 6


def test_a_first_candidate_that_crashes_is_an_error_and_is_not_stored(lib, cache):
    with pytest.raises(kj.LaunchError, match="DELAY=0, WAY=2, fails on this call: the call crashed"):
        kj.op(lib.twice, SHAPES, tune=[{"DELAY": 0, "WAY": 2}, QUICK])(X)
    assert not list(cache.glob("choices/*"))


def test_a_first_candidate_that_does_not_compile_gives_way_with_a_warning(lib):
    with pytest.warns(RuntimeWarning, match="dropped its reference.*this way is broken"):
        assert served(kj.op(lib.twice, SHAPES, tune=[{"DELAY": 0, "WAY": 5}, QUICK]), X) == "twice<float, 0, 0>"


def test_an_input_is_written_only_once_even_if_it_is_strided(lib):
    x = np.zeros(8, "float32")
    kj.op(lib.bump, "x[n]", tune={"DELAY": [0, 1]})(x[::2])
    assert x.tolist() == [1, 0] * 4


def test_another_order_of_summation_is_no_disagreement(lib):
    x = np.random.default_rng(0).random(100_000, "float32")
    declared = {"zeroed": "sum", "tune": {"WAYS": [1, 8]}}
    total = kj.op(lib.total, "x[n] -> sum[]", **declared)
    total(x)
    assert [trial.problem for trial in total.tunings[0].trials] == ["", ""]
    with pytest.warns(RuntimeWarning, match="WAYS=8: it disagrees with WAYS=1"):
        kj.op(lib.total, "x[n] -> sum[]", rtol=0, **declared)(x)


def test_it_tunes_again_for_a_new_bucket_or_dtype(lib):
    twice = kj.op(lib.twice, SHAPES, tune={"DELAY": [0, 1]})
    inputs = [X, X[:5], X[:4], X.astype("float64"), X[:0]]
    assert [measuring(lambda x=x: twice(x)) for x in inputs] == [2, 0, 2, 2, 0]


def test_key_says_when_to_tune_again(lib):
    twice = kj.op(lib.twice, SHAPES, tune={"DELAY": [0, 1]}, key=["n % 2"])
    assert [measuring(lambda n=n: twice(X[:n])) for n in (8, 2, 3)] == [2, 0, 2]


@pytest.mark.parametrize("tile", ["DELAY", "constant('kTile<DELAY>')"])
@pytest.mark.parametrize("sizes", [(6, 7), (7, 6)])
def test_a_winner_never_gets_a_size_that_its_condition_rules_out(lib, tile, sizes):
    twice = kj.op(lib.twice, SHAPES, where=f"{tile} > 10 or n % {tile} == 0", tune={"DELAY": [20, 2]})
    for n in sizes:
        twice(X[:n])
    assert served(twice, X[:7]).startswith("twice<float, 20")
    if tile == "DELAY" or sizes[0] == 6:
        assert served(twice, X[:6]).startswith("twice<float, 2,")


def test_a_stored_candidate_is_never_measured_again(lib):
    assert measuring(lambda: kj.op(lib.twice, SHAPES, tune=[SLOW, {"DELAY": 40}])(X)) == 2
    assert measuring(lambda: kj.op(lib.twice, SHAPES, tune=[{"DELAY": 40}, SLOW])(X)) == 0
    extended = kj.op(lib.twice, SHAPES, tune=[SLOW, QUICK, {"DELAY": 40}])
    assert measuring(lambda: extended(X[:7])) == 1
    assert winners(extended) == [QUICK]


@pytest.mark.filterwarnings("ignore:.*disagrees")
@pytest.mark.parametrize("at_first", [[QUICK], []], ids=["was dropped", "is new"])
def test_a_wrong_first_candidate_has_no_say_once_it_is_not_first(lib, at_first):
    wrong = {"DELAY": 0, "WAY": 1}
    kj.op(lib.twice, SHAPES, tune=[wrong, *at_first])(X)
    assert (kj.op(lib.twice, SHAPES, tune=[QUICK, wrong])(X)[0] == 2 * X).all()


@pytest.mark.parametrize("variable", [("KILNJIT_TUNE", "off"), ("KILNJIT_COMPILE", "forbid")])
def test_without_measuring_the_nearest_choice_serves_and_else_the_first(lib, monkeypatch, variable):
    tune = [{"DELAY": "20 if n < 64 else 0"}, {"DELAY": "0 if n < 64 else 20"}]
    twice = kj.op(lib.twice, SHAPES, tune=tune)
    twice(X)
    twice(np.ones(1024, "float32"))
    kj.precompile(twice.variants(T=["float64"], n=[8]))
    monkeypatch.setenv(*variable)
    twice = kj.op(lib.twice, SHAPES, tune=tune)
    inputs = [np.ones(16, "float32"), np.ones(512, "float32"), np.ones(8)]
    assert measuring(lambda: [twice(x) for x in inputs]) == 0
    assert [tuning.origin for tuning in twice.tunings] == ["nearest", "nearest", "first"]
    assert winners(twice) == [tune[1], tune[0], tune[0]]


PROGRAM = f"""
    import numpy as np
    twice = kj.op(kj.load(sys.argv[1]).twice, "{SHAPES}", tune={{"DELAY": [20, 0]}})
    if sys.argv[2:]:
        kj.precompile(twice.variants(T=["float32"]), bundle=sys.argv[2])
    print(twice(np.ones(8, "float32"))[0].sum(), twice.tunings[0].trials[0].candidate, kj.stats().measurements)
"""
FIRST_RUN, LATER_RUN = "16.0 {'DELAY': 0} 2", "16.0 {'DELAY': 0} 0"


@pytest.fixture
def source(project, cache):
    return write(project, {"twice.cpp": '#include "twice.h"', "twice.h": SOURCE})


def test_ranks_tune_once_and_an_edited_header_tunes_again(source):
    ranks = [start(PROGRAM, source) for _ in range(3)]
    assert sorted(finish(rank)[0] for rank in ranks) == [LATER_RUN, LATER_RUN, FIRST_RUN]
    write(source.parent, {"twice.h": SOURCE + "// edited"})
    assert run(PROGRAM, source) == FIRST_RUN


@pytest.mark.parametrize("way", ["record", "precompile"])
def test_choices_travel_in_bundles(source, tmp_path, way):
    bundle, record = tmp_path / "ops.kjb", tmp_path / "run.jsonl"
    assert run(PROGRAM, source, env={"KILNJIT_RECORD": record}) == FIRST_RUN
    if way == "record":
        cli("bundle", record, "-o", bundle)
    else:
        run(PROGRAM, source, bundle)
    deployed = {"KILNJIT_CACHE_DIR": tmp_path / "empty", "KILNJIT_BUNDLE": bundle, "PATH": ""}
    assert run(PROGRAM, source, env={**deployed, "KILNJIT_COMPILE": "forbid"}) == LATER_RUN
    assert run(PROGRAM, source, env=deployed) == LATER_RUN


def test_a_damaged_choice_is_measured_again(lib, cache):
    kj.op(lib.twice, SHAPES, tune=[QUICK])(X)
    (path,) = cache.glob("choices/*")
    path.write_text(json.dumps({**json.loads(path.read_text()), "trials": []}))
    assert measuring(lambda: kj.op(lib.twice, SHAPES, tune=[QUICK])(X)) == 1


def test_it_tunes_through_custom_op_and_torch_compile(lib):
    twice = kj.op(lib.twice, SHAPES, tune=[SLOW, QUICK])
    operator = custom_op("tuning::twice", twice)
    operator.register_autograd(lambda context, dy, _: 2 * dy)
    x = torch.ones(8, requires_grad=True)
    torch.compile(lambda x: operator(x)[0].sum(), fullgraph=True, dynamic=True, backend="aot_eager")(x).backward()
    assert x.grad.tolist() == [2] * 8
    assert winners(twice) == [QUICK]


@pytest.mark.parametrize("is_traced", [False, True])
def test_it_tunes_under_jax(lib, is_traced):
    jax = pytest.importorskip("jax")
    twice = kj.op(lib.twice, SHAPES, tune=[SLOW, QUICK])
    y, _ = (jax.jit(twice) if is_traced else twice)(jax.numpy.asarray(X))
    assert (y == 2 * X).all()
    assert winners(twice) == [QUICK]


def test_a_traced_call_that_random_inputs_break_takes_the_first_candidate(lib):
    jax = pytest.importorskip("jax")
    gather = kj.op(lib.gather, "x[m], at[n] -> y[n]", tune={"DELAY": [1, 0]})
    with pytest.warns(RuntimeWarning, match="not tuned, since no candidate works on random inputs"):
        assert jax.jit(gather)(X + 5, np.full(2, 7, "int32")).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tune": {"DELAY": 1}}, r"tune\['DELAY'\] needs a list"),
        ({"tune": {"DELAY": []}}, "1 to 2,000 candidates, but has none"),
        ({"tune": {"DELAY": range(10**9)}}, "but has more"),
        ({"tune": {"DELAY": [0.5, 1.5]}}, "for DELAY, a template argument must be an int"),
        ({"tune": [1]}, "one candidate is 1"),
        ({"tune": {"DELAI": [1]}}, "Did you mean 'DELAY'"),
        ({"values": QUICK, "key": "n"}, "only together with tune="),
        ({"tune": [SLOW, QUICK], "key": "DELAY"}, "cannot use DELAY, which is being tuned"),
        ({"values": QUICK, "timeout": 5}, "only together with tune="),
        ({"tune": [QUICK], "key": "m"}, "nothing binds the name 'm'"),
        ({"tune": [SLOW, QUICK], "where": "n < DELAY - 50"}, r"no candidate takes this call:\s+DELAY=20: needs n <"),
    ],
)
def test_a_mistake_is_named(lib, keywords, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.op(lib.twice, SHAPES, **keywords)(X)


def test_a_key_that_has_no_value_is_named(lib):
    with pytest.raises(kj.ArgumentError, match=r"key= '8 // .* divides by zero"):
        kj.op(lib.twice, SHAPES, tune=[QUICK], key="8 // (n - 8)")(X)


def test_a_shape_cannot_be_tuned(lib):
    with pytest.raises(kj.ArgumentError, match="different shapes"):
        kj.op(lib.twice, "x[n] -> y[n + DELAY], used[]", tune=[SLOW, QUICK])(X)


KERNEL = """
#include <cuda.h>
template <int ROWS> __global__ void mark(const __grid_constant__ CUtensorMap map, float* y) {}
"""


@pytest.fixture
def copy(cache, driver, call_log, monkeypatch):
    """The stand-in's clock counts threads, and it refuses a block of more than 512."""
    monkeypatch.setenv("LD_LIBRARY_PATH", driver.folder)
    return kj.op(
        kj.inline(KERNEL, "cuda").kernel("mark"),
        "x[m, n] -> y[m, n]",
        zeroed="y",
        tensor_maps={"map": {"of": "x", "box": ("ROWS", 16)}},
        tune=[{"ROWS": 64, "T": 64}, {"ROWS": 8, "T": 32}, {"ROWS": 16, "T": 1024}, {"ROWS": 512, "T": 1}],
        grid=1,
        block="T",
    )


def test_each_candidate_has_its_own_launch_and_tensor_map(copy, call_log, driver):
    copy(on_device((64, 64)))
    assert driver.launch()["block"] == [32, 1, 1]
    assert {event["box"][1] for event in call_log.take("tensor_map")} == {64, 8, 16}
    best, slower, unlaunched, refused = copy.tunings[0].trials
    assert (best.seconds, slower.seconds) == pytest.approx((32e-6, 64e-6))
    assert "at most 512 threads" in unlaunched.problem
    assert "box" in refused.problem


def test_a_graphs_capture_measures_nothing_and_a_later_call_does(copy, driver):
    x = on_device((64, 64))
    driver.library.stand_in_capture(1)
    try:
        assert measuring(lambda: copy(x)) == 0
    finally:
        driver.library.stand_in_capture(0)
        driver.library.stand_in_destroy_graph()
    assert driver.launch()["block"] == [64, 1, 1]
    assert measuring(lambda: copy(x)) == 3
    assert driver.launch()["block"] == [32, 1, 1]


def test_candidates_that_no_call_shares_are_all_kept_and_compared_once_one_does(lib):
    def declare():
        tune = [{"DELAY": 1, "WAY": 0}, {"DELAY": 0, "WAY": 1}]
        return kj.op(lib.twice, SHAPES, where="n == 8 or n % 2 == WAY", tune=tune)

    def call_both(twice):
        return twice(X[:6]), twice(X[:7])

    assert [measuring(lambda: call_both(declare())) for _ in range(2)] == [2, 0]
    with pytest.warns(RuntimeWarning, match="WAY=1: it disagrees"):
        assert (declare()(X)[0] == 2 * X).all()


FAULTY = """
#include <unistd.h>
void by_text(const float* x, float* y, const char* way) { usleep(way[0] == 'a' ? 20000 : 0); *y = way[0] * *x; }
void by_table(const float* x, float* y, const float* table) { *y = *x * *table; }
void narrow(const int* x, int* y, bool narrows) { usleep(narrows ? 0 : 20000); *y = narrows ? (char)*x : *x; }
template <int WIDTH, bool HAS_TAIL> void copy(const float* x, float* y, int n) {
  usleep(WIDTH == 1 ? 20000 : 0);
  for (int i = 0; i < (HAS_TAIL ? n : n - n % WIDTH); i += WIDTH)
    for (int j = 0; j < WIDTH; ++j) y[i + j] = x[0];
}
"""


@pytest.fixture
def faulty(cache):
    return kj.inline(FAULTY)


def test_each_candidate_is_measured_with_its_own_text(faulty):
    op = kj.op(faulty.by_text, "x[] -> y[]", tune={"way": ["a", "b"]})
    with pytest.warns(RuntimeWarning, match="dropped way=b"):
        assert op(np.ones((), "float32")) == ord("a")


def test_candidates_that_cannot_be_told_apart_are_refused(faulty):
    with pytest.raises(kj.ArgumentError, match="two different candidates"):
        kj.op(faulty.by_table, "x[] -> y[]", tune={"table": [X, X + 1]})


def test_the_random_integers_of_a_traced_call_may_be_large(faulty):
    jax = pytest.importorskip("jax")
    x = np.array(1000, "int32")
    op = kj.op(faulty.narrow, "x[] -> y[]", tune={"narrows": [False, True]})
    with pytest.warns(RuntimeWarning, match="dropped narrows=True"):
        assert jax.jit(op)(x) == 1000
    assert op(x) == 1000


def test_a_candidate_that_writes_past_its_output_is_dropped(faulty):
    op = kj.op(faulty.copy, "x[n] -> y[n]", values={"HAS_TAIL": True}, tune={"WIDTH": [1, 8]})
    with pytest.warns(RuntimeWarning, match="dropped WIDTH=8: it writes outside 'y'"):
        op(X[:7])
    assert winners(op) == [{"WIDTH": 1}]


def test_a_first_candidate_that_leaves_its_output_unwritten_is_an_error_at_every_call(faulty):
    op = kj.op(faulty.copy, "x[n] -> y[n]", values={"HAS_TAIL": False}, tune={"WIDTH": [4, 1]})
    for _ in range(4):
        with pytest.raises(kj.LaunchError, match="WIDTH=4, is faulty: it leaves elements of 'y' unwritten"):
            op(X[:7])


@pytest.mark.filterwarnings("ignore:.*disagrees")
def test_a_wrong_candidate_stays_dropped_when_the_first_is_ruled_out(lib):
    tune = [{"DELAY": 1, "WAY": 0}, {"DELAY": 0, "WAY": 1}, {"DELAY": 2, "WAY": 0}]
    twice = kj.op(lib.twice, SHAPES, where="DELAY != 1 or n == 8", tune=tune)
    twice(X)
    assert (twice(X[:7])[0] == 2 * X[:7]).all()


def test_without_measuring_a_new_first_candidate_overrules_a_stored_one(lib, monkeypatch):
    wrong = {"DELAY": 0, "WAY": 1}
    kj.op(lib.twice, SHAPES, tune=[wrong])(X)
    monkeypatch.setenv("KILNJIT_TUNE", "off")
    assert (kj.op(lib.twice, SHAPES, tune=[QUICK, wrong])(X)[0] == 2 * X).all()


def test_launch_keywords_reach_a_plain_calls_winner_only_for_a_kind_that_it_is_right_for(copy, driver):
    kernel = kj.inline("__global__ void mark(int n, float* y) {}", "cuda").kernel("mark")
    y = on_device(64)
    best = kj.tune(kernel, [{"block": 64}, {"block": 32}], 64, y, grid=1, quiet=True)
    best(64, y, grid=2)
    assert driver.launch()["grid"] == [2, 1, 1]
    with pytest.raises(kj.ArgumentError, match="grid= may fit no other candidate"):
        best(61, y, grid=2)
