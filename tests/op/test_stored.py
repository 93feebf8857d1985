"""Operators in captures, records and bundles."""

import numpy as np

import kilnjit as kj
from tests.helpers import cli, run, write

SOURCE = """
template <class T> constexpr int kFactor = sizeof(T);
template <class T> void total(const T* x, T* sum, int n, int factor) { while (n--) *sum += factor * x[n]; }
"""
PROGRAM = """
    import numpy as np
    values = {"factor": "constant('kFactor<T>')"}
    lib = kj.load(sys.argv[1])
    total = kj.op(lib.total, "x[n] -> sum[]", values=values, zeroed=["sum"])
    deduced = np.zeros(1, "int16")
    lib.total(np.ones(3, "int16"), deduced, 3, 1)
    print(total(np.ones(6, "float32")[::2]), total(np.ones(2)), deduced, kj.stats().compiles > 0)
"""


def test_a_call_and_a_step_are_captured_and_replayed(rms_backward, tmp_path):
    x = np.arange(8, dtype="float32").reshape(2, 4)
    arguments = x, x[::-1], x[0], np.ones(2)
    with kj.capture(tmp_path / "call"):
        rms_backward(*arguments)
    step = rms_backward.bind(*arguments)
    step()
    with kj.capture(tmp_path / "step"):
        step()
    folders = [path.parent for path in tmp_path.rglob("manifest.json")]
    assert [bool(kj.replay(folder)) for folder in folders] == [True, True]


def test_a_bundle_serves_an_operator_with_no_compiler(project, tmp_path):
    path = write(project, {"total.cpp": SOURCE})
    first = {"KILNJIT_CACHE_DIR": tmp_path / "first"}
    assert run(PROGRAM, path, env={**first, "KILNJIT_RECORD": tmp_path / "run.jsonl"}) == "12.0 16.0 [3] True"
    assert run(PROGRAM, path, env=first) == "12.0 16.0 [3] False"
    cli("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "ops.kjb", env=first)
    deployed = {"KILNJIT_CACHE_DIR": tmp_path / "second", "KILNJIT_BUNDLE": tmp_path / "ops.kjb", "PATH": ""}
    assert run(PROGRAM, path, env={**deployed, "KILNJIT_COMPILE": "forbid"}) == "12.0 16.0 [3] False"


def test_precompiled_variants_leave_nothing_to_compile(cache):
    total = kj.op(kj.inline(SOURCE).total, "x[n] -> sum[]", values={"factor": 1}, zeroed=["sum"])
    kj.precompile(total.variants(T=[np.float32, np.int64]))
    before = kj.stats().compiles
    assert (total(np.ones(2, "float32")), total(np.ones(3, "int64"))) == (2, 3)
    assert kj.stats().compiles == before
