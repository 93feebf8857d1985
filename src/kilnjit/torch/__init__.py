"""kilnjit for PyTorch's users. Nothing else in kilnjit imports torch, and this does so only when it is used."""

from kilnjit.torch.extensions import load, load_inline
from kilnjit.torch.inductor import use_for_inductor
from kilnjit.torch.operators import custom_op

__all__ = ["custom_op", "load", "load_inline", "use_for_inductor"]
