"""A new kind of device is one folder, which is toy/ here. Each test runs in a process that has registered it."""

import signal
import textwrap

import pytest

import kilnjit as kj
from tests import helpers
from tests.helpers import ROOT, write

KERNELS = """
template <class T> __global__ void bytes(int* out) { out[toy_thread] = toy_thread * LANES * sizeof(T); }
__global__ void scale(const float* x, float* y, float a, unsigned n) { if (toy_thread < n) y[toy_thread] = a * x[toy_thread]; }
__global__ void overrun(const float* x, float* y, float a, unsigned n) { if (toy_thread <= n) y[toy_thread] = a; }
"""
START = """
import numpy as np, pytest
from kilnjit._devices.toy.platform import ToyArray
lib = kj.load(sys.argv[1])
x, y = ToyArray(np.arange(4, dtype="float32")), ToyArray(np.zeros(4, "float32"))
"""


@pytest.fixture(scope="module")
def driver_path(tmp_path_factory):
    return kj.build(ROOT / "tests/devices/toy/table.cpp", "shared", include_dirs=ROOT / "native", std=20).path


@pytest.fixture
def run(driver_path, project, cache):
    """The sandbox's process must know the device too, so a sitecustomize registers it."""
    write(project, {"k.toy": KERNELS, "site/sitecustomize.py": "import tests.devices.toy.register"})
    variables = {"TOY_DRIVER": driver_path, "PYTHONPATH": f"{project}/site:{ROOT}"}

    def run(code, env=None, status=0):
        code = START + textwrap.dedent(code)
        process = helpers.start(code, project / "k.toy", env=variables | (env or {}), cwd=project)
        return helpers.finish(process, status)[0]

    return run


def test_the_host_cannot_read_its_memory(run):
    run("import ctypes; ctypes.string_at(x.address, 1)", status=-signal.SIGSEGV)


def test_a_kernel_is_called_and_bound(run):
    said = run("""
        lib.kernel("scale")(x, y, 2.0, 4, grid=2, block=2)
        print(y.tolist())
        lib.kernel("scale").bind(x, y, 3.0, 3, grid=1, block=8)()
        print(y.tolist())
    """)
    assert said.splitlines() == ["[0.0, 2.0, 4.0, 6.0]", "[0.0, 3.0, 6.0, 6.0]"]


def test_memory_is_not_mixed_up_and_a_failed_launch_is_an_error(run):
    run("""
        with pytest.raises(kj.ArgumentError, match="argument 'x' needs toy memory"):
            lib.kernel("scale")(np.zeros(4, "float32"), y, 2.0, 4, grid=1, block=4)
        with pytest.raises(kj.ArgumentError, match="argument 'x' needs host or CUDA memory"):
            kj.inline("void f(float* x) { *x = 1; }").f(x)
        with pytest.raises(kj.LaunchError, match="failed with status 7"):
            lib.kernel("scale")(x, y, 2.0, 4, grid=1, block=128)
    """)


def test_an_array_with_no_valid_device_type_is_not_taken_for_managed_memory(run):
    run("""
        from tests.fakes.cuda import DeviceArray
        with pytest.raises(kj.ArgumentError, match="argument 'x' needs toy memory"):
            lib.kernel("scale")(DeviceArray(np.zeros(4, "float32"), kind=0), y, 2.0, 4, grid=1, block=4)
    """)


def test_a_check_passes_a_right_kernel_and_names_an_overrun(run):
    said = run("""
        print(kj.check(lib.kernel("scale"), x, y, 2.0, 4, grid=1, block=8).findings)
        print([(item.kind, item.parameter) for item in kj.check(lib.kernel("overrun"), x, y, 2.0, 4, grid=1, block=8).findings])
    """)
    assert said.splitlines() == ["()", "[('overrun', 'y')]"]


def test_a_capture_replays_and_notices_an_edit(run, project):
    write(project, {"edited/k.toy": KERNELS.replace("a * x", "a + x")})
    said = run("""
        with kj.capture("captures") as captures:
            lib.kernel("scale")(x, y, 2.0, 4, grid=1, block=4)
        (folder,) = captures.folders
        print(kj.replay(folder).ok, kj.replay(folder, source="edited/k.toy").ok)
    """)
    assert said == "True False"


def test_it_is_tuned_and_examined(run):
    run("""
        from kilnjit._cli import doctor
        from kilnjit._system import settings
        tuned = kj.tune(lib.kernel("scale"), [{"block": 4}, {"block": 8}], x, y, 2.0, 4, grid=1)
        tuned(x, y, 2.0, 4)
        assert y.tolist() == [0, 2, 4, 6]
        assert kj.available("toy", arch="toy4") and not kj.available("toy", arch="90")
        assert doctor.Diagnosis("toy", "ok", "wound up") in doctor.examine(settings.read())
    """)


def test_it_is_cached_recorded_and_bundled(run, project):
    launch = """
        out = ToyArray(np.zeros(4, "int32"))
        variant = kj.load(sys.argv[1], arch=os.environ["ARCH"]).kernel("bytes")[np.float16]
        try:
            variant(out, grid=1, block=4)
            print(out.tolist()[3], variant.compile().cached)
        except kj.NotPrebuiltError as error:
            print(error)
    """
    assert run(launch, {"ARCH": "toy4", "KILNJIT_RECORD": project / "run.jsonl"}).startswith("24")
    assert run(launch, {"ARCH": "toy4"}) == "24 True"
    assert run("print(kj.prebuild('run.jsonl', arch='toy8', bundle='k.kjb').built)") == "1"
    deployed = {
        "KILNJIT_BUNDLE": project / "k.kjb",
        "KILNJIT_CACHE_DIR": project / "empty",
        "KILNJIT_COMPILE": "forbid",
    }
    assert run(launch, deployed | {"ARCH": "toy8"}).startswith("48")
    assert "only for toy8" in run(launch, deployed | {"ARCH": "toy4"})
