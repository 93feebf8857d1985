"""Captures, exports, tuning and bundles with structs by field, defaults and containers."""

import struct

import numpy as np
import pytest

import kilnjit as kj
from tests.fakes.cuda import on_device
from tests.helpers import cli, run, write

SOURCE = """
#include <span>
#include <string>
#include <vector>
#ifndef BIAS
#define BIAS 0
#endif
enum Mode { add, subtract };
struct Rows { const float* in; float* out[2]; int n; };
struct Job { char tag; Rows rows; Mode mode = add; };
struct Limits { float top; };
void work(Job job, const std::vector<float>& weights, std::span<const int> extra, const Limits* limits, const char* name = "abc", int bias = BIAS) {
  for (int i = 0; i < job.rows.n; ++i) {
    job.rows.out[0][i] = job.rows.in[i] * weights[1] + extra[1] + limits->top + name[2] + bias;
    job.rows.out[1][i] = job.mode + job.tag;
  }
}
void through_pointer(const Rows* rows) { rows->out[0][0] = 1; }
int apply(int (*f)(int)) { return f(1); }
std::string greet(std::string name) { return "hello " + name; }
"""


def arguments(length=4):
    data = np.arange(3 * length, dtype="float32")
    rows = {"in": data[:length], "out": (data[length : 2 * length], data[2 * length :]), "n": length}
    return {"tag": 1, "rows": rows, "mode": "subtract"}, [1, 2], np.int32([3, 4]), {"top": 5}


@pytest.fixture
def lib():
    return kj.inline(SOURCE, std="c++20")


def test_arrays_within_structs_are_captured_replayed_and_exported(lib, tmp_path, exported):
    with kj.capture(tmp_path / "captures") as captures:
        lib.work(*arguments())
    (folder,) = captures.folders
    assert kj.replay(folder)
    assert exported(folder)("./replay")[0] == 0
    edited = write(tmp_path, {"inline.cpp": SOURCE.replace("job.mode + job.tag", "0")})
    assert [difference.name for difference in kj.replay(folder, source=edited).differences] == ["job.rows.out[1]"]


def test_a_kernels_struct_is_replayed_with_new_addresses(gpu, tmp_path, exported):
    kernel = kj.inline("struct P { int n; float* x; }; __global__ void k(P p, float eps = 2) {}", "cuda").kernel()
    with kj.capture(tmp_path / "captures") as captures:
        kernel({"n": 3, "x": on_device(3)}, grid=1, block=1)
    (folder,) = captures.folders
    assert "p.x" in cli("inspect", folder)
    assert kj.replay(folder)
    assert exported(folder)("./replay")[0] == 0
    assert gpu.launch()["arguments"][1] == struct.pack("f", 2)


def test_what_a_replay_could_not_rebuild_is_refused_by_name(lib, tmp_path):
    with pytest.warns(RuntimeWarning), kj.capture(tmp_path / "captures") as captures:
        lib.through_pointer(arguments()[0]["rows"])
        assert lib.apply(abs) == 1
    assert not captures.folders
    assert "rows points to a struct" in captures.skipped[0]
    assert "f is a Python function" in captures.skipped[1]


def test_a_container_result_is_replayed_but_not_tuned(lib, tmp_path):
    with kj.capture(tmp_path / "captures") as captures:
        lib.greet("you")
    kj.replay(captures.folders[0])
    with pytest.raises(kj.ArgumentError, match="cannot be tuned: its result is a std::string"):
        kj.tune(lib.greet, [{}], "you")


def test_a_tuning_choice_depends_on_the_fields(lib, cache):
    def tune(length):
        return kj.tune(lib.work, [{}, {"defines": {"BIAS": 1}}], *arguments(length), repeat=1, quiet=True)

    first = tune(4)
    assert "is 109.0, not 108.0" in first.trials[1].problem
    assert (tune(4).cached, tune(5).cached) == (True, False)


@pytest.mark.parametrize("lang", ["c++", "cuda"])
def test_a_bundle_has_the_layouts_and_constants_that_a_recorded_run_asked_for(tmp_path, lang):
    source = "enum E { a = 4 }; struct P { int x; E e; }; int f(P p, int by = 2) { return p.x * by + p.e; }"
    code = f"lib = kj.inline({source!r}, {lang!r}, arch=90); print(lib.f((3, 'a')), kj.constant(lib, 'sizeof(P)'))"
    record, bundle = tmp_path / "run.jsonl", tmp_path / "kernels.kjb"
    assert run(code, env={"KILNJIT_RECORD": record}) == "10 8"
    cli("bundle", record, "-o", bundle)
    deployed = {"KILNJIT_BUNDLE": bundle, "KILNJIT_COMPILE": "forbid", "KILNJIT_CACHE_DIR": tmp_path / "empty"}
    assert run(code, env=deployed) == "10 8"
