"""Under `auto`, a source that NVRTC would read differently goes to nvcc, or is refused. It is never built otherwise."""

import re

import pytest

import kilnjit as kj
from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolchain, toolkits
from kilnjit._toolchains.cuda.nvrtc import agreed_names
from tests.helpers import script, write
from tests.toolchains.cuda.test_nvrtc_meaning import built, needs_nvcc

pytestmark = needs_nvcc

RELAXED = ["--expt-relaxed-constexpr"]
ON_GCC = "#ifdef __GNUC__\n#define V 2\n#else\n#define V 1\n#endif\n"
HEADERS = ["array", "cmath", "cstdlib", "limits", "optional", "span", "type_traits", "utility", "cuda_fp16.h"]
THIRD = "#define THIRD(a, b, c, ...) c\n"
NOTICE = "// Copyright NVIDIA Corporation\n"


@pytest.fixture
def no_nvcc(monkeypatch):
    found = [toolkit._replace(nvcc=()) for toolkit in toolkits.search(settings.read())]
    monkeypatch.setattr(toolkits, "search", lambda *_: iter(found))


@pytest.mark.parametrize(
    ("head", "value"),
    [
        ("#include <limits>\n#include <cuda_fp16.h>\n#define V 1 + std::numeric_limits<__half>::is_signed", 1),
        ("#include <array>\n#include <cuda_fp16.h>\n#include <cuda/std/limits>\n#define V 1 + std::numeric_limits<__half>::is_signed", 1),
        ("#include <type_traits>\n#define V 1 + std::is_integral_v<__int128>", 1),
        ("#include <type_traits>\nenum E { e };\n#define V 1 + std::is_signed_v<std::underlying_type_t<E>>", 1),
        ("#include <utility>\n#define V 1 + std::is_trivially_copyable_v<std::pair<int, int>>", 1),
        ("#include <array>\ntemplate <int N> using A = std::array<int, N>;\n#define V sizeof(A<0>)", 1),
        ("#include <array>\nusing namespace std;\n#define V sizeof(array<int, 0>)", 1),
        ("#include <optional>\nstruct S : std::optional<short> { char c; };\n#define V sizeof(S)", 6),
        ("#ifndef M_PI\n#define M_PI 3.14f\n#endif\n#define V sizeof(M_PI)", 8),
        ("__device__ auto bad(float x) { return isnan(x); }\n#define V sizeof(bad(1))", 1),
        ("#define V sizeof(isnan(1.f))", 1),
        ("#define V sizeof(::signbit(1.0))", 1),
        ("#define V sizeof(pow(1.f, 2))", 8),
        ("struct [[gnu::packed]] S { char a; int b; };\n#define V sizeof(S)", 5),
        ("struct E {};\nstruct S { [[no_unique_address]] E e; int n; };\nconstexpr int n = sizeof(S);\n#define V n", 4),
        ("struct S { char c; } __attribute__((aligned));\n#define V sizeof(S)", 16),
        ("struct S { char c; } __attribute__((warn_unused, __aligned__, unused));\n#define V sizeof(S)", 16),
        ("struct S { char c; } __align__(8);\n#define V sizeof(S)", 8),
        ("typedef struct { char c; int n; } __attribute__((packed)) S;\n#define V sizeof(S)", 5),
        ("enum S { a }\n#if 1\n__attribute__((packed))\n#endif\n;\n#define V sizeof(S)", 1),
        ("#define WITH(x) __attribute__((x))\n#define TIGHT WITH(packed)\nstruct S { char c; int n; } TIGHT;\n#define V sizeof(S)", 5),
        (f"{THIRD}#define N(...) THIRD(0, ##__VA_ARGS__, 2, 1)\n#define V N()", 2),
        (f"{THIRD}#define N(x, rest...) THIRD(x, \\\n ## rest, 2, 1)\n#define V N(0,)", 2),
        ("typedef short S __attribute__((vector_size(8)));\nconstexpr int n = sizeof(S);\n#define V n", 8),
        ('#define V 1\n#pragma push_macro("V")\n#undef V\n#define V 2\n#pragma pop_macro("V")', 1),
        ("#ifdef __CUDACC_RTC__\n#define V 1\n#else\n#define V 2\n#endif", 2),
        ("#ifdef __CUDACC_RELAXED_CONSTEXPR__\n#define V 2\n#else\n#define V 1\n#endif", 2),
    ],
)  # fmt: skip
def test_what_differs_under_nvrtc_goes_to_nvcc(head, value):
    assert built(head, flags=RELAXED) == (value, "nvcc")


@pytest.mark.parametrize(
    ("head", "value"),
    [
        ("#define V sizeof(fmax(1.f, 0))", 8),
        ("#define V sizeof(pow(1.f, 2.f))", 4),
        ("__device__ bool bad(float x) { return isnan(x); }\n#define V sizeof(bad(1))", 1),
        ("#include <cmath>\n#define V (1 + std::isinf(1.f))", 1),
        ("#define V sizeof(NULL)", 8),
        ("struct __attribute__((aligned)) S { char c; };\n#define V sizeof(S)", 16),
        ("__device__ void f() {}\n__device__ __align__(16) char buffer[3];\n#define V 1", 1),
        ("__device__ void f() {}\n__attribute__((noinline)) __device__ void g() {}\n#define V 1", 1),
        ('#define LOG(format, ...) printf("(log) " format, ##__VA_ARGS__)\n#define V 1', 1),
        ("#define JOIN(a, b) a##b\n#define V JOIN(1, 2)", 12),
        ("#if CUDART_VERSION >= 12000\n#define V 2\n#endif", 2),
        ("#include <cmath>\n#define V std::numeric_limits<float>::radix", 2),
        ("#include <array>\n#define V sizeof(std::array<short, 3>)", 6),
        ("#define V (isnan(1.f) || !isfinite(2.f) ? 1 : 2)", 2),
        ("#ifndef _MY_HEADER_H_\n#define _MY_HEADER_H_\n#ifndef _WIN32\n#define V 3\n#endif\n#endif", 3),
        ("#ifndef WHERE\n#define V 3\n#define WHERE __FILE__\n#endif", 3),
        ("#include <cuda_fp16.h>\n#include <mma.h>\n#include <cooperative_groups.h>\n#define V 1", 1),
    ],
)
def test_what_agrees_stays_with_nvrtc(head, value):
    assert built(head) == (value, "nvrtc")


def source_with(expressions):
    """Each expression is on a line of its own, after the headers."""
    lines = [f"#include <{header}>" for header in HEADERS]
    lines += (f"__device__ long v{index} = 1 + {text};" for index, text in enumerate(expressions))
    return "\n".join([*lines, "__global__ void k() {}"])


def known_to_nvrtc(expressions):
    """Each version of libcu++ lacks some functions. A source that calls one goes to nvcc."""
    try:
        kj.inline(source_with(expressions), "cuda", arch=90, std=20, compiler="nvrtc").kernel("k").compile()
    except kj.CompileError as error:
        failed = {int(line) - len(HEADERS) - 1 for line in re.findall(r"inline\.cu\((\d+)\): error", error.log)}
        assert failed, error.log
        return known_to_nvrtc([text for index, text in enumerate(expressions) if index not in failed])
    return expressions


def sizes_and_values(expressions, compiler):
    source = source_with(expressions)
    result = kj.inline(source, "cuda", arch=90, std=20, compiler=compiler).kernel("k").compile()
    found = dict(re.findall(r"\bv(\d+) = (\d+);", result.ptx))
    return {text: found[str(index)] for index, text in enumerate(expressions)}, result.command[0]


def test_the_agreed_functions_and_traits_agree():
    mixed = [("1.f", "1.f"), ("1.", "1."), ("1.f", "1u"), ("1l", "1.f")]
    promoted = sorted(set(agreed_names.MATH_OF_TWO) - {"ldexp", "scalbn", "min", "max"})
    types = ["__half", "wchar_t", "float4", "int[2]", "std::array<int, 2>", "std::span<int>", "std::optional<int>"]
    traits = [*agreed_names.TRAITS_OF_ONE, *(name for name in agreed_names.INTEGER_TRAITS if name.startswith("is_"))]
    of_one = sorted(set(agreed_names.MATH_OF_ONE) - {"labs", "llabs"})
    expressions = [
        *(f"sizeof(std::{name}({x}))" for name in of_one for x in ("1.f", "1.")),
        *(f"sizeof({space}{name}({x}, {y}))" for space in ("", "std::") for name in promoted for x, y in mixed),
        *(f"std::{trait}_v<{type}>" for trait in traits for type in types),
        *(f"sizeof({type})" for type in [*types, "std::pair<char, double>", "std::span<int, 3>"]),
    ]
    expressions = known_to_nvrtc(expressions)
    assert len(expressions) > 250
    under_auto, compiler = sizes_and_values(expressions, "auto")
    assert compiler == "nvrtc"
    assert under_auto == sizes_and_values(expressions, "nvcc")[0]


def test_a_template_argument_counts():
    source = "#include <limits>\n#include <cuda_fp16.h>\ntemplate <class T> __global__ void k(int* x) { *x = 1111 + std::numeric_limits<T>::is_signed; }"
    kernel = kj.inline(source, "cuda", arch=90).kernel("k")
    assert "1112" in kernel["float"].compile().ptx
    assert "1111" in kernel["__half"].compile().ptx


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"v.h": ON_GCC, "compat.h": "// __CUDACC_RTC__"}, (2, "nvcc")),
        ({"cutlass/v.h": NOTICE + ON_GCC}, (2, "nvcc")),
        ({"cutlass/v.h": ON_GCC, "cutlass/cutlass.h": NOTICE}, (2, "nvcc")),
        ({"v.h": NOTICE + ON_GCC, "cutlass/cutlass.h": NOTICE}, (2, "nvcc")),
        ({"cutlass/v.h": NOTICE + ON_GCC, "cutlass/cutlass.h": NOTICE}, (1, "nvrtc")),
    ],
)
def test_only_the_headers_of_a_named_library_are_trusted(project, files, expected):
    write(project, files)
    assert built("".join(f"#include <{name}>\n" for name in files), include_dirs=[project]) == expected


@pytest.mark.parametrize("where", ["CXX", "CXX wrapper", "CUDACXX wrapper"])
def test_flags_outside_the_options_reach_the_kernel(tmp_path, cache, monkeypatch, where):
    head = "#ifndef V\n#define V 1\n#endif"
    assert built(head) == (1, "nvrtc")
    nvcc = next(kit.nvcc for kit in toolkits.search(settings.read()) if kit.nvcc)[0]
    real = "g++" if where.startswith("CXX") else nvcc
    wrapper = script(tmp_path / "bin/compiler", f'exec {real} -DV=2 "$@"')
    monkeypatch.setenv(where.split()[0], str(wrapper) if "wrapper" in where else f"{real} -DV=2")
    assert built(head)[0] == 2


def test_nvccs_error_stands_if_nvrtc_would_take_another_branch():
    with pytest.raises(kj.CompileError, match="helper") as caught:
        built(ON_GCC + "int helper() { return 1; }\n__global__ void other(int* x) { *x = helper(); }")
    assert "it tests __GNUC__" in caught.value.__notes__[0]


def test_nvrtcs_library_serves_a_source_that_nvcc_rejects():
    assert built("#include <tuple>\n#define V std::get<1>(std::make_tuple(*x, 3))") == (3, "nvrtc")


def test_a_broken_nvcc_does_not_make_nvrtcs_meaning_stand(tmp_path, cache, monkeypatch):
    compiler = script(
        tmp_path / "cxx", 'case "$*" in *unit*) echo "error: no memory" >&2; exit 1;; esac\nexec g++ "$@"'
    )
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(kj.CompileError, match="no memory"):
        built("#define V sizeof(isnan(1.f))")


@pytest.mark.parametrize("head", [ON_GCC, "#define V sizeof(pow(1.f, 2)) / 4"])
def test_without_nvcc_a_difference_is_refused(no_nvcc, head):
    with pytest.raises(kj.CompileError, match="compiler='nvrtc' accepts NVRTC's meaning"):
        built(head)
    assert built(head, "nvrtc") == (1, "nvrtc")


def test_without_nvcc_a_source_that_was_written_for_nvrtc_builds(no_nvcc):
    assert built("#ifndef __CUDACC_RTC__\n#include <cstdint>\n#endif\n#define V 1") == (1, "nvrtc")


def test_what_an_earlier_check_let_through_is_built_again(cache, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(toolchain, "_CHECK_VERSION", 1)
        earlier.setattr("kilnjit._toolchains.cuda.nvrtc.differences.find", lambda *_: None)
        assert built(ON_GCC) == (1, "nvrtc")
    assert built(ON_GCC) == (2, "nvcc")
