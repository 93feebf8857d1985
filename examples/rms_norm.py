"""RMSNorm as an operator of torch, with its backward. `forward` and `backward` also take CuPy's and JAX's arrays."""

from pathlib import Path

import kilnjit as kj
from kilnjit.torch import custom_op

lib = kj.load(Path(__file__).with_suffix(".cu"))
launch = {"grid": "numel(rstd)", "block": "BLOCK"}
forward = kj.op(lib.kernel("rms_fwd"), "x[..., cols], w[cols] -> y[..., cols], rstd[...]", **launch)
shapes = "dy[..., cols], x[..., cols], w[cols], rstd[...] -> dx[..., cols], dw[cols]"
backward = kj.op(lib.kernel("rms_bwd"), shapes, zeroed=["dw"], **launch)


def save(ctx, inputs, output):
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2], output[1])


rms_norm = custom_op("examples::rms_norm", forward)
gradients = custom_op("examples::rms_norm_gradients", backward)
rms_norm.register_autograd(lambda ctx, dy, _: (*gradients(dy, *ctx.saved_tensors), None), setup_context=save)
