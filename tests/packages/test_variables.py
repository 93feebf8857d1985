"""Kernels that share a variable or a function's address come from one module."""

import pytest

from tests.packages.programs import NVCC_FLAGS, ON_DEMAND, SM_90, SOURCES, execute, kilnjit, toolkit

SHARING = [
    "device_variable",
    "constant_variable",
    "overwritten_table",
    "local_static",
    "function_pointer",
    "virtual_call",
]


@pytest.mark.parametrize("case", [SHARING[0], *(pytest.param(case, marks=pytest.mark.slow) for case in SHARING[1:])])
def test_whatever_shares_state_comes_from_one_module(build, runtime, cache, case):
    run = runtime.run(build("variables.cu"), case)
    assert run.compiled[-1] == "all the kernels of variables.cu for sm_90"
    assert not runtime.stand_in or len({use.module for use in run.uses}) == 1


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
