"""An operator's arrays that are inside a struct or a container."""

import pytest
import torch

import kilnjit as kj

SOURCE = """
#include <vector>
struct Source { const float* p; };
struct Target { float* p; };
struct Table { const float* p[300]; };
void get(const float* x, float* y, long n, Source s) { for (long i = 0; i < n; ++i) y[i] = s.p[i]; }
void put(const float* x, float* y, long n, Target t) { for (long i = 0; i < n; ++i) t.p[i] = y[i] = x[i]; }
void last(const float* x, float* y, long n, Table t) { for (long i = 0; i < n; ++i) y[i] = t.p[299][i]; }
void listed(const float* x, float* y, long n, std::vector<const float*> s) { get(x, y, n, {s[0]}); }
struct Weights { float w[2]; };
void from_vector(const float* x, float* y, long n, const std::vector<float>& s) { y[0] += s[0]; }
void from_field(const float* x, float* y, long n, Weights s) { y[0] += s.w[0]; }
void five(const float* a, const float* b, const float* c, const float* d, const float* e, float* y, long n) {}
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


def test_a_field_gets_its_own_array_after_a_call_with_more_arrays(lib):
    get, put = kj.op(lib.get, "x[n] -> y[n]"), kj.op(lib.put, "x[n] -> y[n]")
    five = kj.op(lib.five, "a[n], b[n], c[n], d[n], e[n] -> y[n]")
    x, source, other = torch.ones(2), torch.full((2,), 7.0), torch.zeros(2)
    for _ in range(2):
        five(*[other] * 5)
        assert get(x, {"p": source}).tolist() == [7, 7]
        target = torch.zeros(2)
        five(*[other] * 5)
        put(x, {"p": target})
        assert target.tolist() == [1, 1]
        assert other.tolist() == [0, 0]


def test_a_struct_may_have_more_pointers_than_an_operator_has_arguments(lib):
    last = kj.op(lib.last, "x[n] -> y[n]")
    table = {"p": [torch.full((2,), float(index)) for index in range(300)]}
    for _ in range(2):
        assert last(torch.ones(2), table).tolist() == [299, 299]


@pytest.mark.parametrize(("name", "wrap"), [("get", lambda x: {"p": x}), ("listed", lambda x: [x])])
@pytest.mark.parametrize("way", ["__call__", "bind"])
def test_an_output_must_not_overlap_a_part_of_a_nested_array(lib, name, wrap, way):
    call = getattr(kj.op(lib[name], "x[n] -> y[n]"), way)
    a = torch.arange(6.0)
    with pytest.raises(kj.ArgumentError, match="'s' may share memory with y"):
        call(torch.ones(5), wrap(a[:-1]), y=a[1:])


def test_a_written_field_must_not_overlap_a_part_of_an_input(lib):
    a = torch.arange(6.0)
    with pytest.raises(kj.ArgumentError, match="'t' may share memory with x"):
        kj.op(lib.put, "x[n] -> y[n]")(a[:-1], t=(a[1:],))


def test_a_nested_array_may_be_the_output_or_overlap_what_is_only_read(lib):
    get = kj.op(lib.get, "x[n] -> y[n]")
    a = torch.arange(3.0)
    assert get(a[:-1], {"p": a[1:]}).tolist() == [1, 2]
    assert get(torch.ones(3), {"p": a}, y=a).tolist() == [0, 1, 2]


def test_a_nested_array_is_refused_before_it_is_zeroed(lib):
    a = torch.ones(2)
    with pytest.raises(kj.ArgumentError, match="may share memory with y"):
        kj.op(lib.get, "x[n] -> y[n]", zeroed=["y"])(torch.ones(2), {"p": a}, y=a)
    assert a.tolist() == [1, 1]


@pytest.mark.parametrize(("name", "wrap"), [("from_vector", lambda x: x), ("from_field", lambda x: {"w": x})])
@pytest.mark.parametrize("way", ["__call__", "bind"])
def test_an_array_whose_elements_are_copied_is_refused_before_it_is_zeroed(lib, name, wrap, way):
    op = kj.op(lib[name], "x[n] -> y[n]", zeroed=["y"])
    a = torch.full((2,), 5.0)
    assert op(torch.ones(2), wrap(a), y=torch.ones(2)).tolist() == [5, 0]
    with pytest.raises(kj.ArgumentError, match="'s' may share memory with y"):
        getattr(op, way)(torch.ones(2), wrap(a), y=a)
    assert a.tolist() == [5, 5]


@pytest.mark.parametrize(("zeroed", "start"), [(["y"], 0), ([], 1)])
def test_an_output_must_not_overlap_an_array_in_values(lib, zeroed, start):
    a = torch.full((3,), 5.0)
    get = kj.op(lib.get, "x[n] -> y[n]", zeroed=zeroed, values={"s": {"p": a[:2]}})
    assert get(torch.ones(2), y=torch.ones(2)).tolist() == [5, 5]
    with pytest.raises(kj.ArgumentError, match="may share memory with y"):
        get(torch.ones(2), y=a[start : start + 2])
    assert a.tolist() == [5, 5, 5]
