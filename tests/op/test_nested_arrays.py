"""An operator's arrays that are inside a struct or a container."""

import pytest
import torch

import kilnjit as kj

SOURCE = """
struct Source { const float* p; };
struct Target { float* p; };
struct Table { const float* p[300]; };
void get(const float* x, float* y, long n, Source s) { for (long i = 0; i < n; ++i) y[i] = s.p[i]; }
void put(const float* x, float* y, long n, Target t) { for (long i = 0; i < n; ++i) t.p[i] = y[i] = x[i]; }
void last(const float* x, float* y, long n, Table t) { for (long i = 0; i < n; ++i) y[i] = t.p[299][i]; }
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
