"""What kj.tensor_map gives the stand-in driver, and what it refuses first."""

import struct
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.fakes.cuda import DeviceArray


def aligned(shape, dtype="float32"):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 128, "uint8")
    return raw[-raw.ctypes.data % 128 :][:size].view(dtype).reshape(shape)


def encoded(driver, array, **options):
    kj.tensor_map(DeviceArray(array), **options)
    (event,) = driver.events("tensor_map")
    assert event["address"] == array.ctypes.data and set(event["steps"]) == {1}
    return event


@pytest.mark.parametrize("rank", range(1, 6))
def test_the_driver_gets_the_innermost_dimension_first_and_strides_in_bytes(driver, rank):
    x = aligned((6, 5, 4, 3, 64)[-rank:])[..., :40]
    event = encoded(driver, x, box=(5, 4, 3, 2, 16)[-rank:], swizzle=64, l2_promotion=256, oob_fill="nan")
    assert (event["shape"], event["box"]) == ([40, 3, 4, 5, 6][:rank], [16, 2, 3, 4, 5][:rank])
    assert event["strides"] == [256, 768, 3072, 15360][: rank - 1]
    assert (event["type"], event["swizzle"], event["l2_promotion"], event["nan_fill"]) == ("float32", 64, 256, 1)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("int8", "uint8"),
        ("int16", "uint16"),
        ("int32", "int32"),
        ("float16", "float16"),
        ("complex64", "uint64"),
        ("int64", "int64"),
    ],
)
def test_every_element_has_a_driver_type_of_its_size(driver, dtype, expected):
    event = encoded(driver, aligned(64, dtype), box=16)
    assert (event["type"], event["swizzle"], event["l2_promotion"], event["nan_fill"]) == (expected, 0, 0, 0)


def test_dtype_shape_and_strides_give_another_view(driver):
    x = aligned((4, 64), "uint8")
    for options, expected in (
        ({"dtype": torch.bfloat16}, ("bfloat16", [32, 4], [64])),
        ({"dtype": ml_dtypes.float8_e4m3fn}, ("uint8", [64, 4], [64])),
        ({"dtype": "tfloat32", "shape": (2, 32)}, ("tfloat32", [32, 2], [128])),
        ({"shape": (3, 20), "strides": (112, 1)}, ("uint8", [20, 3], [112])),
    ):
        event = encoded(driver, x, box=(2, 16), **options)
        assert (event["type"], event["shape"], event["strides"]) == expected
    assert encoded(driver, aligned((1, 5)), box=(1, 4))["strides"] == [32]


@pytest.mark.parametrize(
    ("view", "options", "match"),
    [
        (lambda x: x.T, {}, "stride of 1 on the last axis"),
        (lambda x: x[:, 1:], {}, "multiple of 16"),
        (lambda x: x[::-1], {}, "strides that are multiples of 16 bytes"),
        (lambda x: x.reshape(-1)[:60].reshape(10, 6), {}, "axis 0 has 24. Pad"),
        (lambda x: x[:0], {}, "axis 0 has 0"),
        (lambda x: x.reshape(1, 1, 1, 1, 8, 64), {}, "1 to 5 dimensions"),
        (lambda x: x.view("complex128"), {}, "1, 2, 4 or 8 bytes"),
        (lambda x: x.view("int32"), {"oob_fill": "nan"}, "floats"),
        (lambda x: x, {"box": (8,)}, "each of the 2 dimensions"),
        (lambda x: x, {"box": (257, 8)}, "1 to 256"),
        (lambda x: x, {"box": (0, 8)}, "1 to 256"),
        (lambda x: x, {"box": (8, 2)}, "multiple of 16 bytes"),
        (lambda x: x, {"box": (8, 64), "swizzle": 128}, "at most the swizzle's 128 bytes"),
        (lambda x: x, {"box": (8, 8.0)}, "integers"),
        (lambda x: x, {"box": None}, "needs box="),
        (lambda x: x, {"swizzle": 96}, "0, 32, 64 or 128"),
        (lambda x: x, {"l2_promotion": 32}, "0, 64, 128 or 256"),
        (lambda x: x, {"oob_fill": 0}, "'zero' or 'nan'"),
        (lambda x: x, {"shape": (9, 64)}, "past the array's 2048 bytes"),
        (lambda x: x, {"strides": (68, 1)}, "past the array"),
        (lambda x: x[:, :32], {"shape": (4, 64)}, "needs strides="),
        (lambda x: x, {"dtype": float}, "NumPy or torch dtype"),
        (lambda x: x, {"interleave": 1}, "no parameter 'interleave'"),
    ],
)
def test_the_drivers_rules_are_checked_first(driver, view, options, match):
    with pytest.raises(kj.ArgumentError, match=match):
        kj.tensor_map(DeviceArray(view(aligned((8, 64)))), **{"box": (8, 8), **options})
    assert not driver.events("tensor_map")


@pytest.mark.parametrize(("value", "match"), [(aligned(8), "GPU memory"), (4096, "needs an array")])
def test_it_needs_a_device_array(value, match):
    with pytest.raises(kj.ArgumentError, match=match):
        kj.tensor_map(value, box=8)


def test_a_map_keeps_its_array_names_the_device_and_goes_by_value(driver):
    kernel = kj.inline(
        "#include <cuda.h>\n__global__ void k(char, const __grid_constant__ CUtensorMap map) {}", "cuda"
    ).kernel()
    x = DeviceArray(aligned(64), device=1)
    watch, address, tensor_map = weakref.ref(x), x.address, kj.tensor_map(x, box=8)
    del x
    kernel(0, map=tensor_map, grid=1, block=1)
    launch = driver.launch()
    assert launch["arguments"][1] == bytes(tensor_map) == struct.pack("P", address) + bytes(range(8, 128))
    assert launch["device"] == 1 and watch() is not None
    with pytest.raises(kj.ArgumentError, match=r"'map' needs kilnjit\.tensor_map"):
        kernel(0, watch(), grid=1, block=1)
