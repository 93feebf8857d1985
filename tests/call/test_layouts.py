"""Types that are hard for the compiler to describe: hidden, overlapping, deep or large ones."""

import cProfile
import pstats
import struct

import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS, needs_clang

HIDDEN = """
enum shade { light, dark };
void shade();
enum class tone : char { low, high };
extern int tone;
struct span { int from, to = 9; };
void span();
union cell { int whole; float real; };
extern int cell;
namespace geo { class point { public: int x, y; }; void point(); }
struct Outer { struct inner { int value; } inner; };
"""


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_type_whose_name_is_hidden_is_described(compiler):
    functions = """
        #include <sys/stat.h>
        #include <vector>
        int pick(enum shade a, enum tone b) { return 10 * a + int(b); }
        int length(const struct span* given) { return given->to - given->from; }
        struct span whole() { return {1, 2}; }
        float real(const union cell& given) { return given.real; }
        int second(class geo::point given) { return given.y; }
        int nested(struct Outer::inner given) { return given.value; }
        struct stat status() { struct stat made = {}; made.st_size = 7; return made; }
        std::vector<struct span> spans() { return {{3, 4}}; }
        int called(int (*callback)(enum shade), int (*other)(enum shade)) { return callback(dark); }
    """
    lib = kj.inline(HIDDEN + functions, compiler=compiler)
    assert lib.pick("dark", "high") == 11
    assert (lib.length({"from": 2}), lib.whole().to, lib.real({"real": 1.5})) == (7, 2, 1.5)
    assert (lib.second((1, 2)), lib.nested({"value": 3}), lib.status().st_size, lib.spans()[0].to) == (2, 3, 7, 4)
    assert lib.called(lambda shade: shade + 1, None) == 2


def test_a_kernels_type_whose_name_is_hidden_is_described(driver):
    kernel = kj.inline(HIDDEN + "__global__ void k(enum shade a, struct span b) {}", "cuda", compiler="nvrtc").kernel()
    kernel("dark", {"from": 2}, grid=1, block=1)
    assert driver.launch()["arguments"] == [struct.pack("i", 1), struct.pack("ii", 2, 9)]


OVERLAPPING = """
struct Empty {};
struct Padded { int a = 1; char b = 2; };
struct S { int x; [[no_unique_address]] Empty tag; [[no_unique_address]] Padded padded; char last; };
"""


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_fields_with_no_unique_address_are_no_union(compiler):
    functions = """
        int digits(S s) { return 1000 * s.x + 100 * s.padded.a + 10 * s.padded.b + s.last; }
        S made() { return {5, {}, {6, 7}, 8}; }
        void bump(S& s) { ++s.last; }
    """
    lib = kj.inline(OVERLAPPING + functions, compiler=compiler, std=20)
    assert lib.digits({"x": 3, "last": 4}) == 3124
    assert lib.digits((3, (), (5, 6), 4)) == 3564
    made = lib.made()
    assert lib.digits({"x": 3, "tag": made.tag, "padded": made.padded, "last": 4}) == 3674
    given = {"x": 3, "last": 4}
    lib.bump(given)
    assert given == {"x": 3, "last": 5}


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_kernel_takes_fields_with_no_unique_address(compiler, driver):
    kernel = kj.inline(OVERLAPPING + "__global__ void k(S s) {}", "cuda", compiler=compiler, std=20).kernel()
    kernel({"x": 3, "tag": {}, "padded": {"a": 5}, "last": 4}, grid=1, block=1)
    assert struct.unpack_from("iibb", *driver.launch()["arguments"]) == (3, 5, 2, 4)


@pytest.mark.parametrize(
    ("compiler", "flag"),
    [
        *(("g++", f"-femit-struct-debug-{level}") for level in ("baseonly", "reduced", "detailed=none")),
        *(("g++", flag) for flag in ("-gtoggle", "-g0", "-gz", "-gsplit-dwarf")),
        *(pytest.param("clang++", flag, marks=needs_clang) for flag in ("-gline-tables-only", "-flimit-debug-info")),
    ],
)
def test_flags_about_debug_information_leave_layouts_whole(compiler, flag):
    source = "template <class T> struct In { T b; }; struct S { int a; In<int> in; }; int f(S s) { return s.in.b; }"
    assert kj.inline(source, compiler=compiler, flags=[flag]).f({"a": 1, "in": {"b": 2}}) == 2


def nested(depth):
    structs = "".join(f"struct S{level} {{ S{level - 1} inner; }};" for level in range(2, depth + 1))
    functions = f"int f(S{depth} s) {{ return *(int*)&s; }} S{depth} made() {{ return {{}}; }}"
    value = (7,)
    for _ in range(depth - 1):
        value = (value,)
    return kj.inline(f"struct S1 {{ int value; }}; {structs} {functions}"), value


def test_structs_may_be_nested_100_deep():
    lib, value = nested(100)
    assert lib.f(value) == 7


def test_deeper_structs_are_refused():
    lib, value = nested(400)
    with pytest.raises(kj.ArgumentError, match="nested more than 100 deep"):
        lib.f(value)
    with pytest.raises(kj.Error, match="nested more than 100 deep"):
        _ = lib.made().inner
    assert lib.f(struct.pack("i", 7)) == 7


def test_a_struct_may_point_to_a_function_that_takes_it():
    assert kj.inline("struct S { int a; void (*visit)(S); }; int f(S s) { return s.a; }").f((3, None)) == 3


def calls_for(count, member):
    """Count Python's function calls for the first use of a struct in every way."""
    fields = "".join(member.replace("#", str(index)) for index in range(count))
    lib = kj.inline(f"struct S {{ {fields} }}; S f(S s) {{ return s; }} void g(S& s) {{ ++s.a0; }}")
    given = {f"a{index}": index for index in range(count)}
    with cProfile.Profile() as profile:
        result = lib.f(tuple(given.values()))
        lib.g(given)
        assert [getattr(result, name) for name in given] == list(range(count))
    assert given["a0"] == 1
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("member", ["int a#;", "int a# = 0;", "union { int a#; float b#; };"])
def test_the_work_for_a_struct_is_linear_in_its_fields(member):
    calls_for(2, member)
    assert calls_for(300, member) < 12 * calls_for(30, member)
