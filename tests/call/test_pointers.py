"""What each kind of pointer takes, against what C++ really receives."""

import array
import ctypes

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.call.echo import NUMBERS, PAIR, ones, refused
from tests.fakes.cuda import DeviceArray, Stream, on_device


@pytest.mark.parametrize("name", NUMBERS)
def test_a_typed_pointer_takes_its_own_dtype_only(lib, name):
    function = lib[f"of_{name}"]
    for other in (*NUMBERS, "uint8"):
        x = np.zeros(2, other)
        for value in (x, torch.from_numpy(x), memoryview(x), DeviceArray(x, kind=1)):
            if other == name or (name, other) == ("uint16", "float16"):
                assert function(value) == x.ctypes.data
            else:
                with refused(f"needs {name} elements"):
                    function(value)


def test_narrow_floats_are_known_by_their_spellings(lib):
    for function, name in ((lib.brain, "bfloat16"), (lib.fp8, "float8_e4m3fn"), (lib.of_uint16, "bfloat16")):
        x, tensor = np.zeros(2, getattr(ml_dtypes, name)), torch.zeros(2, dtype=getattr(torch, name))
        assert (function(x), function(tensor)) == (x.ctypes.data, tensor.data_ptr())
    with refused("needs bfloat16 elements, but got a float16 tensor"):
        lib.brain(torch.zeros(2, dtype=torch.float16))
    with refused("needs float8_e4m3fn elements"):
        lib.fp8(np.zeros(2, ml_dtypes.float8_e5m2))


def test_buffers_ctypes_objects_and_none_are_pointers(lib):
    numbers, one, many = array.array("f", [1]), ctypes.c_float(), (ctypes.c_float * 4)()
    assert lib.out(None) == lib.out(ctypes.POINTER(ctypes.c_float)()) == 0
    assert lib.out(numbers) == numbers.buffer_info()[0]
    assert lib.out(one) == lib.out(ctypes.byref(one)) == lib.out(ctypes.pointer(one)) == ctypes.addressof(one)
    assert lib.rows(many) == lib.out(ctypes.byref(many, 4)) - 4 == ctypes.addressof(many)
    size, address = ctypes.c_size_t(), ctypes.c_void_p()
    lib.count(size)
    lib.allocate(address)
    assert (size.value, address.value, lib.any(address)) == (77, 0x1230, 0x1230)
    for wrong in (ctypes.c_double(), ctypes.pointer(ctypes.c_int()), ctypes.byref(ctypes.c_int())):
        with refused("needs float32 elements"):
            lib.out(wrong)
    with refused("needs addresses"):
        lib.allocate(ones())


@pytest.mark.parametrize("value", [1.0, np.float32(1), [1.0], "text", object(), Stream(1), kj.CURRENT_STREAM])
def test_what_is_no_array_is_no_pointer(lib, value):
    with refused("needs an array of float32, or None"):
        lib["in"](value)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_other_strides_need_kj_strided(lib, make):
    x = make((4, 8), dtype=np.float32 if make is np.zeros else torch.float32)
    start = lib.out(x)
    for view in (x[:, :4], x.T, x[::2]):
        with refused(r"C-contiguous.*kilnjit\.strided"):
            lib.out(view)
        assert lib.out(kj.strided(view)) == start
    assert lib.out(x[3:]) == start + 96
    assert lib.out(x[1:2, :4]) == lib.out(x[1:2, :1].T) == start + 32
    with refused("needs float64"):
        lib.of_float64(kj.strided(x.T))


def test_reversed_and_broadcast_arrays_are_refused(lib):
    for view in (ones()[::-1], np.broadcast_to(ones(1), 4), torch.ones(1).expand(4)):
        with refused("C-contiguous"):
            lib["in"](view)


def test_a_read_only_array_needs_a_const_pointer(lib):
    x = ones()
    x.flags.writeable = False
    for value in (x, memoryview(x), DeviceArray(x, kind=1), kj.strided(np.broadcast_arrays(ones(1), ones(4))[0])):
        assert lib["in"](value)
        with refused("read-only"):
            lib.out(value)
    with refused("read-only"):
        lib.chars(b"text")


def test_byte_order_and_alignment_are_checked(lib):
    for swapped in (ones(dtype=">f4"), memoryview(ones(dtype=">f4")), (ctypes.c_float.__ctype_be__ * 2)()):
        with refused("byte-swapped"):
            lib.out(swapped)
    raw = np.zeros(128, "uint8")
    raw = raw[-raw.ctypes.data % 16 :]
    with refused("multiple of 4"):
        lib.out(raw[1:17].view("float32"))
    with refused("multiple of 16"):
        lib.quads(raw[4:])
    assert lib.quads(raw) == raw.ctypes.data


def test_an_address_needs_kj_pointer(lib):
    for bare in (4096, ctypes.c_void_p(4096)):
        with refused(r"kilnjit\.pointer"):
            lib.out(bare)
        assert lib.out(kj.pointer(bare)) == 4096
    x = ones(dtype="float64")[::2]
    assert lib.out(kj.pointer(x)) == x.ctypes.data
    for wrong in (-4, 2**64, 4097, 1.0, True):
        with refused("'p' needs"):
            lib.out(kj.pointer(wrong))


@pytest.mark.parametrize("name", ["any", "bytes", "chars", "opaque"])
def test_untyped_pointers_take_any_dtype(lib, name):
    for x in (ones(), ones(dtype="int16"), np.zeros(2, PAIR), np.zeros(2, "datetime64[s]")):
        assert lib[name](x) == x.ctypes.data
    for wrong in (ones()[::2], 4096, np.array([None])):
        with refused("'p' needs"):
            lib[name](wrong)


def test_dtypes_narrows_an_untyped_pointer():
    source = "#include <cstdint>\nint f(uint8_t* x, void* y) { return 1; }\nint g(float* x) { return 2; }"
    lib = kj.inline(source, dtypes={"x": torch.float16})
    assert (lib.f(ones(dtype="float16"), ones()), lib.g(ones())) == (1, 2)
    with refused("'x' needs float16 elements, but got a float32 array"):
        lib.f(ones(), ones())
    with refused("dtypes= names 'z'"):
        lib.f.with_options(dtypes={"z": np.float32})(None, None)


def test_tensors_carry_shape_and_strides(lib):
    x = np.arange(24.0).reshape(4, 6)
    for view in (x, x.T, x[::-1, 1::2], np.broadcast_to(x[0], (3, 6)), torch.from_numpy(x).T, memoryview(x)):
        assert lib.at(view, 2, 1) == view[2, 1]
    y = np.zeros(6, "float32")
    assert lib.fill(y[::2]) == 3 and y.tolist() == [0, 0, 1, 0, 2, 0]
    assert lib.pair_at(np.array([(0, 1), (0, 2)], PAIR), 1) == 2
    for wrong, match in ((x[0], "rank 2, but got rank 1"), (x.astype("float32"), "needs float64"), (None, "of rank 2")):
        with refused(match):
            lib.at(wrong, 0, 0)
    with refused("whole elements"):
        lib.fill(np.zeros(3, [("a", "f4"), ("b", "u1")])["a"])
    with refused("elements of 16 bytes"):
        lib.pair_at(ones(8), 0)


def test_empty_arrays_are_fine(lib):
    for empty in (ones(0), torch.ones(0), np.ones((0, 4), "float32").T, torch.ones(4)[4:]):
        assert lib.saxpy(1, empty, empty, 0) is None


def test_plain_cpp_refuses_device_memory_unless_it_is_a_pointer(lib):
    x = on_device(4)
    with refused(r"needs host memory.*kilnjit\.pointer"):
        lib.out(x)
    assert (
        lib.out(kj.pointer(x))
        == lib.out(DeviceArray(x.array, kind=13))
        == lib.out(DeviceArray(x.array, kind=3))
        == x.address
    )
    with refused("host or CUDA memory"):
        lib.out(DeviceArray(x.array, kind=10))
