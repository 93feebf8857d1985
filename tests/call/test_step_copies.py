"""A step sees later writes to an array whose elements it copies."""

import array

import numpy as np
import pytest
import torch

import kilnjit as kj

SOURCE = """
#include <optional>
#include <vector>
struct Weights { int k; float w[3]; };
float vector(const std::vector<float>& v) { return v[2]; }
float rows(std::vector<std::vector<float>> v) { return v[1][2]; }
float maybe(std::optional<std::vector<float>> v) { return (*v)[2]; }
float field(Weights s) { return s.k * s.w[2]; }
float pointed(const Weights* s) { return s->k * s->w[2]; }
float structs(std::vector<Weights> v) { return v[1].k * v[1].w[2]; }
void scale(const float* x, float* y, Weights s) { *y = *x * s.w[2]; }
"""
ARGUMENTS = {
    "vector": lambda x: x,
    "rows": lambda x: [[1.0], x],
    "maybe": lambda x: x,
    "field": lambda x: {"k": 1, "w": x},
    "pointed": lambda x: {"k": 1, "w": x},
    "structs": lambda x: [(0, [0, 0, 0]), (1, x)],
}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("make", [torch.tensor, np.float32, lambda values: array.array("f", values)])
def test_a_step_reads_the_current_elements(lib, name, make):
    x = make([0.0, 1.0, 2.0])
    step = lib[name].bind(ARGUMENTS[name](x))
    assert step() == 2
    x[2] = 7
    assert step() == 7


def test_an_operators_step_reads_the_current_elements(lib):
    w = torch.ones(3)
    step = kj.op(lib.scale, "x[1] -> y[1]").bind(torch.ones(1), (1, w))
    w.data = torch.full((3,), 7.0)
    assert step().tolist() == [7]


def test_a_step_keeps_the_numbers_that_it_was_bound_with(lib):
    weights = {"k": 2, "w": np.ones(3, "float32")}
    step = lib.field.bind(weights)
    weights["k"] = 3
    assert step() == 2


@pytest.mark.parametrize("name", ["vector", "field"])
def test_a_resized_array_is_refused(lib, name):
    x = torch.ones(3)
    step = lib[name].bind(ARGUMENTS[name](x))
    x.resize_(4)
    with pytest.raises(kj.ArgumentError, match="has changed its shape"):
        step()
