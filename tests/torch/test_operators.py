"""`custom_op`, and plain calls under torch.compile."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import kilnjit as kj
from kilnjit.torch import custom_op
from tests.helpers import run

SOURCE = """
#include <kilnjit/tensor.h>
#include <cstring>
void square(const float* x, float* out, long n, void* stream) { for (long i = 0; i < n; ++i) out[i] = x[i] * x[i]; }
void axpy(float a, const float* x, float* y, int n, bool negate) {
  for (int i = 0; i < n; ++i) y[i] += (negate ? -a : a) * (x ? x[i] : 1);
}
double first(kilnjit::Tensor<const float, 2> in, const char* text, float* maybe) { return in(0, 1) + strlen(text); }
struct Pair { int a, b; };
void pair(Pair p, int* out) { *out = p.a; }
void nothing(const float* x) {}
template <class T> void fill(T* x, int n, T value) { for (int i = 0; i < n; ++i) x[i] = value; }
"""
_names = (f"kilnjit_test::op{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


@pytest.fixture(scope="module")
def axpy(lib):
    return custom_op(next(_names), lib.axpy, computed={"n": lambda y: y.numel()})


@pytest.fixture(scope="module")
def square(lib):
    outputs = {"out": lambda x: torch.empty_like(x)}
    op = custom_op(next(_names), lib.square, outputs=outputs, computed={"n": lambda x: x.numel()})
    op.register_autograd(
        lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def test_the_schema_comes_from_the_signature(lib, axpy, square):
    assert str(axpy._opoverload._schema).endswith("(float a, Tensor? x, Tensor(a0!)? y, bool negate) -> ()")
    assert str(square._opoverload._schema).endswith("(Tensor? x) -> Tensor")
    first = custom_op(next(_names), lib.first)
    assert str(first._opoverload._schema).endswith("(Tensor in_, str? text, Tensor(a0!)? maybe) -> Tensor")
    assert first(torch.arange(4.0).view(2, 2).T, "abc", None).item() == 5


def test_opcheck_passes(lib, axpy, square):
    for op, arguments in (
        (axpy, (2.0, torch.rand(5), torch.rand(5), True)),
        (axpy, (2.0, None, torch.rand(5), False)),
        (square, (torch.rand(5, requires_grad=True),)),
        (custom_op(next(_names), lib.fill[torch.int32]), (torch.zeros(3, dtype=torch.int32), 3, 7)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_operators_compile_into_one_graph_with_gradients_and_dynamic_shapes(axpy, square):
    @torch.compile(fullgraph=True, dynamic=True)
    def model(x):
        y = torch.ones_like(x)
        axpy(2.0, x.detach(), y, False)
        return (square(x + 1) * y).sum()

    for size in (3, 5):
        x = torch.rand(size, requires_grad=True)
        model(x).backward()
        torch.testing.assert_close(x.grad, 2 * (x + 1) * (1 + 2 * x))


def test_fake_and_meta_tensors_get_shapes_and_run_nothing(axpy, square):
    assert square(torch.empty(7, device="meta")).shape == (7,)
    with FakeTensorMode():
        assert square(torch.empty(2, 3)).shape == (2, 3)
        assert axpy(1.0, torch.empty(3), torch.empty(3), False) is None


def test_an_in_place_write_never_gives_a_wrong_gradient_in_silence(axpy):
    x, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    for source, target in ((x, plain), (plain, x * 2), (plain, torch.nn.Parameter(torch.ones(2)))):
        with pytest.raises(kj.ArgumentError, match="autograd cannot follow"):
            axpy(1.0, source, target, False)
    with pytest.raises(Exception, match="autograd cannot follow"):
        torch.compile(lambda x: axpy(1.0, None, x * 2, False), backend="aot_eager", fullgraph=True)(x)
    with forward_ad.dual_level(), pytest.raises(kj.ArgumentError, match="autograd cannot follow"):
        axpy(1.0, None, forward_ad.make_dual(plain, plain), False)
    assert plain.tolist() == [1, 1]

    loss = (x * plain).sum()  # Saves `plain` for the backward pass.
    axpy(1.0, None, plain, False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture(scope="module")
def weighted():
    return kj.inline("""
        enum Mode { plain };
        struct Weights { const float* data; };
        void mul(const float* x, float* y, long n, const float* w) { while (n--) y[n] = x[n] * w[n]; }
        void by_struct(const float* x, float* y, long n, Weights w) { mul(x, y, n, w.data); }
        void scale(const float* x, float* y, long n, float a) { while (n--) y[n] = a * x[n]; }
        void with_mode(const float* x, float* y, long n, float a, Mode mode = plain) { scale(x, y, n, a); }
    """)


def with_computed(function, **computed):
    outputs = {"y": lambda x: torch.empty_like(x)}
    return custom_op(next(_names), function, outputs=outputs, computed={"n": 3, **computed})


@pytest.mark.parametrize("x_needs_gradient", [False, True])
def test_a_computed_value_that_needs_a_gradient_is_refused(weighted, x_needs_gradient):
    x, w = torch.ones(3, requires_grad=x_needs_gradient), torch.ones(3, requires_grad=True)
    for op in (
        with_computed(weighted.mul, w=w),
        with_computed(weighted.mul, w=lambda: w),
        with_computed(weighted.mul, w=lambda x: w * x),
        with_computed(weighted.by_struct, w=lambda: {"data": w}),
        with_computed(weighted.scale, a=lambda: w.sum()),
    ):
        with pytest.raises(kj.ArgumentError, match="is made from a tensor that needs a gradient"):
            op(x)


def test_an_output_that_needs_a_gradient_is_refused(weighted):
    bias = torch.ones(3, requires_grad=True)
    op = custom_op(next(_names), weighted.scale, outputs={"y": lambda: bias.clone()}, computed={"n": 3})
    with pytest.raises(kj.ArgumentError, match="'y' is made from a tensor that needs a gradient"):
        op(torch.ones(3), 2.0)


def test_a_computed_value_with_a_tangent_is_refused(weighted):
    with forward_ad.dual_level(), pytest.raises(kj.ArgumentError, match="is made from a tensor"):
        with_computed(weighted.mul, w=forward_ad.make_dual(torch.ones(3), torch.ones(3)))(torch.ones(3))


def test_a_compiled_graph_refuses_a_computed_value_that_needs_a_gradient(weighted):
    w = torch.ones(3, requires_grad=True)
    op = with_computed(weighted.mul, w=lambda: 2 * w)
    with pytest.raises(kj.ArgumentError, match="is made from a tensor that needs a gradient"):
        torch.compile(lambda x: op(x) + w, backend="aot_eager", fullgraph=True)(torch.ones(3))


def test_a_computed_value_may_come_from_an_argument_or_a_detached_tensor(weighted):
    x, w = torch.full((3,), 3.0, requires_grad=True), torch.ones(3, requires_grad=True)
    op = with_computed(weighted.mul, w=lambda x: x * w.detach())
    op.register_autograd(lambda ctx, grad: 6 * grad)
    op(x).sum().backward()
    assert x.grad.tolist() == [6, 6, 6]
    with torch.no_grad():
        assert op(x).tolist() == [9, 9, 9]
        assert not torch.is_grad_enabled()
    with torch.inference_mode():
        assert with_computed(weighted.mul, w=lambda: w)(x).tolist() == [3, 3, 3]


def test_a_tensor_that_needs_a_gradient_is_refused_for_a_number(weighted):
    x, a = torch.ones(3), torch.tensor(2.0, requires_grad=True)
    declared = custom_op(next(_names), kj.op(weighted.scale, "x[n] -> y[n]"))
    for op in (declared, with_computed(weighted.scale), with_computed(weighted.with_mode)):
        torch._dynamo.reset()
        for call in (
            op,
            lambda x, a, op=op: op(x, a=a),
            torch.compile(lambda x, a, op=op: op(x, a), backend="aot_eager"),
        ):
            with pytest.raises(kj.ArgumentError, match="takes 'a' as a number"):
                call(x, a)
        with forward_ad.dual_level(), pytest.raises(kj.ArgumentError, match="takes 'a' as a number"):
            op(x, forward_ad.make_dual(a.detach(), a.detach()))
        assert op(x, a.detach()).tolist() == [2, 2, 2]
        with torch.no_grad():
            assert op(x, a).tolist() == [2, 2, 2]
        compiled = torch.compile(lambda x, a, op=op: op(x, a), backend="aot_eager", fullgraph=True)
        assert [compiled(x, number)[0].item() for number in (2.0, 3.0, 4)] == [2, 3, 4]


def test_parameters_and_inference_tensors_can_be_written_where_autograd_is_off(axpy):
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        axpy(1.0, None, weight, False)
    with torch.inference_mode():
        made = torch.ones(2)
        axpy(2.0, weight, made, False)
    assert (weight.tolist(), made.tolist()) == ([2, 2], [5, 5])


def test_tensors_that_cannot_be_passed_are_refused(lib, square):
    with pytest.raises(kj.ArgumentError, match="no dense memory"):
        square(torch.ones(4).to_sparse())
    with pytest.raises(kj.ArgumentError, match="cannot be passed"):
        torch.vmap(lambda x: lib.nothing(x) or x)(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("name", "arguments", "match"),
    [
        ("pair", {}, "cannot take Pair"),
        ("nothing", {}, "would drop its call"),
        ("square", {"outputs": {"x": lambda n: None}}, "cannot be an output"),
        ("square", {"computed": {"size": 1}}, "no parameter 'size'"),
        ("square", {"computed": {"n": lambda y: 1}}, "takes 'y'. It can take x, out"),
        ("square", {"grid": 1}, "takes no grid="),
    ],
)
def test_a_definition_that_cannot_work_is_refused(lib, name, arguments, match):
    with pytest.raises(kj.ArgumentError, match=match):
        custom_op(next(_names), lib[name], **arguments)


def test_a_kernel_operator_gives_its_launch_shape(driver):
    kernel = kj.inline("__global__ void k(float* x, int n) {}", "cuda").kernel()
    with pytest.raises(kj.ArgumentError, match="needs block="):
        custom_op(next(_names), kernel, grid=1)
    custom_op(next(_names), kernel, grid=lambda n: (n + 63) // 64, block=64, smem=lambda n: 4 * n)(None, 130)
    launch = driver.launch()
    assert (launch["grid"], launch["block"], launch["smem"]) == ([3, 1, 1], [64, 1, 1], 520)


def test_a_plain_first_call_inside_a_compiled_function_breaks_the_graph_and_is_right(cache):
    code = """
        import torch
        lib, graphs = kj.inline(sys.argv[1]), []
        square = lib.square

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def model(x):
            y = x + 1
            out = torch.empty_like(y)
            square(y, out, len(y), None)
            out = out * 1
            square(y, out, 0, None)
            lib.fill[torch.float32](y, 1, 10.0)
            lib["axpy"].with_options(std=20).bind(1.0, y, out, len(y), False)()
            return out * 2

        print(model(torch.ones(2)).tolist(), model(torch.zeros(2)).tolist(), len(graphs))
    """
    assert run(code, SOURCE) == "[28.0, 12.0] [22.0, 4.0] 2"


def test_strided_tensors_are_read_and_written_in_their_own_order(lib):
    outputs, computed = {"out": lambda x: torch.empty_like(x)}, {"n": lambda x: x.numel()}
    square = custom_op(next(_names), lib.square, outputs=outputs, computed=computed)
    square.register_autograd(lambda context, gradient: square(gradient))
    x = torch.arange(6.0).view(2, 3)
    assert square(x.T).tolist() == (x.T**2).tolist()
    with FakeTensorMode() as mode:
        assert square(mode.from_tensor(x).T).is_contiguous()
    leaf = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(square(leaf).sum() * 3, leaf)[0].tolist() == [9] * 3  # That gradient has a stride of 0.
    custom_op(next(_names), lib.axpy, computed=computed)(2.0, x[:, 0], x[:, 2], False)
    assert x.tolist() == [[0, 1, 2], [3, 4, 11]]


def test_an_in_place_operator_is_guarded_without_get_kernel(lib, monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    axpy = custom_op(next(_names), lib.axpy, computed={"n": lambda x: x.numel()})
    y = torch.ones(2)
    axpy(2.0, torch.ones(2), y, False)
    assert (y.tolist(), y._version > 0) == ([3, 3], True)
    with pytest.raises(kj.ArgumentError, match="autograd cannot follow"):
        axpy(2.0, torch.ones(2, requires_grad=True), y, False)


def test_the_functions_for_outputs_must_make_new_tensors_that_autograd_does_not_follow(lib):
    weight, computed = torch.ones(2, requires_grad=True), {"n": 2}
    like = custom_op(next(_names), lib.square, outputs={"out": lambda: torch.empty_like(weight)}, computed=computed)
    assert like(torch.ones(2)).grad_fn is None
    aliasing = custom_op(next(_names), lib.square, outputs={"out": lambda x: x[:]}, computed=computed)
    with pytest.raises((kj.ArgumentError, RuntimeError), match=r"new tensor|alias"):
        aliasing(torch.ones(2))


@pytest.mark.parametrize(("name", "is_stream"), [("upstream", False), ("streams", False), ("hStream", True)])
def test_a_function_and_an_op_agree_on_which_parameter_is_a_stream(name, is_stream):
    function = kj.inline(f"void f(float* x, void* {name}) {{}}").f
    for entry in (function, kj.op(function, "x[n]")):
        arguments = custom_op(next(_names), entry)._opoverload._schema.arguments
        assert [argument.name for argument in arguments] == (["x"] if is_stream else ["x", name])
