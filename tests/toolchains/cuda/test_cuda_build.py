"""NVRTC, nvcc, toolkits and targets. Nothing here needs a GPU."""

import os
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._system import settings
from kilnjit._toolchains.cuda import targets, toolkits
from tests.helpers import CUDA_COMPILERS, NO_GPU, Spy, needs_clang, run, script, write
from tests.toolchains.host.test_host import ODD_NAMES

KERNEL = "__global__ void k(float* x) { *x = 1; }\n"


def cuda(source, **options):
    return kj.inline(source, "cuda", **{"arch": "90", **options})


def compiler_of(kernel):
    return os.path.basename(kernel.compile().command[0])


@pytest.fixture(scope="module")
def wheels():
    found = [kit for kit in toolkits.search(settings.read()) if kit.why == "pip wheels" and kit.nvcc]
    return Path(found[0].root) if found else pytest.skip("needs NVIDIA's compiler wheels")


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_the_compiler_sees_through_typedefs_and_macros(compiler):
    source = """
        #include <cstdint>
        #include <type_traits>
        #include <cuda_bf16.h>
        #define GLOBAL static __global__ __launch_bounds__(64)
        typedef std::conditional_t<true, __nv_bfloat16, float> real;
        namespace { GLOBAL void k(const real* __restrict__ x, std::uint32_t n, float4 v) {} }
    """
    built = cuda(source, compiler=compiler).kernel("k").compile()
    assert str(built.signature) == "k(const __nv_bfloat16* x, unsigned int n, float4 v)"
    assert built.path.suffix == ".cubin" and os.path.basename(built.command[0]) == compiler


@pytest.mark.parametrize(
    ("dtype", "spelled"),
    [
        (torch.float16, "__half"),
        (ml_dtypes.bfloat16, "__nv_bfloat16"),
        (torch.float8_e5m2, "__nv_fp8_e5m2"),
        (np.uint8, "unsigned char"),
    ],
)
def test_a_dtype_brings_its_own_header(dtype, spelled):
    kernel = cuda("template <class T> __global__ void k(T* x) {}", compiler="nvrtc").kernel()
    assert kernel[dtype].compile().signature.parameters[0].type == f"{spelled}*"


def test_plain_kernels_share_one_binary():
    lib = cuda(
        KERNEL
        + 'extern "C" __global__ void j() {}\n#define MAKE(n) __global__ void n(int) { ++state; }\n__device__ int state;\nMAKE(m)'
    )
    assert len({lib.kernel(name).compile().path for name in "kjm"}) == 1
    with pytest.raises(kj.ArgumentError, match="3 kernels: j, k, m"):
        lib.kernel().compile()


def test_auto_prefers_nvrtc_and_remembers_when_it_needs_nvcc(cache, caplog):
    assert compiler_of(cuda(KERNEL).kernel()) == "nvrtc"
    source = "#include <vector>\ntemplate <int N> __global__ void k() {}\nvoid go() { std::vector<int> v; k<1><<<1, 1>>>(); }"
    caplog.set_level("INFO", "kilnjit")
    assert [compiler_of(cuda(source).kernel("k")[n]) for n in (1, 2, 1)] == ["nvcc"] * 3
    assert caplog.text.count("with NVRTC") == 1 and caplog.text.count("with nvcc") == 2
    with pytest.raises(kj.CompileError, match="vector"):
        cuda(source, compiler="nvrtc").kernel("k")[1].compile()


def test_asking_for_the_wrong_kind_shows_the_right_call():
    lib = cuda(KERNEL + "int host() { return 1; }\n__device__ int helper() { return 2; }")
    with pytest.raises(kj.ArgumentError, match=r"k is a kernel.*lib\.kernel\('k'\)"):
        lib.k(None)
    with pytest.raises(kj.ArgumentError, match=r"host function.*lib\.host\("):
        lib.kernel("host").compile()
    with pytest.raises(kj.ArgumentError, match="__device__ function"):
        lib.helper()


def test_a_cu_file_has_host_functions_and_links_with_cpp_files(project):
    source = """
        #include <cuda_fp16.h>
        #include <cuComplex.h>
        #define ON_GPU __device__
        ON_GPU int disguised() { return 0; }
        int other();
        int add(int n) { return n + other(); }
        float widen(__half h, const __half* p, cuComplex* z, float2* pairs) { return __half2float(h); }
        cudaError_t fail() { return cudaErrorInvalidValue; }
    """
    write(project, {"a.cu": source, "b.cpp": "#include <cuda_runtime.h>\nint other() { return sizeof(float4); }"})
    lib = kj.load([project / "a.cu", project / "b.cpp"], arch=90)
    assert (lib.add(1), lib.widen(0.1, np.ones(1, "float16"), np.ones(1, "complex64"), np.ones(2, "float32"))) == (
        17,
        np.float16(0.1),
    )
    with pytest.raises(kj.ArgumentError, match="'z' needs complex64"):
        lib.widen(0, None, np.ones(1, "complex128"), None)
    with pytest.raises(kj.LaunchError, match=r"cudaErrorInvalidValue \(1\): invalid argument"):
        lib.fail()
    with pytest.raises(kj.ArgumentError, match="__device__ function"):
        lib.disguised()


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_errors_lead_with_the_users_file_and_line(project, compiler):
    for source, lead in (
        ("\n__global__ void k() { oops; }", '2: identifier "oops"'),
        ('#include "absent.h"\n' + KERNEL, "1: .*absent"),
    ):
        with pytest.raises(kj.CompileError, match=rf"^{project}/a\.cu:{lead}") as caught:
            kj.load(write(project, {"a.cu": source}), arch=90, compiler=compiler).kernel("k").compile()
        assert caught.value.command and "a.cu" in caught.value.log


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_odd_paths_and_encodings_build_hit_and_rebuild(project, tmp_path, monkeypatch, compiler):
    name = " ".join(ODD_NAMES)
    folder = project / name
    source = (
        b"\xef\xbb\xbf"
        + f'#include "{name}.h"\r\n#include <k.h>\r\n'.encode()
        + b"// caf\xe9\r\n__global__ void k(A* a, K* b) {}"
    )
    path = write(
        folder, {f"{name}.cu": source, f"{name}.h": "#define A int", f"{name}/k.h": b"\xef\xbb\xbf#define K float\r\n"}
    )
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / name.replace(":", "") / "cache"))

    def build(**options):
        built = kj.load(path, arch=90, compiler=compiler, include_dirs=[folder / name], **options).kernel().compile()
        return str(built.signature), built.cached

    assert [build(), build()] == [("k(int* a, float* b)", False), ("k(int* a, float* b)", True)]
    write(folder, {f"{name}.h": "#define A long"})
    assert build() == ("k(long* a, float* b)", False)
    write(folder, {f"{name}/k.h": "#define K bool"})
    assert build(lineinfo=True) == ("k(long* a, bool* b)", False)


def test_a_source_is_not_cut_short_at_the_byte_0xff(project):
    path = write(project, {"k.cu": b"__global__ void first() {}\n// \xff\n__global__ void second() {}\n"})
    assert "second" in kj.load(path, arch=90).kernel("second").compile().ptx
    with pytest.raises(kj.CompileError, match=r"k\.cu:1: .*0xFF"):
        kj.load(path, arch=90, compiler="nvrtc").kernel("first").compile()


@pytest.mark.parametrize("mark, line_end", [("\ufeff", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_nvrtc_reads_marks_and_line_ends_as_it_reads_plain_text(project, mark, line_end):
    def build(folder, value, mark="", line_end="\n"):
        files = {
            "a.cu": '// A.\n#include "v.h"\n#include "sub/w.h"\ntemplate <int N> __global__ void k(V* x) { *x = {}; }',
            "v.h": f"#pragma once\n// V.\nstruct V {{ int v = \\\n {value}; }};\n",
            "sub/w.h": '#include "../v.h"\n',
        }
        path = write(project / folder, {name: mark + text.replace("\n", line_end) for name, text in files.items()})
        ptx = kj.load(path, arch=90, compiler="nvrtc").kernel("k")[1].compile().ptx
        return re.sub(r"_s[0-9a-f]{8}_", "", ptx)  # Labels contain a hash of the source's bytes.

    for value in (1234, 5678):
        assert build("odd", value, mark, line_end) == build("plain", value)
        assert str(value) in build("odd", value, mark, line_end)
    with pytest.raises(kj.CompileError, match=r"odd/v\.h:4.*unknown.*\n.* unknown; };"):
        build("odd", "unknown", mark, line_end)


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_defines_stay_text(tmp_path, compiler):
    text = f"a,b $(touch {tmp_path}/x) `touch {tmp_path}/y` 'q' \\\" \\\\;"
    source = "template <int N> struct Length {};\n__global__ void k(Length<sizeof(TEXT)>*) {}"
    built = cuda(source, defines={"TEXT": f'"{text}"'}, compiler=compiler).kernel().compile()
    assert built.signature.parameters[0].type == f"Length<{len(text) - 1}>*" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (90, ("90a",)),
        ("9.0", ("90a",)),
        ("sm_90a", ("90a",)),
        ("sm_90", ("90",)),
        ("8.0;9.0+PTX", ("80", "90a", "90+PTX")),
        ("12.0 10.3, 100f", ("100f", "103a", "120a")),
        ("Ampere", ("80", "86+PTX")),
    ],
)
def test_targets_are_read_in_every_spelling(text, expected):
    assert targets.parse(str(text), "arch=") == expected


@pytest.mark.parametrize("arch", [90, (9, 0), "100f", "8.0;9.0+PTX"])
def test_targets_build(arch):
    built = cuda(KERNEL, arch=arch).kernel().compile()
    assert all(f".target sm_{name.removesuffix('+PTX')}" in built.ptx for name in built._binary.recipe.target)


@pytest.mark.parametrize(
    ("arch", "match"),
    [("banana", "not a CUDA target. Write 90"), ("sm_70", "cannot build for sm_70.*75, 80"), ("80a", "sm_80a")],
)
@pytest.mark.parametrize("compiler", ["auto", "nvrtc"])
def test_a_bad_target_is_an_early_error(arch, match, compiler):
    with pytest.raises(kj.ToolchainError, match=match):
        cuda(KERNEL, arch=arch, compiler=compiler).kernel().compile()


def test_with_no_gpu_the_target_is_never_a_guess():
    code = f"""
        try:
            print(kj.inline({KERNEL!r}, "cuda").kernel().compile().command[1])
        except kj.ToolchainError as error:
            print(error)
    """
    assert "set KILNJIT_ARCH=90" in run(code, env=NO_GPU)
    assert run(code, env={**NO_GPU, "TORCH_CUDA_ARCH_LIST": "8.6"}) == "-arch=sm_86"
    assert run(code, env={**NO_GPU, "TORCH_CUDA_ARCH_LIST": "8.6", "KILNJIT_ARCH": "89"}) == "-arch=sm_89"


def test_compiling_for_a_given_arch_leaves_the_driver_alone_and_a_fork_works(stand_in, cache):
    code = f"""
        import ctypes
        lib = kj.inline({KERNEL!r} + "template <int N> __global__ void t() {{}}", "cuda", arch=90)
        lib.kernel("k").compile()
        print(ctypes.CDLL("libcuda.so.1").stand_in_initialised(), flush=True)
        if os.fork() == 0:
            lib.kernel("k")(None, grid=1, block=1)
            lib.kernel("t")[1](grid=1, block=1)
            print("child", flush=True)
            sys.exit()
        print(os.wait()[1], lib.kernel("t")[2].compile().cached)
    """
    assert run(code, env={"LD_LIBRARY_PATH": stand_in.folder}).split() == ["0", "child", "0", "False"]


def test_a_toolkit_of_pip_wheels_is_found_and_links(wheels, tmp_path, cache):
    """With no nvcc on PATH and the environment not activated."""
    for name in ("g++", "gcc", "as", "ld", "sh"):
        (tmp_path / name).symlink_to(shutil.which(name))
    code = f"""
        lib = kj.inline({KERNEL!r} + "int f() {{ return *cudaGetErrorName(cudaSuccess); }}", "cuda", arch=90)
        print(lib.f(), lib.f.compile().command[0], lib.kernel().compile().command[0])
        print([line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line][0])
    """
    env = {
        "PATH": tmp_path,
        "CUDA_HOME": None,
        "CUDA_PATH": None,
        "CUDACXX": None,
        "VIRTUAL_ENV": None,
        "LD_LIBRARY_PATH": None,
    }
    assert run(code, env=env).split() == [str(ord("c")), f"{wheels}/bin/nvcc", "nvrtc", f"{wheels}/lib/libcudart.so.13"]


def test_a_toolkit_reached_through_a_link_is_the_same_toolkit(wheels, tmp_path, cache, monkeypatch):
    (tmp_path / "it's a link").symlink_to(wheels)
    results = []
    for home in (wheels, tmp_path / "it's a link"):
        monkeypatch.setenv("CUDA_HOME", str(home))
        results += [
            cuda("#include <cuda_fp16.h>\n" + KERNEL, compiler=name).kernel().compile().cached
            for name in CUDA_COMPILERS
        ]
    assert results == [False, False, True, True]


@pytest.mark.parametrize("name", ["CUDA_HOME", "CUDA_PATH", "CUDACXX"])
def test_a_bad_explicit_setting_is_an_error(monkeypatch, name):
    for other in ("CUDA_HOME", "CUDACXX"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, "/nowhere")
    with pytest.raises(kj.ToolchainError, match=f"{name} .*/nowhere"):
        cuda(KERNEL).kernel().compile()


def test_cudacxx_and_cxx_may_be_wrappers(wheels, tmp_path, cache, monkeypatch):
    spy = Spy(tmp_path / "spy", real=str(wheels / "bin/nvcc"))
    launcher = script(tmp_path / "odd, name" / "launch", 'exec "$@" -DELEMENT=short')
    monkeypatch.setenv("CUDACXX", str(spy.path))
    monkeypatch.setenv("CXX", f"'{launcher}' g++")
    for expected in (1, 0):
        built = cuda("__global__ void k(ELEMENT* x) {}", compiler="nvcc").kernel().compile()
        assert (str(built.signature), spy.compiles()) == ("k(short* x)", expected)


@needs_clang
def test_nvcc_works_with_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert cuda(KERNEL + "int f() { return __clang__; }").f() == 1


def test_a_crash_of_nvrtc_is_an_error_and_not_a_crash(tmp_path):
    source = """
        extern "C" {
        int nvrtcVersion(int* major, int* minor) { *major = 13; *minor = 0; return 0; }
        int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
        int nvrtcGetSupportedArchs(int* archs) { *archs = 90; return 0; }
        int nvrtcCreateProgram() { __builtin_trap(); }
        }
    """
    library = shutil.copy(kj.inline(source).nvrtcVersion.compile().path, tmp_path / "libnvrtc.so.13")
    with pytest.raises(kj.CompileError, match="nvrtc was killed by SIG"):
        cuda(KERNEL, compiler=library).kernel().compile()


@pytest.mark.parametrize("flags", [["-arch=native"], ["-gencode", "arch=compute_80,code=sm_80"]])
def test_a_flag_cannot_contradict_the_target(flags):
    with pytest.raises(kj.ArgumentError, match="Use arch="):
        cuda(KERNEL, flags=flags).kernel().compile()


def test_flags_macros_and_constants_mean_under_nvrtc_what_they_do_under_nvcc():
    source = "#include <math.h>\n#define Kernel __global__ void\nKernel k(A* a, B* b) { *a = INFINITY + M_PI; }"
    built = cuda(source, flags=["-DA=float,B=int"], compiler="nvrtc").kernel("k").compile()
    assert str(built.signature) == "k(float* a, int* b)"
