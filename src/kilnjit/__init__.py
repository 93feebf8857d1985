"""Compiles C++, CUDA and Ascend source into Python callables that check their arguments.

lib = kilnjit.load("saxpy.cpp")
lib.saxpy(2.0, x, y, len(x))
"""

import importlib
from typing import TYPE_CHECKING

from kilnjit._api import callables as _callables
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.library import Library, constant, inline, load
from kilnjit._core import CURRENT_STREAM, Step, TensorMap, pointer, strided, tensor_map
from kilnjit._system import environment as _environment
from kilnjit._system import package as _package
from kilnjit._system import settings as _settings
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CheckError,
    CompileError,
    Error,
    LaunchError,
    LoadError,
    NotPrebuiltError,
    ToolchainError,
)

if TYPE_CHECKING:
    from kilnjit._api.build_files import Built, build, compile_command
    from kilnjit._api.compiled import Compiled, Parameter, Resources, Signature
    from kilnjit._api.device_symbol import Symbol
    from kilnjit._api.precompile import precompile
    from kilnjit._api.source_capture import capture_sources
    from kilnjit._api.status import Availability, Stats, available, stats
    from kilnjit._build.bundle_reader import add_bundle
    from kilnjit._deploy.prebuild import Prebuilt, prebuild
    from kilnjit._operator import Op, op
    from kilnjit._sandbox.capture.sessions import Captures, capture
    from kilnjit._sandbox.check.check import check
    from kilnjit._sandbox.check.checked import Checked
    from kilnjit._sandbox.check.messages import Finding
    from kilnjit._sandbox.replay.messages import Difference
    from kilnjit._sandbox.replay.replay import Replayed, replay
    from kilnjit._tune.bench import Timing, Timings, bench
    from kilnjit._tune.trials import Trial, Tuning
    from kilnjit._tune.tune import Tuned, tune
    from kilnjit.torch._stubs import cpp_jit
else:
    # To keep `import kilnjit` fast, each of these modules is imported only when one of its names is first used.
    _LAZY = {
        "_api.build_files": ("Built", "build", "compile_command"),
        "_api.compiled": ("Compiled", "Parameter", "Resources", "Signature"),
        "_api.device_symbol": ("Symbol",),
        "_api.precompile": ("precompile",),
        "_api.source_capture": ("capture_sources",),
        "_api.status": ("Availability", "Stats", "available", "stats"),
        "_sandbox.capture.sessions": ("Captures", "capture"),
        "_sandbox.check.check": ("check",),
        "_sandbox.check.messages": ("Finding",),
        "_sandbox.check.checked": ("Checked",),
        "_build.bundle_reader": ("add_bundle",),
        "_deploy.prebuild": ("Prebuilt", "prebuild"),
        "_operator": ("Op", "op"),
        "_sandbox.replay.messages": ("Difference",),
        "_sandbox.replay.replay": ("Replayed", "replay"),
        "_tune.bench": ("Timing", "Timings", "bench"),
        "_tune.trials": ("Trial", "Tuning"),
        "_tune.tune": ("Tuned", "tune"),
        "torch._stubs": ("cpp_jit",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"kilnjit.{module}"), name)
        raise AttributeError(f"module 'kilnjit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def _start_checking_if_asked() -> None:
    if _environment.get("KILNJIT_CHECK") not in ("", "0"):
        importlib.import_module("kilnjit._sandbox.check.every_call").start()


def _start_capturing_if_asked() -> None:
    if _settings.is_set("KILNJIT_CAPTURE"):
        importlib.import_module("kilnjit._sandbox.capture.sessions").start_from_environment()


_callables.first_call_hooks += [_start_checking_if_asked, _start_capturing_if_asked]
if _environment.get("KILNJIT_CHECK"):  # The program must end with a count, even if it makes no call.
    importlib.import_module("kilnjit._sandbox.tally")
__version__ = _package.VERSION

__all__ = [
    "CURRENT_STREAM",
    "ArgumentError",
    "Availability",
    "Built",
    "CaptureError",
    "Captures",
    "CheckError",
    "Checked",
    "CompileError",
    "Compiled",
    "Difference",
    "Error",
    "Finding",
    "Function",
    "Kernel",
    "LaunchError",
    "Library",
    "LoadError",
    "NotPrebuiltError",
    "Op",
    "Parameter",
    "Prebuilt",
    "Replayed",
    "Resources",
    "Signature",
    "Stats",
    "Step",
    "Symbol",
    "TensorMap",
    "Timing",
    "Timings",
    "ToolchainError",
    "Trial",
    "Tuned",
    "Tuning",
    "add_bundle",
    "available",
    "bench",
    "build",
    "capture",
    "capture_sources",
    "check",
    "compile_command",
    "constant",
    "cpp_jit",
    "inline",
    "load",
    "op",
    "pointer",
    "prebuild",
    "precompile",
    "replay",
    "stats",
    "strided",
    "tensor_map",
    "tune",
]
