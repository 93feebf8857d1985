"""Matching arguments to parameters, and what holds for every call."""

import sys
import threading

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.call.echo import ones, refused
from tests.fakes.cuda import DeviceArray


def test_an_error_names_the_function_the_parameter_and_the_way_out(lib):
    with pytest.raises(TypeError) as caught:
        lib.saxpy(2.0, ones(dtype="float64"), ones(), 4)
    assert isinstance(caught.value, kj.ArgumentError)
    assert str(caught.value) == (
        "saxpy(float a, const float* x, float* y, int n)\n"
        "  argument 'x' needs float32 elements, but got a float64 array. Convert it with x.astype(\"float32\")."
    )


@pytest.mark.parametrize(
    ("args", "keywords", "match"),
    [
        ((2**31,), {}, "'n' needs an integer from -2147483648 to 2147483647, but got the int 2147483648"),
        ((4.0,), {}, r"'n' needs an integer, but got the float 4\.0"),
        ((), {}, "'n' is missing"),
        ((4, 4), {}, "takes 4 arguments, but got 5"),
        ((4,), {"n": 4}, "'n' was given twice"),
        ((), {"count": 4}, "no parameter 'count'"),
        ((4,), {"grid": 1}, "is a host function"),
    ],
)
def test_a_refused_call_touches_no_buffer(lib, args, keywords, match):
    y = ones()
    with refused(match):
        lib.saxpy(2.0, ones(), y, *args, **keywords)
    assert y.tolist() == [1] * 4


def test_arguments_go_by_position_or_by_name(lib):
    y = ones()
    lib.saxpy(2, n=3, y=y, **{"".join(["x"]): ones()})
    assert y.tolist() == [3, 3, 3, 1]


def test_exceptions_and_cuda_statuses_become_launch_errors(lib):
    for kind, match in enumerate(("threw std::out_of_range: no such row", "threw text", "threw int")):
        with pytest.raises(kj.LaunchError, match=rf"throws\(int kind\)\n  {match}"):
            lib.throws(kind)
    assert lib.status(0) == 0
    with pytest.raises(kj.LaunchError, match=r"returned CUDA error 1"):
        lib.status(1)


def test_a_host_call_releases_the_gil(lib):
    flag = np.zeros(2, "int32")
    thread = threading.Thread(target=lib.wait_for, args=(flag,), daemon=True)
    thread.start()
    while not flag[1]:
        pass
    flag[0] = 1
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("by_rvalue", "'n' has the type int&"),
        ("by_owner", "'s' has the type Owner"),
        ("to_owner", "it returns Owner"),
        ("variadic", "variable number of arguments"),
    ],
)
def test_a_function_that_cannot_be_bound_spares_its_neighbours(lib, name, match):
    with refused(match):
        lib[name]()
    assert lib.keep_going(1) == 2


@pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch has no DLPack table")
def test_no_python_code_runs_in_a_warm_call(lib):
    x, y = ones(), torch.ones(4)
    template = kj.inline("template <class T, int N> int f(T*) { return N; }")
    step = lib.saxpy.bind(1.0, x, y, 4)

    def calls():
        lib.saxpy(np.float32(1), x, y=y, n=np.int64(4))
        template["f"][np.float32, 4](kj.strided(x))
        step()

    calls()
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    calls()
    sys.setprofile(None)
    assert frames == ["calls"]


def test_calls_and_refusals_keep_no_references(lib):
    values = ones(), torch.ones(4), memoryview(ones()), DeviceArray(ones(), kind=1)
    before = [sys.getrefcount(value) for value in (*values, values[3].array)]
    for index in range(4):
        lib.saxpy(1, values[index], values[index], 0)
        lib.saxpy.bind(1, kj.strided(values[index]), values[index], 0)()
        with refused("'n'"):
            lib.saxpy(1, values[index], values[index], None)
    assert [sys.getrefcount(value) for value in (*values, values[3].array)] == before
