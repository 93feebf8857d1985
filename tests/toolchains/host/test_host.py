"""g++ and clang++: languages, several files, odd input, and failures."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, Spy, script, write

ODD_NAMES = ["with space", "a$HOME$(x)", "内核", "it's", "a,b", "a#b:c", "-dash"]
C_SOURCE = """
#include <complex.h>
#include <stdint.h>
#include <stdlib.h>
struct Pair { int a; double b; };
enum Mode { A, B };
static float dot(int n, const float x[restrict n], const float *restrict y) {
  float *class = malloc(sizeof *class), sum = 0;  /* Not C++. */
  for (int i = 0; i < n; ++i) sum += x[i] * y[i];
  free(class);
  return sum;
}
void clear(void *p, uint8_t *flag, enum Mode mode, _Bool on) { *flag = mode + on; }
double add(struct Pair pair, const struct Pair *other) { return pair.b + other->b; }
double complex twice(float complex z) { return 2 * z; }
const char *name(void) { return "c"; }
"""


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_c_is_compiled_as_c_and_checked(project, compiler):
    lib, x = kj.load(write(project, {"a.c": C_SOURCE}), compiler=compiler), np.arange(3, dtype="float32")
    x.flags.writeable = False
    flag, pair = ctypes.c_uint8(), np.array([(1, 2)], np.dtype("i4,f8", align=True))
    lib.clear(None, flag, on=True, mode=1)
    assert (lib.dot(3, x, y=x), flag.value, lib.add(pair[0], pair), lib.twice(1j), lib.name()) == (5, 2, 4, 2j, "c")
    for call in (lambda: lib.dot(3, x, np.ones(3)), lambda: lib.dot(2**31, x, x), lambda: lib.clear(x, flag, 0, 0)):
        with pytest.raises(kj.ArgumentError):
            call()


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_several_files_are_one_library(project, compiler):
    files = {
        "a.cpp": 'extern "C" int total; static int same() { return 1; }\nint get() { return total * same(); }',
        "sub/b.c": "int total; void add(int n) { total += n; }",
        "c.cc": 'static int same() { return 2; }\n#include "t.h"\nint two() { return same(); }',
    }
    write(project, {**files, "t.h": "template <int N> int times(int x) { return N * x; }"})
    lib = kj.load([project / name for name in files], compiler=compiler)
    lib.add(n=5)
    assert (lib.get(), lib.two()) == (5, 2)
    assert lib.times[3](x=2) == 6
    with pytest.raises(kj.ArgumentError, match="several of the source files"):
        lib.same()


def test_files_are_compiled_in_parallel_and_cached_one_by_one(project, tmp_path, cache, monkeypatch):
    # Each compile waits until another has started.
    meet = f"touch {tmp_path}/met.$$; for i in $(seq 300); do [ $(ls {tmp_path}/met.* | wc -l) -gt 1 ] && break; sleep 0.1; done"
    spy = Spy(tmp_path / "spy", before=f"{meet}; [ $i -lt 300 ] || exit 1")
    monkeypatch.setenv("MAX_JOBS", "2")
    paths = [write(project, {f"{index}.cpp": f"int f{index}() {{ return {index}; }}"}) for index in range(3)]
    assert kj.load(paths, compiler=spy.path).f2() == 2 and spy.compiles() == 3
    paths[1].write_text("int f1() { return 10; }")
    assert kj.load(paths, compiler=spy.path).f1() == 10 and spy.compiles() == 1


@pytest.mark.parametrize("name", ODD_NAMES)
def test_an_odd_path_builds_hits_and_rebuilds(spy, project, name):
    folder = project / name
    files = {
        f"{name}.cpp": f'#include "{name}.h"\n#include <k.h>\nint f() {{ return A + K; }}',
        f"{name}.h": "#define A 1",
    }
    path = write(folder, {**files, f"{name}/k.h": "#define K 10"})

    def call():
        return kj.load(path, include_dirs=[folder / name]).f(), spy.compiles()

    assert [call(), call()] == [(11, 1), (11, 0)]
    write(folder, {f"{name}.h": "#define A 2"})
    assert call() == (12, 1)


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_bom_crlf_latin_1_and_a_file_named_vector_change_nothing(project, monkeypatch, compiler):
    source = b"\xef\xbb\xbf#include <vector>\r\n// caf\xe9 {\r\nint f(int \\\r\n n) {\r\n return std::vector<int>(n).size(); }"
    write(project, {"a.cpp": source, "vector": "#error not this one"})
    monkeypatch.chdir(project)
    assert kj.load("a.cpp", compiler=compiler).f(n=3) == kj.inline(source, compiler=compiler).f(n=3) == 3


def test_defines_stay_text():
    text = "a, b $(touch x) `y` 'z' \\\\"
    lib = kj.inline(
        "const char* f() { return TEXT; } int g() { return ON + EMPTY; }",
        defines={"TEXT": f'"{text}"', "ON": True, "EMPTY": None},
    )
    assert (lib.f(), lib.g()) == (text[:-1], 2)


def test_libraries_are_linked_and_found_at_load(project):
    write(project, {"lib/x.c": "int x(void) { return 7; }"})
    subprocess.run(["gcc", "-shared", "-fPIC", "x.c", "-o", "libkilnjit_test.so"], cwd=project / "lib", check=True)
    source = 'extern "C" int x();\nint f() { return x(); }'
    assert kj.inline(source, libraries=["kilnjit_test"], link_flags=["-L", project / "lib"]).f() == 7
    with pytest.raises(kj.LoadError, match=r"uses missing\(int\), which nothing defines"):
        kj.inline("int missing(int);\nint f() { return missing(1); }").f()
    with pytest.raises(kj.CompileError, match="cannot find -lnowhere"):
        kj.inline(source, libraries=["nowhere"]).f()


def test_fast_math_does_not_change_the_process():
    assert kj.inline("int f() { return __FAST_MATH__; }", fast_math=True).f() == 1
    assert np.float64(1e-310) * np.float64(0.5) > 0


def test_cxx_may_be_two_words_and_cc_compiles_c(tmp_path, cache, monkeypatch):
    launcher = script(tmp_path / "launch", 'exec "$@" -DVIA=1')
    monkeypatch.setenv("CXX", f"{launcher} g++")
    monkeypatch.setenv("CC", "gcc -DVIA=2")
    assert [kj.inline("int f(void) { return VIA; }", lang).f() for lang in ("c++", "c")] == [1, 2]


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize(
    ("source", "lead"),
    [
        ("int f() {\n  return oops;\n}", r"a\.cpp:2: .*oops"),
        ('\n\n#include "absent.h"', r"a\.cpp:3: .*absent\.h"),
        (b"int f();\n#error caf\xe9", r"a\.cpp:2: .*caf"),
        ("int f() {\n return 1;\n", r"a\.cpp:2: the file ends inside a definition"),
    ],
)
def test_an_error_leads_with_the_users_file_and_line(project, compiler, source, lead):
    with pytest.raises(kj.CompileError, match=rf"^({project}/)?{lead}") as caught:
        kj.load(write(project, {"a.cpp": source}), compiler=compiler).f()
    assert caught.value.command[0] == shutil.which(compiler) and "error" in caught.value.log
    assert "_kj" not in str(caught.value) and "search starts here" not in caught.value.log


def test_an_error_in_a_template_is_the_users_too():
    with pytest.raises(kj.CompileError, match=r"^t\.cpp:2: .*too big"):
        kj.inline('template <int N> void f() {\nstatic_assert(N < 4, "too big"); }', name="t").f[8]()


@pytest.mark.parametrize(
    ("action", "match"),
    [
        ("kill -9 $$", "killed by SIGKILL.*lack of memory.*MAX_JOBS"),
        ("kill -SEGV $$", "killed by SIGSEGV"),
        ("exit 3", "exited with status 3"),
        ("exit 0", "reported success, but wrote no"),
    ],
)
def test_a_compiler_that_dies_is_explained(tmp_path, action, match):
    with pytest.raises(kj.CompileError, match=match):
        kj.inline("int f();", compiler=Spy(tmp_path, before=action).path).f()


def test_a_program_that_is_no_compiler_is_refused():
    with pytest.raises(kj.ToolchainError, match="does not answer as g"):
        kj.inline("int f();", compiler="true").f()
    with pytest.raises(kj.ToolchainError, match="needs CUDA source"):
        kj.inline("int f();", compiler="nvrtc").f()


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("lang", ["c", "c++"])
def test_the_glue_passes_the_users_warning_flags(compiler, lang):
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic-errors"]
    lib = kj.inline(
        "__attribute__((deprecated)) int f(int a) { return a; }\nvoid g(void) {}\n",
        lang,
        compiler=compiler,
        flags=flags,
    )
    assert (lib.f(1), lib.g(), lib.g.compile().log) == (1, None, "")


@pytest.mark.parametrize("parameter", ["float a[][4]", "const float (*a)[4]", "const volatile float* a", "float** a"])
def test_c_checks_the_elements_behind_every_pointer(parameter):
    f = kj.inline(f"int f({parameter}) {{ return 1; }}", "c").f
    assert f(np.ones(4, "uint64" if "**" in parameter else "float32")) == 1
    with pytest.raises(kj.ArgumentError, match="'a' needs"):
        f(np.ones(4))


def test_a_main_that_lacks_a_symbol_blocks_nothing():
    lib = kj.inline(
        "int absent(); int total; int add(int n) { return total += n; } int get() { return total; } int main() { return absent(); }"
    )
    lib.add(3)
    assert lib.get() == 3


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_a_missing_symbol_fails_only_the_functions_that_need_it(project, compiler):
    files = {
        "a.cpp": "int absent(); int needy() { return absent(); } int helper() { return 2; }",
        "b.cpp": "int needy(); int helper(); int indirect() { return needy(); } int fine(int n = 1) { return helper() + n; }",
    }
    write(project, files)
    lib = kj.load([project / "a.cpp", project / "b.cpp"], compiler=compiler)
    assert lib.fine() == 3
    for function in (lib.needy, lib.indirect):
        with pytest.raises(kj.LoadError, match=r"uses absent\(\), which nothing defines"):
            function()


def test_an_inline_function_of_a_header_that_two_sources_include_is_one_function(project):
    files = {
        "a.cpp": '#include "h.h"',
        "b.cpp": '#include "h.h"',
        "h.h": "inline int next() { static int n; return ++n; }",
    }
    write(project, files)
    assert kj.load([project / "a.cpp", project / "b.cpp"]).next() == 1


def test_a_missing_cuda_header_says_how_to_get_it():
    with pytest.raises(kj.CompileError, match="load the source with lang='cuda'"):
        kj.inline("#include <cublas_absent.h>").f()
