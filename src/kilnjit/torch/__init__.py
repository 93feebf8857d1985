"""kilnjit for PyTorch's users. Nothing else in kilnjit imports torch."""

from kilnjit.torch.inductor import use_for_inductor

__all__ = ["use_for_inductor"]
