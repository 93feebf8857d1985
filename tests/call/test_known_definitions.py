"""The types of returned structs, ctypes pointers, bit-fields and handles are compared with what a function takes."""

import ctypes

import pytest

import kilnjit as kj

SOURCE = """
#include <vector>
struct Size { int w, h; };
struct Point { float x, y; };
struct Point3 : Point { float z; };
struct Holder { Point p; };
Size size() { return {3, 4}; }
Point point() { return {1.5f, 2}; }
Point3 point3() { return {{1.5f, 2}, 3}; }
float by_value(Point p) { return p.x; }
float by_pointer(const Point* p) { return p->x; }
float in_field(Holder h) { return h.p.x; }
float in_vector(std::vector<Point> v) { return v[0].x; }
struct View { const float* p; int n; };
float first(View v) { return v.p[0]; }
float rows(const float** p) { return p[0][0]; }
struct Bits { unsigned a : 4, b : 12; };
int a_of(Bits s) { return s.a; }
"""
WAYS = {"by_value": lambda x: x, "by_pointer": lambda x: x, "in_field": lambda x: {"p": x}, "in_vector": lambda x: [x]}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


def structure(*fields):
    return type("Given", (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("name", WAYS)
def test_a_returned_struct_is_refused_for_another(lib, name):
    assert lib[name](WAYS[name](lib.point())) == 1.5
    with pytest.raises(kj.ArgumentError, match=r"but got a Size.*float32 x.*int32 w.*bytes\(x\)"):
        lib[name](WAYS[name](lib.size()))
    assert lib[name](WAYS[name](bytes(lib.size()))) < 1e-40


def test_a_returned_struct_passes_as_its_base(lib):
    assert lib.by_pointer(lib.point3()) == 1.5


def test_a_returned_struct_passes_to_another_library_with_the_same_fields(lib):
    assert kj.inline("struct Point { float x, y; }; float y(Point p) { return p.y; }").y(lib.point()) == 2


def test_a_ctypes_pointer_field_must_point_to_the_same_numbers(lib):
    def view(element):
        return structure(("p", ctypes.POINTER(element)), ("n", ctypes.c_int))((element * 1)(1.5), 1)

    assert lib.first(view(ctypes.c_float)) == 1.5
    with pytest.raises(kj.ArgumentError, match="they have a pointer to float64 in 'p'"):
        lib.first(view(ctypes.c_double))


@pytest.mark.parametrize("wrap", [lambda p: (type(p) * 1)(p), ctypes.byref, ctypes.pointer])
def test_ctypes_rows_must_have_the_same_numbers(lib, wrap):
    assert lib.rows(wrap(ctypes.pointer(ctypes.c_float(1.5)))) == 1.5
    with pytest.raises(kj.ArgumentError, match="but got pointers to float64"):
        lib.rows(wrap(ctypes.pointer(ctypes.c_double(1.5))))


def test_ctypes_bit_fields_must_have_the_same_bits(lib):
    a, b = ("a", ctypes.c_uint, 4), ("b", ctypes.c_uint, 12)
    assert lib.a_of(structure(a, b)(a=3, b=100)) == 3
    with pytest.raises(kj.ArgumentError, match="'a' has bits 0 to 3, and theirs has bits 12 to 15"):
        lib.a_of(structure(b, a)(a=3, b=100))


NODES = "struct Node { float a; int b; };", "struct Node { int b; float a; };"
F, G = "virtual int f() { return 1; }", "virtual int g() { return 2; }"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        [f"{node} struct Tree {{ Tree* next; Node* root; }};" for node in NODES],
        [f"{node} struct Tree {{ std::vector<Node> nodes; }};" for node in NODES],
        [f"struct Tree {{ {F} {G} }};", f"struct Tree {{ {G} {F} }};"],
    ],
    ids=["pointer", "vector", "virtual"],
)
def test_a_handle_is_compared_with_all_that_it_leads_to(one, other):
    use = "#include <vector>\n%s int use(Tree* tree) { return 1; }"
    make = "#include <vector>\n%s Tree* make() { static Tree tree; return &tree; }"
    handle = kj.inline(make % one).make()
    assert kj.inline(use % one).use(handle) == 1
    with pytest.raises(kj.ArgumentError, match="another library's Tree"):
        kj.inline(use % other).use(handle)
