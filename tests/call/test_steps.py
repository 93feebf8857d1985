"""A step follows its arrays to new memory, or refuses to run."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.fakes.cuda import claiming_device
from tests.helpers import run

SOURCE = """
#include <kilnjit/tensor.h>
#include <span>
#include <vector>
struct Inner { const float* data; };
struct Outer { int n; Inner inner; };
float plain(const float* x) { return x[1]; }
float span(std::span<const float> x) { return x[1]; }
float tensor(kilnjit::Tensor<const float, 1> x) { return x(1); }
float nested(const Outer& x) { return x.inner.data[1]; }
float writable(Inner* x) { return x->data[1]; }
float element(std::vector<const float*> x) { return x[0][1]; }
void fill(float* x) { x[1] = 9; }
void square(const float* x, float* y, int n) { while (n--) y[n] = x[n] * x[n]; }
"""
FOLLOWED = {
    "pointer": ("plain", lambda x: x),
    "strided": ("plain", kj.strided),
    "raw pointer": ("plain", kj.pointer),
    "span": ("span", lambda x: x),
    "Tensor": ("tensor", lambda x: x),
    "field of a writable struct": ("writable", lambda x: {"data": x}),
    "nested field": ("nested", lambda x: (1, {"data": x})),
}
MOVES = {
    "data": lambda x: setattr(x, "data", x.clone()),
    "set_": lambda x: x.set_(torch.zeros(9).untyped_storage(), 3, (4,)),
    "share_memory_": lambda x: x.share_memory_(),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, torch.zeros(4)),
    "storage": lambda x: x.untyped_storage().resize_(0).resize_(1 << 20),
}
CHANGES = {
    "shape or strides": [lambda x: x.resize_(2), lambda x: x.resize_(10**5), lambda x: x.as_strided_((4,), (0,))],
    "dtype": [lambda x: setattr(x, "data", x.view(torch.int32))],
    "no memory": [lambda x: x.untyped_storage().resize_(0), lambda x: x.untyped_storage().resize_(8)],
}


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, std=20)


@pytest.fixture(scope="module")
def square(lib):
    return kj.op(lib.square, "x[n] -> y[n]")


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize(("name", "wrap"), FOLLOWED.values(), ids=FOLLOWED)
def test_a_step_follows_a_tensor_to_its_new_memory(lib, name, wrap, move):
    x = torch.ones(4)
    step = lib[name].bind(wrap(x))
    assert step() == 1
    move(x)
    x.fill_(3)
    assert step() == 3


def test_a_step_writes_back_only_what_each_run_has_changed():
    flip = kj.inline("struct State { int on; const float* data; }; void flip(State* s) { s->on = !s->on; }").flip
    x = torch.ones(4)
    state = {"on": 0, "data": x}
    step = flip.bind(state)
    x.data = x.clone()
    step()
    assert state["on"] == 1
    assert state["data"] is x
    step()
    assert state["on"] == 0


def test_a_stream_field_gets_the_stream_that_is_current_at_each_run(stand_in):
    code = """
        import ctypes, types
        torch, cuda = (sys.modules.setdefault(name, types.ModuleType(name)) for name in ("torch", "torch.cuda"))
        torch.cuda, torch._C, cuda.is_initialized, cuda.current_stream = cuda, None, lambda: True, lambda device: stream
        source = "struct Job { struct CUstream_st* stream; }; long of(Job job) { return (long)job.stream; }"
        stream = 8
        step = kj.inline(source).of.bind({"stream": None})
        stream = 16
        print(step())
    """
    assert run(code, env={"LD_LIBRARY_PATH": stand_in.folder}) == "16"


def test_a_step_refuses_a_move_within_a_container(lib):
    x = torch.ones(4)
    step = lib.element.bind([x])
    assert step() == 1
    x.data = x.clone()
    with pytest.raises(kj.ArgumentError, match=r"changed its memory since the step was made\. Call bind"):
        step()


@pytest.mark.parametrize(("message", "change"), [(key, item) for key, items in CHANGES.items() for item in items])
def test_a_step_refuses_a_tensor_that_has_changed(lib, square, message, change):
    x = torch.ones(4)
    steps = [lib.plain.bind(x), square.bind(x)]
    change(x)
    for step in steps * 2:
        with pytest.raises(kj.ArgumentError, match=message):
            step()


def test_a_step_sees_a_change_in_a_tensor_of_many_dimensions(lib):
    x = torch.ones(1, 1, 1, 1, 2, 2)
    step = lib.plain.bind(x)
    x.transpose_(4, 5)
    with pytest.raises(kj.ArgumentError, match="shape or strides"):
        step()


def test_a_step_works_again_once_its_module_is_converted_back(square):
    layer = torch.nn.Linear(1, 100).requires_grad_(False)
    step = square.bind(layer.bias)
    layer.double()
    with pytest.raises(kj.ArgumentError, match="dtype"):
        step()
    layer.float().bias.fill_(3)
    assert step().tolist() == [9] * 100


def test_a_step_lets_go_of_memory_that_its_tensor_has_left(lib):
    memory = np.ones(4, "float32")
    x, alive = torch.from_numpy(memory), weakref.ref(memory)
    step = lib.plain.bind(x)
    x.data = torch.zeros(4)
    del memory
    gc.collect()
    assert (alive(), step()) == (None, 0)


def test_a_step_does_not_write_to_a_lazy_clone_of_its_tensor(lib):
    x = torch.ones(4)
    step = lib.fill.bind(x)
    clone = x._lazy_clone()
    step()
    assert (x[1].item(), clone[1].item()) == (9, 1)


def test_an_operators_step_follows_its_output(square):
    step = square.bind(torch.full((4,), 3.0))
    y = step()
    y.data = torch.zeros(4)
    assert step().tolist() == [9] * 4


def test_an_operators_step_checks_before_it_clears(lib):
    step = kj.op(lib.square, "x[n] -> y[n]", zeroed=["y"]).bind(torch.ones(4))
    step().untyped_storage().resize_(0)
    with pytest.raises(kj.ArgumentError, match="no memory"):
        step()


@pytest.mark.parametrize("x", [torch.ones(8)[::2], torch.ones(0)], ids=["copied", "empty"])
def test_an_operators_step_watches_an_array_that_it_does_not_pass_on(square, x):
    step = square.bind(x)
    x.set_(torch.ones(1))
    with pytest.raises(kj.ArgumentError, match="shape or strides"):
        step()


def test_an_operators_step_refuses_an_overlap_that_it_has_not_planned_for(square):
    x, y = torch.ones(4), torch.ones(8)
    step = square.bind(x, y=y[1:5])
    x.set_(y[:4])
    with pytest.raises(kj.ArgumentError, match="changed its memory"):
        step()


def test_a_step_follows_a_numpy_array_or_refuses(lib):
    x = np.ones(4, "float32")
    step, of_view = lib.plain.bind(x), lib.plain.bind(x[1:])
    x.resize(1 << 20, refcheck=False)
    with pytest.raises(kj.ArgumentError, match="shape or strides"):
        step()
    x.resize(2, refcheck=False)
    with pytest.raises(kj.ArgumentError, match="view of a NumPy array that has been resized"):
        of_view()
    x.resize(4, refcheck=False)
    x[:] = 3
    assert step() == 3


def test_a_step_does_not_write_to_an_array_that_has_become_read_only(lib):
    x = np.ones(4, "float32")
    step = lib.fill.bind(x)
    x.flags.writeable = False
    with pytest.raises(kj.ArgumentError, match="flags"):
        step()


def test_a_step_follows_a_ctypes_array(lib):
    x = (ctypes.c_float * 4)()
    step = lib.plain.bind(x)
    ctypes.resize(x, 1 << 20)
    x[1] = 3
    assert step() == 3


@pytest.mark.parametrize("is_donated", [False, True])
def test_a_step_keeps_the_value_of_a_jax_array_that_is_gone(lib, is_donated, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.ones(1 << 20) * 3
        step = lib.plain.bind(x)
        others = [jax.jit(lambda x: x + 1, donate_argnums=0)(x) if is_donated else x.delete()]
        others += [jax.numpy.zeros(1 << 20) for _ in range(4)]
        jax.block_until_ready(others)
    assert step() == 3


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch would start CUDA")
def test_a_launch_gets_the_new_address_unless_it_is_in_a_tensor_map(driver):
    source = """#include <cuda.h>
        __global__ void plain(float* x) {}
        __global__ void mapped(const __grid_constant__ CUtensorMap map) {}"""
    kernels = kj.inline(source, "cuda")
    x = torch.zeros(64)
    storage = x.untyped_storage()
    claiming_device(x, 0)
    plain = kernels.kernel("plain").bind(x, grid=1, block=1, stream=0)
    mapped = kernels.kernel("mapped").bind(kj.tensor_map(x, box=8), grid=1, block=1, stream=0)
    storage.resize_(1 << 20)
    plain()
    assert driver.launch()["arguments"] == [storage.data_ptr().to_bytes(8, "little")]
    with pytest.raises(kj.ArgumentError, match="changed its memory"):
        mapped()
