"""torch learns of every write, and a call that autograd or a trace would miss is refused."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kilnjit as kj
from kilnjit import _core
from kilnjit.torch import custom_op
from tests.fakes.cuda import claiming_device, on_device
from tests.helpers import run

SOURCE = """
#include <kilnjit/tensor.h>
#include <optional>
#include <span>
#include <vector>
struct Inner { float* data; const float* other; };
struct Outer { int n; Inner inner; };
struct Weights { float values[2]; };
void square(const float* x, float* y, int n) { while (n--) y[n] = x[n] * x[n]; }
void plain(float* x) { *x = 9; }
void reference(float& x) { x = 9; }
void untyped(void* x) { *(float*)x = 9; }
void span(std::span<float> x) { x[0] = 9; }
void tensor(kilnjit::Tensor<float, 1> x) { x(0) = 9; }
void field(Inner x) { *x.data = 9; }
void nested(const Outer* x) { *x->inner.data = 9; }
void pointers(std::vector<float*> x) { for (float* item : x) *item = 9; }
void structs(std::vector<std::optional<Inner>> x) { *x[0]->data = 9; }
void throws(float* x) { *x = 9; throw 1; }
float reads(const float* x) { return *x; }
float reads_without_const(float* x) { return *x; }
float reads_vector(std::vector<float> x) { return x[0]; }
float reads_array_field(Weights x) { return x.values[0]; }
void with_constant(const float* like, float* target) { *target = 9; }
"""
WRITES = {
    "pointer": ("plain", lambda x: x),
    "reference": ("reference", lambda x: x),
    "void pointer": ("untyped", lambda x: x),
    "strided": ("plain", kj.strided),
    "raw pointer": ("plain", kj.pointer),
    "span": ("span", lambda x: x),
    "Tensor": ("tensor", lambda x: x),
    "field": ("field", lambda x: {"data": x, "other": None}),
    "nested field": ("nested", lambda x: (1, (x, None))),
    "element": ("pointers", lambda x: [*(torch.ones(1) for _ in range(20)), x]),
    "field of an element": ("structs", lambda x: [(x, None)]),
}
every_write = pytest.mark.parametrize(("name", "wrap"), WRITES.values(), ids=WRITES)


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, std=20)


@pytest.fixture(scope="module")
def operator(lib):
    operator = custom_op("test_autograd::square", kj.op(lib.square, "x[n] -> y[n]"))
    operator.register_autograd(
        lambda context, gradient: 2 * context.saved_tensors[0] * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


def squared(lib, x):
    y = torch.zeros_like(x)
    lib.square(x, y, 2)
    return y


def square_function(lib):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return squared(lib, x)

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            return 2 * squared(lib, x).sqrt() * gradient

    return Square.apply


def test_torchs_structures_pass_their_test_wherever_it_has_a_dlpack_table():
    code = """
        import torch
        from kilnjit import _core
        x = torch.ones(1)
        with torch.inference_mode(), torch._subclasses.FakeTensorMode():
            _core.describe(x)
        print(_core.reads_torch_directly() == hasattr(torch.Tensor, "__dlpack_c_exchange_api__"))
    """
    assert run(code) == "True"


@every_write
def test_a_write_moves_the_version(lib, name, wrap):
    x = torch.ones(3)
    lib[name](wrap(x))
    assert (x[0].item(), x._version) == (9, 1)


@every_write
def test_each_run_of_a_step_moves_the_version(lib, name, wrap):
    x = torch.ones(3)
    step = lib[name].bind(wrap(x))
    assert x._version == 0
    step()
    step()
    assert x._version == 2


@every_write
def test_a_tensor_that_needs_a_gradient_is_refused(lib, name, wrap):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(kj.ArgumentError, match=r"custom_op with register_autograd.*detach.*no_grad"):
        lib[name](wrap(x))
    assert (x[0].item(), x._version) == (1, 0)


def test_backward_refuses_a_saved_tensor_whose_view_was_written(lib):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    lib.plain(x[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_function_that_throws_has_moved_the_version(lib):
    x = torch.ones(1)
    with pytest.raises(kj.LaunchError):
        lib.throws(x)
    assert x._version == 1


def test_reads_and_refused_calls_leave_the_version(lib):
    x = torch.ones(2)
    lib.reads(x)
    lib.field((torch.ones(1), x))
    lib.reads_vector(x)
    read_only = kj.op(lib.reads_without_const, "const x[n]")
    read_only(x)
    read_only.bind(x)()
    with pytest.raises(kj.ArgumentError):
        lib.square(x, x, "two")
    assert x._version == 0


def test_a_constant_of_an_operator_has_its_version_moved(lib):
    target = torch.ones(1)
    kj.op(lib.with_constant, "like[n]", values={"target": target})(torch.ones(1))
    assert (target.item(), target._version) == (9, 1)


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch would start CUDA")
def test_a_launch_moves_the_versions_of_pointers_and_tensor_maps(driver):
    source = "#include <cuda.h>\n__global__ void k(const float* x, float* y, const __grid_constant__ CUtensorMap m) {}"
    x, y, mapped = tensors = [claiming_device(torch.zeros(64), 0) for _ in range(3)]
    step = kj.inline(source, "cuda").kernel().bind(x, y, kj.tensor_map(mapped, box=8), grid=1, block=1, stream=0)
    step()
    assert [tensor._version for tensor in tensors] == [0, 1, 1]
    with torch._C._AutoDispatchBelowAutograd():  # As in a torch operator, whose schema says what it writes.
        step()
    assert [tensor._version for tensor in tensors] == [0, 2, 1]
    with torch.inference_mode():
        step()
    assert [tensor._version for tensor in tensors] == [0, 3, 2]


COPY_THROUGH_MAPS = r"""#include <cuda.h>
__global__ void copy(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) {
  asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2}], [%0];"
               :: "r"(0), "l"(&from), "r"(0));
  asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%1, {%2}], [%0];" :: "r"(0), "l"(&to), "r"(0));
}"""


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch would start CUDA")
def test_a_tensor_map_that_the_kernel_only_loads_through_leaves_the_version(driver):
    tensors = [claiming_device(torch.zeros(64), 0) for _ in range(2)]
    maps = [kj.tensor_map(tensor, box=8) for tensor in tensors]
    kj.inline(COPY_THROUGH_MAPS, "cuda").kernel()(*maps, grid=1, block=1, stream=0)
    assert [tensor._version for tensor in tensors] == [0, 1]


def test_an_operator_must_declare_an_input_that_its_kernel_stores_to(driver):
    maps = {"from": {"of": "a", "box": 8}, "to": {"of": "b", "box": 8}}
    op = kj.op(kj.inline(COPY_THROUGH_MAPS, "cuda").kernel(), "a[n], b[n]", tensor_maps=maps, grid=1, block=1)
    with pytest.raises(kj.ArgumentError, match="mutable b"):
        op(on_device(64), on_device(64))


@pytest.mark.parametrize(("name", "wrap"), [("reads_vector", lambda x: x), ("reads_array_field", lambda x: (x,))])
def test_a_copied_tensor_that_needs_a_gradient_is_refused(lib, name, wrap):
    with pytest.raises(kj.ArgumentError, match="needs a gradient"):
        lib[name](wrap(torch.ones(2, requires_grad=True)))


def test_a_step_asks_about_gradients_at_each_run(lib):
    x = torch.nn.Parameter(torch.ones(1))
    step = lib.reads.bind(x)
    with torch.no_grad():
        assert step() == 1
    with pytest.raises(kj.ArgumentError, match="needs a gradient"):
        step()


def test_a_tangent_is_refused_also_through_a_view_and_without_grad_mode(lib):
    with forward_ad.dual_level():
        base = torch.ones(2)
        assert lib.reads(base[1:]) == 1
        dual = forward_ad.make_dual(base, torch.ones(2))
        for x in (dual, dual[1:]):
            with torch.no_grad(), pytest.raises(kj.ArgumentError, match="needs a gradient"):
                lib.reads(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_passes_where_no_gradient_is_recorded(lib, mode):
    x = torch.nn.Parameter(torch.tensor([2.0, 3]))
    with mode():
        assert squared(lib, x).tolist() == [4, 9]


def test_an_autograd_function_can_call_in_both_directions(lib):
    x = torch.tensor([2.0, 3], requires_grad=True)
    square_function(lib)(x).sum().backward()
    assert x.grad.tolist() == [4, 6]


def test_a_lazy_clone_is_copied_before_it_is_written(lib):
    x = torch.ones(3)
    lib.reads(x)
    clone = x._lazy_clone()
    lib.plain(clone)
    assert (x[0].item(), clone[0].item()) == (1, 9)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx with fakes": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "make_fx with symbols": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "export": lambda f, x: torch.export.export(_Module(f), (x,), strict=False).module(),
    "vmap": lambda f, x: lambda x: torch.vmap(f)(x[None])[0],
    "functionalize": lambda f, x: torch.func.functionalize(f),
}
every_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
quiet = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


@quiet
@every_tracer
@pytest.mark.parametrize("is_op", [False, True])
def test_a_trace_that_would_miss_the_call_is_refused(lib, trace, is_op):
    op = kj.op(lib.square, "x[n] -> y[n]")
    with pytest.raises(kj.ArgumentError, match="custom_op"):
        trace(lambda x: op(x) if is_op else squared(lib, x), torch.ones(2))(torch.ones(2))


@quiet
@pytest.mark.parametrize("name", ["jit.trace", "make_fx", "make_fx before dispatch"])
def test_a_trace_that_would_miss_a_step_is_refused(lib, name):
    y = torch.zeros(2)
    step = lib.plain.bind(y)

    def function(x):
        step()
        return x + y

    with pytest.raises(kj.ArgumentError, match="would miss the call"):
        TRACERS[name](function, torch.ones(2))


@quiet
@every_tracer
def test_a_custom_op_can_be_traced(operator, trace):
    traced = trace(lambda x: operator(x) + x, torch.ones(2))
    assert traced(torch.tensor([10.0, 20])).tolist() == [110, 420]


@quiet
def test_jit_trace_records_an_autograd_function_as_a_whole(lib):
    traced = torch.jit.trace(lambda x: square_function(lib)(x) + x, torch.ones(2), check_trace=False)
    assert traced(torch.tensor([10.0, 20])).tolist() == [110, 420]


def test_a_trace_in_another_thread_refuses_nothing(lib):
    results = []

    def function(x):
        thread = threading.Thread(target=lambda: results.append(lib.reads(torch.ones(1))))
        thread.start()
        thread.join()
        return x + 1

    make_fx(function, pre_dispatch=True)(torch.ones(1))
    assert results == [1]


@pytest.mark.parametrize("mode", [lambda: FlopCounterMode(display=False), torch.autograd.profiler.profile])
def test_a_mode_that_only_watches_refuses_nothing(lib, mode):
    with mode():
        assert squared(lib, torch.tensor([2.0, 3])).tolist() == [4, 9]


def checkpointed(function, x, saved):
    contexts = lambda: checkpoint.create_selective_checkpoint_contexts(saved)  # noqa: E731
    return checkpoint.checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def test_selective_checkpointing_recomputes_a_call(lib):
    x = torch.tensor([2.0, 3], requires_grad=True)
    checkpointed(lambda x: square_function(lib)(x * 1) * x, x, [torch.ops.aten.mul.Tensor]).sum().backward()
    assert x.grad.tolist() == [12, 27]


def test_selective_checkpointing_does_not_repeat_a_write_to_what_it_has_saved(lib):
    constant = torch.tensor([2.0, 3])

    def function(x):
        scale = constant + 0
        lib.square(scale, scale, 2)
        return x * scale

    with pytest.raises(RuntimeError, match="has been mutated"):
        checkpointed(function, torch.ones(2, requires_grad=True), [torch.ops.aten.add.Tensor]).sum().backward()


def test_tensors_that_python_reads_are_treated_alike():
    code = """
        import torch
        from kilnjit._call import torch_probe
        from torch.fx.experimental.proxy_tensor import make_fx
        torch_probe.probe = lambda: None
        fill = kj.inline("void fill(float* x) { *x = 9; }").fill
        x = torch.ones(1)
        step = fill.bind(x)
        x.data = torch.ones(1)
        step()
        print(x.item(), x._version)
        for call in (lambda: fill(torch.ones(1, requires_grad=True)), lambda: make_fx(lambda x: fill(x))(x)):
            try:
                call()
            except kj.ArgumentError as error:
                print("custom_op" in str(error))
    """
    assert run(code).split() == ["9.0", "1", "True", "True"]


def test_direct_reads_agree_with_torch_for_every_kind_of_view():
    base = torch.arange(720.0)
    views = [base[5], base[3:], base[1::7], base.view(6, 120).T, base.view(2, 3, 4, 5, 6)[1:], base[:1].expand(4)]
    views += [base.view(2, 3, 4, 5, 3, 2)[1:], base.view(torch.int16)[3:], base.view(torch.complex64)[2:]]
    address_of = kj.inline("unsigned long address_of(const void* x) { return (unsigned long)x; }").address_of
    for view in views * 2:  # torch itself describes the first tensor of each kind.
        assert address_of(kj.strided(view)) == _core.describe(view)["address"] == view.data_ptr()
    with pytest.raises(kj.ArgumentError, match="lazily"):
        address_of(base._neg_view())
