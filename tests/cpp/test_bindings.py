"""The compiler has the last word on which function a name means, what its parameters are called, and their types."""

import array
import ctypes
import subprocess

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, run, write

DEBUG_PARAMETER = "int sub(int b,\n#ifdef DEBUG\n int level,\n#endif\n int a) { return a - b; }\n"
REAL, DECOY = "int sub(int b, int a) { return a - b; }", "int sub(int a, int b) { return a - b; }"


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize(
    "other", ["int f(int& x) { return 2; }", "template <class T> int f(T&& x) { return 2; }", "int f(int& x) = delete;"]
)
def test_the_overload_that_was_named_is_the_one_that_runs(compiler, other):
    lib = kj.inline(f"{other}\nint f(const int& x) {{ return 1; }}", compiler=compiler)
    assert lib["f(const int&)"](5) == 1


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("lang", ["c", "c++"])
def test_a_function_with_a_built_in_name_is_the_users_own(compiler, lang):
    source = "int abs(int x) { return 42; }\ndouble fabs(double x) { return 43; }\nstatic inline int own(int x) { return x; }"
    lib = kj.inline(source if lang == "c" else f'extern "C" {{\n{source}\n}}', lang, compiler=compiler)
    assert (lib.abs(-1), lib.fabs(-1), lib.own(44)) == (42, 43, 44)


@pytest.mark.parametrize("options", [{}, {"lineinfo": True}, {"debug": True}])
def test_each_load_has_its_own_globals(options):
    assert [kj.inline("int next() { static int n; return ++n; }", **options).next() for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("int sub(float a, float b) { return a - b; }\n" + DEBUG_PARAMETER, "sub(int, int)"),
        ("typedef float T; int sub(T a, T b) { return a - b; }\n" + DEBUG_PARAMETER, "sub(int, int)"),
        (f"namespace v2 {{ {REAL} }}\n#ifdef OLD\n{DECOY}\n#else\nusing v2::sub;\n#endif", "sub"),
        (f"namespace v2 {{ {REAL} }}\n#ifdef OLD\n{DECOY}\n#else\nusing namespace v2;\n#endif", "sub"),
        (
            f"#define MAKE(f) int f(int b, int a) {{ return a - b; }}\n#ifdef OLD\n{DECOY}\n#else\nMAKE(sub)\n#endif",
            "sub",
        ),
        (f"#define MAKE {REAL}\nMAKE;\nnamespace unused {{ {DECOY} }}", "sub"),
        (f"#define NEW\n#ifndef NEW\n{DECOY}\n#else\n#define MAKE {REAL}\nMAKE\n#endif", "sub"),
        (f"{DECOY}\n{REAL.replace('sub', 'other')}\n#define sub other", "sub"),
        (f"#define MAKE {REAL}\nMAKE;\ntypedef long T; int sub(T a, T b) {{ return 0; }}", "sub(int, int)"),
        (f"namespace x::S {{ {DECOY} }} struct S {{ static {REAL} }};", "S::sub"),
        (f"namespace old::api {{ {DECOY} }} namespace v2 {{ {REAL} }} namespace api = v2;", "api::sub"),
        (f"#define MAKE(x) int s##x(long b, long a) {{ return a - b; }}\nMAKE(ub)\n{DECOY}", "sub(long, long)"),
    ],
)
def test_names_are_never_those_of_another_function(source, name):
    function = kj.inline(source)[name]
    assert function(3, 5) == 2
    assert [parameter.name for parameter in function.compile().signature.parameters] in (["b", "a"], [None, None])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (f"int sub(int x, int y);\n{REAL}", "sub"),
        (f"namespace unused {{ {DECOY} }}\n{REAL}", "sub"),
        (f"#ifndef GUARD\n#define GUARD\n{REAL}\n#endif", "sub"),
        (f"#ifndef OTHER_VENDOR\n{REAL}\n#endif\n#define CALL(x) sub(x, x)", "sub"),
        (f"int sub(float a, float b) {{ return 0; }}\n{REAL}", "sub(int, int)"),
        (f"template <class T> {REAL}\n#define USE(T) template int sub<T>(int, int);\nUSE(char)", "sub<int>"),
    ],
)
def test_names_are_known_where_there_is_no_doubt(source, name):
    assert kj.inline(source)[name](a=5, b=3) == 2


@pytest.mark.parametrize("lang", ["c", "c++"])
@pytest.mark.parametrize(("flag", "value"), [("-funsigned-char", 200), ("-fsigned-char", -56)])
def test_char_has_the_sign_that_the_compiler_gives_it(lang, flag, value):
    assert kj.inline("char same(char c) { return c; }", lang, flags=[flag]).same(value) == value


def test_a_users_type_is_no_half_for_its_name_alone():
    assert kj.inline("typedef float half; half f(half h) { return h; }", "c").f(0.1) == np.float32(0.1)
    for source in ("struct half { float v; };", "struct half { short v; };", "struct __half { float v; };"):
        name = source.split()[1]
        with pytest.raises(kj.ArgumentError, match="a ctypes structure"):
            kj.inline(f"{source} float f({name} h) {{ return h.v; }}").f(1.5)


def test_a_long_double_gets_all_of_its_digits():
    less = kj.inline("double less(long double x, long double y) { return x - y; }").less
    assert less(np.longdouble(1) + np.longdouble(2) ** -60, 1) == 2.0**-60
    assert less(2**63 + 1, np.uint64(2**63)) == 1
    assert less(-3, np.float32(0.5)) == -3.5


@pytest.mark.parametrize(
    ("lang", "declaration", "value"),
    [
        ("c++", "const std::vector<float>* x", array.array("f", [1] * 8)),
        ("c++", "const std::string* x", b"x" * 32),
        ("c++", "std::initializer_list<int> x", b"x" * 16),
        ("c++", "const std::string_view* x", b"x" * 16),
        ("c++", "const Holder* x", np.ones(8)),
        ("c++", "Virtual* x", np.ones(8)),
        ("c++", "int (*x)()", np.ones(8)),
        ("c++", "int (*x)() noexcept", bytearray(8)),
        ("c++", "const __float128* x", np.ones(2)),
        ("c", "Callback x", np.ones(8)),
        ("c", "const __float128* x", np.ones(2)),
    ],
)
def test_what_no_array_can_hold_takes_none(lang, declaration, value):
    head = "typedef int (*Callback)(void);"
    if lang == "c++":
        head = "#include <string>\n#include <vector>\nstruct Holder { std::vector<int> v; }; struct Virtual { virtual void f(); };"
    with pytest.raises(kj.ArgumentError, match="argument 'x' needs"):
        kj.inline(f"{head}\nvoid f({declaration}) {{}}", lang).f(value)


@pytest.mark.parametrize("lang", ["c", "c++"])
def test_a_function_pointer_takes_a_native_functions_address(lang):
    callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 7)
    source = (
        "struct Opaque; typedef int (*G)(void); int f(G g, struct Opaque* o, const void* v) { return g ? g() : 0; }"
    )
    f = kj.inline(source, lang).f
    assert f(kj.pointer(ctypes.cast(callback, ctypes.c_void_p).value), bytearray(1), b"v") == 7
    assert f(None, None, None) == 0


def test_an_object_can_be_made_in_bytes_and_atomics_take_numbers():
    lib = kj.inline("""
        #include <atomic>
        #include <new>
        struct Counter { int n = 3; ~Counter() {} };
        int make(Counter* room) { return (new (room) Counter)->n; }
        int bump(std::atomic<int>* n) { return ++*n; }
    """)
    assert (lib.make(bytearray(4)), lib.bump(np.ones(1, "int32"))) == (3, 2)
    assert lib.make(np.zeros(1, "int32")) == 3  # A destructor alone does not make it refuse numbers.


def shared_library(folder, name, value):
    write(folder, {"g.c": f"int g(void) {{ return {value}; }}"})
    subprocess.run(["gcc", "-shared", "-fPIC", "g.c", "-o", f"lib{name}.so"], cwd=folder, check=True)
    return kj.inline('extern "C" int g(); int f() { return g(); }', libraries=[name], link_flags=[f"-L{folder}"]).f


def test_a_second_library_of_one_name_is_refused_unless_it_is_the_same(project):
    assert shared_library(project / "1", "twin", 1)() == 1
    assert shared_library(project / "copy", "twin", 1)() == 1
    with pytest.raises(kj.LoadError, match=r"linked with .*2/libtwin.so, but .* loaded .*1/libtwin.so"):
        shared_library(project / "2", "twin", 2)()


def test_a_run_path_in_the_users_own_flags_is_checked_too(project):
    assert shared_library(project / "1", "own", 1)() == 1
    shared_library(project / "2", "own", 2)
    flags = [f"-Wl,-L{project}/2", f"-Wl,-rpath,{project}/2", "-lown"]
    with pytest.raises(kj.LoadError, match=r"linked with .*2/libown.so"):
        kj.inline('extern "C" int g(); int f() { return g(); }', link_flags=flags).f()


def test_a_library_that_was_rebuilt_since_it_was_loaded_is_refused(project):
    assert shared_library(project, "rebuilt", 1)() == 1
    with pytest.raises(kj.LoadError, match="an earlier version of it"):
        shared_library(project, "rebuilt", 2)()


def test_a_cpp_library_that_is_too_old_gets_advice(project):
    for folder, version in (("old", "3.4"), ("new", "3.4.99")):
        write(project / folder, {"g.c": "int g(void) { return 1; }", "map": f"GLIBCXX_{version} {{ g; }};"})
        command = "gcc -shared -fPIC g.c -Wl,--version-script=map,-soname,libcxx.so.6 -o libcxx.so.6"
        subprocess.run(command.split(), cwd=project / folder, check=True)
    code = """
        __import__("ctypes").CDLL("./old/libcxx.so.6")
        try:
            kj.inline('extern "C" int g(); int f() { return g(); }', link_flags=["new/libcxx.so.6"]).f()
        except kj.LoadError as error:
            print(error)
    """
    assert "needs GLIBCXX_3.4.99, but this process has loaded the older C++ library" in run(code, cwd=project)
