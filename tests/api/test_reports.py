"""Resources, listings, the checks on them, and the options and variables that ask for them."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, cli, files_under, script, write

SOURCE = """
__global__ void lean(float* x) { __shared__ float tile[256]; tile[threadIdx.x] = *x; __syncthreads(); *x = 1 / tile[3]; }
__global__ void stack(float* x, int n) { float own[64]; for (int j = 0; j < n; ++j) own[j] = x[j]; *x = own[int(*x)]; }
__global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
  float own[64];
#pragma unroll
  for (int j = 0; j < 64; ++j) own[j] = x[j];
#pragma unroll
  for (int j = 0; j < 64; ++j) x[j] = own[63 - j];
}
"""


def library(**options):
    return kj.inline(SOURCE, "cuda", **{"arch": 90, **options})


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_reports_are_the_same_on_a_hit(cache, compiler):
    miss, hit = (library(compiler=compiler).kernel("lean").compile() for _ in range(2))
    assert (miss.cached, hit.cached) == (False, True)
    assert (hit.resources, hit.ptx, hit.sass, hit.log) == (miss.resources, miss.ptx, miss.sass, miss.log)
    assert (
        hit.resources == kj.Resources(registers=hit.resources.registers, shared_bytes=1024) and hit.resources.registers
    )
    assert ".entry _Z4leanPf" in hit.ptx and "BAR.SYNC" in hit.sass and "_Z5stack" not in hit.sass


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_a_spill_is_refused_on_a_hit_as_on_a_miss(cache, compiler):
    before = kj.stats().compiles
    for _ in range(2):
        with pytest.raises(kj.CompileError, match=r"spills\(.*\n  spills registers \(\d+ bytes stored"):
            library(compiler=compiler, forbid_spills=True).kernel("spills").compile()
    assert library(compiler=compiler, forbid_spills=True).kernel("stack").compile().resources.local_bytes == 256
    strict = library(compiler=compiler, forbid_local_memory=True)
    with pytest.raises(kj.CompileError, match="256 bytes of local memory"):
        strict.kernel("stack")(None, 0, grid=1, block=1)
    assert strict.kernel("lean").compile().cached and kj.stats().compiles == before + 1


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_fast_math_reaches_the_compiler(compiler):
    exact, fast = (library(compiler=compiler, fast_math=on).kernel("lean").compile().ptx for on in (False, True))
    assert "approx" in fast and "approx" not in exact


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
@pytest.mark.parametrize("option", ["lineinfo", "debug"])
def test_line_information_leads_to_the_users_real_files(project, compiler, option):
    files = {
        "k.cu": "#include <h.cuh>\n__global__ void k(int* x) {\n  *x = twice(*x);\n}",
        "inc/h.cuh": "__device__ int twice(int n) { return 2 * n; }",
    }
    built = (
        kj.load(write(project, files), include_dirs=project / "inc", arch=90, compiler=compiler, **{option: True})
        .kernel()
        .compile()
    )
    assert set(re.findall(r'\.file\s+\d+ "(.*?)"', built.ptx)) == {f"{project}/k.cu", f"{project}/inc/h.cuh"}


@pytest.mark.parametrize(("lang", "compiler"), [("cuda", "nvrtc"), ("cuda", "nvcc"), ("c++", "g++")])
def test_inline_source_gets_a_real_file_for_its_line_information(cache, lang, compiler):
    source = f"{'__global__' * (lang == 'cuda')} void k(int* x) {{ *x = 1; }}"
    lib = kj.inline(source, lang, name="mine", arch=90, compiler=compiler, lineinfo=True)
    binary = (lib.kernel() if lang == "cuda" else lib.k).compile().path.read_bytes()
    (path,) = files_under(cache / "sources")
    assert path.read_text() == source and path.stem == "mine" and bytes(path.parent) in binary


def test_host_line_information_names_the_real_file(project):
    path = write(project, {"a.cpp": "\n\nint f() { return 1; }"})
    built = kj.load(path, debug=True).f.compile()
    address = re.search(r"(\w+) T _Z1fv", subprocess.check_output(["nm", built.path], text=True))[1]
    assert subprocess.check_output(["addr2line", "-e", built.path, address], text=True).strip() == f"{path}:3"


@pytest.mark.parametrize("compiler", CUDA_COMPILERS)
def test_keep_leaves_the_intermediate_files(cache, tmp_path, capfd, compiler):
    library(keep=tmp_path / "kept", compiler=compiler).kernel("lean").compile()
    (folder,) = (tmp_path / "kept").iterdir()
    assert str(folder) in capfd.readouterr().err and {"unit.cu", "unit.ptx"} <= {path.name for path in folder.iterdir()}


def test_lto_links_device_code_across_files(project):
    files = {
        "a.cu": "__device__ int twice(int);\n__global__ void k(int* x) { *x = twice(*x); }\nint f() { return 1; }",
        "b.cu": "__device__ int twice(int n) { return 2 * n; }",
    }
    write(project, files)
    lib = kj.load([project / name for name in files], arch=90, lto=True)
    assert lib.f() == 1 and any("lto_90a" in word for word in lib.f.compile().command)
    assert "CALL" not in lib.f.compile().sass.partition("_Z1kPi")[2]


@pytest.fixture
def prefixed(cache, monkeypatch, capfd):
    """Builds a kernel under some EP_JIT variables. Returns what it built, and what was printed."""

    def build(name="lean", **variables):
        with monkeypatch.context() as patch:
            for variable, value in variables.items():
                patch.setenv(f"EP_JIT_{variable}", str(value))
            return library(env_prefix="EP_JIT").kernel(name).compile(), capfd.readouterr().err

    return build


def test_prefixed_variables_choose_the_cache_compiler_standard_and_flags(prefixed, tmp_path):
    built, printed = prefixed()
    assert (built.command[0], "-std=c++20" in built.command, printed) == ("nvrtc", True, "")
    built, _ = prefixed(CACHE_DIR=tmp_path / "own", CPP_STANDARD=17, USE_NVRTC=0, EXTRA_FLAGS="-DA=1 -DB=2")
    assert built.path.is_relative_to(tmp_path / "own") and {"-std=c++17", "-DA=1", "-DB=2"} <= set(built.command)
    wrapper = script(tmp_path / "nvcc", f'exec {built.command[0]} "$@"')
    assert prefixed(NVCC_COMPILER=wrapper)[0].command[0] == str(wrapper)
    assert prefixed(NVCC_COMPILER=wrapper, USE_NVRTC=1)[0].command[0] == "nvrtc"
    with pytest.raises(kj.ArgumentError, match="EP_JIT_DEBUG must be 0 or 1"):
        prefixed(DEBUG="maybe")


def test_prefixed_variables_print_without_changing_the_key(prefixed):
    built, printed = prefixed(PRINT_COMPILER_COMMAND=1)
    assert "-arch=sm_90a" in printed and "registers" not in printed
    for variable, expected in (("PRINT_COMPILER_COMMAND", "-arch=sm_90a"), ("PTXAS_VERBOSE", "registers")):
        again, printed = prefixed(**{variable: 1})
        assert (
            (again.cached, again.path) == (True, built.path) and printed.count("kilnjit:") == 1 and expected in printed
        )
    debug, printed = prefixed(DEBUG=1)
    assert "-lineinfo" in printed and "registers" in printed and prefixed(WITH_LINEINFO=1)[0].path == debug.path


@pytest.mark.parametrize(
    ("variable", "refused"),
    [("PTXAS_CHECK", "stack"), ("CHECK_NO_LOCAL_MEMORY", "stack"), ("CHECK_NO_SPILLS", "spills")],
)
def test_prefixed_checks_work_on_a_hit(prefixed, variable, refused):
    assert not prefixed()[0].cached and prefixed(**{variable: 1})[0].cached
    with pytest.raises(kj.CompileError, match="refuses"):
        prefixed(refused, **{variable: 1})


@pytest.mark.parametrize(
    ("variable", "names"), [("DUMP_PTX", ["ptx"]), ("DUMP_SASS", ["sass"]), ("DUMP_ASM", ["ptx", "sass"])]
)
def test_prefixed_dumps_work_on_a_hit_and_say_where(prefixed, variable, names):
    prefixed()
    built, printed = prefixed(**{variable: 1})
    paths = [Path(path) for path in re.findall(r"is in (.*)", printed)]
    assert built.cached and [path.name for path in paths] == [f"kernel.{name}" for name in names]
    assert all("_Z4leanPf" in path.read_text() for path in paths)


def test_inspect_shows_signatures_and_resources(project):
    path = write(
        project, {"k.cu": SOURCE + "template <int N> __global__ void t(int n) {}\nint host(char c) { return 1; }"}
    )
    reports = json.loads(cli("inspect", path, "--arch", "90", "--json"))
    assert [(report["kind"], report["signature"]) for report in reports] == [
        ("kernel", "lean(float* x)"),
        ("kernel", "spills(float* x)"),
        ("kernel", "stack(float* x, int n)"),
        ("function", "host(char c)"),
    ]
    assert reports[2]["resources"]["local_bytes"] == 256
    shown = cli("inspect", path, "t<4>", "--arch", "90", "--sass")
    assert re.search(r"(?s)kernel t<4>.*n +int.*registers +shared bytes.*EXIT", shown)
    assert "no absent" in cli("inspect", path, "absent", "--arch", "90", status=1)
