"""Each flag and environment variable reaches the stages that it reaches under torch's own loader."""

import ctypes
import shutil
import sys

import pytest

import kilnjit as kj
from kilnjit.torch import load
from tests.helpers import cli, script, write

pytestmark = pytest.mark.slow

SOURCE = '%s\n#ifndef VALUE\n#define VALUE 0\n#endif\nextern "C" int %s() { return VALUE; }\n'


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")


@pytest.fixture
def values(project):
    """Return a function that builds a .cpp and a .cu file, and returns what VALUE is in each."""

    def build(head="", **arguments):
        write(project, {"a.cpp": SOURCE % (head, "of_cpp"), "b.cu": SOURCE % (head, "of_cuda")})
        path = load("values", [project / "a.cpp", project / "b.cu"], is_python_module=False, **arguments)
        library = ctypes.CDLL(path)
        return library.of_cpp(), library.of_cuda()

    return build


def wrapper(folder, program, value):
    return str(script(folder / "bin" / program, f'exec {shutil.which(program)} -DVALUE={value} "$@"'))


def test_cc_is_only_nvccs_host_compiler(values, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", wrapper(tmp_path, "gcc", 1))
    assert values() == (0, 1)
    monkeypatch.setenv("CXX", wrapper(tmp_path, "g++", 2))
    assert values() == (2, 1)


def test_a_ccbin_flag_overrides_cc_and_leaves_cpp_files_alone(values, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", wrapper(tmp_path, "gcc", 1))
    assert values(extra_cuda_cflags=["-ccbin", wrapper(tmp_path, "g++", 3)]) == (0, 3)


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ('exec {nvcc} -DVALUE=4 "$@"', "took the short route"),
        ('export CPATH={folder}\nexec {nvcc} "$@"', "took the full build: PYTORCH_NVCC"),
    ],
)
def test_pytorch_nvcc_may_be_a_wrapper(values, tmp_path, monkeypatch, capfd, body, route):
    write(tmp_path, {"more/value.h": "#define VALUE 4"})
    nvcc = kj.compile_command(write(tmp_path, {"k.cu": ""}), kind="object", arch=80)[0]
    monkeypatch.setenv(
        "PYTORCH_NVCC", str(script(tmp_path / "wrapped", body.format(nvcc=nvcc, folder=tmp_path / "more")))
    )
    assert values("#if __has_include(<value.h>)\n#include <value.h>\n#endif", verbose=True) == (0, 4)
    assert f"b.cu {route}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("variable", "inner"), [("CUDA_INC_PATH", ""), ("CUDNN_HOME", "include"), ("CUDNN_PATH", "include")]
)
def test_a_variables_folder_is_searched_before_the_flags_folders(values, tmp_path, monkeypatch, variable, inner):
    write(tmp_path, {f"one/{inner}/value.h": "#define VALUE 1", f"two/{inner}/value.h": "#define VALUE 2"})
    write(tmp_path, {"late/value.h": "#define VALUE 9"})
    late = [f"-isystem {tmp_path}/late"]
    for folder, value in (("one", 1), ("two", 2)):
        monkeypatch.setenv(variable, str(tmp_path / folder))
        assert values("#include <value.h>", extra_cflags=late, extra_cuda_cflags=late) == (value, value)


def test_cudnn_home_supplies_libraries(values, tmp_path, monkeypatch):
    kj.build(write(tmp_path, {"dnn.c": "int of_dnn(void) { return 6; }"}), output=tmp_path / "dnn/lib64/libofdnn.so")
    monkeypatch.setenv("CUDNN_HOME", str(tmp_path / "dnn"))
    assert values('extern "C" int of_dnn();\n#define VALUE of_dnn()', extra_ldflags=["-lofdnn"]) == (6, 6)


def test_a_wheel_supplies_the_headers_and_libraries_that_the_toolkit_lacks(values, tmp_path, monkeypatch):
    wheel = tmp_path / "site/nvidia/cusparselt"
    header = 'extern "C" int of_wheel();\n#define VALUE of_wheel()'
    source = write(wheel, {"wheel.c": "int of_wheel(void) { return 8; }", "include/cusparseLt.h": header})
    kj.build(source, "shared", wheel / "lib/libcusparseLt.so.99")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    assert values("#include <cusparseLt.h>", extra_ldflags=["-lcusparseLt"]) == (8, 8)


def test_link_flags_among_the_compile_flags_do_nothing(values):
    useless = ["-L/nowhere", "-lnot_installed", "-l not_there"]
    for_nvcc = [*useless, "-Xlinker", "-lnot_found", "-DVALUE=5"]
    assert values(extra_cflags=[*useless, "-Wl,--no-such-flag"], extra_cuda_cflags=for_nvcc) == (0, 5)


@pytest.mark.parametrize("value", ["0", "auto"])
def test_max_jobs_may_be_what_torch_takes_as_no_limit(values, monkeypatch, value):
    monkeypatch.setenv("MAX_JOBS", value)
    assert values("#define VALUE 7") == (7, 7)


def test_the_linker_gets_no_compile_flags(values, spy):
    values(extra_cflags=["-ffast-math"], extra_cuda_cflags=["-Xcompiler=-ffast-math"])
    (link,) = [command for command in spy.commands() if "-shared" in command.split()]
    assert "-ffast-math" not in link


def test_an_optimisation_level_in_cxx_holds(values, monkeypatch):
    monkeypatch.setenv("CXX", "g++ -O2")
    assert values("#ifdef __OPTIMIZE__\n#define VALUE 1\n#endif")[0] == 1


def test_only_torchs_spelling_of_the_standard_replaces_torchs_own(values):
    head = "#define VALUE (__cplusplus / 100 % 100)"
    torchs, _ = values(head)
    assert values(head, extra_cuda_cflags=["--std=c++14"]) == (torchs, torchs)
    assert values(head, extra_cuda_cflags=["-std=c++14"]) == (torchs, 14)


def test_a_bundle_that_lists_ignored_flags_among_its_link_flags_still_serves(project, tmp_path, monkeypatch):
    source = write(project, {"a.cpp": SOURCE % ("#define VALUE 3", "value")})
    record, bundle = tmp_path / "run.jsonl", tmp_path / "old.kjb"
    monkeypatch.setenv("KILNJIT_RECORD", str(record))
    load("bundled", [source], extra_ldflags=["-lm"], is_python_module=False)
    cli("bundle", record, "-o", bundle)
    monkeypatch.setenv("KILNJIT_BUNDLE", str(bundle))
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    assert ctypes.CDLL(load("bundled", [source], extra_cflags=["-lm"], is_python_module=False)).value() == 3
