"""Calls of each package, with references in plain torch. A package is imported only when its call is made."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# For the norm of the error, over the norm of the reference. The first two are about four roundings.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-4}
# A pixel at the edge of a Gaussian can fall on the other side of the cut-off.
_IMAGE_TOLERANCE = 1e-3
_WIDTH, _HEIGHT, _FOCAL = 64, 48, 60.0


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Tensor]
    call: Callable[..., Sequence[Tensor]]
    reference: Callable[..., Sequence[Tensor]]
    tolerance: float


def attention(dtype: str, batch: int, length: int, heads: int, kv_heads: int, size: int, causal: bool) -> Case:
    def call(q, k, v):
        from flash_attn import flash_attn_func

        return [flash_attn_func(q, k, v, causal=causal)]

    def reference(q, k, v):
        k, v = (each.repeat_interleave(heads // kv_heads, dim=2) for each in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(size)
        if causal:
            scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
        return [torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)]

    inputs = [torch.randn(batch, length, count, size) for count in (heads, kv_heads, kv_heads)]
    return Case([each.to(getattr(torch, dtype)) for each in inputs], call, reference, _TOLERANCES[dtype])


def convolution(dtype: str, length: int, width: int, has_bias: bool, has_silu: bool, is_channel_last: bool) -> Case:
    def call(x, weight, bias=None):
        from causal_conv1d import causal_conv1d_fn

        return [causal_conv1d_fn(x, weight, bias, activation="silu" if has_silu else None)]

    def reference(x, weight, bias=None):
        windows = functional.pad(x, (width - 1, 0)).unfold(-1, width, 1)
        out = (windows * weight[:, None]).sum(-1)
        if has_bias:
            out = out + bias[:, None]
        return [functional.silu(out) if has_silu else out]

    batch, channels = 2, 192
    x = torch.randn(batch, length, channels).transpose(1, 2)
    inputs = [x if is_channel_last else x.contiguous(), torch.randn(channels, width)]
    if has_bias:
        inputs.append(torch.randn(channels))
    return Case([each.to(getattr(torch, dtype)) for each in inputs], call, reference, _TOLERANCES[dtype])


def projection(count: int) -> Case:
    def call(means, quats, scales):
        from gsplat import fully_fused_projection

        return fully_fused_projection(means, None, quats, scales, *_cameras(means), _WIDTH, _HEIGHT)[1:4]

    return Case(_gaussians(count), call, _project, _TOLERANCES["float32"])


def harmonics(count: int, degree: int) -> Case:
    def call(directions, coefficients):
        from gsplat import spherical_harmonics

        return [spherical_harmonics(degree, directions, coefficients)]

    inputs = [torch.randn(count, 3), torch.randn(count, (degree + 1) ** 2, 3)]
    return Case(inputs, call, lambda *tensors: [_shade(*tensors)], _TOLERANCES["float32"])


def rasterization(count: int, is_packed: bool) -> Case:
    def call(*gaussians):
        import gsplat

        cameras = _cameras(gaussians[0])
        return gsplat.rasterization(*gaussians, *cameras, _WIDTH, _HEIGHT, sh_degree=3, packed=is_packed)[:2]

    inputs = [*_gaussians(count), 0.1 + 0.7 * torch.rand(count), 0.2 * torch.randn(count, 16, 3)]
    return Case(inputs, call, _render, _IMAGE_TOLERANCE)


def _gaussians(count: int) -> list[Tensor]:
    """Return means, quaternions and scales. Every mean is in view of both cameras, so gsplat culls and clamps none."""
    means = (2 * torch.rand(count, 3) - 1) * torch.tensor([0.9, 0.9, 1]) + torch.tensor([0, 0, 4])
    return [means, torch.randn(count, 4), 0.05 + 0.2 * torch.rand(count, 3)]


def _cameras(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the view matrices and the intrinsics of two cameras."""
    cos, sin = math.cos(0.1), math.sin(0.1)
    turned = [[cos, 0, sin, -0.3], [0, 1, 0, 0.1], [-sin, 0, cos, 0.2], [0, 0, 0, 1]]
    intrinsics = [[_FOCAL, 0, _WIDTH / 2], [0, _FOCAL, _HEIGHT / 2], [0, 0, 1]]
    return like.new_tensor([torch.eye(4).tolist(), turned]), like.new_tensor([intrinsics, intrinsics])


def _project(means: Tensor, quats: Tensor, scales: Tensor) -> list[Tensor]:
    """Return the centres, depths and inverse covariances, by camera and Gaussian."""
    views, _ = _cameras(means)
    w, x, y, z = functional.normalize(quats, dim=-1).unbind(-1)
    rotations = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    axes = torch.stack(rotations, -1).unflatten(-1, (3, 3)) * scales[:, None]

    x, y, z = (means @ views[:, :3, :3].mT + views[:, None, :3, 3]).unbind(-1)
    centres = torch.stack([_FOCAL * x / z + _WIDTH / 2, _FOCAL * y / z + _HEIGHT / 2], -1)
    zero = torch.zeros_like(z)
    jacobians = _FOCAL * torch.stack([1 / z, zero, -x / z**2, zero, 1 / z, -y / z**2], -1).unflatten(-1, (2, 3))
    flat_axes = jacobians @ views[:, None, :3, :3] @ axes
    a, b, _, c = (flat_axes @ flat_axes.mT).flatten(-2).unbind(-1)
    a, c = a + 0.3, c + 0.3  # gsplat's default blur.
    return [centres, z, torch.stack([c, -b, a], -1) / (a * c - b * b)[..., None]]


def _shade(directions: Tensor, coefficients: Tensor) -> Tensor:
    """Evaluate real spherical harmonics, up to degree 3."""
    x, y, z = functional.normalize(directions, dim=-1).unbind(-1)
    # Each polynomial comes with pi times the square of its normalizing factor.
    terms = [
        (1 / 4, torch.ones_like(x)),
        *((3 / 4, -y), (3 / 4, z), (3 / 4, -x)),
        *((15 / 4, x * y), (15 / 4, -y * z), (5 / 16, 3 * z * z - 1), (15 / 4, -x * z), (15 / 16, x * x - y * y)),
        *((35 / 32, y * (y * y - 3 * x * x)), (105 / 4, x * y * z), (21 / 32, y * (1 - 5 * z * z))),
        (7 / 16, z * (5 * z * z - 3)),
        *((21 / 32, x * (1 - 5 * z * z)), (105 / 16, z * (x * x - y * y)), (35 / 32, x * (3 * y * y - x * x))),
    ]
    bases = [math.sqrt(factor / math.pi) * polynomial for factor, polynomial in terms[: coefficients.shape[-2]]]
    return (torch.stack(bases, -1)[..., None] * coefficients).sum(-2)


def _render(means: Tensor, quats: Tensor, scales: Tensor, opacities: Tensor, coefficients: Tensor) -> list[Tensor]:
    """Blend every Gaussian into every pixel, nearest first. Return the colours and the alphas."""
    views, _ = _cameras(means)
    rows = torch.arange(_HEIGHT).to(means)[:, None, None] + 0.5
    columns = torch.arange(_WIDTH).to(means)[:, None] + 0.5
    images, alphas = [], []
    for view, centres, depths, conics in zip(views, *_project(means, quats, scales), strict=True):
        eye = -view[:3, 3] @ view[:3, :3]
        colours = (_shade(means - eye, coefficients) + 0.5).clamp_min(0)
        dx, dy = centres[:, 0] - columns, centres[:, 1] - rows
        exponents = 0.5 * (conics[:, 0] * dx * dx + conics[:, 2] * dy * dy) + conics[:, 1] * dx * dy
        order = depths.argsort()
        alpha = (opacities * torch.exp(-exponents))[..., order]
        alpha = alpha * (alpha >= 1 / 255)
        light_left = (1 - alpha).cumprod(-1)
        weights = alpha * light_left / (1 - alpha) * (light_left > 1e-4)
        images.append(weights @ colours[order])
        alphas.append(weights.sum(-1, keepdim=True))
    return [torch.stack(images), torch.stack(alphas)]
