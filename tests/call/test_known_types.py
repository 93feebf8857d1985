"""Where both an array's type and a parameter's are known, they are compared."""

import ctypes
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit import _core
from tests.fakes.cuda import on_device
from tests.helpers import run

SOURCE = """
#include <kilnjit/tensor.h>
#include <array>
#include <complex>
#include <span>
#include <vector>
struct Item { char tag; double weight; };
struct Holder { Item item; Item pair[2]; const Item* items; };
double by_value(Item x) { return x.weight; }
double by_reference(Item& x) { return x.weight; }
double by_pointer(const Item* x) { return x->weight; }
double by_span(std::span<const Item> x) { return x[0].weight; }
double by_vector(std::vector<Item> x) { return x[0].weight; }
double by_tensor(kilnjit::Tensor<const Item, 1> x) { return x(0).weight; }
double held(Holder x) { return x.item.weight + x.pair[1].weight + (x.items ? x.items->weight : 0); }

struct Point { float x, y, z; };
struct alignas(16) Padded { float x, y, z; };
struct Segment { Point from, to; };
struct Wave { std::complex<float> value; float phases[2]; };
union Either { double real; int halves[2]; };
enum Color { red, green };
struct Mixed { Color color; bool flag; char name[3]; unsigned low : 4, high : 12; short pad; void* address; Either u; };
struct Message { int length; float data[]; };
struct Raw { unsigned char bytes[16]; };
float point(const Point* x) { return x[1].x; }
float padded(const Padded* x) { return x[1].x; }
float segment(const Segment* x) { return x->to.y; }
float wave(const Wave* x) { return x->phases[0]; }
int either(const Either* x) { return x->halves[1]; }
int mixed(const Mixed* x) { return x->color; }
float message(const Message* x) { return x->data[1]; }
int raw(const Raw* x) { return 1; }

struct Block { float values[8]; };
void block(Block* x) { if (x) x->values[7] = 1; }
void std_array(std::array<float, 8>* x) { (*x)[7] = 1; }
struct Blocks { Block* first; };
void block_field(Blocks x) { x.first->values[7] = 1; }
void bounded(float x[6]) { x[5] = 1; }
void reference(float (&x)[6]) { x[5] = 1; }
void rows(float (*x)[6]) { x[0][5] = 1; }
void fixed_span(std::span<float, 6> x) { x[5] = 1; }
void points(Point x[2]) { x[1].z = 1; }
bool is_null(Block* x) { return !x; }
"""
ITEM = np.dtype([("tag", "i1"), ("weight", "f8")], align=True)
WRONG_ITEMS = {
    "packed": np.dtype([("tag", "i1"), ("weight", "f8")]),
    "reordered": np.dtype([("weight", "f8"), ("tag", "i1")], align=True),
    "another type": np.dtype([("tag", "i1"), ("weight", "i8")], align=True),
    "narrower": np.dtype({"names": ["tag", "weight"], "formats": ["i1", "f4"], "offsets": [0, 8], "itemsize": 16}),
    "byte-swapped": np.dtype([("tag", "i1"), ("weight", ">f8")], align=True),
    "missing field": np.dtype({"names": ["tag"], "formats": ["i1"], "itemsize": 16}),
}
EMPTY_HOLDER = {"item": (0, 0), "pair": [(0, 0), (0, 0)], "items": None}
WAYS = {
    "value": lambda lib, x: lib.by_value(x[0]),
    "reference": lambda lib, x: lib.by_reference(x),
    "pointer": lambda lib, x: lib.by_pointer(x),
    "memoryview": lambda lib, x: lib.by_pointer(memoryview(x)),
    "step": lambda lib, x: lib.by_pointer.bind(x)(),
    "operator": lambda lib, x: kj.op(lib.by_pointer, "x[n]")(x),
    "span": lambda lib, x: lib.by_span(x),
    "vector": lambda lib, x: lib.by_vector(x),
    "element": lambda lib, x: lib.by_vector([x[0]]),
    "Tensor": lambda lib, x: lib.by_tensor(x),
    "field": lambda lib, x: lib.held({**EMPTY_HOLDER, "item": x[0]}),
    "array field": lambda lib, x: lib.held({**EMPTY_HOLDER, "pair": x}),
    "pointer field": lambda lib, x: lib.held({**EMPTY_HOLDER, "items": x}),
}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, std=20)


def structure(*fields, **attributes):
    return type("Mine", (ctypes.Structure,), {"_fields_": fields, **attributes})


@pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)
def test_records_pass_only_with_the_structs_layout(lib, call):
    assert call(lib, np.ones(2, ITEM)) == 1
    for dtype in WRONG_ITEMS.values():
        with pytest.raises(kj.ArgumentError, match=r"(?s)Item.*'tag'"):
            call(lib, np.ones(2, dtype))


def test_the_names_of_fields_matter_only_where_their_order_differs(lib):
    assert lib.point(np.ones(2, [("a", "f4"), ("b", "f4"), ("c", "f4")])) == 1
    assert lib.point(np.ones(2, [("position", "f4", 3)])) == 1
    with pytest.raises(kj.ArgumentError, match="'x' is at byte 0, and theirs is at byte 4"):
        lib.point(np.ones(2, [("y", "f4"), ("x", "f4"), ("z", "f4")]))
    point = [("x", "f4"), ("y", "f4"), ("z", "f4")]
    assert lib.segment(np.ones(1, [("from", point), ("to", point)])) == 1
    with pytest.raises(kj.ArgumentError, match=r"'from\.x' is at byte 0"):
        lib.segment(np.ones(1, [("to", point), ("from", point)]))


@pytest.mark.parametrize("wrap", [lambda x: x, ctypes.byref, ctypes.pointer, lambda x: (type(x) * 1)(x)])
def test_a_ctypes_structure_is_compared_too(lib, wrap):
    assert lib.by_pointer(wrap(structure(("tag", ctypes.c_char), ("weight", ctypes.c_double))(b"a", 2))) == 2
    with pytest.raises(kj.ArgumentError, match=r"const Item\*, but got the ctypes structure Mine.*int64"):
        lib.by_pointer(wrap(structure(("tag", ctypes.c_char), ("weight", ctypes.c_long))()))


def test_enums_flags_text_bit_fields_addresses_and_unions_take_what_stands_for_them(lib):
    fields = [("color", "i4"), ("flag", "u1"), ("name", "S3"), ("bits", "u2"), ("pad", "i2"), ("address", "u8")]
    assert lib.mixed(np.ones(1, np.dtype([*fields, ("u", "f8")], align=True))) == 1
    c = ctypes
    mine = structure(
        *[("color", c.c_uint), ("flag", c.c_bool), ("name", c.c_char * 3), ("low", c.c_ushort, 4)],
        *[("high", c.c_ushort, 12), ("pad", c.c_short), ("address", c.POINTER(c.c_int)), ("u", c.c_int * 2)],
    )
    assert lib.mixed(mine(1)) == 1
    assert lib.message(structure(("length", c.c_int), ("data", c.c_float * 2))(2, (3, 4))) == 4


def test_numbers_pass_for_a_struct_that_is_made_of_them(lib):
    rows = np.arange(12, dtype="float32").reshape(4, 3)
    assert [lib.point(rows), lib.point(torch.from_numpy(rows)), lib.segment(rows)] == [3, 3, 4]
    assert [lib.wave(rows), lib.wave(rows.ravel().view("complex64"))] == [2, 2]
    assert lib.either(np.int32([1, 2])) == 2
    assert lib.raw(np.ones(2)) == 1


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("point", np.ones((4, 3))),
        ("point", torch.ones(4, 3, dtype=torch.int32)),
        ("point", (ctypes.c_double * 6)()),
        ("by_pointer", np.ones(4)),
        ("by_value", (ctypes.c_double * 2)()),
        ("by_span", np.ones(4)),
        ("either", np.ones(2, "float32")),
    ],
)
def test_other_numbers_are_refused(lib, name, x):
    with pytest.raises(kj.ArgumentError, match=r"is a .*(Point|Item|Either).*, but got (float|int)\d+ elements"):
        lib[name](x)


def test_an_array_that_xla_will_pass_can_be_compared_beforehand(lib):
    step = lib.point.bind(_core.DEFERRED)
    step._check_deferred(0, "float32", 4, (4, 3))
    with pytest.raises(kj.ArgumentError, match=r"const Point\*, but got int32 elements"):
        step._check_deferred(0, "int32", 4, (4, 3))


def test_rows_must_include_a_structs_padding(lib):
    assert lib.padded(torch.arange(16.0).view(4, 4)) == 4
    with pytest.raises(kj.ArgumentError, match="16 bytes, but a row has 12"):
        lib.padded(torch.ones(4, 3))


def test_bytes_and_named_dtypes_are_not_compared(lib):
    items = np.ones(2, ITEM)
    assert [lib.by_pointer(items.view(dtype)) for dtype in ("uint8", "V16", "S16")] == [1, 1, 1]
    assert lib.by_value(items[0].tobytes()) == 1
    assert lib.by_pointer.with_options(dtypes={"x": "float64"})(np.float64([1, 2])) == 2


def test_a_warm_call_compares_in_no_python_code(lib):
    mine = structure(("tag", ctypes.c_char), ("weight", ctypes.c_double))()
    items, rows = np.ones(2, ITEM), torch.ones(4, 4)
    calls = [(lib.by_pointer, items), (lib.by_value, items[0]), (lib.by_pointer, mine), (lib.padded, rows)]
    calls.append((lib.point, rows))
    for function, x in calls:
        function(x)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name) if event == "call" else None)
    for function, x in calls:
        function(x)
    sys.setprofile(None)
    assert events == []


def test_a_struct_of_c_is_compared():
    source = "typedef struct { char tag; double weight; } Item; double first(const Item* x) { return x->weight; }"
    first = kj.inline(source, "c").first
    assert first(np.ones(2, ITEM)) == 1
    with pytest.raises(kj.ArgumentError, match="align=True"):
        first(np.ones(2, WRONG_ITEMS["packed"]))


def test_a_vector_that_c_names_by_a_typedef_is_compared():
    source = "typedef float Four __attribute__((vector_size(16))); float second(const Four* x) { return (*x)[1]; }"
    second = kj.inline(source, "c").second
    assert second(torch.arange(4.0)) == 1
    with pytest.raises(kj.ArgumentError, match=r"Four\*, but got int64 elements. It holds float32"):
        second(torch.arange(4))


def test_a_kernels_struct_is_compared(driver):
    kernel = kj.inline("struct Point { float x, y, z; }; __global__ void k(const Point* x) {}", "cuda").kernel()
    kernel(on_device(6), grid=1, block=1)
    with pytest.raises(kj.ArgumentError, match=r"const Point\*, but got float64"):
        kernel(on_device(6, "float64"), grid=1, block=1)


def test_sizes_are_still_compared_where_no_layout_may_be_compiled(cache):
    code = """
        import numpy as np
        f = kj.inline("struct Item { char tag; double weight; }; double f(const Item* x) { return x->weight; }").f
        f.compile()
        os.environ["KILNJIT_COMPILE"] = "forbid"
        fields = [("tag", "i1"), ("weight", "f8")]
        print(f(np.ones(2, np.dtype(fields, align=True))))
        try:
            f(np.ones(2, fields))
        except kj.ArgumentError as error:
            print("It has 16 bytes, and those have 9" in str(error))
    """
    assert run(code).split() == ["1.0", "True"]


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [("block", lambda x: x), ("block", kj.strided), ("std_array", None), ("block_field", lambda x: (x,))],
)
def test_an_array_shorter_than_one_pointee_is_refused(lib, make, name, wrap):
    memory = make(8, dtype=np.float32 if make is np.zeros else torch.float32)
    wrap = wrap or (lambda x: x)
    with pytest.raises(kj.ArgumentError, match=r"refers to 32 bytes, but got a float32 \w+ of 28 bytes"):
        lib[name](wrap(memory[:7]))
    assert memory[7] == 0
    lib[name](wrap(memory))
    assert memory[7] == 1


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("name", ["bounded", "reference", "rows", "fixed_span", "points"])
def test_an_array_shorter_than_its_declared_extent_is_refused(lib, make, name):
    memory = make(6, dtype=np.float32 if make is np.zeros else torch.float32)
    for short in (memory[:3], memory[:0]):
        with pytest.raises(kj.ArgumentError, match=r"refers to \d elements or 24 bytes"):
            lib[name](short)
    lib[name](memory)
    assert memory[5] == 1


def test_a_span_of_fixed_extent_takes_no_longer_array(lib):
    with pytest.raises(kj.ArgumentError, match=r"6 elements or 24 bytes, but got a float32 array of 28 bytes"):
        lib.fixed_span(np.zeros(7, "float32"))


def test_an_unknown_length_and_no_array_pass_for_a_pointer(lib):
    memory = (ctypes.c_float * 8)()
    lib.block(ctypes.cast(memory, ctypes.POINTER(ctypes.c_float)))
    lib.block(ctypes.byref(memory))
    assert memory[7] == 1
    assert [lib.is_null(None), lib.is_null(np.empty(0))] == [True, False]
    with pytest.raises(kj.ArgumentError, match="of 28 bytes"):
        lib.block(ctypes.byref(memory, 4))


CUDA_VECTORS = {
    "float4": ("float32", "complex64"),
    "double2": ("float64",),
    "int4": ("int32",),
    "uint2": ("uint32",),
    "uchar4": ("uint8",),
    "char2": ("int8",),
    "short4": ("int16",),
    "ushort2": ("uint16", "float16", ml_dtypes.bfloat16),
    "longlong2": ("int64",),
    "__half2": ("float16",),
    "__nv_bfloat162": (ml_dtypes.bfloat16,),
    "__nv_fp8x4_e4m3": (ml_dtypes.float8_e4m3fn,),
}
ALL_DTYPES = {dtype for dtypes in CUDA_VECTORS.values() for dtype in dtypes}


def accepted(function, dtypes):
    found = set()
    for dtype in dtypes:
        memory = torch.zeros(256, dtype=torch.uint8).numpy().view(dtype)  # torch aligns it to 64 bytes.
        try:
            function(memory)
            found.add(dtype)
        except kj.ArgumentError as error:
            assert f"but got {memory.dtype} elements" in str(error)
    return found


def test_a_pointer_to_cudas_vectors_takes_only_their_elements():
    source = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n"
    lib = kj.inline(source + "".join(f"void f{name}(const {name}* x) {{}}" for name in CUDA_VECTORS), "cuda", arch=90)
    for name, dtypes in CUDA_VECTORS.items():
        assert accepted(lib[f"f{name}"], ALL_DTYPES) == set(dtypes), name
    assert accepted(lib.ffloat4.with_options(dtypes={"x": "float16"}), ["float16"]) == {"float16"}
    with pytest.raises(kj.ArgumentError, match="refers to 16 bytes"):
        lib.ffloat4(torch.zeros(3))


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_pointer_to_the_compilers_vectors_takes_only_their_elements(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    elements = {"float": {"float32", "complex64"}, "unsigned char": {"uint8"}, "short": {"int16"}}
    elements["long long"] = {dtype for dtype in ALL_DTYPES if "int" in str(dtype)}  # This is how __m128i is declared.
    source = "".join(
        f"typedef {element} V{index} __attribute__((vector_size(16))); void f{index}(const V{index}* x) {{}}"
        for index, element in enumerate(elements)
    )
    lib = kj.inline(source)
    assert [accepted(lib[f"f{index}"], ALL_DTYPES) for index in range(len(elements))] == list(elements.values())


DLPACK = """
#include <cstdint>
#include <vector>
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void* data; DLDevice device; int32_t ndim; DLDataType dtype; int64_t* shape; int64_t* strides; uint64_t byte_offset;
} DLTensor;
struct DLManagedTensor { DLTensor dl_tensor; void* manager_ctx; void (*deleter)(DLManagedTensor*); };
"""
DESCRIBING = """
std::vector<long> by_pointer(const DLTensor* t) {
  std::vector<long> all = {long(t->data), t->device.device_type, t->device.device_id, t->dtype.code, t->dtype.bits};
  for (int axis = 0; axis < t->ndim; ++axis) all.insert(all.end(), {t->shape[axis], t->strides[axis]});
  return all;
}
std::vector<long> by_reference(const DLTensor& t) { return by_pointer(&t); }
std::vector<long> by_value(DLTensor t) { return by_pointer(&t); }
std::vector<long> writable(DLTensor* t) { return by_pointer(t); }
void managed(DLManagedTensor* t) {}
"""


@pytest.fixture(scope="module")
def describing():
    return kj.inline(DLPACK + DESCRIBING)


@pytest.mark.parametrize("name", ["by_pointer", "by_reference", "by_value", "writable"])
def test_a_dltensor_gets_the_arrays_description(describing, name):
    matrix, tensor = np.zeros((4, 6), "int16")[1:, ::2], torch.zeros(5)
    assert describing[name](matrix) == [matrix.ctypes.data, 1, 0, 0, 16, 3, 6, 3, 2]
    assert describing[name](tensor) == [tensor.data_ptr(), 1, 0, 2, 32, 5, 1]
    assert describing[name].bind(tensor)() == [tensor.data_ptr(), 1, 0, 2, 32, 5, 1]
    assert tensor._version == 2


def test_an_operator_describes_its_array_too(describing):
    x = torch.zeros(48, dtype=torch.uint8)
    assert kj.op(describing.by_pointer, "t[n]")(x) == [x.data_ptr(), 1, 0, 1, 8, 48, 1]


def test_a_dltensor_can_still_be_built_by_hand(describing):
    fields = {"data": None, "device": (1, 0), "ndim": 0, "dtype": (2, 32, 1), "shape": None, "strides": None}
    assert describing.by_pointer({**fields, "byte_offset": 0}) == [0, 1, 0, 2, 32]
    assert describing.by_value(bytes(48)) == [0] * 5


def test_only_a_const_dltensor_takes_a_read_only_array(describing):
    x = np.broadcast_to(np.ones(1), 3)
    assert describing.by_pointer(x)[-2:] == [3, 0]
    with pytest.raises(kj.ArgumentError, match="read-only"):
        describing.writable(x)


def test_a_managed_dltensor_and_a_kernels_are_refused(describing, driver):
    with pytest.raises(kj.ArgumentError, match=r"is a DLManagedTensor\*, but got a float64 array"):
        describing.managed(np.zeros(64))
    kernels = kj.inline(DLPACK + "__global__ void a(const DLTensor* t) {} __global__ void b(DLTensor t) {}", "cuda")
    for name in "ab":
        with pytest.raises(kj.ArgumentError, match="only for a DLTensor of a host function"):
            kernels.kernel(name)(on_device(64), grid=1, block=1)


def library_with(fields, lang="c++"):
    return kj.inline(
        f"""typedef struct State {{ {fields} }} State;
        State* make(void) {{ static State state; return &state; }}
        int use(const State* state) {{ return 1; }}""",
        lang,
    )


@pytest.mark.parametrize(
    "fields", ["int count; float gain; char more;", "float gain; int count;", "int count; int gain;", "int a; float b;"]
)
def test_a_handle_is_refused_by_another_librarys_struct_of_the_same_name(fields):
    handle = library_with("int count; float gain;").make()
    other = library_with(fields)
    with pytest.raises(kj.ArgumentError, match=r"this library's const State\*, but got another library's State\*"):
        other.use(handle)
    assert other.use(kj.pointer(handle)) == 1


@pytest.mark.parametrize("lang", ["c++", "c"])
def test_a_handle_passes_to_another_library_that_has_the_same_struct(lang):
    fields = "int count; float gains[2]; struct State* next; struct { char name[4]; } inner;"
    handle = library_with(fields).make()
    assert library_with(fields, lang).use(handle) == 1
    assert kj.inline("struct State; int use(State* state) { return 1; }").use(handle) == 1


def test_a_handle_needs_no_layout_within_its_own_library(spy):
    lib = library_with("int count;")
    handle = lib.make()
    assert spy.compiles() == 1
    assert lib.use(handle) == 1
    assert spy.compiles() == 0


@pytest.mark.parametrize(("one", "other"), [("int v;", "float v;"), ("std::vector<int> v;", "std::vector<float> v;")])
def test_a_handle_is_compared_also_in_a_field_and_if_it_owns_something(one, other):
    source = """#include <vector>
        struct Index { %s };
        struct Holder { Index* index; };
        Holder make() { static Index index; return {&index}; }
        int use(Holder holder) { return 1; }"""
    handle = kj.inline(source % one).make().index
    assert kj.inline(source % f"{one} ").use((handle,)) == 1
    with pytest.raises(kj.ArgumentError, match="another library's Index"):
        kj.inline(source % other).use((handle,))


def test_an_operator_compares_jaxs_arrays_with_its_struct():
    jax = pytest.importorskip("jax")
    source = "struct Point { float x, y, z; }; void second(const Point* x, float* y) { *y = x->y; }"
    second = kj.op(kj.inline(source).second, "x[n] -> y[]")
    with jax.default_device(jax.devices("cpu")[0]):
        assert second(jax.numpy.arange(3.0)) == 1
        with pytest.raises(kj.ArgumentError, match=r"const Point\*, but got int32 elements"):
            second(jax.numpy.arange(3))


def test_an_operator_makes_and_checks_arrays_for_integer_vectors():
    copy = kj.op(kj.inline("void f(const int4* x, int4* y) { *y = *x; }", "cuda", arch=90).f, "x[n] -> y[n]")
    assert copy(torch.arange(4, dtype=torch.int32)).tolist() == [0, 1, 2, 3]
    with pytest.raises(kj.ArgumentError, match=r"got int64 elements\. It is a const int4\*.*dtypes="):
        copy(torch.arange(4))


def test_a_call_with_a_dltensor_cannot_be_checked(describing):
    with pytest.raises(kj.CaptureError, match="is a DLTensor"):
        kj.check(describing.by_value, np.zeros(3))
