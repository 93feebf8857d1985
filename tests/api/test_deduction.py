"""A plain call deduces type template arguments, and picks among overloads, from its arrays' dtypes."""

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.fakes.cuda import on_device
from tests.helpers import run, write

SOURCE = """
#include <kilnjit/tensor.h>
template <class T> int size(const T* x) { return sizeof(T); }
template <> int size<char>(const char* x) { return -1; }
template <typename In, typename Out, int FACTOR = 10>
int sizes(kilnjit::Tensor<const In, 1> x, Out* y, const In* z = nullptr) { return FACTOR * sizeof(In) + sizeof(Out); }
template <class T, int N> int needs_a_number(T* x) { return N; }
template <class T> int by_value(T x) { return 0; }
int pick(const float* x) { return 1; }
int pick(const double* x, int more = 0) { return 2; }
int pick(int x) { return 3; }
int pick(const float* x, const float* y) { return 4; }
int loose(const float* x) { return 1; }
int loose(const void* x) { return 2; }
int formatted(const float* x) { return 1; }
int formatted(const char* format, ...) { return 2; }
int bytes(const unsigned char* x) { return 1; }
int bytes(const float* x) { return 2; }
int mixed(const float* x) { return -1; }
template <class T> int mixed(const T* x) { return sizeof(T); }
template <class T> int arity(const T* x) { return 1; }
template <class T> int arity(const T* x, int n) { return 2; }
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


def array(dtype):
    return np.zeros(1, dtype)


def test_each_call_gets_the_variant_for_its_dtypes(lib):
    assert [lib.size(x) for x in (array("int16"), torch.zeros(1), array("float64"), array("int16"))] == [2, 4, 8, 2]
    assert lib.sizes(y=array("int8"), x=array("float64")) == 81
    assert lib.size.bind(kj.strided(np.zeros(4, "int64")[::2]))() == 8


def test_the_one_overload_that_fits_is_called(lib):
    x = array("float32")
    assert [lib.pick(x), lib.pick(array("float64")), lib.pick(7), lib.pick(x, y=x)] == [1, 2, 3, 4]
    assert (lib.arity(x), lib.arity(x, 0)) == (1, 2)
    assert (lib.formatted(x), lib.bytes(array("uint8")), lib.bytes(x)) == (1, 1, 2)


def test_a_template_takes_the_dtypes_that_a_plain_function_of_its_name_does_not(lib):
    assert [lib.mixed(array(dtype)) for dtype in ("float32", "int16", "float32")] == [-1, 2, -1]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("sizes", (array("int8"), array("int8"), array("int16")), "z has int16 elements, but In is int8, from x"),
        ("size", (None,), "no array's dtype decides the template argument T"),
        ("by_value", (1.0,), "no array's dtype decides the template argument T"),
        ("needs_a_number", (array("int8"),), r"(?s)template argument N.*lib\.needs_a_number\["),
        ("pick", (array("int8"),), r"(?s)no overload of pick takes.*needs float64 elements, but got int8"),
        ("pick", (None,), r"(?s)fit several overloads.*lib\['pick\(const float\*\)'\]"),
        ("bytes", (array("float64"),), "no overload of bytes takes"),
        ("loose", (array("float32"),), "fit several overloads"),
    ],
)
def test_nothing_is_called_unless_exactly_one_is_left(lib, name, arguments, message):
    with pytest.raises(kj.ArgumentError, match=message):
        lib[name](*arguments)


def test_a_kernel_is_deduced_too(driver):
    kernel = kj.inline("template <class T> __global__ void k(T* x, int grid) {}", "cuda").kernel()
    for dtype in ("float16", "int32"):
        kernel(on_device(1, dtype), 5, grid=1, block=1)
    assert [event["name"] for event in driver.events("launch")] == ["_Z1kI6__halfEvPT_i", "_Z1kIiEvPT_i"]


def test_a_template_of_a_header_needs_no_compiler_once_it_is_cached(project, cache):
    path = write(project, {"a.cpp": '#include "a.h"', "a.h": "template <class T> int size(T* x) { return sizeof(T); }"})
    code = "import numpy; print(kj.load(sys.argv[1]).size(numpy.zeros(1)), kj.stats().compiles)"
    assert run(code, path) == "8 1"
    assert run(code, path, env={"KILNJIT_COMPILE": "forbid"}) == "8 0"
