"""kilnjit's PyTorch integration. Only this package imports torch, and only when one of its functions is called."""

import importlib
from typing import TYPE_CHECKING, Any

from kilnjit.torch._extensions import load, load_inline
from kilnjit.torch._inductor import use_for_inductor
from kilnjit.torch._takeover import use_for_cpp_extension

if TYPE_CHECKING:
    from torch.utils.cpp_extension import BuildExtension

    from kilnjit.torch._operators import custom_op

__all__ = ["BuildExtension", "custom_op", "load", "load_inline", "use_for_cpp_extension", "use_for_inductor"]

# Code often imports these names together with `load` from torch.utils.cpp_extension, so this module forwards them.
_FORWARDED = ("CUDA_HOME", "ROCM_HOME", "CUDAExtension", "CppExtension", "include_paths", "library_paths")


def __getattr__(name: str) -> Any:
    if name == "custom_op":
        # Imported lazily: it pulls in the operator and tuning code, which loading a cached extension does not need.
        return importlib.import_module("kilnjit.torch._operators").custom_op
    if name == "BuildExtension":
        return importlib.import_module("kilnjit.torch._build_extension").drop_in()
    if name not in _FORWARDED:
        raise AttributeError(f"module 'kilnjit.torch' has no attribute {name!r}")
    from torch.utils import cpp_extension

    return getattr(cpp_extension, name)


def __dir__() -> list[str]:
    return __all__
