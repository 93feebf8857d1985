"""Torch extensions written as their users write them, and what to observe of each once it is loaded.

A case's name is also the name of its extension, and of its file or folder in `sources`.
"""

import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn import functional
from torch.testing import assert_close

SOURCES = Path(__file__).resolve().parent / "sources"
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Case(NamedTuple):
    name: str
    needs_cuda: bool
    load: Callable[[Any], Any]  # It takes an object that has `load` and `load_inline`, and returns what was loaded.
    observe: Callable[[Any], Any]  # It takes what was loaded, and returns data that JSON can hold.


def plain(value):
    """Return a value as data that JSON can hold, and that is equal only for the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return f"{type(value).__name__}: {value}"


def _describe_tensor(tensor):
    kind = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
    description = {"kind": kind, "requires_grad": tensor.requires_grad}
    if tensor.grad_fn:
        description["grad_fn"] = tensor.grad_fn.name()
    if not tensor.is_meta:
        values = repr(tensor.tolist())
        description["values"] = values if len(values) < 200 else hashlib.sha256(values.encode()).hexdigest()
    return description


def attempt(function, *args, **keywords):
    """Return the call's result, or its exception with the message's first line. Later lines name files."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        return {"raised": type(error).__name__, "message": str(error).partition("\n")[0]}


def docstrings(owner):
    """Return the docstring of a module or class, and of each public member. pybind11 puts signatures in them."""
    members = {name: member.__doc__ for name, member in vars(owner).items() if not name.startswith("_")}
    return {"__doc__": owner.__doc__, **members}


def observer(use):
    """Make a case's `observe` from a function that uses the extension and returns anything worth comparing."""

    def observe(loaded):
        torch.manual_seed(0)
        seen = {name: plain(value) for name, value in use(loaded).items()}
        if isinstance(loaded, ModuleType):
            seen["docstrings"] = plain(docstrings(loaded))
        return seen

    return observe


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to("cuda", dtype)


def randint(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape).to("cuda", dtype)


def checked(result, expected, tolerance=None):
    """Return the result, after checking it against plain torch's."""
    assert_close(result, expected, rtol=tolerance, atol=tolerance)
    return result


CASES = []


def case(load, needs_cuda=True):
    """Add a case to `CASES`, named after the decorated function. `load` takes the loader and that name."""

    def add(use):
        name = use.__name__
        CASES.append(Case(name, needs_cuda, lambda loader: load(loader, name), observer(use)))
        return use

    return add


def inline_cuda(declarations, functions, **options):
    def load(loader, name):
        text = (SOURCES / f"{name}.cu").read_text()
        return loader.load_inline(name, declarations, text, functions=functions, **options)

    return case(load)


def inline_cpp(functions=None, **options):
    def load(loader, name):
        text = (SOURCES / f"{name}.cpp").read_text()
        return loader.load_inline(name, text, functions=functions, **options)

    return case(load, needs_cuda=False)


def from_files(*files, **options):
    def load(loader, name):
        return loader.load(name, [str(SOURCES / file) for file in files], **options)

    return case(load, needs_cuda=any(file.endswith(".cu") for file in files))


_SCALED_TANH = "torch::Tensor scaled_tanh(torch::Tensor x, double scale);"


@inline_cuda(_SCALED_TANH, ["scaled_tanh"])
def scaled_tanh(module):
    seen = {}
    for dtype in (torch.float64, torch.float32, torch.float16):
        x = randn(1000, dtype=dtype)
        seen[str(dtype)] = checked(module.scaled_tanh(x, 1.5), 1.5 * x.tanh(), 2e-3)
    seen["requires_grad"] = module.scaled_tanh(randn(8).requires_grad_(), 2)
    seen["bfloat16"] = attempt(module.scaled_tanh, randn(8, dtype=torch.bfloat16), 1.0)
    seen["on the CPU"] = attempt(module.scaled_tanh, torch.ones(8), 1.0)
    seen["strided"] = attempt(module.scaled_tanh, randn(8)[::2], 1.0)
    seen["a string"] = attempt(module.scaled_tanh, randn(8), "1")
    seen["keywords"] = attempt(module.scaled_tanh, x=randn(8), scale=1.0)
    return seen


@inline_cuda("torch::Tensor vector_add(torch::Tensor a, torch::Tensor b);", "vector_add")
def vector_add(module):
    a, b = randn(2, 1000)
    return {
        "sum": checked(module.vector_add(a, b), a + b),
        "a parameter": module.vector_add(torch.nn.Parameter(a), b),
        "float64": attempt(module.vector_add, a.double(), b.double()),
        "None": attempt(module.vector_add, a, None),
        "too few": attempt(module.vector_add, a),
    }


@inline_cuda(
    "torch::Tensor tiled_matmul(torch::Tensor A, torch::Tensor B);",
    {"tiled_matmul": "Multiplies two float32 matrices."},
    extra_cflags=["-O3"],
    extra_cuda_cflags=["-O3"],
)
def tiled_matmul(module):
    a, b = randn(37, 50), randn(50, 21)
    return {
        "product": checked(module.tiled_matmul(a, b), a @ b, 1e-4),
        "shapes": attempt(module.tiled_matmul, a, a),
        "float16": attempt(module.tiled_matmul, a.half(), b.half()),
        "transposed": attempt(module.tiled_matmul, a, a.T),
    }


@inline_cuda(
    "torch::Tensor rms_norm(const torch::Tensor& input, const c10::optional<torch::Tensor>& weight, double eps);",
    ["rms_norm"],
    extra_cuda_cflags=["-O3", "--use_fast_math"],
)
def rms_norm(module):
    seen = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for dtype in FLOATS:
            x, weight = randn(3, 5, 200, dtype=dtype), randn(200, dtype=dtype)
            expected = functional.rms_norm(x, [200], weight, 1e-5)
            seen[str(dtype)] = checked(module.rms_norm(x, weight, 1e-5), expected, 2e-2)
            seen[f"{dtype} without a weight"] = module.rms_norm(x, None, 1e-5)
    torch.cuda.synchronize()
    seen["int32"] = attempt(module.rms_norm, randint(0, 9, 2, 4), None, 1e-5)
    return seen


@inline_cuda("void axpy_(float a, const at::Tensor& x, at::Tensor& y);", ["axpy_"])
def paired_axpy(module):
    seen = {}
    for dtype in (torch.float16, torch.bfloat16):
        x, y = randn(2, 512, dtype=dtype)
        expected = 0.5 * x + y
        seen["returned"] = module.axpy_(0.5, x, y)
        seen[str(dtype)] = checked(y, expected, 2e-2)
    seen["odd"] = attempt(module.axpy_, 1, x[:3], y[:3])
    seen["float32"] = attempt(module.axpy_, 1, randn(4), randn(4))
    return seen


# torch has loaded cuBLAS already, so the extension needs no -lcublas.
@inline_cuda("torch::Tensor linear_relu(torch::Tensor x, torch::Tensor weight, torch::Tensor bias);", ["linear_relu"])
def cublas_linear(module):
    x, weight, bias = randn(9, 40), randn(24, 40), randn(24)
    expected = functional.linear(x, weight, bias).relu()
    return {"result": checked(module.linear_relu(x, weight, bias), expected, 1e-4)}


@inline_cuda("std::tuple<torch::Tensor, int64_t> unique_magnitudes(torch::Tensor x);", ["unique_magnitudes"])
def thrust_unique(module):
    x = randint(-3000, 3000, 100, 100, dtype=torch.int64)
    expected = x.abs().unique().int()
    return {"result": checked(module.unique_magnitudes(x), (expected, len(expected)))}


@inline_cuda("torch::Tensor row_softmax(torch::Tensor x);", ["row_softmax"], extra_cuda_cflags=["--use_fast_math"])
def cub_softmax(module):
    narrow, wide = randn(7, 100), randn(7, 1000)
    return {
        "narrow": checked(module.row_softmax(narrow), narrow.softmax(1), 1e-5),
        "wide": checked(module.row_softmax(wide), wide.softmax(1), 1e-5),
        "a vector": attempt(module.row_softmax, randn(7)),
    }


@inline_cuda("torch::Tensor prefix_sum(torch::Tensor x);", ["prefix_sum"], extra_cuda_cflags=["-O2"])
def cub_scan(module):
    x = randint(-9, 9, 100_000)
    return {
        "sums": checked(module.prefix_sum(x), x.cumsum(0).int()),
        "int64": attempt(module.prefix_sum, x.long()),
    }


@inline_cuda("torch::Tensor reverse_rows(torch::Tensor x);", ["reverse_rows"])
def reverse_rows(module):
    large, small = randn(3, 15_000), randint(0, 255, 3, 100, dtype=torch.uint8)
    return {
        "60 KB of shared memory": checked(module.reverse_rows(large), large.flip(1)),
        "uint8": checked(module.reverse_rows(small), small.flip(1)),
        "bool": attempt(module.reverse_rows, small.bool()),
    }


@inline_cuda(
    ["std::vector<int64_t> launch_shape();", "torch::Tensor persistent_leaky_relu(torch::Tensor x, float slope);"],
    ["launch_shape", "persistent_leaky_relu"],
    extra_cuda_cflags=["-O3", "-lineinfo"],
)
def occupancy(module):
    x = randn(40_000)
    assert min(module.launch_shape()) > 0
    return {
        "shape": module.launch_shape(),
        "result": checked(module.persistent_leaky_relu(x, 0.25), functional.leaky_relu(x, 0.25)),
    }


@inline_cuda(
    "void set_taps(std::vector<float> taps);\ntorch::Tensor apply_filter(torch::Tensor x);\nint64_t launch_count();",
    ["set_taps", "apply_filter", "launch_count"],
)
def constant_filter(module):
    x = randn(500)
    seen = {"initial taps": checked(module.apply_filter(x), x)}
    module.set_taps([0.25, 0.5, -1])
    seen["new taps"] = checked(module.apply_filter(x), 0.25 * x[:-2] + 0.5 * x[1:-1] - x[2:])
    seen["launches"] = checked(module.launch_count(), 2)
    seen["a tuple"] = attempt(module.set_taps, (1.0, 2.0))
    seen["too many"] = attempt(module.set_taps, [0.0] * 17)
    seen["a string"] = attempt(module.set_taps, "12")
    return seen


@inline_cuda(
    "torch::Tensor pointwise(torch::Tensor x, const std::string& kind, float amount);",
    ["pointwise"],
    extra_cuda_cflags=["--extended-lambda"],
)
def device_lambda(module):
    x = randn(1000)
    return {
        "shift": checked(module.pointwise(x, "shift", 0.5), x + 0.5),
        "clip": checked(module.pointwise(x, "clip", 0.5), x.clamp(max=0.5)),
        "unknown": attempt(module.pointwise, x, "spin", 0.5),
    }


@inline_cuda("std::vector<torch::Tensor> pool_forward(torch::Tensor x, int window);", ["pool_forward"])
def accessor_pool(module):
    strided = randn(2, 300, 3).transpose(1, 2)
    doubles = randn(2, 3, 40, dtype=torch.float64)
    return {
        "strided": checked(module.pool_forward(strided, 3), functional.max_pool1d(strided, 3, return_indices=True)),
        "float64": checked(module.pool_forward(doubles, 4), functional.max_pool1d(doubles, 4, return_indices=True)),
        "four dimensions": attempt(module.pool_forward, randn(2, 2, 4, 4), 2),
        "a float for an int": attempt(module.pool_forward, doubles, 2.0),
    }


@inline_cuda(
    "std::pair<at::Tensor, at::Tensor> segment_sum(at::Tensor values, at::Tensor ids, std::optional<int64_t> segments);",
    ["segment_sum"],
)
def segment_sum(module):
    seen = {}
    for dtype, id_dtype, segments in ((torch.float32, torch.int64, None), (torch.float16, torch.int32, 10)):
        # Sums of small whole numbers are exact, so the order of the atomics does not matter.
        values = randint(-3, 4, 2000, dtype=dtype)
        ids = randint(0, 10, 2000, dtype=id_dtype)
        sums = values.new_zeros(10).index_add(0, ids, values)
        seen[str(dtype)] = checked(module.segment_sum(values, ids, segments), (sums, ids.bincount().int()))
    seen["int16 ids"] = attempt(module.segment_sum, values, ids.short(), 10)
    return seen


@inline_cuda(
    "void sgd_step(std::vector<torch::Tensor> params, const std::vector<torch::Tensor>& grads, double, double);",
    ["sgd_step"],
    with_pytorch_error_handling=False,
)
def multi_tensor_sgd(module):
    seen = {}
    for decay in (0, 0.5):
        params = [randn(size) for size in (5, 300, 1000)]
        grads = tuple(torch.randn_like(param) for param in params)
        expected = [param - 0.1 * (grad + decay * param) for param, grad in zip(params, grads, strict=True)]
        module.sgd_step(params, grads, 0.1, decay)
        seen[f"decay {decay}"] = checked(params, expected)
    seen["lengths"] = attempt(module.sgd_step, params, grads[:1], 0.1, 0)
    seen["None in a list"] = attempt(module.sgd_step, [None], [None], 0.1, 0)
    return seen


@from_files("library_gate.cu", is_python_module=False, extra_cuda_cflags=["-O3"])
def library_gate(_):
    gate = torch.ops.corpus_gate.gate
    seen = {"schema": str(gate.default._schema)}
    for dtype in FLOATS:
        x = randn(5, 300, dtype=dtype)
        seen[str(dtype)] = checked(gate(x, gain=2.0), 2 * functional.glu(x), 2e-2)
    seen["meta"] = gate(torch.empty(5, 8, device="meta"))
    seen["odd"] = attempt(gate, randn(2, 3))
    seen["float64"] = attempt(gate, randn(2, 4, dtype=torch.float64))
    seen["on the CPU"] = attempt(gate, torch.ones(2, 4))
    return seen


@inline_cuda("torch::Tensor swish(torch::Tensor x, double beta);", ["swish"], extra_cuda_cflags=["--use_fast_math"])
def autograd_swish(module):
    x = randn(1000).requires_grad_()
    expected = x * torch.sigmoid(1.5 * x)
    y = module.swish(x, 1.5)
    return {
        "result": checked(y, expected, 1e-4),
        "gradient": checked(torch.autograd.grad(y.sum(), x), torch.autograd.grad(expected.sum(), x), 1e-4),
        "detached": module.swish(x.detach(), 1.5),
    }


@from_files("wmma_module.cu", extra_cuda_cflags=["-O3", "-U__CUDA_NO_HALF_CONVERSIONS__"])
def wmma_module(module):
    a, b = randn(32, 64, dtype=torch.float16), randn(64, 48, dtype=torch.float16)
    product = a.float() @ b.float()
    return {
        "default": checked(module.forward(a, b), product, 1e-3),
        "keywords": checked(module.forward(alpha=2, b=b, a=a), 2 * product, 1e-3),
        "sizes": attempt(module.forward, a[:5], b),
        "unknown keyword": attempt(module.forward, a, b, beta=1),
        "attribute": module.TILE,
    }


@from_files("rotary/rotary.cpp", "rotary/rotary_kernel.cu")
def rotary(module):
    x, angles = randn(300, 2), randn(300)
    expected = torch.view_as_real(torch.view_as_complex(x) * torch.complex(angles.cos(), angles.sin()))
    assert module.cuda_file_compiler().startswith("nvcc")
    assert module.cpp_file_compiler() == "host"
    assert not module.cuda_file_host_code_sees_arch()
    return {
        "on the GPU": checked(module.rotary(x, angles), expected),
        "on the CPU": checked(module.rotary(x.cpu(), angles.cpu()), expected.cpu()),
        "compiler": module.cuda_file_compiler(),
        "sizes": attempt(module.rotary, x, angles[:5]),
    }


@from_files(
    "quantize/quantize.cpp",
    "quantize/quantize_kernel.cu",
    extra_include_paths=[str(SOURCES / "quantize/include")],
    extra_cflags=["-O2", "-DQUANT_MAX=127"],
    extra_cuda_cflags=["-O3", "-DQUANT_MAX=127"],
)
def quantize(module):
    seen = {"limit": module.QUANT_MAX}
    for dtype in (torch.float32, torch.float64):
        x = randn(6, 200, dtype=dtype)
        codes, scales = module.quantize_rows(x)
        assert_close(codes * scales[:, None], x.float(), rtol=0, atol=0.03)
        seen[str(dtype)] = (codes, scales)
    seen["on the CPU"] = attempt(module.quantize_rows, x.cpu())
    return seen


@from_files("packed_relu.cu")
def packed_relu(module):
    x = randn(1000, dtype=torch.float16)
    y = torch.empty_like(x)
    module.relu_pairs(x, y)
    return {"result": checked(y, x.relu()), "float32": attempt(module.relu_pairs, x.float(), y)}


@from_files(
    "threshold/threshold.cpp",
    "threshold/threshold_kernel.cu",
    extra_cflags=["-fopenmp"],
    extra_cuda_cflags=["-Xcompiler", "-fopenmp"],
    extra_ldflags=["-fopenmp"],
)
def threshold(module):
    x = randn(1000)
    expected = functional.threshold(x, 0.5, 0)
    return {
        "on the GPU": checked(module.apply_threshold(x, 0.5), expected),
        "on the CPU": checked(module.apply_threshold(x.cpu(), 0.5), expected.cpu()),
    }


# The next five are in the style that models write for KernelBench.
@inline_cuda("torch::Tensor softsign_cuda(torch::Tensor input);", ["softsign_cuda"])
def softsign(module):
    x = randn(16, 100)
    return {"result": checked(module.softsign_cuda(x), functional.softsign(x))}


@inline_cuda(
    "torch::Tensor batched_matmul_cuda(torch::Tensor A, torch::Tensor B);",
    ["batched_matmul_cuda"],
    extra_cflags=[""],
    extra_ldflags=[""],
)
def batched_matmul(module):
    a, b = randn(3, 20, 30), randn(3, 30, 17)
    return {"product": checked(module.batched_matmul_cuda(a, b), a @ b, 1e-4)}


@inline_cuda(
    "torch::Tensor depthwise_conv_cuda(torch::Tensor input, torch::Tensor weight, torch::Tensor bias, int stride);",
    ["depthwise_conv_cuda"],
)
def depthwise_conv(module):
    x, weight, bias = randn(2, 3, 15, 12), randn(3, 1, 3, 3), randn(3)
    expected = functional.conv2d(x.cpu(), weight.cpu(), bias.cpu(), stride=2, groups=3)
    return {
        "result": checked(module.depthwise_conv_cuda(x, weight, bias, 2).cpu(), expected, 1e-4),
        "a tuple for the stride": attempt(module.depthwise_conv_cuda, x, weight, bias, (2, 2)),
    }


@inline_cuda("torch::Tensor hinge_loss_cuda(torch::Tensor predictions, torch::Tensor targets);", ["hinge_loss_cuda"])
def hinge_loss(module):
    predictions, targets = randn(1000), randn(1000).sign()
    expected = (1 - predictions * targets).relu().mean()
    return {
        "loss": checked(module.hinge_loss_cuda(predictions, targets), expected, 1e-4),
        "shapes": attempt(module.hinge_loss_cuda, predictions, targets[:5]),
    }


@inline_cuda(
    "torch::Tensor fused_bias_mish_cuda(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, float scale);",
    ["fused_bias_mish_cuda"],
    extra_cflags=[""],
    extra_ldflags=[""],
)
def fused_bias_mish(module):
    x, weight, bias = randn(8, 10), randn(20, 10), randn(20)
    expected = 2 * functional.mish(x @ weight.T + bias)
    return {"result": checked(module.fused_bias_mish_cuda(x, weight, bias, 2), expected, 1e-4)}


@inline_cpp(
    "torch_zeros_like aten_zeros_like torch_ones aten_ones pasted_ones_like from_literals reductions scalar_overloads "
    "unqualified_relu unqualified_abs".split()
)
def factories(module):
    x = torch.arange(6.0).reshape(2, 3)
    assert module.torch_zeros_like(x).requires_grad
    assert module.torch_ones(3).requires_grad
    assert not module.aten_ones(3).requires_grad
    return {
        "torch::zeros_like": module.torch_zeros_like(x),
        "torch::zeros_like of ints": attempt(module.torch_zeros_like, x.int()),
        "at::zeros_like": attempt(module.aten_zeros_like, x),
        "torch::ones": module.torch_ones(3),
        "at::ones": module.aten_ones(3),
        "a pasted name": module.pasted_ones_like(x),
        "literals": module.from_literals(),
        "reductions": module.reductions(x),
        "scalar overloads": module.scalar_overloads(x),
        "relu": checked(module.unqualified_relu(x - 3), (x - 3).relu()),
        "abs": module.unqualified_abs(-2.5),
    }


@from_files("casters.cpp")
def casters(module):
    x = torch.arange(3.0)
    arguments = {
        "None": None,
        "bool": True,
        "int": 3,
        "large int": 2**40,
        "float": 2.5,
        "complex": 1j,
        "str": "cpu",
        "bytes": b"cpu",
        "numpy int": numpy.int64(3),
        "numpy float": numpy.float32(2.5),
        "numpy array": numpy.arange(2),
        "list of ints": [2, 3],
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
        "device": torch.device("cpu"),
        "tensor": x,
        "int tensor of one element": torch.tensor(4),
        "parameter": torch.nn.Parameter(x),
        "list of tensors": [x, x],
        "tuple of tensors": (x, x),
        "dict of tensors": {"b": x, "a": x[:1]},
    }
    echoes = [name for name in vars(module) if name.startswith("echo_")]
    seen = {}
    for name in (*echoes, "add_optional", "join", "count_elements", "affine", "kind_of"):
        seen[name] = {kind: attempt(getattr(module, name), value) for kind, value in arguments.items()}
    assert module.echo_tensor(x) is x
    assert module.echo_dtype(torch.int8) == torch.int8
    assert module.kind_of(2.5) == "float"  # Which overload takes an int depends on the version of pybind11.
    seen["an optional by keyword"] = checked(module.add_optional(x, y=x), x + x)
    seen["a callback"] = checked(module.twice(lambda value: value * 3, x), x * 9)
    seen["a callback that raises"] = attempt(module.twice, lambda value: {}["missing"], x)
    seen["a keyword-only argument"] = checked(module.affine(x, offset=1), x * 2 + 1)
    seen["the same by position"] = attempt(module.affine, x, 2, 1)
    seen["scalars as results"] = checked([module.total(x), module.total(x.int())], [3.0, 3])
    seen["an undefined tensor"] = module.undefined_tensor()
    return seen


@inline_cpp({"fail": "Raises in the way that is named.", "warn_if_empty": "Counts the elements."})
def errors(module):
    ways = ["check", "bare check", "index", "value", "type", "not implemented"]
    ways += ["runtime_error", "invalid_argument", "out_of_range", "bad_alloc", "key_error", "int"]
    ways += ["size", "data_ptr", "view", "dispatch"]
    seen = {way: attempt(module.fail, way, torch.ones(2, 3)) for way in ways}
    assert all(seen.values())
    assert seen["index"] == {"raised": "IndexError", "message": "index 7 is out of range"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module.warn_if_empty(torch.ones(0, 3))
    (warning,) = caught
    # torch ends a warning with the file and line that gave it.
    seen["warning"] = (warning.category.__name__, str(warning.message).partition(" (Triggered")[0])
    return seen


@inline_cpp(["arithmetic", "slices", "unit_rows", "row_sums", "printed"], extra_cflags=["-O2"])
def expressions(module):
    a, b = torch.randn(2, 3, 4)
    expected = [-a + 2 * b - 1, 1 / (a * a + 1), (a > b) & (a != 0), a % 2, (a + b) * 2]
    return {
        "arithmetic": checked(module.arithmetic(a, b), expected),
        "slices": module.slices(a),
        "too few rows": attempt(module.slices, a[:1]),
        "unit rows": checked(module.unit_rows(a), functional.normalize(a)),
        "row sums": checked(module.row_sums(a), a.sum(1)),
        "printed": module.printed(a),
    }


@from_files("running_mean.cpp")
def running_mean(module):
    rows = torch.randn(3, 4)
    equal = module.RunningMean(4)
    exponential = module.RunningMean(size=4, weighting=module.Weighting.EXPONENTIAL)
    exponential.momentum = 0.25
    for row in rows:
        assert equal.update(row) is equal
        exponential.update(row.clone().requires_grad_())
    return {
        "equal": checked(equal.mean, rows.mean(0)),
        "exponential": exponential.mean,
        "length": len(equal),
        "repr": repr(equal),
        "shape": attempt(equal.update, rows),
        "read-only": attempt(setattr, equal, "mean", rows[0]),
        "a string for the enum": attempt(module.RunningMean, 4, "EQUAL"),
        "docstrings of the class": docstrings(module.RunningMean),
    }


@from_files("library_cube.cpp", extra_cflags=["-O1"])
def library_cube(module):
    operators = torch.ops.corpus_cube
    x = torch.randn(5, requires_grad=True)
    y = operators.cube(x, gain=2.0)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    filled = torch.zeros(4)
    operators.fill_range(filled, 3)
    return {
        "schemas": [str(getattr(operators, name).default._schema) for name in ("cube", "fill_range", "stack_all")],
        "result": checked(y, 2 * x**3),
        "gradient": checked(first, 6 * x**2),
        "second gradient": checked(second, 12 * x),
        "through pybind11": module.cube(x, 2.0),
        "filled": checked(filled, torch.arange(3.0, 7.0)),
        "stacked": operators.stack_all([x, x], None),
        "a string": attempt(operators.cube, x, "2"),
    }


BY_NAME = {item.name: item for item in CASES}
TYPICAL = BY_NAME["scaled_tanh"]
MODEL_STYLE = [BY_NAME[name] for name in "softsign batched_matmul depthwise_conv hinge_loss fused_bias_mish".split()]
# Each of these has something that the warm-ups below lack.
UNFAMILIAR = {
    "other headers before torch's": BY_NAME["packed_relu"],
    "other headers, and flags": BY_NAME["wmma_module"],
    "-O3": BY_NAME["tiled_matmul"],
    "-fopenmp": BY_NAME["threshold"],
    "--use_fast_math": BY_NAME["autograd_swish"],
}


# The cases below are for the benchmark, which builds them but never observes them.
def _observe_nothing(loaded):
    return {}


def _edited(name, old, new):
    """Return the typical case with one edit to its source. The extension keeps its name, as it does for a user."""

    def load(loader):
        text = (SOURCES / "scaled_tanh.cu").read_text()
        assert text.count(old) == 1
        return loader.load_inline(TYPICAL.name, _SCALED_TANH, text.replace(old, new), functions=["scaled_tanh"])

    return Case(name, True, load, _observe_nothing)


def _load_renamed(loader):
    text = (SOURCES / "scaled_tanh.cu").read_text()
    return loader.load_inline("renamed", _SCALED_TANH, text, functions=["scaled_tanh"])


def _load_cuda_warm_up(loader):
    text = (SOURCES / "warm_up.cu").read_text()
    return loader.load_inline("cuda_warm_up", "void negate_(torch::Tensor x);", text, functions=["negate_"])


def _load_cpp_warm_up(loader):
    text = "torch::Tensor negated(torch::Tensor x) { return x.neg(); }"
    return loader.load_inline("cpp_warm_up", text, functions=["negated"])


KERNEL_EDIT = _edited("kernel_edit", "tanhf(value)", "tanhf(value * 0.5f)")
HOST_EDIT = _edited("host_edit", "threads = 256", "threads = 128")
KERNEL_TYPO = _edited("kernel_typo", "tanhf(value)", "tanhf(misspelt)")
HOST_TYPO = _edited("host_typo", "n = x.numel()", "n = misspelt.numel()")
RENAMED = Case("renamed", True, _load_renamed, _observe_nothing)
CUDA_WARM_UP = Case("cuda_warm_up", True, _load_cuda_warm_up, _observe_nothing)
CPP_WARM_UP = Case("cpp_warm_up", False, _load_cpp_warm_up, _observe_nothing)
BENCHMARK_ONLY = [KERNEL_EDIT, HOST_EDIT, KERNEL_TYPO, HOST_TYPO, RENAMED, CUDA_WARM_UP, CPP_WARM_UP]
