"""`kilnjit.torch.load` and `load_inline`. torch/extension.h takes half a minute, so most sources do without it."""

import ctypes
import inspect
import re
import subprocess

import pytest
import torch

import kilnjit as kj
from kilnjit._model.options import Options
from kilnjit._toolchains.cuda import targets
from kilnjit.torch import _build_options, load, load_inline
from tests.helpers import NO_GPU, ROOT, run, write

pytestmark = pytest.mark.slow

MODULE = """
#include <Python.h>
#define PASTE(a, b) a##b
#define INIT(name) PASTE(PyInit_, name)
int value();
static PyMethodDef methods[] = {{"value", [](PyObject*, PyObject*) { return PyLong_FromLong(value()); }, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "module", nullptr, -1, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
"""
OPERATOR = """
#include <pybind11/pybind11.h>
#include <torch/library.h>
static int64_t answer(int64_t x) { return x + STEP; }
TORCH_LIBRARY(kilnjit_reloaded, m) { m.def("answer", &answer); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", &answer); }
"""


@pytest.mark.parametrize("ours", [load, load_inline])
def test_the_parameters_are_torchs(ours):
    from torch.utils import cpp_extension

    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return [(item.name, item.default) for item in parameters if item.kind != item.VAR_KEYWORD]

    assert shape(ours) == shape(getattr(cpp_extension, ours.__name__))


def test_editing_one_file_of_ten_recompiles_one_and_loads_as_new_code(project, spy):
    parts = {f"part{index}.cpp": f"int part{index}() {{ return {index}; }}" for index in range(8)}
    total = "".join(f"int part{index}();" for index in range(8)) + "int value() { return %s; }"
    write(project, {"module.cpp": MODULE, "sum.cpp": total % "+".join(f"part{index}()" for index in range(8)), **parts})
    sources = sorted(project.glob("*.cpp"))
    first = load("ten", sources)
    assert (first.value(), first.__name__, spy.compiles()) == (28, "ten", 10)
    assert load("ten", sources) is first
    write(project, {"part3.cpp": "int part3() { return 103; }"})
    assert (load("ten", sources).value(), first.value(), spy.compiles()) == (128, 28, 1)


def test_a_warm_start_imports_no_code_for_operators_or_tuning(project):
    code = """
        from kilnjit.torch import load
        print(load("warm", [sys.argv[1]]).value())
        print(*(name for name in sys.modules if name.startswith(("kilnjit._op", "kilnjit._tune", "kilnjit._sandbox.check"))))
    """
    source = write(project, {"module.cpp": MODULE + "int value() { return 7; }"})
    run(code, source)
    assert run(code, source) == "7"


def test_changed_source_replaces_its_pybind_module_and_its_operators():
    def build(name, step):
        return load_inline(name, OPERATOR, extra_cflags=[f"-DSTEP={step}"], no_implicit_headers=True)

    first = build("reloaded", 1)
    assert (first.answer(1), torch.ops.kilnjit_reloaded.answer(1)) == (2, 2)
    stale = torch.ops.kilnjit_reloaded.answer, torch.ops.kilnjit_reloaded.answer.default
    second = build("reloaded", 2)
    for operator in stale:
        with pytest.raises(kj.LoadError, match="replaced by a newer build"):
            operator(1)
    assert (first.answer(1), second.answer(1), torch.ops.kilnjit_reloaded.answer(1)) == (2, 3, 3)
    assert (build("reloaded", 1).answer(1), torch.ops.kilnjit_reloaded.answer(1)) == (2, 2)


def test_a_namespace_that_is_taken_is_refused_instead_of_ending_the_process():
    source = "#include <torch/library.h>\nstatic int64_t one() { return 1; }\n"
    source += 'TORCH_LIBRARY(kilnjit_taken, m) { m.def("one", &one); }'
    owner = torch.library.Library("kilnjit_taken", "DEF")
    with pytest.raises(kj.LoadError, match=r"TORCH_LIBRARY\(kilnjit_taken\), but another library"):
        load_inline("taken", source, is_python_module=False, no_implicit_headers=True)
    owner._destroy()
    assert load_inline("taken", source, is_python_module=False, no_implicit_headers=True).endswith(".so")
    assert torch.ops.kilnjit_taken.one() == 1


def test_flags_folders_and_the_build_directory_are_honoured(project, tmp_path, capfd):
    write(project, {"my headers/step.h": "#define STEP 4", "module.cpp": MODULE})
    source = write(project, {"value.cpp": '#include "step.h"\nint value() { return STEP + A + sizeof(TEXT); }'})
    root = tmp_path / "build:here"
    arguments = {"extra_cflags": ["-O2 -DA=10", r"-DTEXT=\"abc\""], "extra_include_paths": [project / "my headers"]}
    module = load("flagged", [project / "module.cpp", source], build_directory=root, verbose=True, **arguments)
    assert module.value() == 18
    assert module.__file__.startswith(f"{root}/")
    assert "-DA=10" in capfd.readouterr().err


def test_each_compiler_gets_only_its_own_flags_and_torchs_targets(project, cache):
    files = {
        "module.cpp": "#if defined(FOR_NVCC) || !defined(FOR_CPP)\n#error\n#endif\n" + MODULE,
        "kernel.cu": "#if defined(FOR_CPP) || !defined(FOR_NVCC)\n#error\n#endif\n"
        "__global__ void k() {}\nint value() { int list[] = {__CUDA_ARCH_LIST__}; return list[0]; }",
    }
    write(project, files)
    code = """
        import kilnjit.torch
        def value(*flags):
            return kilnjit.torch.load("both", sys.argv[1:], ["-DFOR_CPP"], ["-DFOR_NVCC", *flags]).value()
        print(value(), kj.stats().compiles, value("-gencode", "arch=compute_89,code=sm_89"), kj.stats().compiles)
    """
    assert run(code, *(project / name for name in files), env={"TORCH_CUDA_ARCH_LIST": "8.6"}) == "860 2 890 3"


def test_with_cuda_gives_cpp_files_the_runtime_and_needs_no_gpu():
    source = MODULE + "#include <cuda_runtime.h>\nint value() { int v = 0; cudaRuntimeGetVersion(&v); return v; }"
    code = "import kilnjit.torch as t; print(t.load_inline('rt', sys.argv[1], with_cuda=True, no_implicit_headers=True).value())"
    assert int(run(code, source, env=NO_GPU)) >= 12000


@pytest.mark.parametrize(
    ("flags", "arch"),
    [
        (["-arch=sm_80"], "sm_80+PTX"),
        (["-arch", "compute_80", "-code", "sm_80,sm_86"], "sm_80;sm_86"),
        (["-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"], "sm_90a;compute_90a"),
        (["-arch=native"], "native"),
        (["-gencode=arch=compute_90,code=lto_90", "-dlto"], "sm_90"),
    ],
)
def test_target_flags_become_the_arch(flags, arch):
    assert _build_options.split_targets(["-O3", *flags, "-lineinfo"]) == (["-O3", "-lineinfo"], arch)


def test_a_standalone_program_finds_torchs_libraries(project):
    source = "#include <c10/util/StringUtil.h>\n#include <cstdio>\n"
    source += 'int main() { puts(c10::detail::StripBasename("a/b.cpp").c_str()); }'
    path = load("alone", write(project, {"main.cpp": source}), is_python_module=False, is_standalone=True)
    assert subprocess.run([path], capture_output=True, text=True).stdout == "b.cpp\n"


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"with_sycl": True}, "with_sycl="),
        ({"sycl_sources": ["x"]}, "sycl_sources="),
        ({"extra_sycl_cflags": ["-O2"]}, "extra_sycl_cflags="),
        ({"extra_flags": []}, "extra_flags="),
        ({"cuda_sources": "x", "with_cuda": False}, "with_cuda is False"),
        ({"functions": ['f"); evil("']}, "names of C\\+\\+ functions"),
        ({"extra_cflags": ["-DX='"]}, "extra_cflags cannot be split"),
        ({"name": "my-ext"}, "name needs letters"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(arguments, match):
    with pytest.raises(kj.ArgumentError, match=match):
        load_inline(**{"name": "refused", "cpp_sources": "", **arguments})


def test_a_source_with_no_module_says_what_it_needs():
    with pytest.raises(kj.LoadError, match="PYBIND11_MODULE"):
        load_inline("bare", "int f() { return 1; }", no_implicit_headers=True)


@pytest.mark.parametrize(
    ("listed", "built"),
    [
        ("9.0;10.0", ("90a", "100")),
        ("10.0a 12.0+PTX", ("100a", "120+PTX")),
        ("Blackwell", ("100", "103", "120", "121+PTX")),
        ("Ampere+Tegra", ("87",)),
        ("Rubin", ("107+PTX",)),
    ],
)
def test_the_arch_list_means_what_it_means_to_torch(monkeypatch, listed, built):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert targets.parse(_build_options.split_targets([])[1], "the list") == built


def test_arch_all_builds_what_nvcc_would():
    for name in ("all", "all-major"):
        nvcc = kj.compile_command(ROOT / "examples/add.cu", kind="object", arch=80)[0]
        steps = subprocess.run([nvcc, "--dryrun", f"-arch={name}", "-c", "a.cu"], capture_output=True, text=True).stderr
        ours = targets.parse(_build_options.split_targets([f"-arch={name}"])[1], "the flag")
        assert {target.removesuffix("+PTX") for target in ours} == set(re.findall(r"ptxas -arch=sm_(\d+)", steps))


def test_the_first_module_of_a_name_has_that_very_name():
    source = """
        #include <pybind11/pybind11.h>
        struct Point%d {};
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { pybind11::class_<Point%d>(m, "Point"); m.attr("version") = %d; }
    """
    first, second = (load_inline("kilnjit_named", source % (n, n, n), no_implicit_headers=True) for n in (1, 2))
    assert (first.__name__, first.Point.__module__) == ("kilnjit_named", "kilnjit_named")
    assert (first.version, second.version) == (1, 2)


def test_pybind11_gets_the_abi_that_an_older_torch_names(monkeypatch):
    monkeypatch.setattr(torch._C, "_PYBIND11_BUILD_ABI", "_cxxabi1011", raising=False)
    assert (
        '-DPYBIND11_BUILD_ABI="_cxxabi1011"' in _build_options.with_torch(Options(), "a", False).framework.preprocessor
    )


def test_what_users_import_beside_load_is_there():
    from torch.utils import cpp_extension

    from kilnjit.torch import CUDA_HOME, include_paths

    assert (CUDA_HOME, include_paths()) == (cpp_extension.CUDA_HOME, cpp_extension.include_paths())


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs TORCH_BOX")
def test_changed_source_replaces_its_operators_of_the_stable_abi():
    code = """
        import torch, kilnjit.torch
        for step in (1, 2):
            kilnjit.torch.load_inline("cell", sys.argv[1].replace("STEP", str(step)), is_python_module=False, no_implicit_headers=True)
            print(torch.ops.cell.plus(10))
    """
    source = """
        #include <torch/csrc/stable/library.h>
        int64_t plus(int64_t x) { return x + STEP; }
        STABLE_TORCH_LIBRARY(cell, m) { m.def("plus(int x) -> int"); }
        STABLE_TORCH_LIBRARY_IMPL(cell, CompositeExplicitAutograd, m) { m.impl("plus", TORCH_BOX(&plus)); }
    """
    assert run(code, source).split() == ["11", "12"]


def test_the_compiler_sees_torchs_file_name_and_not_the_modules():
    source = 'extern "C" const char* file() { return __FILE__; }'
    file = ctypes.CDLL(load_inline("any_name", source, is_python_module=False, no_implicit_headers=True)).file
    file.restype = ctypes.c_char_p
    assert file() == b"main.cpp"
