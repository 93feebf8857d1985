"""Which route an extension takes, and what an edit compiles again. A small header stands in for most of torch's."""

import logging
import re
from pathlib import Path

import pytest

import kilnjit as kj
from kilnjit._toolchains.pruning import libraries, prefix
from kilnjit.torch import load
from tests.helpers import cli, needs_clang, run, write
from tests.torch.test_extensions import MODULE

pytestmark = pytest.mark.slow

# A compiler reaches the user's folders through numbered links.
LIBRARY_FILES = [f"_kj{link}/{name}" for link in range(4) for name in ("library.h", "larger.h")]
HEADER = """#pragma once
#define BASE 100
namespace library {
inline int twice(int x) { return 2 * x; }
inline int spare(int x) { return x; }
}
"""
KERNEL = """#include <library.h>
__global__ void fill(float* x) { x[threadIdx.x] = %d; }
void launch(float* x) { fill<<<%d, 32>>>(x); }
int value() { return 1; }
"""


@pytest.fixture
def build(project, cache, monkeypatch):
    """Gives a function that builds a source, for which the system header <library.h> counts as torch's."""
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(prefix, "_LARGE_HEADER", "library.h|larger.h")
    patterns = [*libraries.of_framework(), *LIBRARY_FILES]
    monkeypatch.setattr(libraries, "of_framework", lambda: patterns)
    write(project, {"system/library.h": HEADER, "module.cpp": MODULE})

    def build(source, name="value.cpp", flags=(), cuda_flags=(), link_flags=()):
        system = f"-isystem {project}/system"
        files = [project / "module.cpp", write(project, {name: source})]
        return load("routed", files, [system, *flags], [system, *cuda_flags], extra_ldflags=link_flags, verbose=True)

    return build


def returning(expression):
    return f"#include <library.h>\n\nint value() {{ return {expression}; }}\n"


def route_of(name, capfd):
    return re.findall(rf"{re.escape(name)} took the (.*)", capfd.readouterr().err)[-1]


def stages(cache, label):
    return len(list(cache.glob(f"entries/{label}/*/*")))


def test_a_source_takes_the_short_route_and_says_so(build, capfd):
    assert build(returning("library::twice(BASE)")).value() == 200
    assert route_of("value.cpp", capfd) == "short route"
    assert "value.cpp took the short route" in cli("cache", "why")


def test_sources_share_the_preprocessed_headers_until_one_changes(build, project, cache):
    assert [build(returning(f"BASE + {number}")).value() for number in (1, 2)] == [101, 102]
    assert stages(cache, "torch-headers") == 1
    write(project, {"system/library.h": HEADER.replace("100", "300")})
    assert build(returning("BASE + 3")).value() == 303
    assert build(returning("BASE + 1")).value() == 301


def test_a_macro_before_the_headers_still_reaches_them(build, project):
    write(project, {"system/library.h": "#pragma once\n#ifndef BASE\n#define BASE 100\n#endif\n"})
    assert build(returning("BASE")).value() == 100
    assert build("#define BASE 7\n" + returning("BASE")).value() == 7
    assert build(returning("BASE"), flags=["-DBASE=8"]).value() == 8


def test_sources_share_the_headers_whatever_the_values_of_their_own_macros(build, cache):
    assert [build(returning("BASE + TILE"), flags=[f"-DTILE={size}"]).value() for size in (1, 2)] == [101, 102]
    assert stages(cache, "torch-headers") == 1


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("const int base = TILE;", []),
        ("#if TILE == 1\nconst int base = 1;\n#else\nconst int base = 2;\n#endif", []),
        ("#if _WIDTH == 1\nconst int base = 1;\n#else\nconst int base = 2;\n#endif", ["-D_WIDTH=TILE"]),
        ("#define JOIN(a, b) a##b\n#if JOIN(TI, LE) == 1\nconst int base = 1;\n#else\nconst int base = 2;\n#endif", []),
        ("#ifdef TILED\n#include <tiled.h>\n#endif", ["-DTILED"]),
    ],
)
def test_a_macro_that_a_header_can_see_reaches_it(build, project, header, flags):
    tiled = "#if TILE == 1\nconst int base = 1;\n#else\nconst int base = 2;\n#endif\n"
    write(project, {"system/library.h": f"#pragma once\n{header}\n", "system/tiled.h": tiled})
    assert [build(returning("base"), flags=[*flags, f"-DTILE={size}"]).value() for size in (1, 2)] == [1, 2]


def test_a_macro_reaches_a_header_that_a_flag_includes(build, project):
    forced = write(project, {"forced.h": "#pragma once\nconst int base = TILE;\n"})
    values = [build(returning("base"), flags=[f"-include {forced}", f"-DTILE={size}"]).value() for size in (1, 2)]
    assert values == [1, 2]


def test_a_header_sees_the_extensions_name(build, project):
    header = "#pragma once\n#ifdef TORCH_EXTENSION_NAME\nconst int base = 1;\n#else\nconst int base = 0;\n#endif\n"
    write(project, {"system/library.h": header})
    assert build(returning("base")).value() == 1


def test_a_longer_prefix_continues_a_shorter_one_until_that_changes(build, project, cache):
    larger = "#pragma once\n#include <library.h>\nconst int more = BASE + __COUNTER__;\n"
    write(project, {"system/library.h": HEADER + "const int first = __COUNTER__;\n", "system/larger.h": larger})
    source = "#include <library.h>\n#include <larger.h>\nint value() { return more + 10 * __COUNTER__; }\n"
    assert build(source).value() == 121
    assert build(returning("BASE")).value() == 100
    assert stages(cache, "torch-headers") == 2
    write(project, {"system/library.h": HEADER.replace("100", "300")})
    assert build(source).value() == 310


def test_a_large_header_that_an_earlier_one_has_included_needs_no_layer(build, project, cache):
    write(project, {"system/larger.h": "#pragma once\n#include <library.h>\n"})
    assert build("#include <larger.h>\n" + returning("BASE")).value() == 100
    assert stages(cache, "torch-headers") == 1


def test_a_header_that_a_later_one_includes_by_a_relative_path_is_read_once(build, project, capfd):
    write(project, {"system/larger.h": '#pragma once\n#include "library.h"\n'})
    assert build("#include <library.h>\n#include <larger.h>\nint value() { return library::twice(4); }").value() == 8
    assert route_of("value.cpp", capfd) == "short route"


def test_flags_that_the_headers_can_see_still_reach_them(build, project):
    header = "#pragma once\n#ifdef __OPTIMIZE__\nconst int base = 1;\n#else\nconst int base = 0;\n#endif\n"
    write(project, {"system/library.h": header})
    assert [build(returning("base"), flags=[level]).value() for level in ("-O0", "-O2", "-O3", "-O0")] == [0, 1, 1, 0]


def test_the_variable_forces_the_full_build(build, monkeypatch, capfd):
    build(returning(1))
    monkeypatch.setenv("KILNJIT_FULL_BUILD", "1")
    assert build(returning(1)).value() == 1
    assert route_of("value.cpp", capfd) == "full build: KILNJIT_FULL_BUILD is set"
    assert "took the full build: KILNJIT_FULL_BUILD is set" in cli("cache", "why")


def test_link_time_optimisation_gets_the_full_build(build, capfd):
    assert build(returning(1), flags=["-flto"]).value() == 1
    assert route_of("value.cpp", capfd).startswith("full build: the flag -flto")


@needs_clang
def test_another_compiler_gets_the_full_build(build, monkeypatch, capfd):
    monkeypatch.setenv("CXX", "clang++")
    assert build(returning(1)).value() == 1
    assert route_of("value.cpp", capfd) == "full build: its host compiler is not g++"


def test_headers_that_do_not_suit_the_pruner_get_the_full_build(build, project, capfd):
    # The only use of this function is in a string, where the pruner does not look.
    header = """#pragma once
        namespace library { template <class T> int hidden() { return 5; } inline int call() { return hidden<int>(); } }
        namespace library { static void* const unused[] = {(void*)&call}; }
        int same_function() asm("_ZN7library6hiddenIiEEiv");
    """
    write(project, {"system/library.h": header})
    assert build(returning("same_function()")).value() == 5
    assert route_of("value.cpp", capfd).startswith("full build")


@pytest.mark.parametrize(
    ("name", "expression"),
    [
        ("value.cpp", "misspelt"),
        ("value.cpp", "library::misspelt(1)"),
        ("value.cpp", "1 misspelt"),
        ("value.cu", "misspelt"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_without_a_full_build(build, caplog, name, expression):
    caplog.set_level(logging.INFO, "kilnjit")
    with pytest.raises(kj.CompileError, match=rf"(?s){name}[:(]3\b.*misspelt"):
        build(returning(expression), name)
    assert "building" in caplog.text
    assert "full build" not in caplog.text


def test_an_error_that_a_dropped_declaration_could_cause_comes_from_the_whole_text(build, caplog):
    caplog.set_level(logging.INFO, "kilnjit")
    with pytest.raises(kj.CompileError, match=r"value.cpp:3: invalid conversion"):
        build(returning('library::twice("text")'))
    assert "takes the full build" in caplog.text


def test_a_wrong_guess_about_a_call_costs_no_full_build(build, project, caplog):
    caplog.set_level(logging.INFO, "kilnjit")
    header = "namespace n { struct S {}; struct Wide { Wide(S) {} }; inline int operator+(Wide, int) { return 7; } }"
    write(project, {"system/library.h": f"#pragma once\n{header}\n"})
    assert build(returning("n::S{} + 1")).value() == 7
    assert "keeping all bodies" in caplog.text
    assert "full build" not in caplog.text


def test_another_librarys_header_keeps_its_effects(build, project):
    header = """
        inline int count;
        template <class T> struct Once { static inline int done = ++count; };
        inline int never_called() { return Once<int>::done; }"""
    write(project, {"system/other.h": header})
    assert build("#include <other.h>\n" + returning("count")).value() == 1


def test_a_device_variable_is_registered_whatever_its_namespace_is_called(build):
    source = """#include <library.h>
        #include <cstring>
        namespace project::cuda { __device__ bool overflowed; __global__ void k() { overflowed = true; } }
        static int found;
        extern "C" void spy(void**, char*, char*, const char* name) asm("__wrap___cudaRegisterVar");
        void spy(void**, char*, char*, const char* name) { found += std::strstr(name, "overflowed") != nullptr; }
        int value() { return found; }"""
    assert build(source, "value.cu", link_flags=["-Wl,--wrap=__cudaRegisterVar"]).value() == 1


@pytest.mark.parametrize("name", ["value.cpp", "value.cu"])
@pytest.mark.parametrize("expression", ["(1", "1)", "1; }", "[] { return 1;", '"open'])
def test_unbalanced_text_is_reported_in_the_users_file(build, name, expression):
    with pytest.raises(kj.CompileError, match=rf"{name}[:(][34]"):
        build(returning(expression), name)


def test_an_edit_compiles_only_the_side_that_it_changes(build, cache, capfd):
    def compiled(in_kernel, in_host_code):
        before = {label: stages(cache, label) for label in ("device-code", "host-source", "host-code")}
        assert build(KERNEL % (in_kernel, in_host_code), "value.cu").value() == 1
        return tuple(stages(cache, label) - count for label, count in before.items())

    compiled(1, 1)
    assert route_of("value.cu", capfd) == "short route"
    assert compiled(2, 1) == (1, 0, 0)
    assert compiled(2, 2) == (0, 1, 1)


KERNELS_THAT_HOST_CODE_INSTANTIATES = {
    "an auto parameter": "__global__ void twice(auto* x) { *x *= 2; } void f(float* x) { twice<<<1, 1>>>(x); }",
    "a library's call": """
        template <class T> __global__ void twice(T* x) { *x *= 2; }
        template <class T> struct Box { T* x; };
        template <class T> void swap(Box<T>& a, Box<T>&) { twice<<<1, 1>>>(a.x); }
        void f(Box<float>* all) { std::reverse(all, all + 2); }""",
    "a lambda that only a library calls": """
        template <class T> __global__ void twice(T* x) { *x *= 2; }
        void f(float** all) { std::for_each(all, all + 2, [](float* x) { twice<<<1, 1>>>(x); }); }""",
}


@pytest.mark.parametrize("way", KERNELS_THAT_HOST_CODE_INSTANTIATES)
def test_a_kernel_that_host_code_instantiates_is_in_the_device_code(build, caplog, way):
    caplog.set_level(logging.INFO, "kilnjit")
    source = f"#include <algorithm>\n{KERNELS_THAT_HOST_CODE_INSTANTIATES[way]}\nint value() {{ return 1; }}"
    module = build(source, "value.cu", cuda_flags=["-std=c++20", "--no-compress"])
    assert b".text._Z5twiceIf" in Path(module.__file__).read_bytes()
    assert "pruned again" not in caplog.text


def test_a_device_function_that_another_declaration_gives_to_the_host_keeps_its_body(build):
    source = "__host__ __device__ int f();\n__device__ int f() { return 7; }\nint value() { return f(); }"
    assert build(source, "value.cu").value() == 7


def test_a_device_lambda_needs_no_second_attempt(build, caplog):
    caplog.set_level(logging.INFO, "kilnjit")
    source = """template <class F> __global__ void apply(F f) { f(); }
        void launch(int* x) { apply<<<1, 1>>>([=] __host__ __device__ { *x = 1; }); }
        int value() { return 1; }"""
    assert build(source, "value.cu", cuda_flags=["--extended-lambda"]).value() == 1
    assert "pruned again" not in caplog.text


def test_host_code_that_launches_a_kernel_which_the_device_code_lacks_is_not_trusted(build, capfd):
    source = """template <class T> __global__ void k(T*) {}
        #ifndef __CUDA_ARCH__
        void f(float* x) { k<<<1, 1>>>(x); }
        #endif
        int value() { return 1; }"""
    assert build(source, "value.cu").value() == 1
    assert route_of("value.cu", capfd).startswith("full build")


def test_relocatable_device_code_gets_the_full_build(build, capfd):
    assert build(KERNEL % (1, 1), "value.cu", cuda_flags=["-rdc=true"]).value() == 1
    assert route_of("value.cu", capfd).startswith("full build")


def test_a_recorded_extension_loads_from_its_bundle(project, tmp_path, cache):
    code = "import kilnjit.torch as t; print(t.load('bundled', sys.argv[1]).value(), kj.stats().compiles)"
    source = write(project, {"module.cpp": MODULE + "int value() { return 4; }"})
    record, bundle = tmp_path / "record", tmp_path / "bundle"
    assert run(code, source, env={"KILNJIT_RECORD": record}) == "4 1"
    cli("bundle", record, "-o", bundle)
    elsewhere = {"KILNJIT_BUNDLE": bundle, "KILNJIT_CACHE_DIR": tmp_path / "empty", "KILNJIT_COMPILE": "forbid"}
    assert run(code, source, env=elsewhere) == "4 0"
