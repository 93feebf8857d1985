"""Names, array bounds and defaults come only from a declaration that the compiler has confirmed."""

import struct

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, HOST_COMPILERS, write

JOIN = "#define JOIN(a, b) a##b\n"
DECOY = "RESULT minus(int right, int left) { BODY; }\n"
PASTED = "RESULT JOIN(mi, nus)(int left, int right) { BODY; }\n"
REAL = "RESULT minus(int left, int right) { BODY; }\n"

HIDDEN = {
    "namespace": f"{JOIN}namespace old {{ {DECOY} }}\n{PASTED}",
    "anonymous namespace": f"{JOIN}namespace {{ {DECOY} }}\n{PASTED}",
    "namespace from a macro": f"{JOIN}#define OPEN namespace old {{\nOPEN\nconst int unused = 0;\n{DECOY}}}\n{PASTED}",
    "macro defined later": f"{JOIN}#ifdef LATE\n{DECOY}#else\n{PASTED}#endif\n#define LATE",
    "macro defined earlier": f"{JOIN}#define EARLY\n#ifndef EARLY\n{DECOY}#else\n{PASTED}#endif",
    "names are macros": f"#define right left_\n#define left right_\n{DECOY}#undef left\n#undef right\n",
    "parameters from a macro": "#define BOTH int left, int right\nRESULT minus(BOTH) { BODY; }",
    "branches that disagree": f"#define NEW 1\n#if !NEW\n{DECOY}#else\n{REAL}#endif\n#undef NEW",
}
VISIBLE = {
    "branch": f"#ifdef OLD\n{DECOY}#else\n{REAL}#endif",
    "branch on an earlier macro": f"#define NEW 1\n#if !NEW\n{DECOY}#else\n{REAL}#endif",
    "anonymous namespace": f"{JOIN}const int JOIN(un, used) = 0;\nnamespace {{ {REAL} }}",
    "type from a macro that is gone": "#define T int\nRESULT minus(T left, T right) { BODY; }\n#undef T",
    "attribute": "RESULT minus([[maybe_unused]] int left, int right __attribute__((unused))) { BODY; }",
}


def on_host(source):
    return source.replace("RESULT", "int").replace("BODY", "return left - right")


def as_kernel(source):
    return source.replace("RESULT", "__global__ void").replace("BODY", "")


def names_of(function):
    return [parameter.name for parameter in function.compile().signature.parameters]


def true_names(case):
    return ["left_", "right_"] if case == "names are macros" else ["left", "right"]


def extents_of(function):
    _, entry = function._program.resolve(function._name, function._on_device)
    return [type.extent for type in entry.signature.types]


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("case", HIDDEN)
def test_a_host_function_that_macros_hide_has_its_true_names(compiler, case):
    assert names_of(kj.inline(on_host(HIDDEN[case]), compiler=compiler).minus) == true_names(case)


@pytest.mark.parametrize("case", [case for case in HIDDEN if "namespace" not in case and "from" not in case])
def test_a_c_function_that_macros_hide_has_its_true_names(case):
    assert names_of(kj.inline(on_host(HIDDEN[case]), "c").minus) == true_names(case)


@pytest.mark.parametrize("case", HIDDEN)
def test_nvrtc_gives_a_kernel_that_macros_hide_its_true_names(case):
    kernel = kj.inline(as_kernel(HIDDEN[case]), "cuda", compiler="nvrtc", arch=90).kernel("minus")
    assert names_of(kernel) == true_names(case)


@pytest.mark.parametrize("case", ["namespace", "macro defined later"])
def test_nvcc_gives_a_kernel_that_macros_hide_its_true_names(case):
    kernel = kj.inline(as_kernel(HIDDEN[case]), "cuda", compiler="nvcc", arch=90).kernel("minus")
    assert names_of(kernel) == true_names(case)


def test_a_host_function_of_a_cuda_source_is_named_as_the_host_sees_it():
    source = on_host(f"{JOIN}#ifdef __CUDA_ARCH__\n{DECOY}#else\n{PASTED}#endif")
    assert names_of(kj.inline(source, "cuda", arch=90).minus) == ["left", "right"]


@pytest.mark.parametrize("case", VISIBLE)
def test_a_kernel_whose_declaration_is_visible_has_its_names(case):
    kernel = kj.inline(as_kernel(VISIBLE[case]), "cuda", compiler="nvrtc", arch=90).kernel("minus")
    assert names_of(kernel) == ["left", "right"]


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_macros_among_a_kernels_qualifiers_leave_it_its_names(compiler):
    source = """
        #define CONSTANT __grid_constant__
        #define RESTRICT __restrict__
        #define SPACE flash
        struct Params { int n; };
        namespace SPACE {
        template <class T, int N = 4> __global__ void __launch_bounds__(N) k(CONSTANT const Params p, T* RESTRICT x) {}
        }
    """
    assert names_of(kj.inline(source, "cuda", compiler=compiler, arch=90).kernel("flash::k")["float"]) == ["p", "x"]


def test_a_header_that_is_included_in_a_namespace_names_no_other_function(project):
    files = {"f.cpp": on_host(f'{JOIN}namespace old {{\n#include "old.h"\n}}\n{PASTED}'), "old.h": on_host(DECOY)}
    assert kj.load(write(project, files)).minus(left=5, right=3) == 2


def test_a_header_that_is_not_read_names_no_function(project):
    files = {"k.cu": as_kernel(f'{JOIN}#ifdef OLD\n#include "old.h"\n#endif\n{PASTED}'), "old.h": as_kernel(DECOY)}
    kernel = kj.load(write(project, files), compiler="nvrtc", arch=90).kernel("minus")
    assert names_of(kernel) == ["left", "right"]


def test_a_distant_header_gives_a_kernel_its_names_and_defaults(project, driver):
    files = {"k.cu": '#include "h0.h"', **{f"h{depth}.h": f'#include "h{depth + 1}.h"' for depth in range(40)}}
    files["h40.h"] = "template <int N> __global__ void k(int first, int second = N) {}"
    kj.load(write(project, files), compiler="nvrtc").kernel("k")[7](first=1, grid=1, block=1)
    assert driver.launch()["arguments"] == [struct.pack("i", 1), struct.pack("i", 7)]


def test_names_take_no_further_compile(spy):
    assert kj.inline(on_host(f"#ifndef OLD\n{REAL}#endif")).minus(right=3, left=5) == 2
    assert spy.compiles() == 1


ARRAYS = {
    "float x[8]": 8,
    "const float x[COUNT]": 6,
    "float x[kCount * 2]": 10,
    "float x[3][4]": 12,
    "float x[][4]": 4,
    "float (*x)[8]": 8,
    "Row x": 5,
    "Row x[2]": 10,
    "const Row* x": 5,
    "Open x": 0,
    "struct Pair x[3]": 3,
    "float* x[2]": 2,
    "float x[]": 0,
    "float* x": 0,
}
PRELUDE = """
#define COUNT 6
enum { kCount = 5 };
typedef float Row[5];
typedef float Open[];
struct Pair { int a, b; };
"""


def check_extents(arrays, lang, get, qualifier="", **options):
    functions = "\n".join(f"{qualifier} void f{index}({text}) {{}}" for index, text in enumerate(arrays))
    lib = kj.inline(PRELUDE + functions, lang, **options)
    found = {text: extents_of(get(lib, f"f{index}"))[-1] for index, text in enumerate(arrays)}
    assert found == arrays


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_an_array_parameter_has_its_extent_in_cpp(compiler):
    arrays = {**ARRAYS, "float (&x)[8]": 8, "const float (&x)[2][3]": 6}
    check_extents(arrays, "c++", getattr, compiler=compiler)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_an_array_parameter_has_its_extent_in_c(compiler):
    arrays = {**ARRAYS, "float x[static 8]": 8, "float x[const restrict 3]": 3, "int kCount, float x[kCount]": 0}
    check_extents(arrays, "c", getattr, compiler=compiler, flags=["-Wall", "-pedantic", "-Wno-unused"])


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_kernels_array_parameter_has_its_extent(compiler):
    check_extents(ARRAYS, "cuda", kj.Library.kernel, "__global__", compiler=compiler, arch=90)


def test_an_extent_may_be_a_template_argument():
    assert extents_of(kj.inline("template <class T, int N> void f(T x[N + 1]) {}").f[np.float64, 6]) == [7]


def test_an_extent_is_the_one_that_the_function_was_compiled_with():
    assert extents_of(kj.inline("#define N 2\nvoid f(float x[N]) {}\n#undef N\n#define N 9").f) == [2]


def test_a_prototype_may_give_the_extent():
    assert extents_of(kj.inline("void f(float x[4]);\nvoid f(float* x) {}").f) == [4]


def test_references_to_arrays_and_fixed_spans_take_arrays():
    lib = kj.inline(
        """
        #include <span>
        float last(const float (&x)[3]) { return x[2]; }
        float back(std::span<const float, 3> x) { return x.back(); }
        """,
        std=20,
    )
    x = np.float32([1, 2, 3])
    assert (lib.last(x), lib.back(x)) == (3, 3)
    assert extents_of(lib.back) == [3]


def test_a_c_pointer_to_a_struct_is_checked_for_alignment_unless_the_struct_is_opaque():
    lib = kj.inline(
        """
        struct Opaque;
        typedef struct { double value; } Boxed;
        int opaque(struct Opaque* given) { return 1; }
        double boxed(const Boxed* given) { return given->value; }
        """,
        "c",
    )
    assert lib.opaque(given=kj.pointer(9)) == 1
    with pytest.raises(kj.ArgumentError, match="a multiple of 8"):
        lib.boxed(kj.pointer(9))


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_c_parameters_may_have_attributes_conditions_and_variable_bounds(compiler):
    source = """
        int marked(int a __attribute__((unused)), __attribute__((unused)) int b) { return b; }
        int optional(int a,
        #ifdef DEBUG
                     int level,
        #endif
                     int b) { return a - b; }
        float corner(int rows, int cols, const float m[rows][cols]) { return m[rows - 1][cols - 1]; }
    """
    lib = kj.inline(source, "c", compiler=compiler)
    assert (lib.marked(b=2, a=1), lib.optional(b=3, a=5)) == (2, 2)
    assert lib.corner(2, 3, m=np.arange(6, dtype="float32")) == 5


DEFAULTS = {
    "a macro that is undefined later": "#define STEP 1\nint f(int n = STEP) { return n; }\n#undef STEP\n#define STEP 2",
    "a macro within a macro": "#define A B\n#define B 1\nint f(int n = A) { return n; }\n#undef B\n#define B 2",
    "a constant that becomes a macro": "constexpr int N = 1;\nint f(int n = N) { return n; }\n#define N 2",
    "the line": "int f(int n = __LINE__) { return n; }",
    "a branch": "#ifdef BIG\nint f(int n = 100);\n#else\nint f(int n = 1);\n#endif\nint f(int n) { return n; }",
    "a branch on a later macro": "#ifdef L\nint f(int n = 2);\n#else\nint f(int n = 1);\n#endif\nint f(int n) { return n; }\n#define L",
    "a namesake": f"{JOIN}namespace {{ int ff(int n = 2) {{ return n; }} }}\nint JOIN(f, )(int n = 1) {{ return n; }}",
}


@pytest.mark.parametrize("case", DEFAULTS)
def test_a_default_has_the_value_that_it_had_at_its_place(case):
    assert kj.inline(DEFAULTS[case]).f() == 1


@pytest.mark.parametrize(
    "later",
    [
        "using other::kDepth;",
        "constexpr int kFirst = 0, kDepth = 2;",
        "enum : int { kDepth = 2 };",
        "constexpr int kDepth(2);",
        "constexpr int JOIN(kDe, pth) = 2;",
        "DECLARE(kDepth)",
    ],
)
def test_a_default_whose_name_is_hidden_later_is_not_applied(later):
    source = f"""{JOIN}#define DECLARE(name) constexpr int name = 2;
        constexpr int kDepth = 1;
        namespace other {{ constexpr int kDepth = 2; }}
        namespace inner {{ int f(int n = kDepth) {{ return n; }} {later} }}
    """
    with pytest.raises(kj.ArgumentError, match="argument 'n' is missing"):
        kj.inline(source)["inner::f"]()


def test_a_prototype_that_was_left_out_gives_no_default():
    source = "#ifdef LATE\nint f(int n = 2);\n#endif\nint f(int n) { return n; }\n#define LATE"
    with pytest.raises(kj.ArgumentError, match="argument 'n' is missing"):
        kj.inline(source).f()


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_definition_names_the_parameters_of_a_template_whose_prototype_has_the_defaults(compiler):
    source = """
        template <class U, int M = sizeof(U)> int f(U*, int);
        template <class T, int N> int f(T* x, int n) { return N + n; }
    """
    assert kj.inline(source, compiler=compiler).f[np.float64](n=1, x=np.zeros(1)) == 9


def test_a_type_is_not_deduced_from_a_declaration_that_was_left_out():
    source = f"""{JOIN}
        #ifdef OLD
        template <class T> int size(T* x) {{ return sizeof(T); }}
        #else
        template <class Result> int JOIN(si, ze)(void* x) {{ return sizeof(Result); }}
        #endif
    """
    with pytest.raises(kj.ArgumentError, match=r"does not confirm that it has a parameter of the type T\*"):
        kj.inline(source).size(np.zeros(1))


def test_dtypes_cannot_name_a_parameter_whose_name_is_not_confirmed():
    source = "template <int N> void f(void* x) {}\ntemplate <> void f<2>(void* y) {}"
    with pytest.raises(kj.ArgumentError, match="does not confirm the parameter names of f"):
        kj.inline(source, dtypes={"x": "float32"}).f[2](None)


def test_a_template_kernel_from_a_macro_has_its_names_where_its_parameters_have_any():
    source = """
        #define MAKE(name) template <class T> __global__ void name##_kernel(T* x, int, float scale) { x[0] = scale; }
        MAKE(fill)
    """
    kernel = kj.inline(source, "cuda", compiler="nvrtc", arch=90).kernel("fill_kernel")["float"]
    assert names_of(kernel) == ["x", None, "scale"]


def test_only_the_spelling_of_the_function_that_was_built_makes_a_float2_complex():
    source = """
        struct float2 { float x, y; };
        typedef float2 cuComplex;
        #ifdef COMPLEX
        float first(const cuComplex* z) { return z->x; }
        #else
        float first(const float2* z) { return z->x; }
        #endif
    """
    assert kj.inline(source).first(np.float32([3, 4])) == 3
    with pytest.raises(kj.ArgumentError, match="needs complex64"):
        kj.inline(source, defines={"COMPLEX": 1}).first(np.float32([3, 4]))


def test_the_parameters_before_a_pack_have_their_names(spy):
    f = kj.inline("template <class... Rest> int f(int first, Rest... rest) { return first; }").f["int", "int"]
    assert names_of(f) == ["first", None, None]
    assert spy.compiles() == 1


def test_a_static_member_that_is_defined_outside_its_class_has_its_names():
    source = "struct S { using Own = int; static int f(Own a, int b); }; int S::f(Own a, int b) { return a - b; }"
    assert kj.inline(source)["S::f"](b=1, a=3) == 2
