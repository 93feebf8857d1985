"""Kernels that share a variable or a function's address come from one module."""

import pytest

from tests.packages.programs import NVCC_FLAGS, ON_DEMAND, SM_90, SOURCES, Library, execute, kilnjit, toolkit

SHARING = [
    "device_variable",
    "constant_variable",
    "overwritten_table",
    "local_static",
    "function_pointer",
    "virtual_call",
]
HIDDEN = [
    "compared_address",
    "compared_string",
    "variable_in_assembly",
    "variable_in_dense_assembly",
    "overwritten_elsewhere",
    "used_only_in_host_pass",
]


@pytest.mark.parametrize("case", [SHARING[0], *(pytest.param(case, marks=pytest.mark.slow) for case in SHARING[1:])])
def test_whatever_shares_state_comes_from_one_module(build, runtime, cache, case):
    run = runtime.run(build("variables.cu"), case)
    assert run.compiled[-1] == "all the kernels of variables.cu for sm_90"
    assert not runtime.stand_in or len({use.module for use in run.uses}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("case", HIDDEN)
def test_hidden_state_comes_from_one_module(build, runtime, cache, case):
    run = runtime.run(build("hidden_state.cu", "overwrite.cpp"), case)
    assert run.compiled[-1] == "all the kernels of hidden_state.cu for sm_90"
    assert not runtime.stand_in or len({use.module for use in run.uses}) == 1


@pytest.mark.slow
def test_kernels_that_share_a_compile_time_counter_get_the_ordinary_builds_numbers(build, logged):
    flags = (*SM_90, "-std=c++20")
    first, second = logged.run(build("counter.cu", flags=flags), "counter").launches
    ordinary = logged.run(build("counter.cu", flags=flags, kernels=None), "counter").launches
    assert first.code != second.code
    assert [first.code, second.code] == [use.code for use in ordinary]


@pytest.mark.slow
def test_a_template_of_a_variable_gets_the_ordinary_build(build, runtime):
    library = build("variable_template.cu", may_speak=True)
    assert "variable_template.cu, since it has a template of a device variable" in library.messages
    assert runtime.run(library, "variable_template").errors == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("g++", ["-Wa,-L"]), ("nvcc", []), ("nvcc", ["-x", "cu", "-include", SOURCES / "managed.cu"])],
    ids=["unknown flag", "C++ through nvcc", "managed variable"],
)
def test_a_source_that_is_built_the_ordinary_way_can_use_anothers_variable(build, logged, tmp_path, compiler, flags):
    program = (
        [toolkit().nvcc, *NVCC_FLAGS, *SM_90] if compiler == "nvcc" else ["g++", "-fPIC", f"-I{toolkit().include}"]
    )
    kilnjit("cc", *program, *flags, "-c", SOURCES / "overwrite.cpp", "-o", "plain.o", env=ON_DEMAND, cwd=tmp_path)
    deferred, _ = build("hidden_state.cu", "overwrite.cpp").objects
    execute("g++", "-shared", deferred, "plain.o", *toolkit().link_flags, "-o", "libcases.so", cwd=tmp_path)
    assert logged.run(Library(tmp_path / "libcases.so", [], ""), "used_only_in_host_pass").uses


def test_a_kernel_without_variables_is_compiled_alone_and_keeps_its_module(build, runtime, cache):
    run = runtime.run(build("variables.cu"), "independent", "device_variable", "independent")
    assert run.compiled[0] == "independent of variables.cu for sm_90"
    if runtime.stand_in:
        first, *sharing, last = (use.module for use in run.launches)
        assert first == last != sharing[0] == sharing[1]

    assert runtime.run(build("variables.cu"), "independent", *SHARING).compiled == []


@pytest.mark.slow
def test_a_managed_variable_gets_the_ordinary_build_and_one_line(build, runtime, cache):
    library = build("managed.cu", may_speak=True)
    assert library.messages == "kilnjit: compiled all the kernels of managed.cu, since it has a __managed__ variable\n"
    assert runtime.run(library, "managed").errors == ""


def test_relocatable_code_gets_the_ordinary_build_and_one_line(tmp_path):
    command = [toolkit().nvcc, *NVCC_FLAGS, *SM_90, "-rdc=true", "-c", SOURCES / "small.cu", "-o", "small.o"]
    built = kilnjit("cc", *command, env=ON_DEMAND, cwd=tmp_path)
    assert built.stderr == "kilnjit: compiled all the kernels of small.cu, since its device code is relocatable\n"
    assert "__nv_relfatbin" in execute("readelf", "-SW", tmp_path / "small.o").stdout
