"""Names, templates, overloads, options and lifetimes, on the host."""

import copy
import dataclasses
import gc
import platform
import threading
import weakref

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, ROOT, run, write

TEMPLATES = """
namespace blas {
template <class T, int N> void scale(T* x, long n) { for (long i = 0; i < n; ++i) x[i] *= N; }
}
template <auto V> int size_of() { return sizeof(V); }
template <class T = short> int bytes() { return sizeof(T); }
int plain() { return 1; }
"""


def test_nothing_compiles_until_first_use_and_five_functions_cost_one_compile(spy, project):
    source = 'extern "C" int f0() { return 0; }\nstatic int f1() { return 1; }\ninline int f2() { return 2; }\n'
    source += "namespace { int f3() { return 3; } }\nauto f4() noexcept -> int { return 4; }\n"
    lib = kj.load(write(project, {"five.cpp": source}))
    functions = [getattr(lib, f"f{index}") for index in range(5)]
    assert not spy.commands()
    assert [function() for function in functions] == [0, 1, 2, 3, 4]
    assert len(spy.commands()) == 1


def test_template_arguments_are_numbers_dtypes_or_text(spy):
    lib, x = kj.inline(TEMPLATES), np.ones(2, "float32")
    lib["blas::scale"][np.float32, 4](x, 2)
    lib["blas::scale"][torch.float32, np.int64(4)](x, n=2)
    lib["blas::scale"]["float", "4"](x, 2)
    lib["::blas::scale< float,4 >"](x, 2)
    assert x.tolist() == [256, 256] and spy.compiles() == 1
    assert [lib.size_of[value]() for value in (1, True, 1, 2**40, -(2**63), 2**63, "'a'")] == [4, 1, 4, 8, 8, 8, 1]
    assert [lib.bytes[kind]() for kind in ((), np.dtype("int64"), np.complex128, torch.float16)] == [2, 8, 16, 2]


@pytest.mark.parametrize("argument", [1.0, None, float, [1], "int; int", "a\n#include <x>", "", np.dtype(">f4"), 2**64])
def test_a_bad_template_argument_is_refused(argument):
    function = kj.inline(TEMPLATES).size_of
    function[1]
    with pytest.raises(kj.ArgumentError):
        function[argument]


def test_wrong_names_show_the_right_call():
    lib = kj.inline(TEMPLATES)
    with pytest.raises(kj.ArgumentError, match=r"is a template.*lib\['blas::scale'\]\["):
        lib["blas::scale"](None, 0)
    with pytest.raises(kj.CompileError, match=r"no scale to call.*defines blas::scale, bytes, plain"):
        lib.scale(None, 0)
    with pytest.raises(kj.ArgumentError, match=r"no kernels.*lib\['plain'\]"):
        lib.kernel("plain").compile()
    with pytest.raises(kj.ArgumentError, match="not a function's name"):
        lib["1 + 1"]
    with pytest.raises(kj.ArgumentError, match=r"'' is not a C\+\+ name"):
        getattr(lib, "")


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_overloads_are_picked_by_their_parameters_and_share_state(compiler):
    source = """
        namespace ns {
        using real = float;
        int calls;
        int f(real* x, int n = 3) { return ++calls; }
        int f(double* y, const int& m) { return calls += 10; }
        template <class T> int f(T, T, T) { return -1; }
        }
    """
    lib = kj.inline(source, compiler=compiler)
    with pytest.raises(kj.ArgumentError, match=r"(?s)overloaded.*ns::f\(double\*, const int&\).*ns::f\(float\*, int\)"):
        lib["ns::f"](None, 1)
    assert lib["ns::f(float*, int)"](x=None, n=1) == 1
    assert lib["ns::f(double *,const int &)"](y=None, m=1) == 11
    assert lib["ns::f(ns::real*, signed)"](None, 1) == 12
    assert lib["ns::f(float*, int)"](None) == 13
    with pytest.raises(kj.CompileError, match=r"no ns::f\(float\*, long\)"):
        lib["ns::f(float*, long)"](None, 1)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_what_misleads_the_scan_does_not_mislead_the_call(compiler):
    source = """
        #include <algorithm>
        #include <math.h>
        using namespace std;
        #define T float
        #define size 3
        #ifdef SWAPPED
        int minus(int b, int a) { return a - b; }
        int only_swapped() { return 1; }
        #else
        int take(int a, int b) { return a - b; }
        #endif
        #ifdef SWAPPED
        int either(int b, int a) { return a - b; }
        #else
        int either(int a, int b) { return a - b; }
        #endif
        #ifdef LATE
        int never() { return 0; }
        #endif
        #define LATE
        class Hidden { int secret(); };
        int Hidden::secret() { return 1; }
        int fill(T* x) { return size; }
        int exp(T* x, int n) { return n; }
        int kernel() { return 5; }
        int _private() { return 6; }
    """
    lib = kj.inline(source, compiler=compiler)
    assert (lib.take(b=1, a=3), lib.fill(None), lib.exp(None, 4), lib["kernel"](), lib._private()) == (2, 3, 4, 5, 6)
    assert lib.either(3, 1) == 2
    assert lib.either(b=1, a=3) == 2
    for absent in ("never", "only_swapped"):
        with pytest.raises(kj.Error, match=absent):
            lib[absent]()


def test_short_macros_do_not_break_the_glue():
    source = "#include <kilnjit/tensor.h>\nT f(kilnjit::Tensor<T, N> x) { return x(0); }"
    names = dict.fromkeys(("A", "F", "I", "R", "M", "K", "type", "value", "name", "id", "args", "i"), 1)
    assert kj.inline(source, defines={"T": "float", "N": 1, **names}).f(np.ones(1, "float32")) == 1


@pytest.mark.parametrize("lang", ["c++", "c"])
def test_functions_from_macros_and_headers_share_the_librarys_state(project, lang):
    write(project, {"add.h": "void add(int amount) { total += amount; }\n"})
    source = 'int total;\n#include "add.h"\n#define GET(name) int name(void) { return total; }\nGET(get)\n'
    lib = kj.load(write(project, {"state.cpp": source + "void reset(void) { total = 1; }"}), lang=lang)
    lib.reset()
    lib.add(amount=4)
    assert lib.get() == 5


def test_a_function_from_a_macro_is_not_taken_for_a_kernel_with_a_longer_name():
    source = """
        int total;
        __global__ void add_kernel() {}
        #define DEFINE(name) void name(int amount) { total += amount; }
        DEFINE(add)
        int get() { return total; }
    """
    lib = kj.inline(source, "cuda", arch=90)
    assert lib.get() == 0
    lib.add(4)
    assert lib.get() == 4


def test_two_libraries_keep_their_own_statics():
    source = "inline int& n() { static int count; return count; }\nint next() { return ++n(); }\n"
    first, second, again = kj.inline(source), kj.inline(source + "// another"), kj.inline(source)
    assert [first.next(), first.next(), second.next(), again.next()] == [1, 2, 1, 1]


def test_a_function_named_like_one_of_libc_is_the_users_own():
    assert (
        kj.inline(
            'extern "C" __attribute__((noinline)) int sleep(int n) { return -n; }\nint f() { return sleep(1); }'
        ).f()
        == -1
    )


def test_functions_and_steps_outlive_their_library_and_the_exit_is_clean():
    code = """
        import atexit, gc, threading
        lib = kj.inline("#include <string>\\nstd::string s(99, 'x'); int f(int n) { return s.size() + n; }")
        f, step = lib.f, lib.f.bind(1)
        del lib
        gc.collect()
        atexit.register(lambda: print(f(2)))
        threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()
        print(step())
    """
    assert run(code).split() == ["100", "101"]


def test_a_step_keeps_its_arrays_and_follows_their_memory():
    x, y = np.ones(1000, "float32"), torch.zeros(1000)
    watch, view = weakref.ref(x), y.view(-1)
    step = kj.load(ROOT / "examples/saxpy.cpp").saxpy.bind(2, x, y, n=1000)
    del x
    y.data = torch.zeros(1000)
    gc.collect()
    step()
    step()
    assert watch() is not None and y.tolist() == [4] * 1000 and not view.any()
    with pytest.raises(kj.ArgumentError, match="takes no arguments"):
        step(1)
    del step
    assert watch() is None


def test_a_library_never_mixes_two_versions_of_a_file(project):
    path = write(project, {"a.cpp": '#include "k.h"\ntemplate <int N> int f() { return N * K; }', "k.h": "#define K 1"})
    lib = kj.load(path)
    assert lib.f[1]() == 1
    for name, text in (("k.h", "#define K 2"), ("a.cpp", path.read_text() + " ")):
        write(project, {name: text})
        with pytest.raises(kj.LoadError, match=f"{name} has changed.*load again"):
            lib.f[2]()
    with pytest.raises(kj.LoadError, match="has changed"):
        lib.f[1].with_options(debug=True)()
    assert (lib.f[1](), kj.load(path).f[2]()) == (1, 4)


def test_a_file_is_read_at_first_use_from_where_it_was_at_load(project, monkeypatch):
    write(project, {"a.cpp": "int f() { return 1; }", "inc/k.h": "#define K 2"})
    monkeypatch.chdir(project)
    lib = kj.load("a.cpp", flags=["-Iinc"])
    monkeypatch.chdir("/")
    write(project, {"a.cpp": "#include <k.h>\nint f() { return K; }"})
    assert lib.f() == 2


def test_with_options_gives_the_same_entry_under_other_options():
    f = kj.inline("int f() { return A * 10 + B; }", defines={"A": 1, "B": 2}).f
    other = f.with_options(defines={"B": np.int64(3)})
    assert (f(), other(), other is f.with_options(defines={"B": 3}), copy.deepcopy(f) is f) == (12, 13, True, True)


def test_compile_reports_and_loads_nothing(cache):
    source = "#warning mind this\nstruct Boom { Boom() { __builtin_trap(); } } boom;\nlong f(const float* x, int) { return 0; }"
    before = kj.stats()
    built, again = kj.inline(source).f.compile(), kj.inline(source).f.compile()
    after = kj.stats()
    assert (built.cached, again.cached, built.path, built.log) == (False, True, again.path, again.log)
    assert built.path.read_bytes().startswith(b"\x7fELF") and "mind this" in built.log and "-shared" in built.command
    assert (str(built.signature), built.signature.result) == ("f(const float* x, int)", "long")
    assert (built.resources, built.ptx, built.sass) == (None, None, None)
    assert (after.compiles - before.compiles, after.hits - before.hits, after.loads - before.loads) == (1, 1, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        built.cached = True


def test_threads_that_make_the_first_call_together_share_one_library(spy):
    lib, results = kj.inline("int n; int next() { return __atomic_add_fetch(&n, 1, 0); }"), []
    threads = [threading.Thread(target=lambda: results.append(lib.next())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == list(range(1, 9)) and spy.compiles() == 1


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"fastmath": True}, "Did you mean 'fast_math'"),
        ({"flags": "-O2 -g"}, "one word in each item"),
        ({"flags": ["-I"]}, "needs a value"),
        ({"defines": ["A=1"]}, "a dict"),
        ({"defines": {"A B": 1}}, r"C\+\+ names"),
        ({"defines": {"A": "1\n#include <x>"}}, "one line"),
        ({"std": "banana"}, "a standard"),
        ({"timeout": 0}, "positive"),
        ({"debug": "no"}, "True or False"),
        ({"dtypes": {"x": float}}, "dtypes"),
        ({"include_dirs": [1]}, "text"),
        ({"lang": "rust"}, "lang needs"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, match):
    with pytest.raises(kj.ArgumentError, match=match):
        kj.inline("", **options)


def test_a_bad_source_is_refused_with_its_cause(project):
    with pytest.raises(kj.LoadError, match="does not exist"):
        kj.load(project / "absent.cpp")
    with pytest.raises(kj.ArgumentError, match=r"kilnjit\.inline"):
        kj.load("int f() {\n}")
    with pytest.raises(kj.ArgumentError, match="lang="):
        kj.load(write(project, {"a.txt": "int f() { return 1; }"}))
    assert kj.load(project / "a.txt", lang="c++").f() == 1
    with pytest.raises(kj.CompileError, match=rf"^{project}/b\.cpp:1:"):
        kj.load(write(project, {"b.cpp": "int f();".encode("utf-16")})).f()
    with write(project, {"huge.cpp": ""}).open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(kj.LoadError, match="limit for a source is 256 MiB"):
        kj.load(project / "huge.cpp").f()


def test_a_warm_start_runs_no_process_and_imports_nothing_heavy(cache):
    code = """
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.posix_spawn") and print("spawned"))
        print(kj.inline("int f() { return 1; }").f(), *{"torch", "numpy", "dataclasses", "logging", "subprocess"} & set(sys.modules))
    """
    assert "spawned" in run(code)
    assert run(code) == "1"


def test_available_says_why_not(monkeypatch):
    assert kj.available("c++") and kj.available("cuda", arch="90")
    found = kj.available("cuda", arch="sm_70")
    assert not found and "cannot build for sm_70" in found.reason
    monkeypatch.setenv("CXX", "/nowhere/g++")
    found = kj.available("c++")
    assert not found and "CXX names '/nowhere/g++'" in found.reason


MINUS = "{ return a - b; }"


@pytest.mark.parametrize(
    ("source", "header", "name"),
    [
        (
            f'#ifndef X\n#include "h.h"\n#else\nint f(int a, int b) {MINUS}\n#endif',
            f"inline int f(int b, int a) {MINUS}",
            "f",
        ),
        (
            f'#include "h.h"\nint f(int a, int b) {MINUS}',
            f"inline double f(double b, double a) {MINUS}",
            "f(double, double)",
        ),
        (f"template <int N> int f(int a, int b) {MINUS}\ntemplate <> int f<2>(int b, int a) {MINUS}", "", "f<2>"),
    ],
)
def test_a_keyword_never_reaches_the_wrong_parameter(project, source, header, name):
    function = kj.load(write(project, {"a.cpp": source, "h.h": header}))[name]
    assert function(1, 5) == 4
    if "<" not in name:
        assert function(a=5, b=1) == 4
    else:
        with pytest.raises(kj.ArgumentError, match="no known parameter"):
            function(a=5, b=1)


def test_a_headers_static_functions_share_its_state(project):
    write(
        project, {"h.h": "static int n = 0;\nstatic inline void add() { ++n; }\nstatic inline int get() { return n; }"}
    )
    lib = kj.inline("#include <h.h>", include_dirs=project)
    assert (lib.add(), lib.add(), lib.get()) == (None, None, 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86 intrinsics")
def test_a_helper_that_is_valid_only_inlined_spares_its_neighbours():
    source = """
        #include <emmintrin.h>
        static inline int lane(int a, const int i) { return _mm_extract_epi16(_mm_set1_epi16(a), i); }
        int f(int a) { return lane(a, 1); }
    """
    assert kj.inline(source).f(7) == 7
