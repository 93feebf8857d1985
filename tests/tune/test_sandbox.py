"""What reaches tuning's sandbox, and what is left of it."""

import subprocess

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import cli, finish, run, served, start, wait_for, write

SOURCE = """
#include <unistd.h>
#include <cstdio>
float gain;
thread_local float* table;
void set_up() { gain = 3; table = new float[1]{3}; }
template <int DELAY, bool USES_GAIN> void scale(const float* x, float* y, int n) {
  usleep(1000 * DELAY);
  while (n--) y[n] = x[n] * (USES_GAIN ? gain : 0);
}
template <int DELAY> void look_up(const float* x, float* y, int n) { usleep(1000 * DELAY); while (n--) y[n] = x[n] * *table; }
template <int DELAY, int BIAS> void grouped(const long* addresses, float* y, int n) {
  usleep(1000 * DELAY);
  while (n--) y[n] = *(const float*)addresses[n] + BIAS;
}
template <int DELAY> void stall(const float* x, float* y, const char* flag) { fclose(fopen(flag, "w")); sleep(100); }
"""
X = np.arange(1, 33, dtype="float32")
pytestmark = pytest.mark.filterwarnings("ignore:kilnjit.*dropped")


@pytest.fixture
def lib(cache):
    lib = kj.inline(SOURCE, name="state")
    lib.set_up()
    return lib


def test_the_librarys_variables_travel(lib):
    tune = [{"DELAY": 40, "USES_GAIN": True}, {"DELAY": 0, "USES_GAIN": False}, {"DELAY": 20, "USES_GAIN": True}]
    assert served(kj.op(lib.scale, "x[n] -> y[n]", tune=tune), X) == "scale<20, true>"


def test_what_a_table_of_addresses_points_to_travels(lib):
    groups = [np.float32([value] * 4) for value in X]
    tune = [{"DELAY": 40, "BIAS": 0}, {"DELAY": 0, "BIAS": 1}, {"DELAY": 20, "BIAS": 0}]
    grouped = kj.op(lib.grouped, "addresses[n] -> y[n]", tune=tune)
    assert served(grouped, np.int64([group.ctypes.data for group in groups])) == "grouped<20, 0>"


def test_a_function_is_not_blamed_for_state_that_stays_behind(lib):
    look_up = kj.op(lib.look_up, "x[n] -> y[n]", tune={"DELAY": [20, 0]})
    with pytest.warns(RuntimeWarning, match="thread-local variable table, which another process lacks"):
        assert (look_up(X) == 3 * X).all()


PROGRAM = """
    import numpy as np, warnings
    warnings.simplefilter("ignore")
    lib = kj.load(sys.argv[1])
    lib.set_up()
    tune = [{"DELAY": 20, "USES_GAIN": True}, {"DELAY": 0, "USES_GAIN": False}, {"DELAY": 0, "USES_GAIN": True}]
    scale = kj.op(lib.scale, "x[n] -> y[n]", tune=tune)
    for size in sys.argv[2:]:
        print(scale.bind(np.arange(int(size), dtype="float32") + 41152)._describe()["callable"]._name)
"""


@pytest.fixture
def source(project, cache):
    return write(project, {"state.cpp": SOURCE})


def test_no_element_reaches_a_record_or_the_cache(source, tmp_path, cache):
    run(PROGRAM, source, 64, env={"KILNJIT_RECORD": tmp_path / "run.jsonl"})
    for text in (path.read_text() for path in (tmp_path / "run.jsonl", *cache.glob("choices/*"))):
        assert "disagrees" in text and "123456.0" not in text


def test_a_bundle_from_a_run_that_measured_nothing_has_the_winner_for_other_sizes_and_the_reference(source, tmp_path):
    run(PROGRAM, source, 64)
    run(PROGRAM, source, 64, env={"KILNJIT_RECORD": tmp_path / "run.jsonl"})
    cli("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "ops.kjb")
    deployed = {"KILNJIT_CACHE_DIR": tmp_path / "empty", "KILNJIT_BUNDLE": tmp_path / "ops.kjb"}
    names = run(PROGRAM, source, 64, 61, 100_003, env={**deployed, "KILNJIT_COMPILE": "forbid"}).splitlines()
    assert names == ["scale<0, true>", "scale<0, true>", "scale<20, true>"]


def test_the_real_elements_are_compared_wherever_memory_is_mapped(project, cache):
    """An unlimited stack also gives this older layout of memory on some kernels."""
    text = """#include <unistd.h>
    template <int V> void f(const float* x, float* y, int n) { usleep(V ? 0 : 20000); while (n--) y[n] = V && x[n] == 5000 ? 0 : x[n]; }"""
    program = """
        import numpy as np
        f = kj.op(kj.load(sys.argv[1]).f, "x[n] -> y[n]", tune={"V": [0, 1]})
        print(f(np.arange(1 << 20, dtype="float32"))[5000])
    """
    prefix = ["setarch", "--addr-compat-layout"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this container does not allow another layout of memory")
    assert run(program, write(project, {"f.cpp": text}), prefix=prefix) == "5000.0"


def test_no_file_outlives_a_process_that_is_killed_while_it_tunes(source, tmp_path):
    program = """
        import numpy as np
        kj.op(kj.load(sys.argv[1]).stall, "x[n] -> y[n]", tune={"DELAY": [0, 1]})(np.ones(8, "float32"), sys.argv[2])
    """
    (tmp_path / "tmp").mkdir()
    process = start(program, source, tmp_path / "flag", env={"TMPDIR": tmp_path / "tmp"})
    wait_for((tmp_path / "flag").exists)
    process.kill()
    process.communicate()
    assert [path for path in (tmp_path / "tmp").rglob("*") if path.is_file()] == []


def test_with_no_room_for_the_copies_the_reference_serves(source):
    limited = PROGRAM.replace(
        "    for size",
        """    import resource, signal
    kj.precompile(scale.variants())
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    for size""",
    )
    assert run(limited, source, 1 << 20) == "scale<20, true>"


ON_STAND_IN = """
    from tests.fakes.cuda import on_device
    kernel = kj.inline("__global__ void mark(const float* x, float* y) {}", "cuda").kernel("mark")
    mark = kj.op(kernel, "x[n] -> y[n]", zeroed="y", tune={"T": [64, 32]}, grid=1, block="T")
    if sys.argv[1:]:  # Once this process has started the driver, only the sandbox sees the new list.
        kernel(on_device(8, device=1), on_device(8, device=1), grid=1, block=1)
        os.environ["STAND_IN_DEVICES"] = sys.argv[1]
    mark(on_device(64, device=1))
    print(mark.tunings[-1].origin)
"""


@pytest.fixture
def with_two_gpus(cache, stand_in):
    return {"LD_LIBRARY_PATH": stand_in.folder, "STAND_IN_DEVICES": "80,90"}


def test_the_sandbox_finds_the_callers_gpu_under_another_ordinal(with_two_gpus):
    assert run(ON_STAND_IN, "90,80", env=with_two_gpus) == "measured"


def test_nothing_is_measured_on_another_gpu(with_two_gpus):
    origin, warned = finish(start(ON_STAND_IN, "80,80", env=with_two_gpus))
    assert origin != "measured" and "is not tuned" in warned


def test_nothing_is_measured_under_mps(with_two_gpus):
    origin, warned = finish(start(ON_STAND_IN, env={**with_two_gpus, "STAND_IN_MPS": 1}))
    assert origin == "first" and "shared through MPS" in warned
