"""The stand-in's clock advances by a microsecond for each thread, so its times are exact."""

import time

import pytest

import kilnjit as kj
from tests.helpers import run


def test_host_code_is_timed_by_the_host_and_starts_no_driver(stand_in):
    program = """
        import time
        timing = kj.bench(lambda: time.sleep(0.002), seconds=0.02)
        print(timing.clock, timing.median >= 0.002, len(timing.samples) >= 15, "libcuda" in open("/proc/self/maps").read())
    """
    assert run(program, env={"LD_LIBRARY_PATH": stand_in.folder}) == "host True True False"


def test_each_contender_gets_the_clock_that_its_work_runs_on(driver):
    kernel = kj.inline("__global__ void k() {}", "cuda").kernel()
    contenders = {
        "wide": lambda: kernel(grid=1, block=64),
        "narrow": kernel.bind(grid=1, block=32),
        "sleep": lambda: time.sleep(0.001),
    }
    timings = kj.bench(contenders, seconds=0.005)
    assert [timing.clock for timing in timings.values()] == ["device", "device", "host"]
    assert [timings[name].median for name in ("wide", "narrow")] == pytest.approx([64e-6, 32e-6])
    assert timings["wide"].spread == 0
    assert str(timings).splitlines()[2].split() == ["64.00", "us", "0.00", "us", "2.00", "x", "device", "wide"]
    assert kj.bench(contenders["wide"], seconds=0.005, device="cpu").clock == "host"


def test_a_result_of_jax_is_waited_for_even_if_it_is_dropped():
    jax = pytest.importorskip("jax")
    source = "#include <unistd.h>\nvoid slow(const float* x, float* y) { usleep(5000); }"
    slow = jax.jit(kj.op(kj.inline(source).slow, "x[n] -> y[n]"))
    x = jax.numpy.ones(1 << 20)

    def call():
        slow(x)

    assert kj.bench(call, seconds=0.02).median >= 0.004


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        ({}, {}, "at least one"),
        (None, {}, "takes no arguments"),
        (kj.inline("void f(int) {}").f, {}, r"lambda: f\(x\)"),
        (int, {"seconds": -1}, "seconds needs a number"),
        (int, {"device": "gpu"}, "or the index of a GPU"),
    ],
)
def test_a_mistake_is_named(given, keywords, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.bench(given, **keywords)
