"""Our side of a launch, against the stand-in driver. tests/gpu has the hardware's side."""

import ctypes
import struct
import threading

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit import _core
from tests.fakes.cuda import DeviceArray, Stream, claiming_device, on_device
from tests.helpers import CUDA_COMPILERS, NO_GPU, run

SOURCE = """
#include <cuda_fp16.h>
#include <kilnjit/tensor.h>
struct Pair { int a; double b; };
__constant__ float weights[2];
__global__ void copy(const float* x, float* y, int n) { *y = *x * weights[n]; }
__global__ void mixed(char c, double d, __half h, Pair p, bool b, kilnjit::Tensor<float, 2> t, __half2 hh) {}
__global__ void clash(int grid, const char* text) {}
__global__ void by_reference(const int& n) {}
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, "cuda")


@pytest.fixture
def copy(lib, driver):
    return lib.kernel("copy")


def pointer(array):
    return struct.pack("P", array.address)


def test_the_driver_gets_the_shape_and_the_arguments(copy, driver):
    x, y = on_device(4), on_device(4)
    copy(x, n=4, y=y, grid=(2, np.int64(3)), block=[8, 4, 2], smem=16)
    launch = driver.launch()
    assert (launch["grid"], launch["block"], launch["smem"], launch["stream"]) == ([2, 3, 1], [8, 4, 2], 16, 0)
    assert launch["arguments"] == [pointer(x), pointer(y), struct.pack("i", 4)]
    assert not {"cluster", "cooperative", "pdl"} & set(launch)


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_values_are_packed_as_the_cubin_expects(lib, driver, compiler):
    t, pair = DeviceArray(np.zeros((2, 3), "float32").T), struct.pack("id", 1, 2)
    lib.kernel("mixed").with_options(compiler=compiler)(-1, 2, 0.5, pair, True, t, b"abcd", grid=1, block=1)
    tensor = pointer(t) + struct.pack("4q", 3, 2, 1, 3)
    assert driver.launch()["arguments"] == [
        b"\xff",
        struct.pack("d", 2),
        struct.pack("e", 0.5),
        pair,
        b"\1",
        tensor,
        b"abcd",
    ]


def test_clusters_cooperative_and_dependent_launches_reach_the_driver(copy, driver):
    copy(None, None, 0, grid=(16, 2), block=1, cluster=(8, 2), cooperative=True, pdl=True)
    launch = driver.launch()
    assert (launch["cluster"], launch["cooperative"], launch["pdl"]) == ([8, 2, 1], 1, 1)


def test_a_zero_in_grid_launches_nothing_but_still_checks(copy, driver):
    copy(None, None, 0, grid=(4, 0), block=32)
    assert not driver.events("launch")
    with pytest.raises(kj.ArgumentError, match="'n'"):
        copy(None, None, 0.5, grid=0, block=32)


@pytest.mark.parametrize(
    ("keywords", "match"),
    [
        ({"block": 1}, "needs grid="),
        ({"grid": 1}, "needs block="),
        *(
            ({"grid": bad, "block": 1}, "grid= needs")
            for bad in (-1, 1.0, (), (1, 1, 1, 1), (1, 65536), 2**31, None, "1")
        ),
        *(({"grid": 1, "block": bad}, "block= needs") for bad in (0, 1025, (64, 32), 2**32 + 1)),
        ({"grid": 1, "block": 1, "smem": -1}, "smem= needs"),
        ({"grid": 1, "block": 1, "stream": "default"}, "stream= needs"),
        ({"grid": 1, "block": 1, "pdl": "no"}, "pdl= needs"),
        ({"grid": 3, "block": 1, "cluster": 2}, "multiple of cluster"),
        ({"grid": 1, "block": 1, "shared": 1}, "no parameter 'shared'"),
    ],
)
def test_a_bad_launch_keyword_is_refused(copy, driver, keywords, match):
    with pytest.raises(kj.ArgumentError, match=match):
        copy(None, None, 0, **keywords)
    assert not driver.events("launch")


def test_a_parameter_named_like_a_keyword_goes_by_position(lib, driver):
    lib.kernel("clash")(5, None, grid=2, block=1)
    assert driver.launch()["arguments"][0] == struct.pack("i", 5)
    with pytest.raises(kj.ArgumentError, match="'text' needs an array"):
        lib.kernel("clash")(5, "text", grid=2, block=1)
    with pytest.raises(kj.ArgumentError, match="const int&"):
        lib.kernel("by_reference")(1, grid=1, block=1)


def test_only_pinned_host_memory_reaches_a_kernel(copy, driver):
    pinned = np.zeros(4, "float32")
    for pageable in (np.zeros(4, "float32"), torch.zeros(4)):
        with pytest.raises(kj.ArgumentError, match=r"'y' needs GPU or pinned memory"):
            copy(None, pageable, 4, grid=1, block=1)
    copy(np.zeros(0, "float32"), None, 0, grid=1, block=1)
    driver.events()
    driver.pin(pinned)
    copy(pinned[1:], None, 3, grid=1, block=1)
    driver.pin(pinned[:0])
    assert driver.launch()["arguments"][0] == struct.pack("P", pinned.ctypes.data + 4 + 2**50)


def test_a_producer_with_no_current_stream_is_ordered_before_the_launch(copy, driver):
    x = on_device(4)
    for stream in (Stream(7), 7, ctypes.c_void_p(7)):
        x.streams.clear()
        copy(x, None, 0, grid=1, block=1, stream=stream)
        assert (driver.launch()["stream"], x.streams[-1]) == (7, 7)


def test_an_array_interface_is_read_and_its_stream_is_waited_for(copy, driver):
    class Interface:
        def __init__(self, **changes):
            self.__cuda_array_interface__ = {
                "shape": (2, 2),
                "typestr": "<f4",
                "data": (4096, False),
                "stream": 5,
            } | changes

    copy(None, Interface(), 0, grid=1, block=1)
    waited, launch = [event for event in driver.events() if event["call"] != "load"]
    assert (waited["stream"], launch["arguments"][1]) == (5, struct.pack("P", 4096))
    for changes in ({"typestr": "<f8"}, {"strides": (4, 8)}, {"data": (4096, True)}):
        with pytest.raises(kj.ArgumentError, match="'y'"):
            copy(None, Interface(**changes), 0, grid=1, block=1)


def test_the_frameworks_current_stream_is_read_at_every_launch(stand_in):
    code = """
        import ctypes, types
        from tests.fakes.cuda import DeviceArray, Driver, Stream, np
        cupy = sys.modules["cupy"] = types.ModuleType("cupy")
        cupy.cuda = sys.modules["cupy.cuda"] = types.SimpleNamespace(get_current_stream=lambda device: Stream(current + device))
        x = type("ndarray", (DeviceArray,), {"__module__": "cupy"})(np.zeros(1, "float32"), device=1)
        lib = kj.inline("__global__ void k(float* x, void* s) {}\\nlong f(float* x, cudaStream_t s) { return (long)s; }", "cuda")
        current = 0
        steps = [lib.kernel().bind(x, kj.CURRENT_STREAM, grid=1, block=1, **given) for given in ({}, {"stream": 3})]
        for current in (10, 20):
            lib.kernel()(x, kj.CURRENT_STREAM, grid=1, block=1)
            [step() for step in steps]
            print(lib.f(x), *(f"{e['stream']}/{e['arguments'][1][0]}" for e in Driver("libcuda.so.1").events("launch")))
        print(set(x.streams))
    """
    lines = run(code, env={"LD_LIBRARY_PATH": stand_in.folder}).splitlines()
    assert lines == ["11 11/11 11/11 3/3", "21 21/21 21/21 3/3", "{-1}"]


def test_each_device_gets_its_context_one_load_and_its_own_target(driver):
    lib = kj.inline(SOURCE, "cuda")
    for device in (1, 0, 2, 1, 2):
        lib.kernel("copy")(on_device(1, device=device), None, 0, grid=1, block=1)
        lib.kernel("clash")(0, on_device(1, device=device), grid=1, block=1)
    events = driver.events()
    assert [(event["device"], event["sm"]) for event in events if event["call"] == "load"] == [
        (1, 90),
        (0, 90),
        (2, 80),
    ]
    assert [event["device"] for event in events if event["call"] == "launch"][::2] == [1, 0, 2, 1, 2]
    assert driver.library.stand_in_context_depth() == 0
    with pytest.raises(kj.ArgumentError, match="'y' is on cuda:1, but an earlier one is on cuda:0"):
        lib.kernel("copy")(on_device(1), on_device(1, device=1), 0, grid=1, block=1)
    with pytest.raises(kj.LoadError, match=r"built for sm_90a.*device is sm_80"):
        lib.kernel("copy").with_options(arch=90)(on_device(1, device=2), None, 0, grid=1, block=1)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch for the CPU cannot name a stream")
def test_torch_tensors_choose_the_device_and_must_agree_on_it(copy, driver):
    x, y, other = (claiming_device(torch.zeros(4), index) for index in (1, 1, 0))
    copy(x, y, 0, grid=1, block=1, stream=0)
    launch = driver.launch()
    assert (launch["device"], launch["arguments"][1]) == (1, struct.pack("Q", y.data_ptr()))
    with pytest.raises(kj.ArgumentError, match="'y' is on cuda:0, but an earlier one is on cuda:1"):
        copy(x, other, 0, grid=1, block=1, stream=0)
    with pytest.raises(kj.ArgumentError, match="'y' needs GPU or pinned memory"):
        copy(x, torch.zeros(4), 0, grid=1, block=1, stream=0)
    with pytest.raises(kj.ArgumentError, match="needs host memory"):
        kj.inline("void f(float* x) {}").f(x)


def test_with_no_arrays_the_threads_current_device_is_used(copy, driver):
    _core.in_context(_core.CUDA_TABLE, 1, lambda *_: copy(None, None, 0, grid=1, block=1))
    thread = threading.Thread(target=lambda: copy(on_device(1, device=1), None, 0, grid=1, block=1))
    thread.start()
    thread.join()
    copy(None, None, 0, grid=1, block=1)
    assert [event["device"] for event in driver.events("launch")] == [1, 1, 0]


def test_a_host_function_runs_in_its_arrays_context(driver):
    lib = kj.inline("#include <cuda.h>\nint device(float* x) { int d = -1; cuCtxGetDevice(&d); return d; }", "cuda")
    assert [lib.device(x) for x in (on_device(1, device=1), on_device(1), np.ones(1, "float32"))] == [1, 0, -1]


def test_a_first_launch_may_come_during_a_graph_capture(driver):
    driver.library.stand_in_capture(1)
    try:
        kj.inline(SOURCE, "cuda").kernel("copy")(None, None, 0, grid=1, block=1)
    finally:
        driver.library.stand_in_capture(0)
    assert driver.launch()["name"] == "_Z4copyPKfPfi"


def test_shared_memory_above_48_kb_needs_no_step(driver):
    lib = kj.inline(SOURCE, "cuda")
    first, second = lib.kernel("copy"), lib.kernel("copy(const float*, float*, int)")
    for kernel, smem in ((first, 200_000), (second, 60_000), (first, 200_000)):
        kernel(None, None, 0, grid=1, block=1, smem=smem)
        assert driver.launch()["smem"] == smem
    with pytest.raises(kj.LaunchError, match="at most 232448 bytes for smem"):
        first(None, None, 0, grid=1, block=1, smem=300_000)


def test_a_failed_launch_keeps_the_drivers_status(copy, driver):
    with pytest.raises(kj.LaunchError, match=r"(?s)copy\(const float.*\(701\).*at most 512 threads"):
        copy(None, None, 0, grid=1, block=1024)
    driver.library.stand_in_fail_next_launch(700)
    with pytest.raises(kj.LaunchError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*An earlier kernel"):
        copy(None, None, 0, grid=1, block=1)
    assert driver.library.stand_in_context_depth() == 0


def test_a_step_launches_what_was_bound(copy, driver):
    x = on_device(4)
    step = copy.bind(x, x, 4, grid=2, block=32, stream=9)
    assert not driver.events("launch")
    step()
    step()
    first, second = driver.events("launch")
    assert first == second and (first["arguments"][0], first["grid"][0], first["stream"]) == (pointer(x), 2, 9)
    with pytest.raises(kj.ArgumentError, match="needs grid="):
        copy.bind(x, x, 4)


def test_a_symbol_is_read_and_written_on_each_device(copy):
    first, second = copy.symbol("weights"), copy.symbol("weights", device=1)
    first.write(np.array([1, 2], "float32"))
    second.write(torch.tensor([3.0, 4.0]))
    assert (copy.symbol("weights").read(), second.read()) == (struct.pack("2f", 1, 2), struct.pack("2f", 3, 4))
    for wrong, match in ((np.ones(2), "has 8 bytes, but got 16"), (1.5, "a C type")):
        with pytest.raises(kj.ArgumentError, match=match):
            first.write(wrong)
    with pytest.raises(kj.ArgumentError, match=r"no __device__ or __constant__ variable 'weight'\. It has weights"):
        copy.symbol("weight")


def test_with_no_gpu_a_launch_says_so():
    code = """
        kernel = kj.inline("__global__ void k(float* x) {}", "cuda", arch=90).kernel()
        for x in (memoryview(bytearray(4)).cast("f"), None):
            try:
                kernel(x, grid=1, block=1)
            except kj.Error as error:
                print(type(error).__name__, "no NVIDIA driver" in str(error) or "no CUDA device" in str(error))
    """
    assert run(code, env=NO_GPU).split() == ["ArgumentError", "False", "LoadError", "True"]
