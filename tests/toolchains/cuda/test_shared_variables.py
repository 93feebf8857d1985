"""Kernel variants share their library's device variables. The stand-in runs no kernel: see also tests/gpu."""

import struct

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._devices.cuda import redirection
from kilnjit._model.artifact import Access
from kilnjit._system import elf
from tests.helpers import CUDA_COMPILERS

SOURCE = """
__constant__ float gain;
__device__ int counter;
__device__ float table[4] = {1, 2, 3, 4};
__device__ float* somewhere;
__device__ __noinline__ float look_up(int i) { return table[i]; }
template <int N> __global__ void scale(float* x, int i) { *x = N * gain * look_up(i); }
template <int N> __global__ void count() { atomicAdd(&counter, N); }
template <int N> __global__ void fill(int i) { table[i] = N; }
template <int N> __global__ void point(int i) { somewhere = table + i; }
"""


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
@pytest.mark.parametrize(
    ("kernel", "accesses"),
    [
        ("scale", {"gain": Access.READS, "table": Access.READS}),
        ("count", {"counter": Access.WRITES}),
        ("fill", {"table": Access.WRITES}),
        ("point", {"somewhere": Access.WRITES, "table": Access.EXPOSES}),
    ],
)
def test_the_ptx_says_what_a_kernel_does_with_each_variable(compiler, kernel, accesses):
    built = kj.inline(SOURCE, "cuda", arch=90, compiler=compiler).kernel(kernel)[1].compile()
    assert {use.variable: use.access for use in built._binary.artifact.report.variable_uses} == accesses


@pytest.mark.parametrize("arch", [80, 90, "80;90"])
def test_a_redirected_cubin_has_the_address_in_place_of_a_relocation(arch):
    image = kj.inline(SOURCE, "cuda", arch=arch).kernel("count")[1].compile().path.read_bytes()
    cubin = elf.Elf(redirection.redirected(image, 80 if arch == 80 else 90, {"counter": 0x1234567890}))
    (table,) = [section for section in cubin.sections if section.name == ".nv.constant4"]
    assert struct.pack("<Q", 0x1234567890) in cubin.content(table)
    relocated = [item.symbol.name for section in cubin.relocation_tables() for item in cubin.relocations_in(section)]
    assert "counter" not in relocated


def test_a_cubin_with_a_second_form_of_its_code_is_not_redirected():
    image = kj.inline(SOURCE, "cuda", arch=100).kernel("count")[1].compile().path.read_bytes()
    assert redirection.redirected(image, 100, {"counter": 0x1234567890}) is None


def test_variants_have_a_device_variable_at_one_address(driver):
    count = kj.inline(SOURCE, "cuda").kernel("count")
    count[1](grid=1, block=1)
    count[2](grid=1, block=1)
    assert count[1].symbol("counter").address == count[2].symbol("counter").address


def test_a_static_variable_of_linked_code_is_at_one_address(driver):
    source = "static __device__ int own; template <int N> __global__ void add() { own += N; }"
    add = kj.inline(source, "cuda", flags=["-rdc=true"]).kernel("add")
    assert add[1].symbol("own").address == add[2].symbol("own").address


def test_a_constant_reaches_the_variants_that_were_loaded_before_and_after(driver):
    scale = kj.inline(SOURCE, "cuda").kernel("scale")
    scale[1](None, 0, grid=1, block=1)
    scale[2].symbol("gain").write(np.float32(3))
    scale[3](None, 0, grid=1, block=1)
    assert [scale[n].symbol("gain").read() for n in (1, 2, 3)] == [np.float32(3).tobytes()] * 3


def test_the_address_of_a_constant_with_two_copies_is_refused(driver):
    scale = kj.inline(SOURCE, "cuda").kernel("scale")
    scale[1](None, 0, grid=1, block=1)
    with pytest.raises(kj.LoadError, match=r"variable gain.*address of one has been taken"):
        _ = scale[2].symbol("gain").address


def test_kernels_that_write_two_copies_are_refused(driver, monkeypatch):
    monkeypatch.setattr(redirection, "redirected", lambda *_: None)
    lib = kj.inline(SOURCE, "cuda")
    lib.kernel("scale")[1](None, 0, grid=1, block=1)
    lib.kernel("scale")[2](None, 0, grid=1, block=1)
    with pytest.raises(kj.LoadError, match=r"fill and scale both use the variable table"):
        lib.kernel("fill")[1](0, grid=1, block=1)


def test_a_second_library_has_its_own_device_variables(driver):
    first = kj.inline(SOURCE, "cuda").kernel("count")[1]
    first.symbol("counter").write(np.int32(7))
    assert kj.inline(SOURCE, "cuda").kernel("count")[1].symbol("counter").read() == bytes(4)


def test_variants_that_share_a_flag_share_the_kernel_that_it_is_about():
    source = """
        __global__ void k() {}
        static bool is_set_up;
        template <int N> void* address(bool set_up) {
          if (set_up && !is_set_up) is_set_up = !cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, N);
          return (void*)k;
        }"""
    lib = kj.inline(source, "cuda", arch=90)
    assert lib.address[1](False) == lib.address[2](False)


def test_host_templates_of_a_cuda_file_share_a_host_variable():
    source = "__global__ void k() {} static int n; template <int N> int add() { return n += N; }"
    lib = kj.inline(source, "cuda", arch=90)
    assert [lib.add[1](), lib.add[2]()] == [1, 3]
