"""What runs in a new process, where one build of a package can be imported. Usage: FUNCTION ARGUMENT..."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.packages import cases

_DEVICE = "cuda"
_ROUNDS = 101


def first_pass(description: str) -> dict[str, object]:
    case = _case(description)
    inputs = [each.to(_DEVICE) for each in case.inputs]
    # Both builds pay for torch's lazy imports, whose time varies a lot. A custom operator's first call needs Dynamo.
    _forward_and_backward(lambda x: [2 * x], inputs[:1])
    if not description.startswith("('rasterization'"):
        importlib.import_module("torch._dynamo")
    seconds = harness.timed(lambda: _forward_and_backward(case.call, inputs))
    return {"after_torch": round(seconds, 4)}


def load(module: str) -> dict[str, object]:
    importlib.import_module(module)
    return {}


def check(description: str) -> dict[str, object]:
    """Compare the outputs and all gradients with the reference's, which is computed in float64."""
    case = _case(description)
    inputs = [each.to(_DEVICE) for each in case.inputs]
    found = _forward_and_backward(case.call, inputs)
    first, *others = (each.double() for each in inputs)
    error = _error(found, _forward_and_backward(case.reference, [first, *others]))
    # The tolerance has to be tight enough to notice an input that is 5% off.
    control = _error(found, _forward_and_backward(case.reference, [1.05 * first, *others]))
    return {
        "passed": error <= case.tolerance < control,
        "error": error,
        "tolerance": case.tolerance,
        "control": control,
    }


def launches(ours: str, theirs: str) -> dict[str, object]:
    """Time causal-conv1d's forward kernel from two libraries, in one process."""
    functions = {name: _load(name, path).causal_conv1d_fwd for name, path in (("ours", ours), ("theirs", theirs))}
    if functions["ours"] is functions["theirs"]:
        raise RuntimeError("Python loaded only one of the two libraries.")
    small, large = _convolution_arguments(1, 8, 64), _convolution_arguments(8, 4096, 4096)

    def on_host(function: Callable[..., None]) -> Callable[[], float]:
        loop = harness.loop("function(*small)", {"function": function, "small": small}, 400)

        def measure() -> float:
            torch.cuda.synchronize()
            return loop()

        return measure

    def on_device(function: Callable[..., None], count: int = 20) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function(*large)  # The device is then busy while the others are queued.
        start.record()
        for _ in range(count):
            function(*large)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / count

    for function in functions.values():
        function(*small)
    host = harness.interleaved({name: on_host(function) for name, function in functions.items()}, _ROUNDS)
    device = harness.interleaved({name: lambda f=f: on_device(f) for name, f in functions.items()}, _ROUNDS)
    return {"host": host, "device": device}


def _convolution_arguments(batch: int, channels: int, length: int) -> tuple[object, ...]:
    shapes = ((batch, channels, length), (channels, 4), (channels,))
    x, weight, bias = (torch.randn(shape, dtype=torch.bfloat16, device=_DEVICE) for shape in shapes)
    return x, weight, bias, None, None, torch.empty_like(x), None, True


def _load(prefix: str, path: str):
    spec = importlib.util.spec_from_file_location(f"{prefix}.causal_conv1d_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _case(description: str) -> cases.Case:
    name, *arguments = ast.literal_eval(description)
    torch.manual_seed(0)
    return getattr(cases, name)(*arguments)


def _forward_and_backward(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    # Round to bfloat16, so that every dtype gets the same values.
    seeds = [torch.randn(each.shape, generator=generator).bfloat16().to(each.dtype).to(_DEVICE) for each in outputs]
    gradients = torch.autograd.grad(outputs, leaves, seeds)
    return [each.detach().cpu() for each in (*outputs, *gradients)]


def _error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Return the largest relative error of any tensor, or NaN if there is a NaN."""
    errors = [(ours.double() - theirs).norm() / theirs.norm() for ours, theirs in zip(found, wanted, strict=True)]
    return float(f"{torch.stack(errors).max().item():.2g}")


if __name__ == "__main__":
    answer = globals()[sys.argv[1]](*sys.argv[2:])
    print(f"answer: {json.dumps(answer | {'end': time.time()})}", flush=True)
