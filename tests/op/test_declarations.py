"""A mistake in a declaration is reported with its name and its place, and with no compiler."""

import re

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import NO_GPU, run, write

SHAPES = "x[n], y[n] -> out[n]"


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        ("x[n]?, y[n] -> out[n]", {}, "x cannot be optional"),
        ("x[n], y[m]? -> out[n]", {}, "nothing binds the name 'm'"),
        ("x[n], y[n] -> const out[n]", {}, "the output out cannot be const or optional"),
        (3, {}, "its shapes must be a str"),
        ("-> out[4]", {}, "its shapes have no input"),
        ("x[n] y[n] -> out[n]", {}, "'x[n] y[n]' in its shapes is not a name with dimensions"),
        ("x[n], y[n -> out[n]", {}, "'y[n' in its shapes"),
        ("x[n] -> y[n] -> out[n]", {}, "a second '->'"),
        ("x[n], y[n] -> x[n]", {}, "name 'x' twice"),
        ("x[n], y[n] -> out", {}, "the output out needs a shape"),
        ("x[n], y[n] -> out[...]", {}, "the shape of out has '...', but no input's shape does"),
        ("x[n, ...], y[n] -> out[n]", {}, "in the shape of x, '...' can only come first"),
        (
            "x[n], y[n] -> outt[n]",
            {},
            "name 'outt', which is not a parameter of add(const T* x, const T* y, T* out, long n). Did you mean 'out'?",
        ),
        ("out[n], y[n] -> x[n]", {}, "x as an output, but that parameter is const"),
        ("x[n], y[n] -> out[m]", {}, "in out's dimension 'm': nothing binds the name 'm'"),
        ("x[n], y[n] -> out[n / 2]", {}, "in out's dimension 'n / 2': expressions have only integers. Use //"),
        (SHAPES, {"where": ["n %% 2"]}, "in where= 'n %% 2': this is not an expression"),
        (SHAPES, {"where": ["n > 1 && n < 4"]}, "such as `and` for &&"),
        (SHAPES, {"where": ["x > 0"]}, "x is an array. Use the name of one of its dimensions, or numel(x)"),
        (SHAPES, {"where": ["numel(z)"]}, "in where= 'numel(z)': its shapes have no array 'z'"),
        (SHAPES, {"where": ["stride(x, 1)"]}, "x has no axis 1"),
        (SHAPES, {"where": ["cdvi(n, 2)"]}, "there is no function 'cdvi'. Did you mean 'cdiv'?"),
        (SHAPES, {"where": ["cdiv(n)"]}, "cdiv is called as cdiv(a, b)"),
        (SHAPES, {"where": ["n < 1.5"]}, "1.5 is not integer arithmetic"),
        (SHAPES, {"where": ["x.shape[0]"]}, "x.shape[0] is not integer arithmetic"),
        (SHAPES, {"where": ["__import__('os').getpid()"]}, "is not integer arithmetic"),
        (SHAPES, {"where": ["n) or (1"]}, "this is not an expression"),
        (SHAPES, {"where": ["n < 99999999999999999999"]}, "does not fit in 64 bits"),
        (SHAPES, {"where": ["n" + " + 1" * 999]}, "an expression may have 1000 characters"),
        (SHAPES, {"where": ["-" * 200 + "n"]}, "nested more than 100 deep"),
        (SHAPES, {"where": [lambda n: True]}, "where= needs a list of str"),
        (SHAPES, {"zeroed": ["x"]}, "zeroed= names 'x', which is not an output"),
        (SHAPES, {"values": {"m": 1}}, "values= or tune= has 'm', which is not a parameter"),
        (SHAPES, {"values": {"x": 1}}, "x is an array, so values= can only give its dtype"),
        (SHAPES, {"values": ["n"]}, "values= needs a dict"),
        (
            SHAPES,
            {"tensor_maps": {"m": {"of": "z", "box": 8}}},
            "tensor_maps['m'] is of 'z', which its shapes do not name",
        ),
        (SHAPES, {"tensor_maps": {"m": {"of": "x", "bx": 8}}}, "has no key 'bx'. Did you mean 'box'?"),
        (SHAPES, {"tensor_maps": {"m": {"of": "x", "box": 8}}}, "tensor_maps= names 'm', which is not a parameter"),
        (SHAPES, {"grid": 1}, "takes no grid= as a host function"),
    ],
)
def test_a_mistake_is_found_when_the_op_is_declared(lib, shapes, keywords, message):
    before = kj.stats()
    with pytest.raises(kj.ArgumentError, match=re.escape(message)) as error:
        kj.op(lib.add, shapes, **keywords)
    assert str(error.value).startswith("add(")
    assert kj.stats() == before


@pytest.mark.parametrize(
    ("name", "shapes", "values", "message"),
    [
        (
            "fixed",
            "x[n] -> out[]",
            {"NEGATE": True},
            "no dimension decides the template argument N. Give it in values=",
        ),
        ("head", "in[n] -> out[k]", {"k": "other", "other": "k + 1"}, "the value of k depends on itself"),
        ("head", "in[n] -> out[numel(out)]", {}, "a shape cannot depend on the output out"),
        ("head", "in[n] -> out[sms]", {}, "this operator does not run on one"),
        ("head", "in[n] -> k[n]", {"out": None}, "its shapes name 'k', but that parameter is a"),
        ("head", "in[n] -> out[n]", {"k": "constant('kMissing')"}, "kMissing is not a constant"),
    ],
)
def test_a_mistake_that_needs_the_dtypes_is_found_at_the_first_call(lib, name, shapes, values, message):
    op = kj.op(lib[name], shapes, values=values)
    with pytest.raises(kj.ArgumentError, match=re.escape(message)):
        op(np.ones(2, "float32"))


def test_values_that_double_at_each_step_are_refused_quickly(lib):
    values = {f"v{level}": f"v{level + 1} + v{level + 1}" for level in range(40)} | {"v40": "n", "k": "v0"}
    with pytest.raises(kj.ArgumentError, match="over 10000 operations"):
        kj.op(lib.head, "in[n] -> out[n]", values=values)(np.ones(2, "float32"))


def test_a_kernel_needs_its_grid_and_block():
    kernel = kj.inline("__global__ void k(float* x, int n) {}", "cuda").kernel()
    with pytest.raises(kj.ArgumentError, match="needs block="):
        kj.op(kernel, "x[n]", grid=1)
    with pytest.raises(kj.ArgumentError, match="grid= needs an int or an expression"):
        kj.op(kernel, "x[n]", grid=lambda n: n, block=1)


def test_declaring_needs_no_compiler_gpu_or_target(cache):
    code = "from examples.rms_norm import rms_norm; print(rms_norm._opoverload._schema, kj.stats().compiles)"
    said = run(code, env={**NO_GPU, "PATH": "", "KILNJIT_COMPILE": "forbid"})
    assert re.fullmatch(r"examples::rms_norm\(Tensor x, Tensor w, float\? eps=\S+\) -> \(Tensor, Tensor\) 0", said)


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
def test_a_template_is_found_in_a_header_with_any_line_ends(project, prefix):
    header = b"namespace ns {\r\ntemplate <typename T, // the elements\r\n int N = 2>\r\nvoid f(T const* __restrict__ x, T y[], int n) { *y = *x * N; }\r\n}"
    path = write(project, {"a b.cpp": '#include "k.h"', "k.h": prefix + header})
    assert kj.op(kj.load(path)["ns::f"], "x[n] -> y[]")(np.array([4], "int32")) == 8


@pytest.mark.parametrize("condition", ["0", "1"])
def test_a_template_default_is_never_taken_from_the_wrong_branch(condition):
    head = "template <class T, int S = %d> void f(const T* x, T* y) { *y = S; }\n"
    lib = kj.inline(f"#if FIRST\n{head % 1}#else\n{head % 0}#endif", defines={"FIRST": condition})
    assert kj.op(lib.f, "x[] -> y[]")(np.ones(())) == int(condition)
    with pytest.raises(kj.ArgumentError, match="nothing binds the name 'S'"):
        kj.op(lib.f, "x[] -> y[S]")


def test_template_arguments_are_not_matched_by_name_if_the_branches_disagree():
    head = "template <int %s, int %s> void f(const double* x, double* y) { *y = A - B; }\n"
    lib = kj.inline(f"#if FIRST\n{head % ('A', 'B')}#else\n{head % ('B', 'A')}#endif", defines={"FIRST": 1})
    with pytest.raises(kj.ArgumentError):
        kj.op(lib.f, "x[] -> y[]", values={"A": 5, "B": 2})(np.ones(()))
    assert kj.op(lib.f[5, 2], "x[] -> y[]")(np.ones(())) == 3


def test_the_dtype_of_an_output_decides_its_template_argument():
    lib = kj.inline("template <class To, class From> void cast(To* y, const From* x) { *y = *x; }")
    assert kj.op(lib.cast, "x[] -> y[]", values={"y": np.int16})(np.array(2.5)).dtype == "int16"


def test_a_function_that_a_macro_declares_has_its_names():
    lib = kj.inline("#define DEFINE(name) void name(const float* x, float* y, int n) { y[0] = x[0] + n; }\nDEFINE(f)")
    assert kj.op(lib.f, "x[n] -> y[n]")(np.ones(1, "float32")) == [2]


def test_variants_lists_the_callables_that_calls_will_use(lib, rms):
    fixed = kj.op(lib.fixed, "x[N] -> out[]", values={"NEGATE": "N > 2"})
    assert [item._name for item in fixed.variants(N=[2, 3])] == ["fixed<2, false, 10>", "fixed<3, true, 10>"]
    assert [item._name for item in rms.variants(T=[np.float32, "float64"])] == [
        "rms<float, double>",
        "rms<double, double>",
    ]
    assert kj.op(lib.axpy, "x[n], y[n]").variants() == [lib.axpy]
    assert len(kj.op(lib.twice, "x[n] -> y[n]").variants()) == 2
    with pytest.raises(kj.ArgumentError, match="each call decides T"):
        rms.variants()
    with pytest.raises(kj.ArgumentError, match=r"takes no U=\. It can take T, Sum, cols"):
        rms.variants(U=[1])


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        ("template <int B, int A = 1> void scale(const float* x, float* y, int k = 3)", "template parameters <B, A>"),
        ("template <int A, int B = 2> void scale(const float* x, float* y, int k = 3)", "the default B = 2"),
        ("template <int A, int B = 1> void scale(const float* x, float* y, int k = 4)", "the default k = 4"),
    ],
)
def test_a_declaration_that_was_left_out_decides_nothing(left_out, message):
    lib = kj.inline(f"""
        #define JOIN(a, b) a##b
        #ifdef OLD
        {left_out} {{}}
        #else
        template <int A, int B = 1> void JOIN(sca, le)(const float* x, float* y, int k = 3) {{ y[0] = 10 * A + B; }}
        #endif
    """)
    values = {"A": 5, "B": 7} if "<int B" in left_out else {"A": 5}
    with pytest.raises(kj.ArgumentError, match=message):
        kj.op(lib.scale, "x[1] -> y[1]", values=values)(np.ones(1, "float32"))


def test_an_operator_may_have_256_parameters():
    def declare(count):
        numbers = "".join(f", int a{index}" for index in range(count - 2))
        lib = kj.inline(f"void f(const float* x, float* y{numbers}) {{ y[0] = a{count - 3}; }}")
        return kj.op(lib.f, "x[1] -> y[1]")

    assert declare(256)(np.ones(1, "float32"), *range(254)) == [253]
    with pytest.raises(kj.ArgumentError, match="at most 256 parameters"):
        declare(257)
