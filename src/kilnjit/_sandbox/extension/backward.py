"""Runs the backward pass of an extension's C++ autograd function, which no later Python call would show to a check."""

from __future__ import annotations

from typing import Any

import torch

from kilnjit._sandbox.extension.tensors import Named
from kilnjit._sandbox.manifests import GRADIENT

_CPP_NODE = "torch::autograd::CppNode<"


def has_cpp_backward(results: Named) -> bool:
    nodes: list[Any] = [tensor.grad_fn for tensor in _needing_gradients(results)]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if node.name().startswith(_CPP_NODE):
            return True
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def gradients(arguments: Named, results: Named) -> Named:
    """Return the arguments' gradients, if each result's gradient is all ones."""
    inputs = [(name, tensor) for name, tensor in arguments if tensor.requires_grad]
    outputs = _needing_gradients(results)
    seeds = [torch.ones_like(output) for output in outputs]
    if not inputs:
        return []
    with torch.autograd.set_multithreading_enabled(False):  # Hooks work only on the calling thread.
        found = torch.autograd.grad(outputs, [tensor for _, tensor in inputs], seeds, allow_unused=True)
    pairs = zip(inputs, found, strict=True)
    return [(f"{GRADIENT}{name!r}", gradient) for (name, _), gradient in pairs if gradient is not None]


def _needing_gradients(named: Named) -> list[torch.Tensor]:
    return [value for _, value in named if isinstance(value, torch.Tensor) and value.requires_grad]
