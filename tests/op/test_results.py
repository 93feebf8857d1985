"""What becomes of the result of an operator's function."""

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op

SOURCE = """
enum class Status : short { fine, unaligned = -3 };
struct Options { float factor; };
static bool copy(const float* x, float* y, int n) {
  for (int i = 0; i < n; ++i) y[i] = x[i];
  return n % 2 == 0;
}
int code(const float* x, float* y, int n) { return copy(x, y, n) ? 0 : -1; }
bool truth(const float* x, float* y, int n) { return copy(x, y, n); }
Status named(const float* x, float* y, int n) { return copy(x, y, n) ? Status::fine : Status::unaligned; }
unsigned char count(const float* x, float* y, int n) { return copy(x, y, n) ? 200 : n; }
float half(const float* x, float* y, int n) { return copy(x, y, n), n / 2.0f; }
float* end(const float* x, float* y, int n) { return copy(x, y, n), y + n; }
void nothing(const float* x, float* y, int n) {}
bool configured(const float* x, float* y, int n, Options options) { return copy(x, y, n); }
int ways(const float* x, float* y, int n, int way) { return copy(x, y, n), way == 1 ? 0 : 7; }
"""
SHAPES = "x[n] -> y[n]"
GOOD, BAD = np.float32([1, 2]), np.float32([1, 2, 3])
STATUSES = [("code", None, "-1"), ("truth", None, "(False|0)"), ("named", None, "-3"), ("count", 200, "3")]


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


@pytest.mark.parametrize(("name", "result", "shown"), STATUSES)
def test_a_failing_status_is_an_error_in_a_call_a_step_and_torch(lib, name, result, shown):
    op = kj.op(lib[name], SHAPES, result=result)
    operator = custom_op(f"kilnjit_results::{name}", op)
    for call in (op, lambda x: op.bind(x)(), lambda x: operator(torch.from_numpy(x))):
        assert call(GOOD).tolist() == [1, 2]
        with pytest.raises(kj.LaunchError, match=f"returned {shown}, but"):
            call(BAD)


@pytest.mark.parametrize(("name", "result", "shown"), STATUSES)
def test_a_failing_status_is_an_error_under_jax(lib, name, result, shown):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        op = jax.jit(kj.op(lib[name], SHAPES, result=result))
        assert op(GOOD).tolist() == [1, 2]
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"returned {shown}, but"):
            op(BAD).block_until_ready()


def test_a_status_is_still_checked_once_a_struct_is_given_by_its_fields(lib):
    with pytest.raises(kj.LaunchError, match="returned False, but True means success"):
        kj.op(lib.configured, SHAPES)(BAD, {"factor": 1.0})


def test_a_result_that_is_asked_for_follows_the_outputs(lib):
    op = kj.op(lib.half, SHAPES, result="return")
    compiled = torch.compile(custom_op("kilnjit_results::half", op), backend="aot_eager", fullgraph=True)
    for y, half in (op(BAD), op.bind(BAD)(), compiled(torch.from_numpy(BAD))):
        assert (y.tolist(), half) == ([1, 2, 3], 1.5)
    assert kj.op(lib.code, SHAPES, result="return")(BAD[:0])[1] == 0


def test_under_jax_a_result_is_an_array(lib):
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.stack([BAD, BAD]), jax.devices("cpu")[0])
    y, counts = jax.vmap(kj.op(lib.count, SHAPES, result="return"))(x)
    assert (y.tolist(), counts.tolist(), counts.dtype) == (x.tolist(), [3, 3], "uint8")


@pytest.mark.parametrize("name", ["half", "end"])
def test_a_result_that_is_no_status_is_dropped_only_if_the_declaration_says_so(lib, name):
    with pytest.raises(kj.ArgumentError, match=r'which is not a status\. Declare result="return"'):
        kj.op(lib[name], SHAPES)(BAD)
    assert kj.op(lib[name], SHAPES, result="ignore")(BAD).tolist() == [1, 2, 3]


def test_without_outputs_the_result_is_returned_unless_the_declaration_says_otherwise(lib):
    assert kj.op(lib.code, "x[n], y[n]")(BAD, BAD + 0) == -1
    assert kj.op(lib.code, "x[n], y[n]", result="ignore")(BAD, BAD + 0) is None
    assert kj.op(lib.code, "x[n], y[n]", result=0)(GOOD, GOOD + 0) is None
    with pytest.raises(kj.LaunchError, match="returned -1"):
        kj.op(lib.code, "x[n], y[n]", result=0)(BAD, BAD + 0)


@pytest.mark.parametrize(
    ("name", "result", "message"),
    [
        ("code", "drop", 'needs "return", "ignore" or the integer'),
        ("nothing", 0, "returns nothing"),
        ("half", 0, "which is not a status"),
        ("count", -1, "can never be result=-1"),
    ],
)
def test_a_declaration_that_does_not_fit_the_result_is_refused(lib, name, result, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.op(lib[name], SHAPES, result=result)(GOOD)


def test_a_candidate_that_reports_a_failure_is_dropped_unless_it_is_the_reference(lib, cache):
    with pytest.raises(kj.LaunchError, match="returned 7"):
        kj.op(lib.ways, SHAPES, tune={"way": [0, 1]})(GOOD)
    op = kj.op(lib.ways, SHAPES, tune={"way": [1, 0]})
    with pytest.warns(RuntimeWarning, match="dropped way=0: returned 7"):
        assert op(GOOD).tolist() == [1, 2]


@pytest.mark.parametrize("name", ["code", "truth"])
def test_a_check_finds_a_failing_status(lib, name):
    op = kj.op(lib[name], SHAPES)
    assert kj.check(op, GOOD)
    (finding,) = kj.check(op, BAD).findings
    assert (finding.kind, "means success" in finding.message) == ("fault", True)


def test_a_replay_ends_as_the_captured_call_did(lib, tmp_path):
    with kj.capture(tmp_path) as captures:
        kj.op(lib.half, SHAPES, result="return").bind(BAD)()
        with pytest.raises(kj.LaunchError):
            kj.op(lib.code, SHAPES)(BAD)
    returned, failed = map(kj.replay, captures.folders)
    assert returned.ok
    assert "returned -1" in failed.error
