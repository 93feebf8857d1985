"""A source means the same under `auto` as under nvcc: each stand-in is compared, and other differences fall back."""

import re
import shutil

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._system import settings
from kilnjit._system.elf import Elf
from kilnjit._toolchains.cuda import toolkits
from tests.helpers import ROOT, write

STDLIB = ROOT / "src/kilnjit/_toolchains/cuda/nvrtc/stdlib"
HEADERS = "cfloat climits cmath cstddef cstdint cstdlib cstring float.h limits.h math.h stddef.h stdint.h".split()
WIDTHS = [f"{kind}{bits}" for kind in ("", "_least", "_fast") for bits in (8, 16, 32, 64)] + ["ptr", "max"]
TYPES = [f"{space}{sign}int{width}_t" for space in ("", "std::") for sign in ("", "u") for width in WIDTHS]
TYPES += ["size_t", "ptrdiff_t", "std::size_t", "std::ptrdiff_t", "wchar_t", "char"]
# The macros that the C and C++ standards give these headers, whether the stand-ins or libcu++ define them.
STANDARD_MACROS = [
    *(f"{limit}" for width in WIDTHS for limit in (f"INT{width.upper()}_MIN", f"INT{width.upper()}_MAX", f"UINT{width.upper()}_MAX")),
    *(f"{name}_{end}" for name in "CHAR SCHAR SHRT INT LONG LLONG PTRDIFF".split() for end in ("MIN", "MAX")),
    *(f"{name}_MAX" for name in "UCHAR USHRT UINT ULONG ULLONG SIZE".split()),
    *(f"{sign}INT{width}_C(1)" for sign in ("", "U") for width in ("8", "16", "32", "64", "MAX")),
    "CHAR_BIT",
]  # fmt: skip
AGREED = "__CUDA_ARCH__ __CUDACC__ __CUDACC_VER_MAJOR__ __cplusplus __LP64__".split()
PROBE = """
template <class T> struct Code;
#define CODE(type, n) template <> struct Code<type> { static constexpr int value = n; };
CODE(char, 1) CODE(signed char, 2) CODE(unsigned char, 3) CODE(short, 4) CODE(unsigned short, 5) CODE(int, 6)
CODE(unsigned, 7) CODE(long, 8) CODE(unsigned long, 9) CODE(long long, 10) CODE(unsigned long long, 11)
CODE(float, 12) CODE(double, 13) CODE(wchar_t, 14)
template <class T> struct Probe { long long code; T value; };
#define PROBE(n, ...) __device__ Probe<decltype(__VA_ARGS__)> probe_##n = {Code<decltype(__VA_ARGS__)>::value, __VA_ARGS__};
"""

needs_nvcc = pytest.mark.skipif(not any(kit.nvcc for kit in toolkits.search(settings.read())), reason="needs nvcc")


def own_macros():
    texts = (path.read_text() for path in STDLIB.rglob("*") if path.is_file() and not path.name.startswith("kilnjit"))
    return sorted({name for text in texts for name in re.findall(r"^#\s*define ([A-Z]\w+) ", text, re.M)})


def values(project, expressions, compiler):
    """Each expression's type and bytes, as the cubin holds them."""
    lines = [*(f"#include <{header}>" for header in HEADERS), PROBE]
    lines += (f"PROBE({index}, {expression})" for index, expression in enumerate(expressions))
    source = write(project, {"probe.cu": "\n".join(lines)})
    cubin = Elf(kj.build(source, kind="cubin", arch=90, compiler=compiler).path.read_bytes())
    found = {symbol.name: cubin.value(symbol) for symbol in cubin.symbols if symbol.name.startswith("probe_")}
    return {expression: found[f"probe_{index}"].hex() for index, expression in enumerate(expressions)}


@needs_nvcc
def test_each_macro_and_type_of_the_stand_ins_is_nvccs(project):
    expressions = [*own_macros(), *STANDARD_MACROS, *AGREED, *(f"static_cast<{name}>(-1)" for name in TYPES)]
    assert {"FLT_MAX", "M_PI_2", "HUGE_VALF", "NAN", "LONG_MAX"} <= set(expressions)
    assert values(project, expressions, "nvrtc") == values(project, expressions, "nvcc")


def built(head, compiler="auto", **options):
    """The number that a kernel stores, and the compiler that built it."""
    source = head + "\n__global__ void k(int* x) { *x = (V) * 1111; }"
    result = kj.inline(source, "cuda", arch=90, compiler=compiler, **options).kernel("k").compile()
    return int(re.findall(r"\b\d{4,5}(?=;)", result.ptx)[-1]) // 1111, result.command[0].rpartition("/")[2]


@needs_nvcc
@pytest.mark.parametrize(
    "head",
    [
        "#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__\n#define V 1\n#else\n#define V 2\n#endif",
        "#ifdef __GNUC__\n#define V 2\n#else\n#define V 1\n#endif",
        "#define ON_LINUX __linux__\n#if ON_LINUX\n#define V 2\n#else\n#define V 1\n#endif",
        "#if __has_include(<vector>)\n#define V 2\n#else\n#define V 1\n#endif",
        "#include <cmath>\n#ifdef M_PIl\n#define V 2\n#else\n#define V 1\n#endif",
        "#include <cstdint>\n#define V sizeof(uint_fast32_t)",
        "#define V sizeof(pow(1.5f, 2))",
        "#include <functional>\n#define V sizeof(std::tuple<char, char, int>)",
        "struct __attribute__((packed)) S { char a; int b; };\n#define V sizeof(S)",
        "#pragma pack(1)\nstruct S { char a; int b; };\n#pragma pack()\n#define V sizeof(S)",
        "struct S { char a : 3; int b : 9; long c; };\n#define V sizeof(S)",
    ],
)
def test_auto_gives_what_nvcc_gives(head):
    assert built(head)[0] == built(head, "nvcc")[0]


@needs_nvcc
def test_a_macro_that_only_nvrtc_defines_counts_too():
    head = "#ifdef __USE_FAST_MATH__\n#define V 2\n#else\n#define V 1\n#endif"
    assert built(head, fast_math=True) == built(head, "nvcc", fast_math=True)


@needs_nvcc
def test_a_test_in_a_header_counts_until_it_is_edited_away(project):
    write(project, {"v.h": "#ifdef __GNUC__\n#define V 2\n#endif\n#ifndef V\n#define V 1\n#endif"})
    assert built('#include "v.h"', include_dirs=[project]) == (2, "nvcc")
    write(project, {"v.h": "#if __CUDA_ARCH__ >= 900 && !defined(MY_OWN)\n#define V 3\n#endif"})
    assert built('#include "v.h"', include_dirs=[project]) == (3, "nvrtc")


@pytest.mark.parametrize("first", ["", "#include <cstdint>"])
def test_int64_is_long(first):
    source = (
        first
        + "\ntemplate <class T> struct N { enum { v = 2222 }; }; template <> struct N<long> { enum { v = 1111 }; };"
    )
    source += "\ntemplate <class T> __global__ void k(T* x) { *x = N<T>::v; }"
    assert "1111" in kj.inline(source, "cuda", arch=90, compiler="nvrtc").kernel("k")[np.int64].compile().ptx


def test_earlier_compiles_do_not_crash_later_ones(cache):
    head = "#include <cuda_fp16.h>\n__global__ void other(int* x) { *x = 0; }\n#define V "
    assert [built(f"{head}{value}", "nvrtc")[0] for value in (1, 2, 3, 4)] == [1, 2, 3, 4]


def test_nvccs_flags_for_the_host_and_common_headers_need_no_nvcc():
    flags = ["-m64", "-Xfatbin", "-compress-all", "--threads=2", "-cudart=shared"]
    assert built("#include <cstring>\n#include <cfloat>\n#define V 1", "nvrtc", flags=flags) == (1, "nvrtc")


@needs_nvcc
@pytest.mark.parametrize(("lang", "call"), [("kernel", lambda lib: lib.kernel("k")), ("host", lambda lib: lib.f)])
def test_a_log_of_ptxas_that_cannot_be_read_passes_no_check(tmp_path, cache, monkeypatch, lang, call):
    real = next(kit.nvcc for kit in toolkits.search(settings.read()) if kit.nvcc)[0]
    wrapper = write(
        tmp_path,
        {
            "nvcc": f'#!{shutil.which("bash")}\nset -o pipefail\n{{ {real} "$@" 2>&1 >&3 | sed "s/Compiling entry/Building/" >&2; }} 3>&1\n'
        },
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("KILNJIT_FULL_BUILD", "1")  # Otherwise ptxas would not run under the wrapper.
    entry = call(kj.inline("__global__ void k() {}\nvoid f() {}", "cuda", arch=90, compiler=wrapper))
    assert entry.compile().resources is None
    with pytest.raises(kj.CompileError, match="cannot be checked for spills"):
        entry.with_options(forbid_spills=True).compile()
