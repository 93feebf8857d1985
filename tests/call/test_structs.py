"""Structs that are given by their fields, and returned with them."""

import collections
import ctypes
import gc
import pickle
import struct
import weakref

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._api import queries
from kilnjit._toolchains.cuda import vector_types
from tests.fakes.cuda import Stream, on_device
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS, write

HOST = """
#include <array>
#include <cstring>
#include <string>
#include <kilnjit/tensor.h>
enum class Mode : short { fast = -1, exact = 7 };
struct Range { int first = 0; int step = 2; };
struct Params { const float* x; int n; Mode mode = Mode::exact; Range range; unsigned flags : 3; };
double total(Params params) {
  double sum = int(params.mode) + 100 * params.flags;
  for (int i = params.range.first; i < params.n; i += params.range.step) sum += params.x[i];
  return sum;
}
double by_reference(const Params& params) { return total(params); }
double by_pointer(const Params* params) { return total(*params); }
void advance(Params& params) { params.n += 1; params.range.step = 9; }
struct Summary { int count; float mean; Range range; short pair[2]; const char* label; int sign : 2; };
Summary summarise() { return {3, 1.5f, {4, 5}, {6, 7}, "done", -1}; }
int count_of(Summary summary) { return summary.count; }
int last(std::array<int, 3> items) { return items[2]; }
std::array<int, 2> two() { return {8, 9}; }
struct Copied { int value; Copied(const Copied& other) : value(other.value + 1) {} };
int copied(Copied given) { return given.value; }
struct Either { int tag; union { int whole; float real; }; };
float either(Either given) { return given.tag ? given.real : given.whole; }
struct Named { char name[6]; float weights[20]; };
float named(Named given) { return std::strlen(given.name) + given.weights[19]; }
struct View { kilnjit::Tensor<const float, 2> matrix; };
float corner(View view) { return view.matrix(1, 1); }
template <class T, int N> struct Box { T items[N]; T scale = N; };
template <class T> T boxed(Box<T, 2> box) { return box.items[1] * box.scale; }
namespace { struct Private { int a; }; }
[[maybe_unused]] int in_anonymous_namespace(Private given) { return given.a; }

struct Base { int a; };
struct Hiding : Base { int a; };
int hiding(Hiding given) { return given.a; }
struct Shared : virtual Base { int b; };
int shared(const Shared* given) { return given->b; }
struct Referring { int& target; };
int referring(Referring given) { return given.target; }
struct Owning { std::string text; };
int owning(const Owning& given) { return given.text.size(); }
struct Labelled { const char* label = "text"; int n = 1; };
int labelled(Labelled given) { return given.label[0]; }
#define WIDTH cols
struct Matrix { int rows = 1, cols = 2; int ld = cols; int by_macro = WIDTH; int by_call = area(); constexpr int area() const { return rows * cols; } };
int matrix(Matrix given) { return given.rows; }
struct Outer { Range range = {7, 8}; };
int outer(Outer given) { return 10 * given.range.first + given.range.step; }
"""
X = np.arange(6, dtype="float32")
PARAMS = {"x": X, "n": 6, "flags": 1}


@pytest.fixture(scope="module", params=HOST_COMPILERS)
def host(request):
    return kj.inline(HOST, compiler=request.param, flags=["-Wall", "-Wextra", "-Werror"])


@pytest.mark.parametrize("name", ["total", "by_reference", "by_pointer"])
def test_fields_are_given_by_name_or_in_order_and_those_left_out_take_their_initialisers(host, name):
    assert host[name](PARAMS) == 7 + 100 + 0 + 2 + 4
    assert host[name]({"flags": 0, "range": {"first": 1}, "mode": "fast", "n": 6, "x": X}) == -1 + 1 + 3 + 5
    assert host[name]((torch.arange(6.0), 3, 0, (0, 1), 7)) == 700 + 0 + 1 + 2


def test_a_named_tuple_is_read_by_its_names(host):
    swapped = collections.namedtuple("Swapped", "step first")(step=1, first=4)
    assert host.total({**PARAMS, "range": swapped}) == 107 + 4 + 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X.astype("float64")}, "field 'params.x' needs float32 elements, but got a float64 array"),
        ({"x": 6, "n": X}, "field 'params.x' needs an array of float32"),
        ({"x": X[::2]}, "field 'params.x' needs a C-contiguous array"),
        ({"n": 2**31}, "field 'params.n' needs an integer from -2147483648 to 2147483647"),
        ({"flags": 8}, "field 'params.flags' is a bit-field for an integer from 0 to 7"),
        ({"mode": "exatc"}, "field 'params.mode' needs one of fast, exact, but got 'exatc'. Did you mean 'exact'"),
        ({"range": {"step": 1.5}}, "field 'params.range.step' needs an integer"),
        ({"range": (1, 2, 3)}, "field 'params.range' takes 2 items, but got 3"),
        ({"range": {"stepp": 1}}, "field 'params.range' has no field 'stepp'. Did you mean 'step'"),
        ({"flag": 1}, "argument 'params' has no field 'flag'"),
    ],
)
def test_a_refusal_names_the_field(host, change, message):
    with pytest.raises(kj.ArgumentError, match=message):
        host.total({**PARAMS, **change})


@pytest.mark.parametrize("given", [{"x": X, "flags": 0}, (X,)])
def test_a_field_with_no_initialiser_cannot_be_left_out(host, given):
    with pytest.raises(kj.ArgumentError, match=r"field 'params\.n' is missing"):
        host.total(given)


def test_an_initialiser_that_is_an_address_is_not_taken_for_null(host):
    assert host.labelled({"label": "a"}) == ord("a")
    with pytest.raises(kj.ArgumentError, match=r"field 'given\.label' is missing"):
        host.labelled({})


@pytest.mark.parametrize("field", ["ld", "by_macro", "by_call"])
def test_an_initialiser_that_uses_other_fields_is_not_taken_for_a_constant(host, field):
    given = {"ld": 0, "by_macro": 0, "by_call": 0}
    assert host.matrix(given) == 1
    del given[field]
    with pytest.raises(kj.ArgumentError, match=f"field 'given.{field}' is missing"):
        host.matrix({"cols": 10, **given})


def test_an_inner_field_does_not_take_the_outer_initialiser_for_its_own(host):
    assert host.outer({}) == 78
    with pytest.raises(kj.ArgumentError, match=r"field 'given\.range\.step' is missing"):
        host.outer({"range": {"first": 1}})


def test_what_a_function_writes_goes_back_into_the_dict(host):
    params = {**PARAMS, "range": {"first": 1}}
    host.advance(params)
    assert params == {**PARAMS, "n": 7, "range": {"first": 1, "step": 9}}
    with pytest.raises(kj.ArgumentError, match="may be written to, but got a tuple"):
        host.advance((X, 1, 0, (0, 1), 0))


def test_a_returned_struct_is_bytes_with_its_fields_as_attributes(host):
    summary = host.summarise()
    assert (summary.count, summary.mean, summary.range.step) == (3, 1.5, 5)
    assert (summary.pair, summary.label, summary.sign) == ((6, 7), "done", -1)
    assert struct.unpack_from("if", summary) == (3, 1.5)
    assert pickle.loads(pickle.dumps(summary)) == summary
    assert host.count_of(summary) == 3
    assert host.two().elements == (8, 9)
    assert not hasattr(summary, "median")


def test_bytes_are_still_taken_after_fields(host):
    assert host.last((1, 2, 3)) == 3
    assert host.last(struct.pack("3i", 4, 5, 6)) == 6
    assert host.last((ctypes.c_int * 3)(7, 8, 9)) == 9
    with pytest.raises(kj.ArgumentError, match="takes 3 items, but got 2"):
        host.last((1, 2))


def test_a_copy_constructor_runs(host):
    assert host.copied({"value": 1}) == 2
    assert host.copied(struct.pack("i", 4)) == 5


def test_exactly_one_member_of_a_union_is_given(host):
    assert host.either({"tag": 1, "real": 2.5}) == 2.5
    assert host.either((0, 3)) == 3
    with pytest.raises(kj.ArgumentError, match="got both 'whole' and 'real'"):
        host.either({"tag": 1, "real": 2.5, "whole": 1})
    with pytest.raises(kj.ArgumentError, match="needs 'whole', or another member of its union"):
        host.either({"tag": 1})


def test_array_fields_take_text_lists_and_arrays(host):
    assert host.named({"name": "abc", "weights": [0.5] * 20}) == 3.5
    assert host.named({"name": b"a", "weights": np.arange(20, dtype="float32")}) == 20
    with pytest.raises(kj.ArgumentError, match=r"'given\.name' has room for 6 bytes, but got 7"):
        host.named({"name": "abcdef", "weights": [0] * 20})
    with pytest.raises(kj.ArgumentError, match=r"'given\.weights' needs a tuple or an array for float\[20\]"):
        host.named({"name": "", "weights": np.arange(20, dtype="int32")})


def test_tensors_templates_and_anonymous_namespaces_are_described(host):
    assert host.corner({"matrix": X.reshape(2, 3)[:, ::2]}) == 5
    assert host.boxed[np.float64]({"items": (0, 1.25)}) == 2.5
    assert host.in_anonymous_namespace((4,)) == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hiding", "it has two fields named 'a'"),
        ("shared", "it has a virtual function or a virtual base"),
        ("referring", "Python cannot pass its field target"),
        ("owning", "needs a const Owning that C.. has made"),
    ],
)
def test_what_cannot_be_described_is_refused(host, name, message):
    with pytest.raises(kj.ArgumentError, match=message):
        host[name]({"a": 1})


def test_a_step_keeps_the_arrays_of_a_dict_that_changes(host):
    params = {**PARAMS, "x": X.copy()}
    array = weakref.ref(params["x"])
    step = host.total.bind(params)
    params.clear()
    gc.collect()
    assert step() == 113
    del step
    assert array() is None


def test_an_edit_to_a_header_moves_the_fields(project, cache):
    source = write(project, {"f.cpp": '#include "p.h"\nint f(P p) { return p.a; }', "p.h": "struct P { int a, b; };"})
    assert kj.load(source).f({"a": 1, "b": 2}) == 1
    write(project, {"p.h": "struct P { int b, a; };"})
    assert kj.load(source).f({"a": 1, "b": 2}) == 1


def test_a_struct_is_described_once_and_only_when_it_is_given_by_its_fields(spy):
    lib = kj.inline("struct P { int a; }; int f(P p) { return p.a; } int g(P p) { return -p.a; }")
    assert lib.f(struct.pack("i", 1)) == 1
    assert spy.compiles() == 1
    assert (lib.f((2,)), lib.g((3,))) == (2, -3)
    assert spy.compiles() == 1


def test_c_structs_are_given_through_typedefs():
    source = """
        typedef struct { int width; int height; } Size;
        typedef Size* SizePointer;
        typedef enum { ROWS, COLUMNS } Axis;
        int along(const Size* size, Axis axis) { return axis == ROWS ? size->height : size->width; }
        void grow(SizePointer size) { size->width *= 2; }
        Size unit(void) { return (Size){1, 2}; }
    """
    lib = kj.inline(source, "c")
    size = {"width": 3, "height": 4}
    lib.grow(size)
    assert (lib.along(size, "COLUMNS"), lib.along(size, "ROWS"), lib.unit().height) == (6, 4, 2)


DEVICE = """
#include <array>
#include <cuda_fp16.h>
enum class Mode { fast = 1, exact = 2 };
struct Params { const float* x; __half* y; const float4* wide = nullptr; __half scale; Mode mode = Mode::exact; dim3 tile; };
__global__ void by_value(Params params) {}
__global__ void by_pointer(const Params* params) {}
__global__ void writing(Params* params) {}
__global__ void vectors(dim3 size, float3 point, std::array<short, 2> pair) {}
struct Copied { int value; __host__ __device__ Copied(const Copied& other) : value(other.value) {} };
__global__ void copied(Copied given) {}
"""
LAYOUT = "QQQe2xi3I4x"


@pytest.fixture(scope="module", params=CUDA_COMPILERS)
def device(request):
    return kj.inline(DEVICE, "cuda", compiler=request.param)


def device_params(device=0):
    return {"x": on_device(4, device=device), "y": on_device(4, "float16", device), "scale": 1.5, "tile": (4, 2)}


def test_a_kernel_gets_a_struct_on_the_device_of_its_arrays(device, driver):
    params = device_params(1)
    device.kernel("by_value")(params, grid=1, block=1)
    launch = driver.launch()
    assert launch["device"] == 1
    assert struct.unpack(LAYOUT, *launch["arguments"]) == (params["x"].address, params["y"].address, 0, 1.5, 2, 4, 2, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X}, r"field 'params\.x' needs GPU or pinned memory"),
        ({"y": on_device(4)}, r"field 'params\.y' needs float16 elements"),
        ({"y": on_device(4, "float16", device=1)}, r"field 'params\.y' is on cuda:1, but an earlier one is on cuda:0"),
        ({"wide": kj.pointer(8)}, r"field 'params\.wide' needs an address that is a multiple of 16"),
    ],
)
def test_a_kernels_fields_are_checked_as_its_arguments_are(device, driver, change, message):
    with pytest.raises(kj.ArgumentError, match=message):
        device.kernel("by_value")({**device_params(), **change}, grid=1, block=1)
    assert not driver.events("launch")


def test_the_producer_of_a_fields_array_orders_its_work_before_the_launch(device, driver):
    params = device_params()
    device.kernel("by_value")(params, grid=1, block=1, stream=Stream(0x100))
    assert params["x"].streams[-1] == 0x100


def test_a_kernel_gets_a_device_copy_of_a_struct_that_it_takes_through_a_pointer(device, driver):
    kernel = device.kernel("by_pointer")
    steps = [kernel.bind({**device_params(), "scale": scale}, grid=1, block=1) for scale in (1.0, 2.0)]
    scales = []
    for step in steps:
        step()
        (address,) = struct.unpack("Q", *driver.launch()["arguments"])
        scales.append(struct.unpack(LAYOUT, ctypes.string_at(address, struct.calcsize(LAYOUT)))[3])
    assert scales == [1.0, 2.0]
    with pytest.raises(kj.ArgumentError, match="what the kernel wrote to it would be lost"):
        device.kernel("writing")(device_params(), grid=1, block=1)


def test_cudas_vector_types_take_tuples(device, driver):
    device.kernel("vectors")(5, (1, 2, 3), (4, 5), grid=1, block=1)
    assert driver.launch()["arguments"] == [struct.pack("3I", 5, 1, 1), struct.pack("3f", 1, 2, 3), b"\4\0\5\0"]
    with pytest.raises(kj.ArgumentError, match=r"field 'point\.z' is missing"):
        device.kernel("vectors")((5, 6), (1, 2), (4, 5), grid=1, block=1)


def test_a_kernels_struct_may_have_a_copy_constructor(device, driver):
    device.kernel("copied")({"value": 3}, grid=1, block=1)
    assert driver.launch()["arguments"] == [struct.pack("i", 3)]


def test_host_code_in_a_cuda_file_takes_a_stream_field(driver):
    source = (
        "struct Job { const float* x; cudaStream_t stream; }; size_t stream_of(Job job) { return (size_t)job.stream; }"
    )
    stream_of = kj.inline(source, "cuda").stream_of
    assert stream_of({"x": on_device(1), "stream": Stream(0x100)}) == 0x100
    assert stream_of({"x": on_device(1), "stream": None}) == 0


def test_cudas_vector_types_are_as_the_compiler_describes_them(driver):
    names = [f"{base}{count}" for base in vector_types._DTYPES if base != "dim" for count in (1, 2, 3, 4)] + ["dim3"]
    members = "".join(f"{name} {name}_;" for name in names)
    kernel = kj.inline(f"struct All {{ {members} }}; __global__ void k(All all) {{}}", "cuda").kernel()
    binary, entry = kernel._program.resolve(None, True)
    for field in queries.layout(kernel._program, binary, entry, entry.signature.types[0]).members:
        known = vector_types.layout_of(field.type)
        assert [(each.name, each.offset, each.type.dtype) for each in known.members] == [
            (each.name, each.offset, each.type.dtype) for each in field.members
        ]
