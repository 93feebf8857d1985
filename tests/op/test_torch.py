"""An Op as an operator of torch."""

import itertools
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import kilnjit as kj
from kilnjit.torch import custom_op

_names = (f"kilnjit_op_test::op{number}" for number in itertools.count())


def register(op):
    return custom_op(next(_names), op)


def schema(operator):
    return "(" + str(operator._opoverload._schema).partition("(")[2]


def reference(x, w, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w


@pytest.fixture(scope="module")
def norm(rms, rms_backward):
    def save(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*inputs[:2], output[1])

    forward, backward = register(rms), register(rms_backward)
    forward.register_autograd(lambda ctx, dy, _: (*backward(dy, *ctx.saved_tensors), None), setup_context=save)
    return forward


def test_the_schema_comes_from_the_declaration_with_no_compile(cache):
    lib = kj.inline("""
        template <class T> void f(const T* x, T* state, T* y, int n, T alpha, const float* bias, long* count, int k = 3,
                                  double eps = 0.5, float other = 2 * 3, bool flag = true) {}
        void g(const float* in, float* out, float a = 1, const char* text = "", void* stream = nullptr) {}
    """)
    before = kj.stats()
    assert schema(register(kj.op(lib.f, "x[n], state[n] -> y[n]"))) == (
        "(Tensor x, Tensor(a0!) state, Scalar alpha, Tensor? bias, Tensor(a1!)? count, SymInt? k=3, float? eps=0.5, "
        "float? other=None, bool? flag=True) -> Tensor"
    )
    assert schema(register(kj.op(lib.g, "in[n] -> out[n]"))) == '(Tensor in_, float? a=1., str? text="") -> Tensor'
    assert kj.stats() == before


def test_a_typedef_is_looked_up_by_the_compiler():
    lib = kj.inline(
        "using In = const float*; using Out = float*; using Size = long;\nvoid f(In x, Out y, Size k) { *y = *x * k; }"
    )
    operator = register(kj.op(lib.f, "x[], y[]"))
    assert schema(operator) == "(Tensor x, Tensor(a0!) y, SymInt k) -> ()"


def test_opcheck_passes(lib, norm, add, axpy, scale):
    x = torch.rand(3, 4)
    for operator, arguments in (
        (norm, (x.clone().requires_grad_(), torch.rand(4, requires_grad=True))),
        (norm, (x.T, torch.rand(3), 0.5)),
        (register(add), (x.int(), x.int())),
        (register(axpy), (x[0], x[:, 1].repeat(2)[:4], 2.0)),
        (register(scale), (x[0], None, True)),
        (register(kj.op(lib.dot, "x[n], y[n]")), (x[0], x[1])),
        (register(kj.op(lib.head, "in[n] -> out[k]")), (x[0], 3)),
        (register(kj.op(lib.careless, "const x[n], const y[n] -> out[n]")), (x[0], x[1])),
        (register(kj.op(lib.scale, "x[n], bias[n]? -> y[n]")), (x[0], None)),
        (register(kj.op(lib.scale, "x[n], bias[n]? -> y[n]")), (x[0], x[1])),
        (register(kj.op(lib.twice, "x[n] -> y[n]")), (x[0].int(),)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_defaults_apply_whether_or_not_they_are_literals(scale):
    operator, x = register(scale), torch.ones(1)
    assert [operator(x).item(), operator(x, 3.0).item(), operator(x, negate=True).item()] == [2, 3, -2]


def test_gradcheck_passes(norm):
    x, w = (
        torch.rand(3, 4, dtype=torch.float64, requires_grad=True),
        torch.rand(4, dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda x, w: norm(x, w)[0], (x, w))


def test_one_compiled_graph_serves_every_size(norm):
    graphs = []
    aot_eager = torch._dynamo.lookup_backend("aot_eager")

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda *args: graphs.append(args) or aot_eager(*args))
    def model(x, w):
        return norm(x + 1, w, 0.25)[0].sum()

    for rows, cols in ((3, 5), (7, 4)):
        x, w = torch.rand(rows, cols, requires_grad=True), torch.rand(cols, requires_grad=True)
        wanted = torch.autograd.grad(reference(x + 1, w, 0.25).sum(), (x, w))
        torch.testing.assert_close(torch.autograd.grad(model(x, w), (x, w)), wanted)
    assert len(graphs) == 1


def test_inductor_runs_functional_and_in_place_operators(lib, norm, axpy):
    axpy, head = register(axpy), register(kj.op(lib.head, "in[n] -> out[k]"))

    def model(x, w):
        y = norm(x.T, w)[0][0] * 2
        axpy(w, y, 3.0)
        return head(y, len(y) - 1)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for cols in (4, 6):
        x, w = torch.rand(cols, 3), torch.rand(cols)
        torch.testing.assert_close(compiled(x, w), (reference(x.T, w)[0] * 2 + 3 * w)[:-1])


def test_an_exported_program_keeps_its_sizes_symbolic(lib):
    padded = register(
        kj.op(lib.head, "in[n] -> out[min(cdiv(n, 2), 100)]", values={"k": "numel(out)"}, where="n % 3 == 0")
    )

    class Model(torch.nn.Module):
        def forward(self, x):
            return padded(x)

    program = torch.export.export(Model(), (torch.ones(6),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    assert program(torch.arange(9.0)).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(kj.ArgumentError, match="needs n % 3 == 0"):
        program(torch.ones(8))


def test_fake_tensors_are_checked_and_nothing_is_compiled(cache):
    lib = kj.inline("template <class T> __global__ void k(const T* x, const T* w, float* y, int n) {}", "cuda")
    operator = register(kj.op(lib.kernel(), "x[..., n], w[n] -> y[..., 2 * n]", grid=1, block="n"))
    before = kj.stats()
    y = operator(
        torch.empty(3, 4, dtype=torch.float16, device="meta"), torch.empty(4, dtype=torch.float16, device="meta")
    )
    assert (y.shape, y.dtype) == ((3, 8), torch.float32)
    with FakeTensorMode(), pytest.raises(kj.ArgumentError, match="w has 5 elements, but n is 4, from x"):
        operator(torch.empty(3, 4), torch.empty(5))
    assert kj.stats() == before


def test_no_derivative_is_dropped_in_silence(add, axpy, norm):
    add, axpy = register(add), register(axpy)
    x, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        add(x, plain).sum().backward()
    with pytest.raises(kj.ArgumentError, match="autograd cannot follow"):
        axpy(x, plain, 1.0)
    with forward_ad.dual_level(), pytest.raises(kj.ArgumentError, match="no forward-mode"):
        norm(forward_ad.make_dual(plain, plain), plain)
    with pytest.raises(kj.ArgumentError, match="no forward-mode"):
        torch.func.jvp(lambda x: add(x, x), (plain,), (plain,))
    (gradient,) = torch.autograd.grad(norm(x, plain)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()
    loss = (x * plain).sum()
    axpy(torch.ones(2), plain, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="Python reads this torch's tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_dispatcher_reaches_the_op_through_no_python_code(add, mode):
    overload, x = register(add)._opoverload, torch.ones(2)
    calls = []
    with mode():
        overload(x, x)
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        out = overload(x, x)
        sys.setprofile(None)
    assert (calls, out.tolist()) == (["__call__"], [2, 2])


def test_modes_and_transformations_still_see_the_operator(add):
    operator, x, seen = register(add), torch.arange(4.0), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            seen.append(function)
            return function(*args)

    with Watching():
        operator(x, x)
    assert seen == [operator._opoverload]
    assert operator(torch._neg_view(x), x).tolist() == [0] * 4
    assert torch.vmap(operator)(x.view(2, 2), x.view(2, 2)).tolist() == [[0, 2], [4, 6]]


def test_a_kernel_of_the_users_own_and_a_new_definition_take_over(add, scale):
    x = torch.ones(1)
    operator = register(add)
    operator.register_kernel("cpu")(lambda x, y: x * 7)
    assert operator(x, x).item() == 7
    name = next(_names)
    custom_op(name, scale)(x)
    replacement = torch.library.custom_op(name, lambda x: x * 5, mutates_args=(), schema="(Tensor x) -> Tensor")
    with torch.inference_mode():
        assert replacement(x).item() == 5


def test_what_torch_cannot_express_is_refused(lib):
    values = {"N": 1, "MODE": "Mode::plain", "size": 0, "mode": 0, "text": ""}
    with pytest.raises(kj.ArgumentError, match=r"cannot take Options\. Give 'options' in values="):
        register(kj.op(lib.described[torch.float32, 1, "Mode::plain"], "x[n] -> out[6]", values={"size": 0}))
    with pytest.raises(kj.ArgumentError, match="takes no keywords"):
        custom_op(next(_names), kj.op(lib.described, "x[n] -> out[6]", values=values), grid=1)
    with pytest.raises(kj.ArgumentError, match="would drop its call"):
        register(kj.op(kj.inline("void f(const float* x) {}").f, "x[n]"))
