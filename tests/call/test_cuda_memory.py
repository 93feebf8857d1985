"""Arrays are ready before a launch and alive until it has run. This is our side, against the stand-in driver."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._cache.store import Store
from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolchain
from tests.fakes.cuda import DeviceArray, claiming_device, on_device
from tests.helpers import cli, run

SOURCE = """
#include <cuda.h>
__constant__ int weight;
__global__ void reads(const float* x) {}
__global__ void weigh(int* x) { *x = weight; }
__global__ void mapped(const __grid_constant__ CUtensorMap map) {}
void launch(const float* x, cudaStream_t stream) {}
"""
ONE = {"grid": 1, "block": 1}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, "cuda")


@pytest.fixture
def busy(driver):
    """The device finishes nothing until this is called."""

    def finish():
        driver.library.stand_in_keep_busy(0)
        gc.collect()

    driver.library.stand_in_keep_busy(1)
    yield finish
    finish()


@pytest.fixture
def capturing(driver):
    driver.library.stand_in_capture(1)
    yield
    driver.library.stand_in_capture(0)


class Interface:
    def __init__(self, stream):
        self.__cuda_array_interface__ = {"shape": (4,), "typestr": "<f4", "data": (4096, False), "stream": stream}


@pytest.mark.parametrize("kind", ["pinned", "dlpack", "interface"])
@pytest.mark.parametrize("way", ["kernel", "step", "host function"])
def test_an_array_that_nothing_else_protects_lives_until_its_work_has_run(lib, driver, busy, kind, way):
    x = {"pinned": np.zeros(4, "float32"), "dlpack": on_device(4), "interface": Interface(None)}[kind]
    if kind == "pinned":
        driver.pin(x)
        address = x.ctypes.data
    if way == "host function":
        kj.inline("void launch(const float* x, cudaStream_t stream) {}", "cuda").launch(x, 7)
    else:
        lib.kernel("reads")(x, **ONE) if way == "kernel" else lib.kernel("reads").bind(x, **ONE)()
    if kind == "pinned":
        driver.library.stand_in_pin(ctypes.c_size_t(address), ctypes.c_size_t(0))
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    busy()
    assert alive() is None


def test_a_later_launch_lets_go_of_what_has_finished(lib, driver):
    x = on_device(4)
    alive = weakref.ref(x)
    lib.kernel("reads")(x, **ONE)
    del x
    lib.kernel("reads")(None, **ONE)
    assert alive() is None


def test_a_tensor_maps_array_lives_until_its_work_has_run(lib, busy):
    x = on_device((8, 64))
    alive = weakref.ref(x)
    lib.kernel("mapped")(kj.tensor_map(x, box=(8, 64)), **ONE)
    del x
    gc.collect()
    assert alive() is not None


def test_a_captured_graph_keeps_its_arrays_and_waits_for_no_producer(lib, driver, capturing):
    x, interface = on_device(4), Interface(5)
    alive = weakref.ref(x)
    for array in (x, interface):
        lib.kernel("reads")(array, stream=7, **ONE)
    assert (7 in x.streams, driver.events("synchronize")) == (False, [])
    del x, array
    gc.collect()
    assert alive() is not None
    driver.library.stand_in_destroy_graph()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("stream", [None, 7])
def test_a_producer_is_asked_again_at_every_step_and_through_a_tensor_map(lib, driver, stream):
    x = on_device((8, 64))
    step, tile = lib.kernel("reads").bind(x, stream=stream, **ONE), kj.tensor_map(x, box=(8, 64))
    x.streams.clear()
    step()
    step()
    lib.kernel("mapped")(tile, stream=stream, **ONE)
    assert x.streams == [stream] * 3


def test_an_interfaces_stream_is_waited_for_at_every_step_unless_it_is_the_launchs(lib, driver):
    steps = [lib.kernel("reads").bind(Interface(own), stream=on, **ONE) for own, on in ((5, 0), (5, 5), (1, 0))]
    for step in (*steps, *steps):
        step()
    assert [event["stream"] for event in driver.events("synchronize")] == [5, 5]


def test_plain_cpp_waits_before_it_reads_managed_memory(driver):
    managed = DeviceArray(np.ones(1, "float32"), kind=13)
    assert kj.inline("float first(const float* x) { return *x; }").first(managed) == 1
    assert [event["stream"] for event in driver.events("synchronize")] == [0]


def test_a_green_context_uses_the_primary_contexts_module(driver):
    kernel = kj.inline(SOURCE, "cuda").kernel("weigh")
    driver.library.stand_in_enter_green_context()
    try:
        kernel(None, **ONE)
        inside = kernel.symbol("weight").address
    finally:
        driver.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    kernel(None, **ONE)
    assert kernel.symbol("weight").address == inside
    assert [event["call"] for event in driver.events()] == ["load", "launch", "launch"]
    assert driver.library.stand_in_context_depth() == 0


def test_a_cluster_that_the_source_asks_for_needs_no_keyword(driver):
    kj.inline("__global__ void __cluster_dims__(16) k() {}", "cuda").kernel()(grid=32, block=1)
    assert driver.launch()["grid"] == [32, 1, 1]


@pytest.mark.parametrize("arch", [90, "80;90"])
def test_the_grid_counts_blocks_where_the_driver_counts_clusters(driver, arch):
    environment = settings.read()
    if toolchain.find_nvcc(environment, Store(environment).cached_probe).version < [13, 0]:
        pytest.skip("before CUDA 13, no kernel has a grid that counts clusters")
    source = (
        "#if __CUDA_ARCH__ >= 900\n#define SIZE __block_size__((32, 1, 1), (2, 3, 1))\n#else\n#define SIZE\n#endif\n"
    )
    kernel = kj.inline(source + "__global__ void SIZE k() {}", "cuda", arch=arch).kernel("k")
    kernel(grid=(16, 3), block=32)
    assert driver.launch()["grid"] == [8, 1, 1]
    with pytest.raises(kj.ArgumentError, match=r"grid=\(3, 3, 1\) must be a multiple of cluster=\(2, 3, 1\)"):
        kernel(grid=(3, 3), block=32)


@pytest.mark.parametrize(
    ("shape", "columns", "is_set"), [((512, 64), 64, True), ((511, 64), 64, False), ((4096, 64), 32, False)]
)
def test_a_tensor_map_keeps_bit_85_only_if_its_first_128_kib_are_its_own(driver, shape, columns, is_set):
    x = DeviceArray(np.zeros(shape, "float32")[:, :columns])
    assert bool(int.from_bytes(bytes(kj.tensor_map(x, box=(8, 32))), "little") >> 85 & 1) == is_set


def test_a_tensor_map_of_a_tensor_whose_storage_was_freed_is_refused(lib, driver):
    x = torch.zeros(8, 64)
    storage = x.untyped_storage()
    tile = kj.tensor_map(claiming_device(x, 0), box=(8, 64))
    storage.resize_(0)
    with pytest.raises(kj.ArgumentError, match="no memory"):
        lib.kernel("mapped")(tile, stream=0, **ONE)


def test_a_stream_of_the_cpu_is_refused(lib):
    with pytest.raises(kj.ArgumentError, match="stream= needs"):
        lib.kernel("reads")(None, stream=torch.Stream("cpu"), **ONE)


@pytest.mark.parametrize("is_initialized", ["lambda: _initialized", "lambda: state.on"])
def test_torchs_stream_is_used_once_it_has_started_cuda_however_it_records_that(stand_in, is_initialized):
    code = f"""
        import types
        from tests.fakes.cuda import Driver
        torch, cuda = (sys.modules.setdefault(name, types.ModuleType(name)) for name in ("torch", "torch.cuda"))
        torch.cuda, torch._C, cuda.state, cuda.current_stream = cuda, None, types.SimpleNamespace(), lambda device: 9
        cuda.is_initialized = eval("{is_initialized}", vars(cuda))
        kernel = kj.inline("__global__ void k() {{}}", "cuda").kernel()
        for cuda.state.on in (False, True):
            cuda._initialized = cuda.state.on and "state" not in "{is_initialized}"
            kernel(grid=1, block=1)
        print(*(event["stream"] for event in Driver("libcuda.so.1").events("launch")))
    """
    assert run(code, env={"LD_LIBRARY_PATH": stand_in.folder}) == "0 9"


def test_doctor_refuses_a_driver_that_is_older_than_the_compilers(stand_in):
    env = {"LD_LIBRARY_PATH": stand_in.folder, "STAND_IN_DRIVER_VERSION": 11040, "COLUMNS": 400}
    assert "the driver is for CUDA 11.4, and cannot run what is built by NVRTC" in cli("doctor", env=env, status=1)
