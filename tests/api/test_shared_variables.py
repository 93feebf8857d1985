"""All the binaries of one library use the same variables, or the call is refused."""

import subprocess

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, run, write

# Each of these defines `value()`, a reference to an int that starts as 0.
DEFINITIONS = {
    "static": "static int x; static int& value() { return x; }",
    "global": "int x; static int& value() { return x; }",
    "hidden": '__attribute__((visibility("hidden"))) int x; static int& value() { return x; }',
    "anonymous namespace": "namespace { int x; } static int& value() { return x; }",
    "made by a macro": "#define DEFINE(a) static int a##_x\nDEFINE(__my); static int& value() { return __my_x; }",
    "in a static function": "static int& value() { static int x; return x; }",
    "in an inline function": "inline int& value() { static int x; return x; }",
    "a member": "struct S { static inline int x; }; static int& value() { return S::x; }",
    "constructed": "#include <vector>\nstatic std::vector<int> x(3); static int& value() { return x[1]; }",
    "constructed late": "#include <map>\nstatic int& value() { static std::map<int, int> x; return x[7]; }",
    "through a pointer": "static int x; static int* p = &x; static int& value() { return *p; }",
    "thread-local": "static thread_local int x; static int& value() { return x; }",
}
ACCESSORS = """
void set(int to) { value() = to; }
int get() { return value(); }
template <int N> void put() { value() = N; }
template <int N> int times() { return N * value(); }
"""
GAIN = "static int x; static int& value() { return x; }" + ACCESSORS


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_variants_and_plain_functions_share_a_variable(definition, compiler):
    lib = kj.inline(definition + ACCESSORS, compiler=compiler)
    lib.set(5)
    assert lib.times[2]() == 10
    lib.put[7]()
    assert (lib.get(), lib.times[2]()) == (7, 14)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_variable_that_one_variant_only_writes_and_another_only_reads_is_shared(compiler):
    source = "static int x; template <int N> void put() { x = N; } template <int N> int times() { return N * x; }"
    lib = kj.inline(source, compiler=compiler)
    assert lib.times[2]() == 0
    lib.put[4]()
    assert lib.times[2]() == 8


def test_an_operator_sees_a_variable_that_was_set():
    lib = kj.inline(GAIN + "template <class T> void apply(const T* a, T* b, int n) { while (n--) b[n] = x * a[n]; }")
    lib.set(5)
    assert kj.op(lib.apply, "a[n] -> b[n]")(np.ones(2)).tolist() == [5, 5]


@pytest.mark.parametrize(
    "options",
    [{"lto": True}, {"link_flags": ["-s"]}, {"link_flags": ["-static-libstdc++"]}, {"debug": True}],
    ids=str,
)
def test_a_variable_is_shared_whatever_the_options(options):
    lib = kj.inline(DEFINITIONS["constructed late"] + ACCESSORS, **options)
    lib.put[3]()
    assert lib.get() == 3


@pytest.mark.parametrize("linker", ["lld", "mold"])
def test_a_variable_is_shared_with_another_linker(linker):
    if subprocess.run(["g++", f"-fuse-ld={linker}", "-Wl,--version"], capture_output=True).returncode:
        pytest.skip(f"needs {linker}")
    source = "static int x; int y; int set() { return x = 1, y = 2; } template <int N> int sum() { return x + y; }"
    lib = kj.inline(source, link_flags=[f"-fuse-ld={linker}"])
    lib.set()
    assert lib.sum[0]() == 3


def test_functions_that_a_missing_symbol_has_put_into_two_binaries_share_a_variable():
    lib = kj.inline(GAIN + "void missing(); void broken() { missing(); }")
    lib.set(4)
    assert lib.get() == 4


def test_each_instance_of_a_template_keeps_its_own_static():
    lib = kj.inline("static int all; template <int N> int count() { static int own; return 10 * ++all + ++own; }")
    assert [lib.count[1](), lib.count[2](), lib.count[1]()] == [11, 21, 32]


def test_statics_of_one_name_in_two_files_stay_apart(project):
    files = {
        "a.cpp": "static int n; extern int total; template <int N> int a() { total += N; return n += N; }",
        "b.cpp": "static int n; int total; template <int N> int b() { return n += N; } int sum() { return total; }",
    }
    write(project, files)
    lib = kj.load([project / name for name in files])
    assert [lib.a[1](), lib.b[10](), lib.a[2](), lib.b[20](), lib.sum()] == [1, 10, 3, 30, 3]


def test_a_shared_variable_is_destroyed_once():
    code = """
        lib = kj.inline('''
            #include <cstdio>
            #include <string>
            struct Loud { std::string text; ~Loud() { if (text.size()) puts(text.c_str()); } };
            static Loud loud[2];
            template <int N> void say() { loud[1].text += std::string(20, '0' + N); }''')
        lib.say[1](), lib.say[2]()
    """
    assert run(code) == "1" * 20 + "2" * 20


@pytest.mark.parametrize("options", [{"timeout": 100}, {"forbid_spills": True}, {"dtypes": {"p": "float32"}}], ids=str)
def test_an_option_that_changes_no_code_keeps_the_binary(options):
    lib = kj.inline(GAIN + "int peek(const void* p) { return x; }")
    lib.set(5)
    before = kj.stats()
    assert lib.peek.with_options(**options)(None) == 5
    assert kj.stats() == before


def test_an_option_that_changes_only_the_code_keeps_the_variables():
    lib = kj.inline(GAIN)
    lib.set(5)
    assert lib.get.with_options(fast_math=True)() == 5


def test_a_variable_is_refused_to_another_function_with_other_macros():
    lib = kj.inline(GAIN)
    lib.set(5)
    with pytest.raises(kj.LoadError, match=r"get and set both use the variable x.*different meanings"):
        lib.get.with_options(defines={"OTHER": 1})()


def test_one_function_with_two_sets_of_macros_has_two_tables():
    scaled = kj.inline("int scaled(int i) { static int table[2]; return table[i] ? table[i] : table[i] = K; }").scaled
    assert [scaled.with_options(defines={"K": k})(0) for k in (3, 4)] == [3, 4]


def test_a_variable_of_a_static_library_is_refused_to_a_second_binary(project):
    write(project, {"n.c": "static int n; int next(void) { return ++n; }"})
    subprocess.run(["gcc", "-O2", "-fPIC", "-c", "n.c"], cwd=project, check=True)
    subprocess.run(["ar", "rc", "libn.a", "n.o"], cwd=project, check=True)
    source = 'extern "C" int next(); template <int N> int f() { return next(); } template <int N> int g() { return N; }'
    lib = kj.inline(source, libraries=[project / "libn.a"])
    assert lib.f[1]() == 1
    with pytest.raises(kj.LoadError, match=r"variable n.*static library"):
        lib.f[2]()


def test_a_variable_that_cannot_be_shared_troubles_only_the_functions_that_use_it():
    lib = kj.inline("""
        static thread_local int common;
        int get() { return common; }
        template <int N> int apart() { return N; }
        template <int N> int both() { static thread_local int own; return ++own + common; }
    """)
    assert (lib.get(), lib.apart[3]()) == (0, 3)
    with pytest.raises(kj.LoadError, match=r"variable common.*thread-local"):
        lib.both[1]()


def test_the_search_path_of_the_first_build_serves_later_variants(project, monkeypatch):
    write(project, {"a/v.h": "#define V 1\n", "b/v.h": "#define V 2\n"})
    monkeypatch.setenv("CPATH", str(project / "a"))
    source = "#include <v.h>\ntemplate <int N> int f() { return V; }"
    lib = kj.inline(source)
    assert lib.f[1]() == 1
    monkeypatch.setenv("CPATH", str(project / "b"))
    assert (lib.f[2](), kj.inline(source).f[2]()) == (1, 2)
