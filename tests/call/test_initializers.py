"""The compiler shows which fields may be left out of a struct."""

import struct

import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS

PRELUDE = """
#define JOIN(a, b) a##b
#define FIELD(name, value) int name = value;
namespace other { struct Tile0 { int stride = 0; }; }
struct Base { int rows; };
struct Zero { int value = 0; };
constexpr int kTwo = 2;
template <int...> constexpr int pick(bool is_picked, int value, int other = 0) { return is_picked ? value : other; }
"""
# Each struct has the int `rows`, and then four bytes named `stride`, which get this value or are refused if left out.
STRUCTS = {
    "{ int rows; int stride; int other = 1; }": None,
    "{ int rows = 1; int stride; static int f(int n) { int stride = 0; return n + stride; } }": None,
    "{ int rows = 1; int stride; static int f(int stride = 32) { return stride; } }": None,
    "{ int rows = 1; int stride; struct Inner { int stride = 0; }; }": None,
    "{ int rows = 1;\n#ifdef WIDE\nint stride = 0;\n#else\nint stride;\n#endif\n}": None,
    "{ int rows = 1; Base stride; }": None,
    "{ int rows = 1; short stride[2]; }": None,
    "{ int rows = 1; int stride = rows; }": None,
    "{ int rows = 0; FIELD(stride, JOIN(ro, ws) * 2) }": None,
    "{ int rows = 1; FIELD(stride, 8 / JOIN(ro, ws)) }": None,
    "{ int rows = 1; int stride = rows == 77 ? 1 : 2; }": None,
    ": Base { FIELD(stride, JOIN(ro, ws)) }": None,
    "{ int rows, stride; constexpr NAME() : rows(1), stride(rows) {} }": None,
    "{ int rows, stride; constexpr NAME() : rows(1), stride(pick(2 > 1, rows)) {} }": None,
    "{ int rows = 1; int stride = pick(2 > 1, rows, 0); constexpr NAME() {} }": None,
    "{ int rows = 1; int stride = 2 > 1 ? pick<1, kTwo, 3>(true, rows) : 0; constexpr NAME() {} }": None,
    "{ int rows = 1; int stride = pick<(2 > 1), kTwo, 3>(true, rows); constexpr NAME() {} }": None,
    "{ int rows, stride; constexpr NAME() : rows(1), stride(pick<1, 2>(true, 6)) {} }": 6,
    "{ int rows; int stride = 0; }": 0,
    "{ int rows; int stride{}; }": 0,
    "{ int rows; FIELD(stride, 0) }": 0,
    "{ int rows; FIELD(stride, 7) }": 7,
    "{ int rows; unsigned stride : 32; constexpr NAME() : rows(1), stride(0) {} }": 0,
    "{ int rows; int stride = 5; static int f(int rows) { int stride = rows; return stride; } }": 5,
    "{ const int rows; const int stride = 3; }": 3,
    "{ int rows; Zero stride; }": 0,
    "{ int rows; Base stride = {}; }": 0,
    "{ int rows; short stride[2] = {}; }": 0,
    ": Base { int stride = 0; }": 0,
}


def source(function):
    structs = [f"struct Tile{number} {body.replace('NAME', f'Tile{number}')};" for number, body in enumerate(STRUCTS)]
    return "\n".join([PRELUDE, *structs, *(function.replace("#", str(number)) for number in range(len(STRUCTS)))])


def stride_or_none(call):
    try:
        return call()
    except kj.ArgumentError as error:
        assert "field 'tile.stride' is missing" in str(error)
        return None


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_only_a_field_with_an_independent_initialiser_may_be_left_out(compiler):
    lib = kj.inline(source("int f#(Tile# tile) { return ((int*)&tile)[1]; }"), compiler=compiler)
    found = [stride_or_none(lambda number=number: lib[f"f{number}"]({"rows": 4})) for number in range(len(STRUCTS))]
    assert dict(zip(STRUCTS, found, strict=True)) == STRUCTS


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.slow)])
def test_a_kernels_struct_follows_the_same_rule(compiler, driver):
    lib = kj.inline(source("__global__ void k#(Tile# tile) {}"), "cuda", compiler=compiler)

    def launch(number):
        lib.kernel(f"k{number}")({"rows": 4}, grid=1, block=1)
        return struct.unpack_from("ii", *driver.launch()["arguments"])[1]

    found = [stride_or_none(lambda number=number: launch(number)) for number in range(len(STRUCTS))]
    assert dict(zip(STRUCTS, found, strict=True)) == STRUCTS


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_half_with_no_initialiser_is_required(compiler, driver):
    text = "#include <cuda_fp16.h>\nstruct P { int n = 0; __half a; __half b = {}; };\n__global__ void k(P p) {}"
    kernel = kj.inline(text, "cuda", compiler=compiler).kernel()
    with pytest.raises(kj.ArgumentError, match=r"field 'p\.a' is missing"):
        kernel({"b": 1}, grid=1, block=1)
    kernel({"a": 1, "b": 2}, grid=1, block=1)
    assert driver.launch()["arguments"] == [struct.pack("iee", 0, 1, 2)]


def test_a_source_that_is_not_valid_cpp20_keeps_the_initialisers_that_its_standard_can_show():
    lib = kj.inline("""
        int concept = 0;
        struct All { int a = 0, b = 0; };
        struct Some { int a; int b = 2; };
        int all(All given) { return given.a + given.b; }
        int some(Some given) { return given.a + given.b; }
    """)
    assert (lib.all({"a": 1}), lib.some({"a": 1})) == (1, 3)
    with pytest.raises(kj.ArgumentError, match=r"field 'given\.a' is missing"):
        lib.some({})


def test_an_initialiser_has_its_value_in_the_sources_own_standard():
    lib = kj.inline("struct S { long standard = __cplusplus; }; long f(S s) { return s.standard; }", std=17)
    assert lib.f({}) == 201703
