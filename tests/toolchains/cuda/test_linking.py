"""Device code across files, NVIDIA's wheels, and the variables that a file's functions and kernels share."""

import ctypes
import logging
import subprocess

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._system.elf import Elf
from kilnjit._toolchains.cuda import wheels
from tests.helpers import CUDA_COMPILERS, cli, run, write

pytestmark = pytest.mark.slow

TWO_FILES = {
    "a.cu": """
        __device__ int twice(int);
        __global__ void first(int* out, int add = 5) { *out = twice(*out) + add; }
        template <int N> __global__ void scaled(int* out) { *out = twice(N); }
        int answer() { return 42; }
    """,
    "b.cu": "__device__ int twice(int v) { return 2 * v; }\nstatic __global__ void second(int* out) { *out = twice(1); }",
}


def undefined(compiled):
    elf = Elf(compiled.path.read_bytes())
    return [symbol.name for symbol in elf.symbols if symbol.name.startswith(("_Z", "__cuda")) and not symbol.section]


def two_files(project, **options):
    write(project, TWO_FILES)
    return kj.load([project / "a.cu", project / "b.cu"], **options)


@pytest.mark.parametrize("options", [{}, {"flags": ["-rdc=true"]}, {"flags": ["-rdc=true"], "compiler": "nvrtc"}])
def test_kernels_call_the_device_functions_of_other_files(project, driver, options):
    lib = two_files(project, **options)
    first, second = lib.kernel("first"), lib.kernel("second")
    assert undefined(first.compile()) == undefined(lib.kernel("scaled")[3].compile()) == []
    assert first.compile().path == second.compile().path
    first(None, grid=1, block=1)
    second(None, grid=1, block=1)
    events = driver.events()
    assert [event["call"] for event in events].count("load") <= 1  # An earlier test may have loaded the same binary.
    assert [len(event["arguments"]) for event in events if event["call"] == "launch"] == [2, 1]


def test_the_host_functions_of_such_files_load_too(project):
    assert two_files(project, arch=90).answer() == 42


def test_a_link_can_have_several_targets(project, driver):
    kernel = two_files(project, arch="80;90").kernel("first")
    kernel(None, grid=1, block=1)
    assert kernel.compile().path.suffix == ".fatbin"


def test_a_link_that_was_needed_is_found_again_without_a_compile(project, cache, tmp_path):
    write(project, TWO_FILES)
    code = "print(kj.load(['a.cu', 'b.cu'], arch=90).kernel('first').compile().cached)"
    assert run(code, cwd=project, env={"KILNJIT_RECORD": tmp_path / "run.jsonl"}) == "False"
    assert run(code, cwd=project, env={"KILNJIT_COMPILE": "forbid"}) == "True"
    cli("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "k.kjb")
    deployed = {
        "KILNJIT_BUNDLE": tmp_path / "k.kjb",
        "KILNJIT_COMPILE": "forbid",
        "KILNJIT_CACHE_DIR": tmp_path / "new",
    }
    assert run(code, cwd=project, env=deployed) == "True"


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_an_extern_variable_is_the_other_files(project, driver, compiler):
    files = {
        "a.cu": "extern __device__ int shared;\n__global__ void k(int* o) { *o = shared; }",
        "b.cu": "__device__ int shared = 7;",
    }
    write(project, files)
    compiled = kj.load([project / "a.cu", project / "b.cu"], compiler=compiler).kernel("k").compile()
    elf = Elf(compiled.path.read_bytes())
    assert [elf.value(symbol) for symbol in elf.symbols if symbol.name == "shared"] == [np.int32(7).tobytes()]


@pytest.mark.parametrize("host_code", ["", "#include <iostream>\nint main() { std::cout << 1; }\n"])
def test_a_kernel_can_launch_a_kernel(host_code):
    source = "__global__ void child(int* o) { *o = 7; }\n__global__ void parent(int* o) { child<<<1, 1>>>(o); }"
    source = host_code + source
    compiled = kj.inline(source, "cuda", arch=90).kernel("parent").compile()
    assert not [name for name in undefined(compiled) if "CDP2LaunchDevice" in name]


@pytest.mark.parametrize("by_name", [False, True])
def test_device_code_comes_from_a_static_library(project, by_name):
    source = write(project, {"b.cu": TWO_FILES["b.cu"]})
    kj.build(source, kind="object", output=project / "b.o", arch=90, flags=["-rdc=true"])
    archive = project / ("libtwice.a" if by_name else "twice $(1), it's.a")
    subprocess.run(["ar", "rcs", archive, project / "b.o"], check=True)
    options = {"libraries": ["twice"], "link_flags": [f"-L{project}"]} if by_name else {"libraries": [archive]}
    lib = kj.inline(TWO_FILES["a.cu"], "cuda", arch=90, **options)
    assert undefined(lib.kernel("first").compile()) == []
    assert lib.answer() == 42


def test_a_device_function_that_nothing_defines_is_named():
    with pytest.raises(kj.CompileError, match=r"uses twice\(int\), which nothing defines"):
        kj.inline(TWO_FILES["a.cu"], "cuda", arch=90).kernel("first").compile()


def test_a_wheel_supplies_a_header_and_a_library_that_the_toolkit_lacks(tmp_path, cache):
    root = tmp_path / "site/nvidia/cu13"
    source = write(
        root,
        {"cufft.c": "int cufftAnswer(void) { return 42; }", "include/cufftAnswer.h": 'extern "C" int cufftAnswer();'},
    )
    (root / "lib").mkdir()
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcufftw.so.99", "-o", root / "lib/libcufftw.so.99"]
    subprocess.run(["gcc", source, *flags], check=True)
    code = """
        sys.path.append(sys.argv[1])
        source = "#include <cufftAnswer.h>\\nint answer() { return cufftAnswer(); }"
        print(kj.inline(source, "cuda", arch=90, libraries=["cufftw"]).answer())
    """
    assert run(code, tmp_path / "site") == "42"
    moved = (tmp_path / "site").rename(tmp_path / "moved")
    assert run(code, moved, env={"KILNJIT_COMPILE": "forbid"}) == "42"


def test_a_missing_header_names_its_wheel():
    with pytest.raises(kj.CompileError, match=r"cublas_absent\.h is in NVIDIA's wheel: pip install nvidia-cublas"):
        kj.inline("#include <cublas_absent.h>\n__global__ void k() {}", "cuda", arch=90).kernel().compile()


@pytest.mark.parametrize(
    ("log", "major", "wheel"),
    [
        ("/usr/bin/ld: cannot find -lcublasLt: No such file or directory", 13, "nvidia-cublas"),
        ("ld.lld: error: unable to find library -lcusolver", 12, "nvidia-cusolver-cu12"),
        ("mold: fatal: library not found: cudnn", 13, "nvidia-cudnn-cu13"),
        ("/usr/bin/ld: cannot find -lz", 13, ""),
    ],
)
def test_a_missing_library_names_its_wheel(log, major, wheel):
    assert wheels.advice(log, major).rpartition(" ")[2] == wheel


def test_a_kernel_that_a_header_brings_is_not_the_only_kernel(project):
    files = {"k.cu": '#include "other.cuh"\n__global__ void mine() {}', "other.cuh": "__global__ void theirs() {}"}
    lib = kj.load(write(project, files), arch=90)
    assert lib.kernel().compile().signature.name == "mine"
    assert lib.kernel("theirs").compile().signature.name == "theirs"


# The stand-in driver cannot serve the CUDA runtime. So this source has its own version of the three functions that
# kilnjit asks the runtime, which answer for the stand-ins of the kernel and of the variable.
SHARED = """
static __constant__ float gain;
namespace { __global__ void amplify(float* x) { *x *= gain; } }
static float device_copy;
static void* handle;
void set_gain(float value) { device_copy = value; }
void set_handle(void* function) { handle = function; }
extern "C" {
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* symbol) {
  *function = (cudaFunction_t)handle;
  return handle && symbol == (void*)&amplify ? cudaSuccess : cudaErrorInvalidDeviceFunction;
}
cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  *address = &device_copy;
  return symbol == &gain ? cudaSuccess : cudaErrorInvalidSymbol;
}
cudaError_t cudaGetSymbolSize(size_t* size, const void*) { return *size = sizeof gain, cudaSuccess; }
}
"""


def test_a_kernel_runs_from_the_binary_of_its_files_host_functions(driver):
    other = kj.inline('extern "C" __global__ void of_the_runtime(float*) {}', "cuda").kernel()
    other(None, grid=1, block=1)
    module, function = ctypes.c_void_p(), ctypes.c_void_p()

    def load(device, context):
        driver.library.cuModuleLoadData(ctypes.byref(module), other.compile().path.read_bytes())
        driver.library.cuModuleGetFunction(ctypes.byref(function), module, b"of_the_runtime")

    kj._core.in_context(kj._core.CUDA_TABLE, 0, load)
    driver.events()
    lib = kj.inline(SHARED, "cuda")
    lib.set_handle(function)
    lib.set_gain(3)
    kernel = lib.kernel("amplify")
    kernel(None, grid=1, block=1)
    assert [(event["call"], event["name"]) for event in driver.events() if event["call"] in ("load", "launch")] == [
        ("launch", "of_the_runtime")
    ]
    assert kernel.symbol("gain").read() == np.float32(3).tobytes()


def test_a_kernel_that_the_runtime_cannot_give_is_refused(driver):
    with pytest.raises(kj.LoadError, match=r"cannot share its device variables.* cudaGetFuncBySymbol failed"):
        kj.inline(SHARED, "cuda").kernel("amplify")(None, grid=1, block=1)
    assert driver.events("launch") == []


def test_a_small_kernel_needs_neither_nvcc_nor_the_runtimes_declarations(cache, caplog):
    caplog.set_level(logging.DEBUG, "kilnjit")
    built = kj.inline("__global__ void k(float* x, int n = 1) {}", "cuda", arch=90).kernel().compile()
    assert "--minimal" in built.command
    assert "nvrtc -arch" in caplog.text
    assert "nvcc" not in caplog.text


def test_a_link_that_one_source_has_needed_is_found_again_with_no_compile(cache):
    code = "kj.inline(sys.argv[1], 'cuda', arch=90).kernel('parent').compile(); print(kj.stats().compiles > 0)"
    source = "__global__ void child() {}\n__global__ void parent() { child<<<1, 1>>>(); }"
    assert [run(code, source), run(code, source)] == ["True", "False"]
