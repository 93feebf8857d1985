"""Every runtime call that takes the address of a kernel or a variable can be its first use."""

import functools
import re
from pathlib import Path

import pytest

from kilnjit._toolchains.cuda.on_demand import interception
from tests.packages.programs import SM_90, command_for, execute, toolkit

PER_THREAD = "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"
TAKES_ADDRESS = r"const void\s*\*\s*(func|symbol|entry|kernel)|cuda(Kernel|Graph)NodeParams|cudaLaunchParams"


def preprocessed(path, *flags):
    return execute("g++", "-E", "-P", "-xc++", "-std=c++17", "-isystem", toolkit().include, *flags, path).stdout


@functools.cache
def calls_with_addresses(*flags):
    """Return the toolkit's functions that take a kernel or a variable. Those that only return one are left out."""
    declared = re.findall(
        r"cudaError_t\s+(\w+)\s*\(([^;{]*)\)\s*;", preprocessed(toolkit().include / "cuda_runtime_api.h", *flags)
    )
    return sorted(
        {name for name, parameters in declared if re.search(TAKES_ADDRESS, parameters) and "GetParams" not in name}
    )


def test_every_call_that_the_toolkit_declares_is_wrapped():
    wrapped = set(re.findall(r"__wrap_(\w+)", preprocessed(Path(interception.__file__).parent / "runtime/runtime.cpp")))
    declared = {*calls_with_addresses(), *calls_with_addresses(PER_THREAD)}
    assert {"cudaLaunchKernel", "cudaMemcpyToSymbol_ptds", "cudaGraphAddNode"} <= declared
    assert declared - wrapped == set()
    # A C++ file that makes only one of these calls must still get its wrapper.
    assert [name for name in declared if not interception.may_be_needed(name.encode(), is_lto=True)] == []


@pytest.mark.parametrize(
    ("sources", "macros", "kernels"),
    [
        pytest.param(["targets.cu"], ["-DWITH_CALLS"], "on-demand", id="from-cu", marks=pytest.mark.slow),
        pytest.param(["targets.cu", "calls.cpp"], [], "on-demand", id="from-cpp"),
        pytest.param(
            ["targets.cu", "calls.cpp"], [PER_THREAD], "on-demand", id="per-thread-streams", marks=pytest.mark.slow
        ),
        # This checks the cases themselves.
        pytest.param(["targets.cu"], ["-DWITH_CALLS"], None, id="ordinary-build", marks=pytest.mark.slow),
    ],
)
def test_each_call_can_be_the_first_use(build, runtime, cache, sources, macros, kernels):
    cases = calls_with_addresses()
    if "cudaFuncGetParamCount" in cases:
        macros = [*macros, "-DHAS_PARAM_COUNT"]
    library = build(*sources, flags=(*SM_90, "-w", *macros), kernels=kernels)
    run = runtime.start(command_for(library.path, *cases, flags=["--copies"])).finish()
    if runtime.stand_in:
        first_calls = {use.module: use.call for use in reversed(run.uses) if "putILi2E" not in use.symbol}
        assert len(first_calls) == len(cases)
        if kernels:
            assert sorted(first_calls.values()) == calls_with_addresses(*macros)


@pytest.mark.slow
def test_a_call_that_kilnjit_did_not_compile_fails_and_runs_nothing(build, runtime, tmp_path):
    deferred = build("targets.cu", flags=(*SM_90, "-w"))
    caller = build("calls.cpp", kernels=None)
    execute("g++", "-shared", *caller.objects, *deferred.objects, *toolkit().link_flags, "-o", tmp_path / "mixed.so")
    cases = ["cudaLaunchKernel", "cudaGetSymbolSize"]
    run = runtime.start(command_for(tmp_path / "mixed.so", *cases)).finish(may_fail=True)
    assert (run.failed, run.uses) == (cases, [])
