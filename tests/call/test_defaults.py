"""Default arguments, names of enumerators and constants, all of which the compiler evaluates."""

import struct

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS, write

HOST = r"""
#include <string>
#include <string_view>
#include <utility>
#include <vector>
namespace tile {
constexpr int kSize = 16;
constexpr const char* kName = "tile";
enum class Order : unsigned char { rows = 200, columns };
int sized(int a, int b = kSize << 1, float c = 1e-1f, Order order = Order::columns) { return a + b + 100 * c + int(order); }
template <class T, int N = 3> T scaled(T x, T by = T(N) / 2) { return x * by; }
}
constexpr std::string_view kView = "view";
int calls = 0;
int counted(int n = ++calls) { return n; }
std::string quoted(const char* a = "x,\"/*y*/", char b = ')', const std::string& c = std::string(2, '"')) { return a + std::string(1, b) + c; }
int paired(std::pair<int, int> pair = std::pair<int, int>(1, 2), int* none = nullptr) { return pair.second + !none; }
struct Options { int level = 4; };
int levelled(const Options& options = {}) { return options.level; }
int pick(int x = 1) { return x; }
int pick(const char* text, int x = 2) { return x + text[0]; }
struct Owner { std::vector<int> items; };
int temporary(int a = 1, const Owner& owner = Owner()) { return a + owner.items.size(); }
constexpr int kDepth = 1;
namespace inner {
int hidden(int depth = kDepth) { return depth; }
constexpr int kDepth = 2;
int visible(int depth = kDepth + tile::kSize) { const int kSize = 0; return depth + kSize; }
}
int width(long) { return 1; }
int overloaded_later(int n = width(1)) { return n; }
int width(int) { return 2; }
int fail() { throw 3; }
int throwing(int x = fail()) { return x; }
"""


@pytest.fixture(scope="module", params=HOST_COMPILERS)
def host(request):
    return kj.inline(HOST, compiler=request.param, flags=["-Wall", "-Wextra", "-Werror"])


def test_any_default_may_be_left_out(host):
    sized = host["tile::sized"]
    assert sized(1) == 1 + 32 + 10 + 201
    assert sized(1, c=0) == 1 + 32 + 201
    assert sized(1, order="rows") == 1 + 32 + 10 + 200
    with pytest.raises(kj.ArgumentError, match="argument 'a' is missing"):
        sized(b=1)


def test_a_default_depends_on_the_template_arguments(host):
    assert host["tile::scaled"][np.float32](2) == 3
    assert host["tile::scaled"][np.int32, 5](2) == 4


def test_a_host_default_is_evaluated_for_each_call(host):
    first = host.counted()
    assert (host.counted(0), host.counted()) == (0, first + 1)
    with pytest.raises(kj.LaunchError, match="threw int"):
        host.throwing()


def test_literals_commas_and_braces_stay_in_a_default(host):
    assert host.quoted() == 'x,"/*y*/)""'
    assert host.paired() == 3
    assert host.levelled() == 4


def test_each_overload_has_its_own_defaults(host):
    assert host["pick(int)"]() == 1
    assert host["pick(const char*, int)"]("") == 2


def test_a_name_that_is_declared_earlier_or_in_a_body_leaves_no_doubt(host):
    assert host["inner::visible"]() == 18


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("temporary", "owner"),
        ("inner::hidden", "depth"),
        ("overloaded_later", "n"),
    ],
)
def test_a_doubtful_default_is_not_applied(host, name, parameter):
    with pytest.raises(kj.ArgumentError, match=f"argument '{parameter}' is missing"):
        host[name]()


def test_a_header_gives_the_defaults_in_the_same_compile(project, spy):
    files = {
        "f.cpp": '#include "all.h"\nint f(int a, int b) { return a - b; }',
        "all.h": '#include "api/f.h"',
        "api/f.h": "\ufeff#pragma once\r\nint f(int a = 5,  // The first.\r\n  int b = 3);\r\n",
    }
    assert kj.load(write(project, files)).f() == 2
    assert spy.compiles() == 1


DEVICE = """
#include <limits>
enum Norm { kRms = 4, kLayer };
constexpr int kTile = 128;
struct Shape { int rows = 1, cols = 2; };
__device__ float table[4];
int threads();
template <class T, int N>
__global__ void k(const T* bias = nullptr, T eps = T(1) / N, Norm norm = kLayer, Shape shape = {}, float top = std::numeric_limits<float>::infinity()) {}
__global__ void addressed(int n = 3, float* where = table, int count = threads()) {}
"""


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_kernels_defaults_are_constants(compiler, driver):
    kernel = kj.inline(DEVICE, "cuda", compiler=compiler).kernel("k")[np.float64, 4]
    kernel(grid=1, block=1)
    assert b"".join(driver.launch()["arguments"]) == struct.pack("Qd3if", 0, 0.25, 5, 1, 2, float("inf"))
    kernel(norm="kRms", grid=1, block=1)
    assert driver.launch()["arguments"][2] == struct.pack("i", 4)


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
@pytest.mark.parametrize(("given", "missing"), [({"count": 1}, "where"), ({"where": None}, "count")])
def test_a_kernels_default_that_is_not_a_constant_must_be_passed(compiler, driver, given, missing):
    kernel = kj.inline(DEVICE, "cuda", compiler=compiler).kernel("addressed")
    with pytest.raises(kj.ArgumentError, match=f"argument '{missing}' is missing"):
        kernel(**given, grid=1, block=1)
    kernel(where=None, count=1, grid=1, block=1)
    assert driver.launch()["arguments"][0] == struct.pack("i", 3)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("tile::kSize * 2", 32),
        ("tile::Order::columns", 201),
        ("sizeof(Options) == 4", True),
        ("0.5f", 0.5),
        ("~0ull", 2**64 - 1),
        ("tile::kName", "tile"),
        ("kView", "view"),
    ],
)
def test_a_constant_keeps_its_type(host, expression, value):
    found = kj.constant(host, expression)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_cuda_source_has_constants_with_no_device(compiler):
    lib = kj.inline(DEVICE + '#define NAME "k"', "cuda", compiler=compiler, arch=80)
    assert [kj.constant(lib, text) for text in ("kTile + kLayer", "NAME", "__CUDA_ARCH__")] == [133, "k", 800]


def test_c_sources_have_constants(project):
    write(project, {"a.c": "int a;", "b.c": '#define VERSION "1.2"\nenum { LIMIT = -7 };'})
    lib = kj.load([project / "a.c", project / "b.c"])
    assert [kj.constant(lib, text) for text in ("VERSION", "LIMIT", "1.0 / 4")] == ["1.2", -7, 0.25]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("calls", "calls is not a constant of inline.cpp"),
        ("kSize", "kSize is not a constant of inline.cpp"),
        ("Options{}", "is not a number, a bool or a string"),
        ("1); int x = (2", "is not a C.. name, type or constant"),
    ],
)
def test_what_is_not_a_constant_is_refused(host, expression, message):
    with pytest.raises(kj.ArgumentError, match=message):
        kj.constant(host, expression)


def test_an_error_in_the_source_is_not_blamed_on_the_constant():
    with pytest.raises(kj.CompileError, match=r"inline\.cpp:1: .*oops"):
        kj.constant(kj.inline("constexpr int k = oops;"), "k")


@pytest.mark.parametrize(
    "source",
    [
        "double a; int f(char a, int n = sizeof(a)) { return n; }",
        "double n; int f(char a, int n = sizeof n) { return n; }",
        "double a;\n#define SIZE sizeof(a)\nint f(char a, int n = SIZE) { return n; }",
        "double ab;\n#define JOIN(x, y) x##y\nint f(char ab, int n = sizeof(JOIN(a, b))) { return n; }",
        "double a; int f(char a, int n = sizeof(a)); int f(char b, int n) { return n; }",
    ],
)
def test_a_default_that_names_a_parameter_is_not_applied(source):
    f = kj.inline(source).f
    assert f(1, 5) == 5
    with pytest.raises(kj.ArgumentError, match="argument 'n' is missing"):
        f(1)


def test_a_default_may_name_a_namesake_of_a_parameter():
    source = """
        constexpr struct { int a = 1; } options;
        constexpr int b = 20, c = 300;
        int f(int a = options.a, int b = ::b, int n = c, int c = 4000) { return a + b + n + c; }
    """
    assert kj.inline(source).f() == 4321
