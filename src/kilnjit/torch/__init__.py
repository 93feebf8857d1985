"""kilnjit for PyTorch's users. Only this package imports torch, and only when one of its functions is called."""

import importlib
from typing import TYPE_CHECKING, Any

from kilnjit.torch._extensions import load, load_inline
from kilnjit.torch._inductor import use_for_inductor
from kilnjit.torch._takeover import use_for_cpp_extension

if TYPE_CHECKING:
    from kilnjit.torch._operators import custom_op

__all__ = ["custom_op", "load", "load_inline", "use_for_cpp_extension", "use_for_inductor"]

# Users often import these from torch.utils.cpp_extension on the same line as `load`, so they are forwarded to torch.
_FORWARDED = ("CUDA_HOME", "ROCM_HOME", "include_paths", "library_paths")


def __getattr__(name: str) -> Any:
    if name == "custom_op":
        # Imported late, because it brings in operators and tuning, which an extension's warm start does not need.
        return importlib.import_module("kilnjit.torch._operators").custom_op
    if name not in _FORWARDED:
        raise AttributeError(f"module 'kilnjit.torch' has no attribute {name!r}")
    from torch.utils import cpp_extension

    return getattr(cpp_extension, name)


def __dir__() -> list[str]:
    return __all__
