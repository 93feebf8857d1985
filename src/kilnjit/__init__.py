"""C++, CUDA and Ascend source in, checked Python callables out.

lib = kilnjit.load("saxpy.cpp")
lib.saxpy(2.0, x, y, len(x))
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

from kilnjit._core import CURRENT_STREAM, Step, TensorMap, pointer, strided, tensor_map
from kilnjit.callables import Function, Kernel
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CompileError,
    Error,
    LaunchError,
    LoadError,
    NotPrebuiltError,
    ToolchainError,
)
from kilnjit.library import Library, inline, load

if TYPE_CHECKING:
    from kilnjit.batches import precompile
    from kilnjit.captures.replaying import Difference, Replayed, replay
    from kilnjit.captures.sessions import Captures, capture
    from kilnjit.captures.tuning import Trial, Tuned, tune
    from kilnjit.collecting import capture_sources
    from kilnjit.deploy.bundles import add_bundle
    from kilnjit.deploy.prebuilding import Prebuilt, prebuild
    from kilnjit.outputs import Built, build, compile_command
    from kilnjit.results import Compiled, Parameter, Resources, Signature
    from kilnjit.status import Availability, Stats, available, stats
    from kilnjit.torch.stubs import cpp_jit
    from kilnjit.variables import Symbol
else:
    # A warm start needs none of these, so each is imported when it is first used.
    _LAZY = {
        **dict.fromkeys(("Compiled", "Parameter", "Resources", "Signature"), "results"),
        **dict.fromkeys(("Availability", "Stats", "available", "stats"), "status"),
        **dict.fromkeys(("Built", "build", "compile_command"), "outputs"),
        **dict.fromkeys(("Captures", "capture"), "captures.sessions"),
        **dict.fromkeys(("Difference", "Replayed", "replay"), "captures.replaying"),
        **dict.fromkeys(("Trial", "Tuned", "tune"), "captures.tuning"),
        **dict.fromkeys(("Prebuilt", "prebuild"), "deploy.prebuilding"),
        "Symbol": "variables",
        "add_bundle": "deploy.bundles",
        "capture_sources": "collecting",
        "cpp_jit": "torch.stubs",
        "precompile": "batches",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'kilnjit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kilnjit.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "CURRENT_STREAM",
    "ArgumentError",
    "Availability",
    "Built",
    "CaptureError",
    "Captures",
    "CompileError",
    "Compiled",
    "Difference",
    "Error",
    "Function",
    "Kernel",
    "LaunchError",
    "Library",
    "LoadError",
    "NotPrebuiltError",
    "Parameter",
    "Prebuilt",
    "Replayed",
    "Resources",
    "Signature",
    "Stats",
    "Step",
    "Symbol",
    "TensorMap",
    "ToolchainError",
    "Trial",
    "Tuned",
    "add_bundle",
    "available",
    "build",
    "capture",
    "capture_sources",
    "compile_command",
    "cpp_jit",
    "inline",
    "load",
    "pointer",
    "prebuild",
    "precompile",
    "replay",
    "stats",
    "strided",
    "tensor_map",
    "tune",
]
