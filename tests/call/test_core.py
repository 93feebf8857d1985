"""native/core builds, checks, calls and launches without Python's headers or the GIL."""

import numpy as np
import pytest

import kilnjit as kj
from kilnjit import _core
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    unit = tmp_path_factory.mktemp("core") / "core.cpp"
    unit.write_text("".join(f'#include "{path}"\n' for path in (ROOT / "native/core").rglob("*.cpp")))
    archive = kj.build(unit, "object", include_dirs=ROOT / "native", std=20, flags=["-O0"])
    link_flags = [archive, "-pthread", "-ldl", "-Wl,--no-undefined"]
    return kj.load(
        ROOT / "tests/call/core_user.cpp", include_dirs=ROOT / "native", std=20, flags=["-O0"], link_flags=link_flags
    )


def test_it_checks_and_calls_a_host_function(core):
    x = np.zeros(4, "float32")
    assert core.fill(x, 3, True) == "dtype"
    assert x.tolist() == [0, 0, 0, 0]
    assert core.fill(x, 3, False) == "done"
    assert x.tolist() == [7, 7, 7, 0]


def test_threads_launch_one_kernel(core, driver):
    kernel = kj.inline("__global__ void k(float* x, int n) {}", "cuda", arch=90).kernel("k")
    function, _ = _core.in_context(_core.CUDA_TABLE, 0, kernel._prepare(()).load_kernel)
    assert core.launch_from_threads(function, np.zeros(8, "float32"), 8) == 1
    counts = [int.from_bytes(launch["arguments"][1], "little") for launch in driver.events("launch")]
    assert sorted(counts) == list(range(1, 9))
