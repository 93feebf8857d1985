"""Kernels that nvcc builds without their file's host code must be those that it builds from the whole file."""

import logging

import pytest

import kilnjit as kj
from kilnjit._system.elf import Elf
from kilnjit._toolchains.cuda.nvrtc import host_code

ORDINARY = """
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <limits>
#include <stdbool.h>
#include <time.h>
#include <vector>
using namespace std;
#ifdef __GNUC__
constexpr int kWidth = 3;
#else
constexpr int kWidth = 4;
#endif
constexpr int doubled(int n) { return 2 * n; }
enum { kShift = 5 };
constexpr int kSize = doubled(kWidth) << kShift;
template <class T> struct Scale { static constexpr int value = 1; };
template <> struct Scale<float> { static constexpr int value = 7; };
struct Wide { float value; };
__device__ float pick(double) { return 1; }
__device__ float pick(float) { return 2; }
__device__ Wide operator+(Wide a, float b) { return {a.value - b}; }
template <class T> __global__ void unasked(T* x) { *x = 0; }
__global__ void k(float* x, uint n) {
  x[0] = pow(x[1], 3) + abs(x[2]) + min(x[3], 1.0) + kSize + Scale<float>::value + pick(x[4]) + (Wide{x[5]} + n).value;
  x[1] = sizeof(FILE) + sizeof(vector<int>) + isnan(x[6]);
}
struct Log { ofstream file; void say(); };
void Log::say() { file << time(nullptr); }
int main() {
  vector<float> data(4);
  sort(data.begin(), data.end());
  unasked<<<1, 1>>>(data.data());
  k<<<1, 1>>>(data.data(), 4);
  cout << data[0];
}
"""


def code_of_kernels(source):
    elf = Elf(kj.inline(source, "cuda", arch=90).kernel("k").compile().path.read_bytes())
    return {section.name: elf.content(section) for section in elf.sections if section.name.startswith(".text.")}


def test_a_kernel_is_the_same_without_its_host_code(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kilnjit")
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "pruned"))
    pruned = code_of_kernels(ORDINARY)
    assert "full build" not in caplog.text
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "whole"))
    monkeypatch.setenv("KILNJIT_FULL_BUILD", "1")
    whole = code_of_kernels(ORDINARY.replace("unasked<<<1, 1>>>(data.data());", ""))
    assert "full build" in caplog.text
    assert pruned == whole


INSTANTIATING = """
#include <vector>
struct Params { int n; };
template <int N> __global__ void k(Params params, int* out) { *out = N + params.n; }
__global__ void broken() { asm("no_such_instruction;"); }
template <int N> void launch() { k<N><<<1, 1>>>({}, nullptr); }
template void launch<1>();
struct Runner { void run(); };
void Runner::run() { launch<2>(); }
"""


def test_a_variant_and_its_layout_bring_no_other_kernel(driver):
    kernel = kj.inline(INSTANTIATING, "cuda", flags=["-Wall"]).kernel("k")[3]
    kernel({"n": 1}, None, grid=1, block=1)
    sections = Elf(kernel.compile().path.read_bytes()).sections
    assert [section.name for section in sections if section.name.startswith(".text.")] == [".text._Z1kILi3EEv6ParamsPi"]


def test_a_template_that_only_the_host_code_instantiates_is_still_the_only_kernel():
    source = "template <int N> __global__ void k() {}\nint main() { k<4><<<1, 1>>>(); }"
    assert kj.inline(source, "cuda", arch=90).kernel("k")[4].compile().signature.name == "k<4>"
    macro = "#define MAKE template <int N> __global__ void k() {}\nMAKE\nint main() { k<4><<<1, 1>>>(); }"
    assert kj.inline(macro, "cuda", arch=90).kernel().compile().signature.name == "k<4>"


def test_a_typo_is_shown_as_the_users_own_line():
    source = "#include <vector>\n#define SCALE(x) ((x) * 1024)\n__global__ void k(int* out) {\n  *out = SCALE(otu[0]);  // Oops.\n}"
    with pytest.raises(kj.CompileError) as raised:
        kj.inline(source, "cuda", arch=90).kernel().compile()
    assert str(raised.value).splitlines()[:2] == [
        'inline.cu:4: identifier "otu" is undefined',
        "  *out = SCALE(otu[0]);  // Oops.",
    ]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("#include <cstdint>\n#include <iostream>", "<iostream>"),
        ("#if A\n#endif\nvoid f() { k<<<1, 1>>>(); }", "a launch"),
        ("#ifndef __CUDACC_RTC__\n#include <iostream>\nvoid f() { k<<<1, 1>>>(); }\n#endif", ""),
        ('// k<<<1, 1>>>();\n#define LAUNCH k<<<1, 1>>>()\nauto text = "<<<";', ""),
    ],
)
def test_nvrtc_is_skipped_only_for_host_code_that_it_would_see(source, found):
    assert host_code.find(source.encode()) == found
