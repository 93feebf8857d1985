"""Operators of CUDA kernels, against the stand-in driver."""

import struct

import ml_dtypes
import numpy as np
import pytest

import kilnjit as kj
from examples import deep_gemm_bf16, rms_norm
from tests import deep_gemm, workloads
from tests.fakes.cuda import on_device

SOURCE = """
#include <cuda.h>
template <class T, int BLOCK> struct Shared { T items[BLOCK]; };
template <class T, int BLOCK> __global__ void k(const T* x, T* y, int n, float alpha = 0.5f) {}
__global__ void tiled(const __grid_constant__ CUtensorMap map, float* out) {}
"""


@pytest.fixture(scope="module")
def kernels():
    return kj.inline(SOURCE, "cuda")


def test_a_launch_gets_its_arguments_and_its_shape(kernels, driver):
    op = kj.op(
        kernels.kernel("k"),
        "x[rows, n] -> y[rows, n]",
        values={"BLOCK": "min(bucket(n), 256)"},
        grid=("min(rows, sms)", 2),
        block="BLOCK",
        smem="constant('sizeof(Shared<T, BLOCK>)')",
        cluster="1, 2",
        pdl="rows > 1",
    )
    for device, multiprocessors in ((0, 132), (2, 108)):
        x = on_device((500, 100), "float16", device)
        y = op(x)
        launch = driver.launch()
        assert (y.device, y.shape, y.dtype) == (device, x.shape, x.dtype)
        assert launch["arguments"] == [
            *(struct.pack("P", item.address) for item in (x, y)),
            struct.pack("i", 100),
            struct.pack("f", 0.5),
        ]
        assert (launch["grid"], launch["block"], launch["cluster"]) == ([multiprocessors, 2, 1], [128, 1, 1], [1, 2, 1])
        assert (launch["device"], launch["smem"], launch["pdl"]) == (device, 256, 1)


def test_empty_arrays_launch_nothing(kernels, driver):
    op = kj.op(kernels.kernel("k"), "x[n] -> y[n]", values={"BLOCK": 64}, grid="256 // n", block="n")
    assert op(on_device(0)).shape == (0,)
    assert driver.events("launch") == []


def test_an_output_is_never_left_unwritten_by_an_empty_grid(kernels, driver):
    def declare(**keywords):
        return kj.op(
            kernels.kernel("k"), "x[n] -> y[]", values={"BLOCK": 64}, grid="cdiv(n, BLOCK)", block=64, **keywords
        )

    with pytest.raises(kj.ArgumentError, match=r"its grid has no blocks, since n is 0, from x.*nothing would write y"):
        declare()(on_device(0))
    assert declare(zeroed="y")(on_device(0)).array == 0
    assert driver.events("launch") == []


def test_a_grid_that_rounds_down_to_nothing_is_refused(kernels, driver):
    op = kj.op(kernels.kernel("k"), "x[n], y[n]", values={"BLOCK": 64}, grid="n // BLOCK", block=64)
    with pytest.raises(kj.ArgumentError, match=r"no blocks, since n is 5.*although no array is empty.*cdiv"):
        op(on_device(5), on_device(5))


def test_a_tensor_map_is_made_of_an_array_that_is_no_parameter(kernels, driver):
    maps = {"map": {"of": "a", "box": ("min(m, 8)", 32), "swizzle": "32 * itemsize(a)", "oob_fill": "nan"}}
    op = kj.op(kernels.kernel("tiled"), "a[m, 64] -> out[m]", tensor_maps=maps, grid=1, block=32)
    a = on_device((4, 64))
    op(a)
    encoded, _ = (event for event in driver.events() if event["call"] in ("tensor_map", "launch"))
    assert (encoded["address"], encoded["box"], encoded["swizzle"], encoded["nan_fill"]) == (a.address, [32, 4], 128, 1)


def test_host_memory_is_refused(kernels, driver):
    op = kj.op(kernels.kernel("k"), "x[n] -> y[n]", values={"BLOCK": 64}, grid=1, block=64)
    with pytest.raises(kj.ArgumentError, match="needs GPU or pinned memory"):
        op(np.ones(4, "float32"))


@pytest.mark.parametrize(("dtype", "sum_dtype"), [(ml_dtypes.bfloat16, "float32"), ("float64", "float64")])
def test_the_rms_norm_example_launches_a_block_for_each_row(driver, dtype, sum_dtype):
    x, w = on_device((3, 5, 64), dtype), on_device(64, dtype)
    y, rstd = rms_norm.forward(x, w)
    dx, dw = rms_norm.backward(y, x, w, rstd)
    assert [(launch["grid"][0], launch["block"][0]) for launch in driver.events("launch")] == [(15, 256)] * 2
    assert [item.dtype for item in (y, rstd, dx, dw)] == [dtype, sum_dtype, dtype, sum_dtype]
    assert not dw.array.any()


@pytest.mark.workload
def test_the_gemm_example_launches_what_the_plain_kernel_does(driver):
    def driver_calls():
        return [event for event in driver.events() if event["call"] in ("tensor_map", "launch")]

    lib = deep_gemm_bf16.library(workloads.folder("deep_gemm"))
    gemm = deep_gemm_bf16.declare(lib)
    a, b = on_device((256, 4096), ml_dtypes.bfloat16), on_device((4096, 4096), ml_dtypes.bfloat16)
    d = gemm(a, b)
    by_op = driver_calls()
    deep_gemm.gemm(deep_gemm.variant(lib), a, b, d)
    assert len(by_op) == 4
    assert by_op == driver_calls()
    with pytest.raises(kj.ArgumentError, match="'a' needs bfloat16 elements, but got float16"):
        gemm(on_device((256, 4096), "float16"), b)
