"""Every row of the argument table, against what C++ really receives."""

import array
import ctypes
import decimal
import fractions
import math
import random
import struct
import sys
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.fakes.cuda import DeviceArray, Stream, on_device
from tests.helpers import run

NUMBERS = {
    "bool": "bool",
    "int8": "int8_t",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint16": "uint16_t",
    "uint32": "unsigned",
    "uint64": "size_t",
    "float16": "_Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "std::complex<float>",
    "complex128": "double _Complex",
}
SOURCE = r"""
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <kilnjit/tensor.h>

typedef struct CUstream_st* cudaStream_t;
enum cudaError { cudaSuccess, cudaErrorInvalidValue };
enum class Mode : uint8_t { a, b };
struct Pair { int32_t a; double b; };
struct alignas(16) Quad { float v[4]; };
struct Opaque;
struct Big { char bytes[5000]; };
namespace c10 { struct BFloat16 { uint16_t x; }; struct Float8_e4m3fn { uint8_t x; }; }
#define ADDRESS(name, type) uintptr_t name(type p) { return (uintptr_t)p; }

void saxpy(float a, const float* x, float* y, int n) { for (int i = 0; i < n; ++i) y[i] += a * x[i]; }
uintptr_t in(const float* p) { return (uintptr_t)p; }
uintptr_t out(float* p) { return (uintptr_t)p; }
uintptr_t any(void* p) { return (uintptr_t)p; }
uintptr_t bytes(const uint8_t* p) { return (uintptr_t)p; }
uintptr_t chars(char* p) { return (uintptr_t)p; }
uintptr_t quads(Quad* p) { return (uintptr_t)p; }
uintptr_t opaque(Opaque* p) { return (uintptr_t)p; }
uintptr_t rows(float (*p)[4]) { return (uintptr_t)p; }
uintptr_t brain(c10::BFloat16* p) { return (uintptr_t)p; }
uintptr_t fp8(c10::Float8_e4m3fn* p) { return (uintptr_t)p; }
void allocate(void** out) { *out = (void*)0x1230; }
void count(size_t* out) { *out = 77; }
size_t length(const char* text) { return strlen(text); }
const char* greeting() { return "héllo"; }
uint8_t echo_uint8(uint8_t x) { return x; }
Mode echo_mode(Mode x) { return x; }
uint16_t brain_bits(c10::BFloat16 x) { return x.x; }
c10::BFloat16 echo_brain(c10::BFloat16 x) { return x; }
long double echo_long(long double x) { return x; }
double by_reference(const int& a, const double& b, const Pair& c, const float* const& d) { return a + b + c.b + *d; }
double sum(Pair p) { return p.a + p.b; }
Pair make_pair(int a) { return {a, 0.5}; }
int last(char pad, Big big, Quad quad) { return pad + big.bytes[4999] + quad.v[3]; }
uintptr_t stream_of(int n, cudaStream_t stream) { return (uintptr_t)stream; }
double at(kilnjit::Tensor<const double, 2> t, int i, int j) { return t(i, j); }
long long fill(const kilnjit::Tensor<float, 1>& t) { for (int i = 0; i < t.size(0); ++i) t(i) = i; return t.numel(); }
double pair_at(kilnjit::Tensor<const Pair, 1> t, int i) { return t(i).b; }
cudaError status(int code) { return cudaError(code); }
void throws(int kind) { if (kind == 0) throw std::out_of_range("no such row"); if (kind == 1) throw "text"; throw 7; }
void wait_for(volatile int* flag) { flag[1] = 1; while (!flag[0]) {} }
int keep_going(int n) { return n + 1; }

void by_mutable_reference(int& n) {}
int by_string(std::string s) { return 0; }
std::string to_string() { return ""; }
int variadic(int n, ...) { return n; }
"""
SOURCE += "".join(
    f"{type} echo_{name}({type} x) {{ return x; }}\nuintptr_t of_{name}({type}* p) {{ return (uintptr_t)p; }}\n"
    for name, type in NUMBERS.items()
)
PAIR = np.dtype([("a", "i4"), ("b", "f8")], align=True)


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int32), ("b", ctypes.c_double))


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, name="table")


def refused(match):
    return pytest.raises(kj.ArgumentError, match=match)


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)


def test_an_error_names_the_function_the_parameter_and_the_way_out(lib):
    with pytest.raises(TypeError) as caught:
        lib.saxpy(2.0, ones(dtype="float64"), ones(), 4)
    assert isinstance(caught.value, kj.ArgumentError)
    assert str(caught.value) == (
        "saxpy(float a, const float* x, float* y, int n)\n"
        "  argument 'x' needs float32 elements, but got a float64 array. Convert it with x.astype(\"float32\")."
    )


@pytest.mark.parametrize(
    ("args", "keywords", "match"),
    [
        ((2**31,), {}, "'n' needs an integer from -2147483648 to 2147483647, but got the int 2147483648"),
        ((4.0,), {}, r"'n' needs an integer, but got the float 4\.0"),
        ((), {}, "'n' is missing"),
        ((4, 4), {}, "takes 4 arguments, but got 5"),
        ((4,), {"n": 4}, "'n' was given twice"),
        ((), {"count": 4}, "no parameter 'count'"),
        ((4,), {"grid": 1}, "is a host function"),
    ],
)
def test_a_refused_call_touches_no_buffer(lib, args, keywords, match):
    y = ones()
    with refused(match):
        lib.saxpy(2.0, ones(), y, *args, **keywords)
    assert y.tolist() == [1] * 4


def test_arguments_go_by_position_or_by_name(lib):
    y = ones()
    lib.saxpy(2, n=3, y=y, **{"".join(["x"]): ones()})
    assert y.tolist() == [3, 3, 3, 1]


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
    numbers, one, many = array.array("f", [1]), ctypes.c_float(), (ctypes.c_float * 3)()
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


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_take_exactly_their_range(lib, name):
    echo, limits = lib[f"echo_{name}"], np.iinfo(name)
    for value in (limits.min, limits.max, True, np.dtype(name).type(limits.max), np.True_, np.uint8(5)):
        assert echo(value) == value and type(echo(value)) is int
    for value in (limits.min - 1, limits.max + 1, 10**5000):
        with refused(f"from {limits.min} to {limits.max}"):
            echo(value)
    for value in (1.0, np.float32(1), "1", None, np.array(1), torch.tensor(1), np.timedelta64(1, "s")):
        with refused("needs an integer"):
            echo(value)


def test_bools_and_enums_are_integers(lib):
    assert lib.echo_bool(1) is True and lib.echo_bool(np.False_) is False and lib.echo_mode(1) == 1
    for function, value in ((lib.echo_bool, 2), (lib.echo_bool, 1.0), (lib.echo_mode, 256)):
        with refused("'x' needs"):
            function(value)


def test_floats_take_any_real_number(lib):
    for value in (2, 2.0, np.int64(2), np.float16(2), fractions.Fraction(2), decimal.Decimal(2), ml_dtypes.bfloat16(2)):
        assert (
            lib.echo_float32(value) == lib.echo_float64(value) == lib.echo_long(value) == lib.echo_float16(value) == 2
        )
    assert lib.echo_float32(0.1) == np.float32(0.1) and lib.echo_float32(1e300) == math.inf
    for value in ("2", None, 2j, np.complex64(2), ones(1), torch.ones(()), np.str_("2"), b"2"):
        with refused("needs a real number"):
            lib.echo_float32(value)
    with refused("a double can hold"):
        lib.echo_float64(10**400)
    assert (lib.echo_complex64(1 + 2j), lib.echo_complex128(np.complex64(3j)), lib.echo_complex64(4)) == (1 + 2j, 3j, 4)


def test_half_types_round_as_numpy_and_torch_do(lib):
    rng = random.Random(1)
    edges = [
        0.0,
        -0.0,
        math.inf,
        65504,
        65519.9,
        65520,
        2**-24,
        2**-25,
        1.5 * 2**-24,
        1 + 2**-11,
        1 + 2**-8,
        3.4e38,
        1e-40,
    ]
    values = [
        float(np.float32(value)) for value in edges + [rng.gauss(0, 1) * 2 ** rng.randint(-30, 20) for _ in range(3000)]
    ]
    with warnings.catch_warnings(action="ignore"):
        for value in values:
            assert struct.pack("d", lib.echo_float16(value)) == struct.pack("d", np.float16(value))
            brain = torch.tensor(value, dtype=torch.bfloat16)
            assert lib.brain_bits(value) == brain.view(torch.uint16).item() and lib.echo_brain(value) == brain.item()
    assert math.isnan(lib.echo_float16(math.nan)) and math.isnan(lib.echo_brain(math.nan))


def test_const_references_are_values(lib):
    assert lib.by_reference(1, 2, Pair(0, 4), ones()) == 8
    with refused("'a' needs an integer"):
        lib.by_reference(1.5, 2, Pair(), ones())


def test_const_char_pointers_take_text(lib):
    assert (lib.length("héllo"), lib.length(b"abc"), lib.length(b""), lib.length(ctypes.c_char_p(b"ab"))) == (
        6,
        3,
        0,
        2,
    )
    assert lib.greeting() == "héllo"
    with refused("NUL"):
        lib.length("a\0b")
    with refused("needs an array"):
        lib.chars("text")


def test_streams_are_objects_handles_or_the_current_one(lib):
    assert [lib.stream_of(0, stream) for stream in (Stream(7), 7, ctypes.c_void_p(7), np.int64(7))] == [7] * 4
    assert lib.stream_of(0) == lib.stream_of(0, None) == lib.stream_of(0, kj.CURRENT_STREAM) == 0
    assert (lib.any(Stream(9)), lib.any(kj.CURRENT_STREAM)) == (9, 0)
    for wrong in (1.0, -1, ones(), "0"):
        with refused("'stream' needs a stream"):
            lib.stream_of(0, wrong)


def test_structs_go_by_value(lib):
    record = np.array([(1, 0.5)], PAIR)
    for value in (Pair(1, 0.5), record[0], record, struct.pack("id", 1, 0.5)):
        assert lib.sum(value) == 1.5
    assert struct.unpack("id", lib.make_pair(3)) == (3, 0.5)
    assert lib.last(1, bytes(4999) + b"\2", (ctypes.c_float * 4)(0, 0, 0, 4)) == 7
    with refused("exactly the 16 bytes of Pair, but got 12"):
        lib.sum(struct.pack("=id", 1, 0.5))
    for wrong in (None, (1, 0.5), np.complex128(1), ones(2, "float64")):
        with refused("a ctypes structure, a NumPy record or bytes"):
            lib.sum(wrong)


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


def test_lazy_torch_views_are_refused(lib):
    z = torch.tensor([1 + 2j, 3 + 4j])
    for function, view in (
        (lib.of_complex64, z.conj()),
        (lib.out, kj.strided(z.conj().imag)),
        (lib.out, z.conj().imag[:1]),
    ):
        with refused("lazily conjugated or negated"):
            function(view)
    assert lib.out(kj.strided(z.imag)) == z.data_ptr() + 4


def test_torch_tensors_without_plain_memory_are_refused(lib):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        fake = torch.ones(4)
    for tensor in (torch.ones(4, device="meta"), torch.ones(4).to_sparse(), fake, torch._efficientzerotensor(4)):
        with refused("cannot be passed"):
            lib.out(tensor)


def test_parameters_subclasses_and_inference_tensors_pass(lib):
    class Mine(torch.Tensor):
        pass

    with torch.inference_mode():
        frozen = torch.ones(4)
    for tensor in (
        torch.nn.Parameter(torch.ones(4)),
        torch.ones(4, requires_grad=True) * 2,
        torch.ones(4).as_subclass(Mine),
        frozen,
    ):
        assert lib.out(tensor) == tensor.data_ptr()


def test_a_torch_without_the_dlpack_table_is_still_right():
    code = """
        import torch
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        f = kj.inline("float first(const float* x) { return *x; }").first
        print(f(torch.nn.Parameter(torch.arange(4.0))[2:]))
        for wrong in torch.ones(4).double(), torch.ones(4)[::2], torch.tensor([1j]).conj().imag, torch.ones(1, device="meta"):
            try:
                f(wrong)
            except kj.ArgumentError:
                print("refused")
    """
    assert run(code).split() == ["2.0", *["refused"] * 4]


def test_a_producer_from_before_dlpack_1_is_read(lib):
    class Old(DeviceArray):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream)

    x = Old(ones(), kind=1)
    assert lib.out(x) == x.address


def test_exceptions_and_cuda_statuses_become_launch_errors(lib):
    for kind, match in enumerate(("threw std::out_of_range: no such row", "threw text", "threw int")):
        with pytest.raises(kj.LaunchError, match=rf"throws\(int kind\)\n  {match}"):
            lib.throws(kind)
    assert lib.status(0) == 0
    with pytest.raises(kj.LaunchError, match=r"returned CUDA error 1"):
        lib.status(1)


def test_a_host_call_releases_the_gil(lib):
    flag = np.zeros(2, "int32")
    thread = threading.Thread(target=lib.wait_for, args=(flag,), daemon=True)
    thread.start()
    while not flag[1]:
        pass
    flag[0] = 1
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("by_mutable_reference", "'n' has the type int&"),
        ("by_string", "'s' has the type std::basic_string<char>"),
        ("to_string", "it returns std::basic_string<char>"),
        ("variadic", "variable number of arguments"),
    ],
)
def test_a_function_that_cannot_be_bound_spares_its_neighbours(lib, name, match):
    with refused(match):
        lib[name]()
    assert lib.keep_going(1) == 2


@pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch has no DLPack table")
def test_no_python_code_runs_in_a_warm_call(lib):
    x, y = ones(), torch.ones(4)
    template = kj.inline("template <class T, int N> int f(T*) { return N; }")
    step = lib.saxpy.bind(1.0, x, y, 4)

    def calls():
        lib.saxpy(np.float32(1), x, y=y, n=np.int64(4))
        template["f"][np.float32, 4](kj.strided(x))
        step()

    calls()
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    calls()
    sys.setprofile(None)
    assert frames == ["calls"]


def test_calls_and_refusals_keep_no_references(lib):
    values = ones(), torch.ones(4), memoryview(ones()), DeviceArray(ones(), kind=1)
    before = [sys.getrefcount(value) for value in (*values, values[3].array)]
    for index in range(4):
        lib.saxpy(1, values[index], values[index], 0)
        lib.saxpy.bind(1, kj.strided(values[index]), values[index], 0)()
        with refused("'n'"):
            lib.saxpy(1, values[index], values[index], None)
    assert [sys.getrefcount(value) for value in (*values, values[3].array)] == before


@pytest.mark.parametrize("fault", ["", "del torch.Tensor.__dlpack_c_exchange_api__", "torch.UntypedStorage._cdata = 8"])
def test_tensors_whose_memory_is_not_their_value_are_refused_on_every_path(fault):
    """Without the table, or if the test of torch's layout fails, tensors are read in Python."""
    code = f"""
        import torch
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            torch.Tensor.__dlpack_c_exchange_api__ = None
        {fault}
        lib = kj.inline(sys.argv[1])
        def freed(size):
            whole = torch.ones(100)
            view = whole[10:20]
            whole.untyped_storage().resize_(size)
            return view
        def attempt(x):
            for call in (lambda: lib.first(x), lambda: lib.first(kj.strided(x)), lambda: lib.of_tensor(x)):
                try:
                    print(call())
                except kj.ArgumentError:
                    print("refused")
            return x
        attempt(freed(80))
        for x in (freed(0), freed(79), torch._neg_view(torch.ones(2)), torch._efficientzerotensor(8)[2:]):
            attempt(x)
        torch.func.functionalize(lambda x: attempt(x[1:]))(torch.ones(3))
    """
    source = """#include <kilnjit/tensor.h>
        float first(const float* x) { return *x; }
        float of_tensor(kilnjit::Tensor<const float, 1> x) { return x(0); }"""
    assert run(code, source).split() == ["1.0"] * 3 + ["refused"] * 15


def test_a_numpy_whose_arrays_are_laid_out_otherwise_is_read_as_buffers():
    code = """
        import array, numpy
        from kilnjit import arrays
        class Other(array.array):
            dtype = None
        classify = arrays.classify
        arrays.classify = lambda kind, has_buffer: (classify(kind, has_buffer)[0], Other("f", [0]))
        first = kj.inline("float first(const float* x) { return *x; }").first
        print(first(numpy.full(2, 3, "float32")))
        try:
            first(numpy.ones(2))
        except kj.ArgumentError:
            print("refused")
    """
    assert run(code).split() == ["3.0", "refused"]
